import asyncio
import itertools

import pytest
from helpers import Crash, echo, failing, last, mailer, results

from crewgraph import Agent, Context, Crew, Delegation, Loop, Supervisor, Task, tool
from crewgraph.errors import InvalidGraph, RunFailed
from crewgraph.testing import Call, ScriptedModel, check_crashes


def to(agent, task="go", **more):
    return Call("delegate", agent=agent, task=task, **more)


def turn_by_turn(*replies, name="scripted"):
    """A script that each run of the agent follows from its start."""
    return ScriptedModel(lambda said: replies[sum(m["role"] == "assistant" for m in said)], name=name)


def test_any_node_is_a_delegate_and_gets_only_its_brief():
    child = ScriptedModel(echo)
    team = [
        Agent("Fact Checker", child),
        Crew("pair", [Task("t", lambda a, b: a + b)]),
        tool(lambda text: text.upper(), name="shout", read_only=True),
        Loop(lambda text, round: text * round, until=lambda output: len(output) > 2, max_rounds=5, name="repeat"),
    ]
    calls = [to(" fact_checker", "check this"), to("pair", '{"a": 1, "b": 2}'), to("shout", "hi"), to("repeat", "x")]
    model = ScriptedModel([calls, "done"])
    lead = Agent("lead", model, instructions="SECRET", delegates=team)
    events = list(lead.stream("PRIVATE"))
    assert results(model.requests[-1]) == ["check this", "3", "HI", "xxx"]
    assert child.requests[0]["messages"] == [{"role": "user", "content": "check this"}]
    assert events[-1].data["result"].usage.calls == 3
    assert any(event.path == "turn:0/tool:0/Fact Checker/turn:0" and event.type == "usage" for event in events)


def test_the_lead_has_a_roster_and_not_the_specialists_tools():
    send, sent = mailer()
    calls = [Call("send", to="a"), to("mailr"), to("mailer", {"to": "a"}), to("mailer", " ")]
    model = ScriptedModel([calls, "done"])
    Agent("lead", model, delegates=[Agent("mailer", ScriptedModel([]), tools=[send])]).run("go")
    (spec,) = model.requests[0]["tools"]
    assert spec["function"]["parameters"]["properties"]["agent"]["enum"] == ["mailer"] and not sent
    told = results(model.requests[-1])
    assert all(text.startswith("Error") and len(text) < 300 for text in told)
    assert "no such tool" in told[0] and "Choose from mailer" in told[1] and "one of mailer" in told[2]


def test_a_lead_that_never_gets_the_name_right_is_stopped():
    names = (f"nobody{n}" for n in itertools.count())
    model = ScriptedModel(lambda _: to(next(names)))
    with pytest.raises(RunFailed, match="every call fail"):
        Agent("lead", model, delegates=[Agent("a", model)]).run("go")
    assert len(model.requests) < 12


def test_a_failed_or_empty_child_is_an_error_result():
    model = ScriptedModel([[to("flaky"), to("mute")], "done"])
    team = [Crew("flaky", [Task("t", failing(9)[0])]), Agent("mute", ScriptedModel([""]))]
    assert Agent("lead", model, delegates=team).run("go").output == "done"
    first, second = results(model.requests[-1])
    assert "flaky failed: RuntimeError: boom" in first and second.startswith("Error: mute")


def test_depth_is_limited_and_the_error_shows_the_chain():
    model = ScriptedModel(lambda said: said[-1]["content"] if len(said) > 1 else to("helper"))
    agent = Agent("helper", model)
    for _ in range(4):
        agent = Agent("helper", model, delegates=[agent], delegation=Delegation(max_depth=9))
    output = Agent("lead", model, delegates=[agent], delegation=Delegation(max_depth=2)).run("go").output
    assert "lead -> helper -> helper -> helper" in output and "max_depth=2" in output


def test_the_count_of_calls_survives_a_resume():
    async def ask(ctx: Context, task):
        return await ctx.ask(task)

    model = ScriptedModel([to("ask", "one"), to("ask", "two"), "done"])
    lead = Agent("lead", model, delegates=[ask], delegation=Delegation(max_calls=1))
    (pending,) = lead.run("go", run_id="r").pending
    assert lead.resume("r").pending == [pending]
    assert lead.resume("r", answers={pending.id: "yes"}).output == "done"
    first, second = results(model.requests[-1])
    assert first == "yes" and "max_calls=1" in second


def test_parallelism_is_limited_across_levels_without_deadlock():
    active, peak = [], []

    async def leaf(task):
        active.append(1)
        peak.append(len(active))
        await asyncio.sleep(0.01)
        return active.pop()

    middle = Agent("middle", turn_by_turn([to("leaf", str(n)) for n in range(4)], "ok"), delegates=[leaf])
    lead = Agent(
        "lead",
        ScriptedModel([[to("middle", str(n)) for n in range(4)], "done"]),
        delegates=[middle],
        delegation=Delegation(max_parallel=3),
    )
    assert lead.run("go").output == "done" and (len(peak), max(peak)) == (16, 3)


def test_background_jobs_must_be_collected_or_stopped():
    ended = []

    async def work(task):
        await asyncio.sleep(float(task))
        ended.append(task)
        return f"slept {task}"

    start = [to("work", "0.01", background=True), to("work", "60", background=True)]
    script = [start, "too early", [Call("collect", job="job:0.0"), Call("stop", job="job:0.1")], "done"]

    def make():
        return Agent("lead", ScriptedModel(script), delegates=[work], delegation=Delegation(background=True))

    lead = make()
    assert lead.run("go").output == "done" and ended == ["0.01"]
    assert "still open" in lead.model.requests[2]["messages"][-1]["content"]
    assert results(lead.model.requests[-1])[2:] == ["slept 0.01", "job:0.1 was stopped."]
    check_crashes(make, "go")


def test_a_crash_three_levels_down_repeats_nothing():
    def make():
        send, _ = mailer()
        leaf = Agent("leaf", turn_by_turn(Call("send", to="a"), "sent"), tools=[send])
        middle = Agent("middle", turn_by_turn([to("leaf", "1"), to("leaf", "2")], "both"), delegates=[leaf])
        return Agent("lead", turn_by_turn(to("middle"), "done"), delegates=[middle])

    assert check_crashes(make, "go") > 8 and check_crashes(make, "go", power_cut=True) > 8


def test_the_manager_assigns_sends_back_and_accepts():
    writer, poet = ScriptedModel(["draft", "final"]), ScriptedModel([])
    decisions = [{"agent": "wrter"}, {"agent": "WRITER"}, {"accept": False, "feedback": "longer"}, {"accept": True}]
    task = Task("t", [Agent("poet", poet), Agent("writer", writer)], "Write.")
    with ScriptedModel(decisions) as manager:
        assert Crew("c", [task], mode="hierarchical", manager=manager).run().output == "final"
    assert "'poet' or 'writer'" in manager.requests[1]["messages"][-1]["content"]
    assert [m["content"] for m in writer.requests[1]["messages"]][:2] == ["Write.", "draft"] and "longer" in last(
        writer
    )


@pytest.mark.parametrize(
    ("verdict", "message"), [("Looks great!", "no acceptable answer"), ({"accept": False}, "max_revisions=2")]
)
def test_only_a_readable_acceptance_accepts(verdict, message):
    task = Task("t", Agent("writer", ScriptedModel(lambda _: "text")), "Write.")
    with pytest.raises(RunFailed, match=message):
        Crew("c", [task], mode="hierarchical", manager=ScriptedModel(lambda _: verdict)).run()


def test_managed_tasks_still_run_together():
    barrier = asyncio.Barrier(3)

    async def meet(_):
        await asyncio.wait_for(barrier.wait(), 5)
        return "met"

    tasks = [Task(name, Agent("a", ScriptedModel(meet)), "go") for name in "xyz"]
    crew = Crew("c", tasks, mode="hierarchical", manager=ScriptedModel(lambda _: {"accept": True}))
    assert crew.run().output == dict.fromkeys("xyz", "met")


def team():
    return [Agent(name, ScriptedModel(lambda _, name=name: f"{name} says", name=name)) for name in ("a", "b")]


def step(name, agent, *needs):
    return {"name": name, "agent": agent, "task": f"do {name} with {{braces}}", "needs": list(needs)}


GO_A, GO_B = ({"done": False, "agent": name, "instruction": "work"} for name in "ab")
PLAN = {"facts": [], "plan": ["try"]}
SCRIPTS = {
    "plan_and_execute": [{"steps": [step("x", "a"), step("y", "b", "x")]}, "answer"],
    "round_robin": [{"done": True}, "answer"],
    "dynamic": [GO_A, GO_B, {"done": True}, "answer"],
    "magentic": [
        PLAN,
        GO_A | {"progressing": True},
        GO_B | {"progressing": True},
        {"done": True, "progressing": True},
        "answer",
    ],
}


@pytest.mark.parametrize("strategy", SCRIPTS)
def test_each_strategy_leads_the_team_and_resumes_anywhere(strategy):
    def make():
        return Supervisor("boss", ScriptedModel(SCRIPTS[strategy]), team(), strategy=strategy)

    boss = make()
    result = boss.run("the job")
    assert result.output == "answer" and set(result.costs["model"]) == {"scripted", "a", "b"}
    assert "a says" in last(boss.team["b"].model) and "b says" in last(boss.lead.model)
    assert check_crashes(make, "the job") >= 4


def test_a_bad_plan_goes_back_to_the_planner_before_any_work():
    plans = [[step("x", "a", "y"), step("y", "b", "x")], [step("x", "b"), step("y", "a", "x")], [step("x", "a")]]
    with ScriptedModel([*({"steps": plan} for plan in plans), "answer"]) as model:
        boss = Supervisor("boss", model, team(), strategy="plan_and_execute", handoffs={"b": []})
        assert boss.run("job").usage.calls == 5
    assert "cycle: x -> y -> x" in str(model.requests[1]) and "b may hand work only to" in str(model.requests[2])


def test_a_failed_step_is_replanned_and_its_dependents_do_not_run():
    flaky, _ = failing(1)
    members = [*team(), Crew("flaky", [Task("t", flaky)])]
    script = [{"steps": [step("x", "flaky"), step("y", "b", "x")]}, {"steps": [step("x", "a")]}, "answer"]
    result = Supervisor("boss", ScriptedModel(script), members, strategy="plan_and_execute").run("job")
    assert set(result.costs["model"]) == {"scripted", "a"}


def test_magentic_replans_after_a_stall():
    stalled = GO_A | {"progressing": False}
    with ScriptedModel([PLAN, stalled, stalled, PLAN, {"done": True, "progressing": True}, "answer"]) as model:
        Supervisor("boss", model, team(), strategy="magentic").run("job")
    assert "has stalled" in str(model.requests[3])


def test_work_passed_back_and_forth_trips_a_limit_that_shows_the_chain():
    choices = itertools.cycle([GO_A, GO_B])
    with pytest.raises(RunFailed, match=r"max_turns=3 unfinished: boss -> a -> b -> a"):
        Supervisor("boss", ScriptedModel(lambda _: next(choices)), team(), strategy="dynamic", max_turns=3).run("job")


def test_bad_supervisors_are_refused():
    with pytest.raises(InvalidGraph) as caught:
        Supervisor("boss", ScriptedModel([]), team(), strategy="dinamic", handoffs={"a": ["c"]}).run("job")
    assert "Did you mean 'dynamic'" in str(caught.value) and "names 'c'" in str(caught.value)


def test_one_specialist_finishes_and_the_next_pauses():
    send, sent = mailer(approval=True)
    crash, _ = failing(1, error=Crash)
    first = ScriptedModel(["found"], name="first")
    second = Agent("second", ScriptedModel([Call("send", to="x"), "mailed"], name="second"), tools=[send])
    model = ScriptedModel([to("first"), to("second"), Call("flaky"), "done"])
    lead = Agent("lead", model, delegates=[Agent("first", first), second], tools=[tool(crash, read_only=True)])
    (pending,) = lead.run("go", run_id="r").pending
    with pytest.raises(Crash):
        lead.resume("r", answers={pending.id: True})
    assert lead.resume("r").output == "done"
    assert results(model.requests[-1]) == ["found", "mailed", "ok"] and len(first.requests) == len(sent) == 1
