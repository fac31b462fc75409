import asyncio
import itertools
import threading
from typing import Literal

import pytest
from helpers import last, mailer, results, wait_for

from crewgraph import Agent, Context, Crew, Runs, Task, node
from crewgraph.errors import InvalidAnswer, RunUnfinished
from crewgraph.testing import Call, ScriptedModel


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_three_gated_calls_two_levels_down_answered_in_any_order(order):
    send, sent = mailer(approval=True)

    def make():
        agent = Agent(
            "leaf", ScriptedModel([[Call("send", to=to) for to in "abc"], "mailed"], name="leaf"), tools=[send]
        )
        for name in ("middle", "lead"):
            script = [Call("delegate", agent=agent.name, task="go"), f"{name} done"]
            agent = Agent(name, ScriptedModel(script, name=name), delegates=[agent])
        return agent

    pending = make().run("go", run_id="r").pending
    assert [(each.kind, each.tool, each.arguments["to"]) for each in pending] == [
        ("approval", "send", t) for t in "abc"
    ]
    with pytest.raises(InvalidAnswer) as caught:
        make().resume("r", answers={"nope": True})
    assert all(each.id in str(caught.value) for each in pending)
    answers = [True, False, {"to": "z"}]
    for done, at in enumerate(order, 1):
        result = make().resume("r", answers={pending[at].id: answers[at]})
        assert [each.id for each in result.pending] == [pending[n].id for n in sorted(order[done:])]
    assert result.output == "lead done" and sent == ["a", "z"]


def test_a_denial_is_final():
    send, sent = mailer(approval=lambda to: to != "me")
    model = ScriptedModel([Call("send", to="me"), Call("send", to="boss"), Call("send", to="boss"), "gave up"])
    agent = Agent("a", model, tools=[send])
    (pending,) = agent.run("go", run_id="r").pending
    assert agent.resume("r", answers={pending.id: False}).output == "gave up" and sent == ["me"]
    assert all("denied" in text for text in results(model.requests[-1])[1:])
    with pytest.raises(InvalidAnswer, match="final"):
        agent.resume("r", answers={pending.id: True})


def test_bad_answers_leave_the_run_paused():
    send, sent = mailer(approval=True)
    model = ScriptedModel([Call("send", to="a"), "done"])
    agent = Agent("a", model, tools=[send])
    (pending,) = agent.run("go", run_id="r").pending
    for answer in ("yes", {"to": 5}, {"cc": "x"}):
        with pytest.raises(InvalidAnswer):
            agent.resume("r", answers={pending.id: answer})
    assert agent.resume("r", answers={pending.id: {"to": "b"}}).output == "done"
    assert sent == ["b"] and "A person changed" in last(model)


def test_questions_in_parallel_branches_while_other_work_goes_on():
    async def colour(ctx: Context):
        return await ctx.ask("Which colour?", output=Literal["red", "blue"])

    async def size(ctx: Context):
        try:
            return await ctx.ask("Which size?", output=int)
        except BaseException:
            return -1

    tasks = [Task("colour", colour), Task("size", size), Task("a", lambda: 1), Task("b", lambda a: a + 1)]
    crew = Crew("c", tasks)
    result = crew.run(run_id="r")
    first, second = result.pending
    assert (result.status, result["b"], first.schema["enum"]) == ("paused", 2, ["red", "blue"])
    with pytest.raises(RunUnfinished, match="Which size"):
        assert result.output
    with pytest.raises(InvalidAnswer, match="'red' or 'blue'"):
        crew.resume("r", answers={first.id: "green", second.id: "3"})
    assert crew.resume("r", answers={first.id: "red"}).output == {"colour": "red", "size": 3, "b": 2}


def test_a_live_run_acts_on_an_answer_without_waiting_for_its_other_work():
    answered, outcome = threading.Event(), []

    async def ask(ctx: Context):
        return await ctx.ask("Go on?")

    async def slow():
        async with asyncio.timeout(10):
            while not answered.is_set():
                await asyncio.sleep(0.01)

    crew = Crew("c", [Task("ask", ask), Task("then", lambda ask: answered.set() or ask), Task("slow", slow)])
    thread = threading.Thread(target=lambda: outcome.append(crew.run(run_id="r")))
    thread.start()
    (id,) = wait_for(lambda: Runs().list() and Runs().get("r").history.pending)
    Runs().answer("r", {id: "yes"})
    thread.join()
    assert outcome[0]["then"] == "yes"


def test_a_tool_run_alone_asks_too():
    send, sent = mailer(approval=True)
    (pending,) = send.run({"to": "a"}, run_id="r").pending
    assert send.resume("r", answers={pending.id: True}).output == "sent to a" and sent == ["a"]
    assert node(send.fn).run("b").output == "sent to b"
