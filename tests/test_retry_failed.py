import os

import pytest
from helpers import cli, echo, failing, lines, mailer, write

from crewgraph import Agent, Budget, Context, Crew, Runs, Task, node, tool
from crewgraph.errors import RunChanged, UsageError
from crewgraph.testing import ScriptedModel

ITEMS = {"items": [0, 1, 2, 3]}


def batch(broken, prompt="{item}", on_error="collect"):
    """Each item is mailed and then read, and each result goes on to an agent."""
    (send, sent), model = mailer(), ScriptedModel(echo)

    async def read(ctx: Context, item):
        await ctx.call(send, {"to": str(item)})
        if item in broken:
            raise OSError("unreadable")
        return item

    tasks = [
        Task("read", read, each="items", on_error=on_error),
        Task("said", Agent("a", model), prompt, each="read"),
    ]
    return Crew("c", tasks), sent, model


def test_only_the_failures_and_what_follows_them_are_done_again():
    crew, sent, model = batch(broken := {1, 3})
    assert [(it.path, it.error) for it in crew.run(ITEMS, run_id="r").failures] == [
        ("read/item:1", "OSError"),
        ("read/item:3", "OSError"),
    ]
    broken.remove(1)
    assert len(crew.resume("r").failures) == 2
    outlook = crew.preview("r", retry_failed=True)
    assert [it.path for it in outlook if it.action == "run"] == ["read/item:1", "read/item:3"]
    result = crew.resume("r", retry_failed=True)
    assert result.output[:3] == ["0", "1", "2"] and [it.path for it in result.failures] == ["read/item:3"]
    assert len(sent) == 4 and len(model.requests) == 5
    assert Runs().get("r").to_dict()["output"] == crew.resume("r").output == result.output


def test_a_skipped_failure_lets_its_followers_run():
    crew = Crew("c", [Task("a", lambda: os.stat("file").st_size, on_error="skip"), Task("b", lambda a: a + 1)])
    assert crew.run(run_id="r").output is None
    write("file", "x")
    assert crew.resume("r", retry_failed=True).output == 2


def test_an_edit_is_still_refused():
    batch({1})[0].run(ITEMS, run_id="r")
    edited, _, model = batch(set(), "Say {item}")
    with pytest.raises(RunChanged):
        edited.resume("r", retry_failed=True)
    with pytest.raises(UsageError, match="Do that resume first"):
        edited.resume("r", retry_failed=True, on_change="keep")
    edited.resume("r", on_change="keep")
    assert edited.resume("r", retry_failed=True).output == ["0", "Say 1", "2", "3"]
    assert len(model.requests) == 1


def test_what_failed_may_be_edited():
    def make(prompt):
        model = ScriptedModel(lambda said: "" if said[-1]["content"] == "bad" else "ok")
        return Crew("c", [Task("t", Agent("a", model), prompt, on_error="collect")])

    assert make("bad").run(run_id="r").failures
    assert make("good").resume("r", retry_failed=True).output == "ok"


def test_it_goes_on_after_a_pause():
    sent = []
    send = tool(lambda fetch="nothing": sent.append(fetch) or fetch, name="send")
    tasks = [Task("fetch", failing(1)[0], on_error="skip"), Task("send", send), Task("receipt", lambda send: send * 2)]
    (crew := Crew("c", tasks)).run(run_id="r")
    (pending,) = crew.resume("r", retry_failed=True).pending
    assert crew.resume("r", answers={pending.id: True}).output == "okok" and sent == ["nothing", "ok"]


def test_failures_in_two_lists_one_after_the_other():
    broken = {"a1", "b2"}

    def step(prefix):
        return lambda item: 1 / 0 if f"{prefix}{item}" in broken else item or "nothing"

    tasks = [Task("a", step("a"), each="items", on_error="collect"), Task("b", step("b"), each="a", on_error="collect")]
    assert len((crew := Crew("c", tasks)).run({"items": [1, 2]}, run_id="r").failures) == 2
    broken.clear()
    assert crew.resume("r", retry_failed=True).output == [1, 2]


def test_the_failure_of_an_item_since_removed_is_forgotten():
    crew = Crew("c", [Task("t", lambda item: 1 / item, each="items", key=str, on_error="collect")])
    assert crew.run({"items": [1, 0]}, run_id="r").failures == Runs().get("r").failures != []
    assert crew.run({"items": [1]}, run_id="r", on_change="rerun").failures == []


def test_the_budget_still_holds():
    crew, _, model = batch(broken := {1})
    crew.run(ITEMS, run_id="r", budget=Budget(calls=4))
    broken.clear()
    assert crew.resume("r", retry_failed=True).pending[0].kind == "budget" and len(model.requests) == 4
    assert crew.resume("r", budget=Budget(calls=5)).output == list("0123")


def test_failures_inside_a_finished_function_stand():
    crew = batch({1})[0]

    async def outer(ctx: Context):
        return await ctx.call(crew, ITEMS)

    first = node(outer).run(run_id="r")
    assert first.failures == [] and node(outer).resume("r", retry_failed=True).output == first.output


def test_the_command_line_offers_it():
    source = """
        from crewgraph import Crew, Task
        def read(item):
            print(item, file=open("log", "a"))
            return open(item).read()
        crew = Crew("c", [Task("names", lambda: ["a", "b"]), Task("texts", read, each="names", on_error="collect")])
    """
    write("a", "A")
    assert "crewgraph resume r --retry-failed" in cli("run", write("c.py", source), "--run-id", "r").stderr
    assert "texts/item:1  FileNotFoundError" in cli("show", "r").stdout
    write("b", "B")
    done = cli("resume", "r", "--retry-failed")
    assert '"B"' in done.stdout and "retry" not in done.stderr and sorted(lines("log")) == ["a", "b", "b"]
