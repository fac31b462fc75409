import asyncio
import json
from typing import Annotated, Literal

import pytest
from helpers import last, mailer, results
from pydantic import BaseModel, Field

from crewgraph import Agent, Context, Crew, Task, tool
from crewgraph.errors import InvalidGraph, RunFailed
from crewgraph.testing import Call, ScriptedModel


class Address(BaseModel):
    title: str


class Tree(BaseModel):
    children: list["Tree"]


class Report(BaseModel):
    score: int


@tool(read_only=True)
def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


def test_schemas_come_from_annotations_and_docstrings():
    @tool
    def ship(ctx: Context, to: Address, speed: Literal["slow", "fast"] = "slow", n: Annotated[int, Field(gt=0)] = 1):
        """Ship a parcel.

        Args:
            to: Where it goes.
        """

    assert ship.spec["function"] == {
        "name": "ship",
        "description": "Ship a parcel.",
        "parameters": {
            "type": "object",
            "required": ["to"],
            "properties": {
                "to": {
                    "type": "object",
                    "properties": {"title": {"type": "string"}},
                    "required": ["title"],
                    "description": "Where it goes.",
                },
                "speed": {"type": "string", "enum": ["slow", "fast"], "default": "slow"},
                "n": {"type": "integer", "exclusiveMinimum": 0, "default": 1},
            },
        },
    }

    def plant(tree: Tree): ...

    schema = tool(plant).parameters
    assert schema["properties"]["tree"]["properties"]["children"]["items"] == {"$ref": "#/$defs/Tree"}
    assert "Tree" in schema["$defs"] and add(2) == 3


def test_annotations_in_quotes_may_name_local_classes():
    class Local(BaseModel):
        n: int

    def use(it: "Local") -> "Local":
        return it

    assert tool(use).run({"it": {"n": 1}}).output == Local(n=1)


def test_bad_tools_are_refused_before_any_spend():
    def odd(lock: asyncio.Lock): ...

    with pytest.raises(InvalidGraph) as caught:
        Agent("a", ScriptedModel([]), tools=[add, add, odd, tool(lambda: 1, name="a b")]).run("go")
    assert len(caught.value.faults) == 3


def test_errors_and_bad_arguments_go_back_to_the_model():
    def divide(n: int):
        return 1 / n

    calls = [
        Call("divide", n=0),
        Call("add", a="x"),
        Call("add", a=1, B=2),
        Call("add"),
        Call("ad", a=1),
        Call("add", a="2"),
    ]
    with ScriptedModel([calls, "done"]) as model:
        result = Agent("a", model, tools=[add, divide]).run("go")
    told = results(model.requests[-1])
    for text, expected in zip(
        told,
        ["ZeroDivision", "valid integer", "Did you mean 'b'", "a is missing", "Did you mean 'add'", "3"],
        strict=True,
    ):
        assert expected in text
    assert (result.usage.calls, result.usage.tool_calls) == (2, 2)


def test_reads_run_together_and_writes_keep_their_order():
    log = []

    async def work(n: int):
        log.append(f"+{n}")
        await asyncio.sleep(0.05 if n in (1, 3) else 0)
        log.append(f"-{n}")
        return n

    calls = [Call("read", n=1), Call("read", n=2), Call("write", n=3), Call("write", n=4), Call("read", n=5)]
    model = ScriptedModel([calls, "done"])
    Agent("a", model, tools=[tool(work, name="read", read_only=True), tool(work, name="write")]).run("go")
    assert "".join(log) == "+1+2-2-1+3-3+4-4+5-5"
    assert results(model.requests[-1]) == list("12345")


def test_typed_output_after_tools_with_repair():
    with ScriptedModel(
        [Call("add", a=1), '{"score": "high"}', Call("add", a=2), 'Here:\n```json\n{"score": 3}\n```']
    ) as model:
        assert Agent("a", model, tools=[add], output=Report).run("go").output == Report(score=3)
    assert "answer.score" in model.requests[2]["messages"][-1]["content"]
    assert all(request["tools"] and "response_format" not in request for request in model.requests)


@pytest.mark.parametrize(
    ("kind", "said", "value"),
    [(int, "7", 7), (list[str], 'Sure: ["a"]', ["a"]), (Literal["x", "y"], "y", "y"), (bool, "true", True)],
)
def test_other_output_types(kind, said, value):
    assert Crew("c", [Task("t", Agent("a", ScriptedModel([said])), "go", output=kind)]).run().output == value


def test_repair_is_bounded_and_a_resume_asks_once_more():
    model = ScriptedModel(["no", "no", "no", {"score": 1}])
    agent = Agent("a", model, output=Report)
    with pytest.raises(RunFailed, match="no acceptable answer in 3 tries"):
        agent.run("go", run_id="r")
    assert agent.resume("r").output.score == 1 and len(model.requests) == 4


def test_an_empty_answer_is_no_success():
    with pytest.raises(RunFailed, match="empty"):
        Agent("a", ScriptedModel([" "])).run("go")
    assert Agent("a", ScriptedModel([Call("add", a=1), "", "2"]), tools=[add]).run("go").output == "2"


@pytest.mark.parametrize("period", [1, 2])
def test_a_model_that_repeats_itself_is_warned_then_stopped(period):
    model = ScriptedModel(lambda messages: Call("add", a=len(model.requests) % period))
    with pytest.raises(RunFailed, match="repeating the same call"):
        Agent("a", model, tools=[add]).run("go")
    assert len(model.requests) < 8 and "Try another way" in json.dumps(model.requests[-1]["messages"])


def test_the_same_call_with_new_results_is_progress():
    pages = iter(range(20))
    model = ScriptedModel([*[Call("page")] * 20, "done"])
    assert Agent("a", model, tools=[tool(lambda: next(pages), name="page")]).run("go").output == "done"


def test_a_model_whose_calls_all_fail_is_stopped():
    model = ScriptedModel(lambda messages: Call(f"nothing{len(messages)}"))
    with pytest.raises(RunFailed, match="every call fail"):
        Agent("a", model, tools=[add]).run("go")


def test_a_terminal_tool_ends_the_agent_with_its_type():
    @tool(terminal=True)
    def submit(score: int) -> Report:
        return Report(score=score)

    assert Agent("a", ScriptedModel([Call("submit", score=2)]), tools=[submit]).run("go").output == Report(score=2)


def test_the_default_model(monkeypatch):
    with pytest.raises(InvalidGraph, match="CREWGRAPH_MODEL"):
        Agent("a").run("go")
    monkeypatch.setenv("CREWGRAPH_MODEL", "anthropic/claude-sonnet-5")
    with pytest.raises(InvalidGraph, match="ANTHROPIC_API_KEY"):
        Agent("a").run("go")
    with pytest.raises(InvalidGraph, match="OPENAI_API_KEY"):
        Agent("a").run("go", model="gpt-5.5")


def test_a_script_fails_on_an_extra_call_and_on_unused_replies():
    send, _ = mailer()
    with pytest.raises(RunFailed, match="its script has 1 replies"):
        Agent("a", ScriptedModel([Call("send", to="a")]), tools=[send]).run("go")
    with pytest.raises(AssertionError, match="spare"), ScriptedModel(["a", "spare"]) as model:
        Agent("a", model).run("go")
    assert last(model) == "go"
