import json
import os
from pathlib import Path

import jsonschema
import pytest
import yaml
from helpers import ROOT, cli, echo, write

from crewgraph.errors import InvalidGraph, UsageError
from crewgraph.specs import from_dict, load, role, roles
from crewgraph.testing import Call, ScriptedModel

TOOLS = """
def topics(about): return [about, "wasps"]
def shout(text): return text.upper()
def enough(round): return round == 2
def never(): return False
"""
FULL = """
name: full
budget: {usd: 1}
middleware: [{use: "crewgraph.middleware:Reasoning", with: {style: react}}]
agents:
  parrot:
    model: &model {name: mock, base_url: "${URL}", price: {input: 1, output: 2}}
    instructions: no
    tools: [shout]
  lead: {role: orchestrator, model: {<<: *model, retries: 0}, delegates: parrot, delegation: {max_calls: 2}}
loops:
  twice: {body: parrot, until: enough, max_rounds: 2}
supervisors:
  chair: {model: *model, team: [parrot], strategy: dynamic}
crews:
  inner:
    tasks:
      loud: {node: "parrot | tools:shout", prompt: "{about}"}
tasks:
  topics: {node: topics}
  notes: {agent: parrot, prompt: "on {item}", each: topics, on_error: collect}
  typed: {agent: lead, prompt: '{"n": 1, "tags": ["a"], "mood": "up"}', output: {n: int, tags: [str], mood: [up, down]}}
  skipped: {node: chair, prompt: x, when: never}
  nested: {node: inner}
  looped: {node: twice, prompt: again}
"""


def test_yaml_covers_what_python_can_do(provider, monkeypatch):
    provider.model(lambda body: body["messages"][1]["content"])
    monkeypatch.setenv("URL", f"{provider.url}/v1")
    write("tools.py", TOOLS)
    result = load(write("crew.yaml", FULL)).run({"about": "bees"})
    assert result["notes"] == ["on bees", "on wasps"] and result["nested"] == "BEES" and result["skipped"] is None
    assert result["typed"].tags == ["a"] and result["looped"].startswith("again") and result.usage.usd > 0
    assert any(body["messages"][0]["content"].startswith("no\n") for body in provider.requests)
    assert load("crew.yaml:parrot").run("hi").output == "hi"


def test_the_published_schema_is_current_and_takes_the_full_crew():
    schema = json.loads((ROOT / "docs/crew.schema.json").read_text())
    assert schema == json.loads(cli("schema").stdout)
    jsonschema.validate(yaml.safe_load(FULL.replace(": no", ": 'no'")), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"tasks": {"a": {"agnet": "x"}}}, schema)


SMALL = "name: c\nagents:\n  a:\n    model: m\ntasks:\n  one:\n    agent: a\n    prompt: hi\n  two:\n    agent: a\n"
SMALL += "    prompt: after {one}\n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("model: m", "modle: m", "line 4: agents.a.modle is not a known key. Did you mean 'model'"),
        ("agent: a\n    prompt: hi", "agent: aa\n    prompt: hi", "line 7: nothing is named 'aa'"),
        ("prompt: hi", "prompt: {topic}", "line 8: tasks.one.prompt must be text. Put quotes"),
        ("prompt: hi", "prompt: say: hi", "line 8: mapping values"),
        ("prompt: hi", "prompt: hi {two}", "line 6: cycle: one -> two -> one"),
        ("prompt: hi", "retries: many", "line 8: tasks.one.retries"),
        ("  two:", "  one:", "line 9: 'one' is given twice"),
        ("model: m", "delegates: [a]", "line 4: a -> a goes in a circle"),
        ("model: m", "model: {name: m, api_key: '${NOT_SET}'}", "line 4: the environment variable NOT_SET"),
        ("model: m", "model: !!python/object/apply:print [x]", "line 4: the tag"),
        ("model: m", "tools: [missing]", "line 4: 'missing' would be in"),
        ("model: m", "model: &a [*a]", "nested over"),
    ],
)
def test_a_mistake_is_given_with_its_line(old, new, message):
    with pytest.raises((InvalidGraph, UsageError)) as caught:
        load(write("crew.yaml", SMALL.replace(old, new)))
    assert message in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding):
    Path("crew.yml").write_text(SMALL.replace("hi", "hé"), encoding, newline="\r\n")
    assert load("crew.yml").tasks[0].prompt == "hé"


def test_a_dict_may_hold_objects():
    agent = {"model": ScriptedModel([Call("lambda"), "7"]), "tools": [lambda: 7]}
    crew = from_dict({"agents": {"a": agent}, "tasks": {"n": {"agent": "a", "prompt": "go", "output": int}}})
    assert crew.run().output == 7


AGENTS = "researcher:\n  role: >\n    {topic} expert\n  goal: Dig\n  backstory: Old hand\n  verbose: true\n"
AGENTS += "writer:\n  role: Writer\n  goal: Write\n  backstory: Terse\n  allow_delegation: true\n"
TASKS = "dig:\n  description: Research {topic}\n  expected_output: Bullets\n  agent: researcher\n"
TASKS += "write:\n  description: Report\n  agent: writer\n  output_file: out/{topic}.md\n  human_input: true\n"


def test_a_crewai_project(monkeypatch, caplog):
    monkeypatch.setattr("crewgraph.nodes.agent.as_model", lambda _: ScriptedModel(echo))
    write("p/src/p/config/agents.yaml", AGENTS)
    write("p/src/p/config/tasks.yaml", TASKS)
    crew = load("p")
    assert "agents.yaml, line 6: verbose" in caplog.text
    (pending,) = crew.run({"topic": "bees"}, run_id="r", model="m").pending
    output = crew.resume("r", answers={pending.id: "ok"}).output
    assert "You are bees expert" in output and "Bullets" in output and Path("out/bees.md").read_text() == output
    write("p/src/p/config/tasks.yaml", TASKS + "  guardrail: no swearing\n")
    assert "line 10: guardrail of 'write' cannot be honoured" in cli("validate", "p", code=2).stderr


def test_roles_are_searched_and_extended():
    assert len(roles()) >= 12 and roles("refund a customer")[0].name == "support"
    assert roles("reseacher")[0].name == "researcher"
    with pytest.raises(UsageError, match="Did you mean 'reviewer'"):
        role("reveiwer")
    write("roles/ours.yaml", "lawyer:\n  description: Reads contracts.\n  instructions: Be careful.")
    assert role("Lawyer", instructions="Be brief.").instructions == "Be careful.\n\nBe brief."
    assert cli("roles", "contract").stdout.startswith("lawyer")


@pytest.mark.parametrize("template", ["pipeline", "orchestrator", "batch", "reflection", "yaml"])
def test_each_template_runs(template, monkeypatch):
    def reply(messages):
        form = messages[0]["content"]
        if '"array"' in form:
            return ["why?"]
        return {"done": True, "title": "t", "text": "x"} if "JSON Schema" in form else "words"

    monkeypatch.setattr("crewgraph.nodes.agent.as_model", lambda _: ScriptedModel(reply))
    file = json.loads(cli("new", template, "--template", template, "--json").stdout)["file"]
    assert load(file).run("bees", model="m").status == ("paused" if template == "reflection" else "completed")
    assert "Nothing was changed" in cli("new", template, code=2).stderr


def test_doctor(provider):
    assert "fault" not in cli("doctor").stdout and not Path(".crewgraph").exists()
    assert "ANTHROPIC_API_KEY" in cli("doctor", "--model", "anthropic/claude-sonnet-5", code=1).stdout
    assert "not ours" in cli("doctor", "--store", write("junk.db", "junk" * 99), code=1).stdout
    assert "sk-secret" not in cli("doctor", env=os.environ | {"OPENAI_API_KEY": "sk-secret"}).stdout
    provider.model("ok")
    write("crew.yaml", SMALL.replace("model: m", f"model: {{name: m, base_url: '{provider.url}'}}"))
    cli("doctor", "crew.yaml", "--ping")
    assert len(provider.requests) == 1
