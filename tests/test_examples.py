import json
import subprocess

import pytest
from helpers import CLI, ROOT, cli, wait_for

from crewgraph import Runs
from crewgraph.specs import load
from crewgraph.testing import Call, ScriptedModel

EXAMPLES = ROOT / "examples"


@pytest.fixture
def says(monkeypatch):
    def script(*replies):
        model = ScriptedModel(replies)
        monkeypatch.setattr("crewgraph.nodes.agent.as_model", lambda _: model)
        monkeypatch.setenv("CREWGRAPH_MODEL", "any")
        return model

    return script


def test_the_orchestrator_pauses_for_a_large_refund(says):
    says(Call("delegate", agent="billing", task="refund 1042"), Call("refund", number="1042", usd=60), "paid", "Done.")
    lead = load(EXAMPLES / "orchestrator.py")
    (pending,) = lead.run("money back", run_id="r").pending
    assert lead.resume("r", answers={pending.id: True}).output == "Done."


def test_many_reviews():
    report = json.loads(cli("run", EXAMPLES / "many_reviews.py").stdout)
    assert (report["good"], report["bad"], len(report["failed"])) == (992, 1000, 8)


@pytest.mark.parametrize(
    ("name", "replies", "output"),
    [
        ("reflection", ["one", {"done": False, "feedback": "more"}, "two", {"done": True}], "two"),
        ("goal", ["Ride!", "Ride on"], "Ride on"),
        ("debate", ["a", "b", "c", "d", "pro"], "pro"),
    ],
)
def test_the_short_examples(says, name, replies, output):
    with says(*replies):
        assert load(EXAMPLES / f"{name}.py").run("go").output == output


@pytest.mark.timeout(900)
@pytest.mark.xdist_group("heavy")
def test_the_main_example_on_the_local_model_killed_half_way(weights):
    def finished():
        steps = Runs().get("r").history.root.walk() if Runs().list() else ()
        return {step.path: step.ended for step in steps if step.value and step.info["kind"] == "model"}

    with subprocess.Popen([*CLI, "run", EXAMPLES / "review.py", "--run-id", "r"], stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: len(finished()) >= 2 or process.poll(), 600, every=0.2)
        process.kill()
    before = finished()
    assert Runs().get("r").info.status == "crashed"
    done = json.loads(cli("resume", "r", "--json").stdout)
    assert done["output"]["next_steps"] and before.items() < finished().items()
    assert done["usage"]["calls"] == len(finished())
