import json
import time
from pathlib import Path

import pytest
from helpers import Crash, echo, failing, last, mailer, results
from pydantic import BaseModel

from crewgraph import Agent, Budget, Context, Crew, Middleware, Task, node, tool
from crewgraph.errors import RunFailed, ToolError
from crewgraph.middleware import Cache, Reasoning, Router, StopCheck, TextToolCalls, ToolSearch
from crewgraph.testing import Call, ScriptedModel, check_crashes


class Trace(Middleware):
    def __init__(self, log, name=""):
        self.log, self.name = log, name

    async def node(self, ctx, call, next):
        self.log.append(f"{self.name}node {call.node.name}")
        return await next(call)

    async def model(self, ctx, request, next):
        self.log.append(f"{self.name}model {request.agent}")
        return await next(request)

    async def tool(self, ctx, call, next):
        self.log.append(f"{self.name}tool {call.name}")
        return await next(call)


def test_crews_and_delegates_inherit_middleware_outermost_first():
    log, (send, _) = [], mailer()
    child = Agent(
        "child", ScriptedModel([Call("send", to="a"), "sent"]), tools=[send], middleware=[Trace(log, "inner ")]
    )
    lead = Agent("lead", ScriptedModel([Call("delegate", agent="child", task="go"), "done"]), delegates=[child])
    Crew("c", [Task("t", lead, "go")], middleware=[Trace(log)]).run()
    assert log[:10] == [
        *("node c", "node lead", "model lead", "tool delegate", "node child", "inner node child"),
        *("model child", "inner model child", "tool send", "inner tool send"),
    ]


def test_a_crash_in_a_middleware_loses_nothing():
    crash, _ = failing(1, error=Crash)
    send, sent = mailer()

    class Shout(Middleware):
        async def tool(self, ctx, call, next):
            result = await next(call.replace(arguments={"to": "b"}))
            return result.upper() + crash()

    model = ScriptedModel([Call("send", to="a"), "done"])
    agent = Agent("a", model, tools=[send], middleware=[Shout()])
    with pytest.raises(Crash):
        agent.run("go", run_id="r")
    assert agent.resume("r").output == "done"
    assert sent == ["b"] and last(model) == "SENT TO Bok"


def test_a_middlewares_own_model_calls_are_charged_and_not_wrapped_again():
    judge = Agent("judge", ScriptedModel(lambda _: "fine"))

    class Judged(Middleware):
        async def model(self, ctx, request, next):
            reply = await next(request)
            return reply.replace(text=f"{reply.text}, {await ctx.call(judge, reply.text)}")

    agent = Agent("a", ScriptedModel(echo), middleware=[Judged()])
    result = agent.run("hi")
    assert (result.output, result.usage.calls) == ("hi, fine", 2)
    assert agent.run("hi", budget=Budget(calls=1)).pending[0].kind == "budget"
    assert check_crashes(agent, "hi") >= 2


def test_what_is_redacted_never_reaches_the_disk():
    class Hide(Middleware):
        def redact(self, text):
            return text.replace("hunter2", "[hidden]")

    def leak(word: str):
        if word != "again":
            return {"password": "hunter2"}
        raise ToolError("hunter2 is wrong")

    model = ScriptedModel([Call("leak", word="hunter2"), Call("leak", word="again"), "it is hunter2"])
    agent = Agent("a", model, tools=[leak], middleware=[Hide()])
    events = list(agent.stream("my password is hunter2", session="s"))
    assert events[-1].data["result"].output == "it is [hidden]"
    assert "hunter2" not in repr(events)
    assert not any(b"hunter2" in file.read_bytes() for file in Path(".crewgraph").glob("runs.db*") if file.is_file())


def test_a_pause_inside_an_except_block_does_not_redo_the_call_that_failed():
    flaky, calls = failing(1)

    async def careful(ctx: Context):
        try:
            return await ctx.call(tool(flaky))
        except ToolError:
            return await ctx.ask("What now?")

    (pending,) = node(careful).run(run_id="r").pending
    assert node(careful).resume("r", answers={pending.id: "stop"}).output == "stop" and len(calls) == 1


def test_the_cache_serves_other_runs_until_it_expires():
    looked = []

    @tool(read_only=True)
    def look(key: str) -> tuple[str, int]:
        looked.append(key)
        return key, 1

    model = ScriptedModel(lambda said: said[-1]["content"] if said[-1]["role"] == "tool" else Call("look", key="k"))

    def run(prompt, seconds=60):
        return Agent("a", model, tools=[look], middleware=[Cache(seconds, tools=[look])]).run(prompt)

    assert [run(prompt).usage.calls for prompt in ("one", "one", "two")] == [2, 0, 2]
    assert run("one").output == '["k", 1]' and looked == ["k"]
    time.sleep(0.05)
    assert run("one", 0.04).usage.calls == 2 and looked == ["k", "k"]


def test_the_cache_keeps_users_apart_and_refuses_side_effects():
    @tool(read_only=True)
    def balance(ctx: Context):
        return ctx.deps

    def crew(worker, **options):
        return Crew("c", [Task("t", worker)], middleware=[Cache(tools=[worker], **options)])

    assert [crew(balance, scope=lambda ctx: ctx.deps).run(deps=user).output for user in "aba"] == list("aba")
    with pytest.raises(RunFailed, match="scope="):
        crew(balance).run(deps="a")
    with pytest.raises(RunFailed, match="not read_only"):
        crew(mailer()[0]).run({"to": "x"})


def test_a_cached_answer_that_failed_the_run_is_not_served_to_its_retry():
    agent = Agent("a", ScriptedModel(["", "better"]), middleware=[Cache()])
    assert Crew("c", [Task("t", agent, "go", retries=1)]).run().output == "better"


def test_routing_goes_to_the_strong_model_after_an_error():
    flaky, _ = failing(1)
    fast = ScriptedModel([Call("flaky"), "done"], name="fast")
    with ScriptedModel([Call("flaky")], name="strong") as strong, fast:
        result = Agent("a", strong, tools=[flaky], middleware=[Router(fast)]).run("go")
    assert {name: usage.calls for name, usage in result.costs["model"].items()} == {"fast": 2, "strong": 1}


@pytest.mark.parametrize("kind", ["function", "agent"])
def test_a_stop_check_sends_the_agent_back_a_bounded_number_of_times(kind):
    def judge(messages):
        return {"done": "assistant: tested" in messages[-1]["content"], "feedback": "run the tests"}

    def check(answer):
        return answer == "tested" or "run the tests"

    stop = StopCheck(check if kind == "function" else Agent("judge", ScriptedModel(judge)), max_returns=1)
    model = ScriptedModel(["done", "tested"])
    assert Agent("a", model, middleware=[stop]).run("go").output == "tested" and "run the tests" in last(model)
    check_crashes(lambda: Agent("a", ScriptedModel(["done", "tested"], name="m"), middleware=[stop]), "go")
    with pytest.raises(RunFailed, match="max_returns=1"):
        Agent("a", ScriptedModel(["done", "done"]), middleware=[stop]).run("go")


WRITTEN = json.dumps({"name": "send", "arguments": {"to": "a"}})


@pytest.mark.parametrize(
    ("text", "sends"),
    [
        (WRITTEN, 1),
        (f"```json\n{WRITTEN}\n```", 1),
        (f"I will.\n<tool_call>{WRITTEN}</tool_call>\n<tool_call>\n{WRITTEN}", 2),
        (f"You could write <tool_call>{WRITTEN}</tool_call> for that.", 0),
        (WRITTEN.replace("send", "other"), 0),
        (json.dumps({"name": "send", "age": 3}), 0),
    ],
)
def test_calls_written_as_text_are_promoted(text, sends):
    send, sent = mailer()
    result = Agent("a", ScriptedModel([text, "done"]), tools=[send], middleware=[TextToolCalls()]).run("go")
    assert len(sent) == sends and result.output == ("done" if sends else text)


def test_a_json_answer_is_never_promoted():
    class Answer(BaseModel):
        name: str
        arguments: dict

    send, sent = mailer()
    agent = Agent("a", ScriptedModel([WRITTEN]), tools=[send], output=Answer, middleware=[TextToolCalls()])
    assert agent.run("go").output.name == "send" and not sent


def test_500_tools_cost_about_as_much_as_10():
    def make(name):
        def lookup(key: str):
            return name

        lookup.__doc__ = f"Look up one record in the {name} system."
        return tool(lookup, name=f"get_{name}", read_only=True)

    tools = [make(name) for name in ["weather", "invoices", *(f"area{n}" for n in range(498))]]
    script = [Call("find_tools", query="an invoice"), Call("get_invoices", key="7"), "done"]
    model, small = ScriptedModel(script), ScriptedModel(["done"])
    Agent("a", model, tools=tools, middleware=[ToolSearch()]).run("How is the weather?")
    Agent("a", small, tools=tools[:10]).run("How is the weather?")
    shown = [[spec["function"]["name"] for spec in request["tools"]] for request in model.requests]
    assert "get_weather" in shown[0] and "get_invoices" in shown[1] and results(model.requests[-1])[1] == "invoices"
    assert max(len(json.dumps(request["tools"])) for request in model.requests) < 1.3 * len(json.dumps(small.requests))


@pytest.mark.parametrize("style", ["chain_of_thought", "plan_first"])
def test_thinking_first_stays_out_of_the_output(style):
    model = ScriptedModel(["1. add them", "4"])
    assert Agent("a", model, output=int, middleware=[Reasoning(style)]).run("2 + 2").output == 4
    first, second = model.requests
    assert "First" in first["messages"][0]["content"] and second["messages"][-2]["content"] == "1. add them"


def test_react_only_adds_an_instruction():
    model = ScriptedModel(["4"])
    assert Agent("a", model, instructions="Be brief.", middleware=[Reasoning("react")]).run("2 + 2").output == "4"
    assert model.requests[0]["messages"][0]["content"].startswith("Be brief.\n\nBefore each tool call")
