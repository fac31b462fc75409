import asyncio
import itertools
import time

import pytest
from helpers import Crash, echo, failing, last, mailer

from crewgraph import Agent, Context, Crew, Runs, Task, node, tool
from crewgraph.errors import InvalidAnswer, RunChanged, RunFailed, RunNotFound, ToolError, UsageError
from crewgraph.testing import Call, ScriptedModel, check_crashes


def test_step_three_of_five_raises_once():
    ran = []

    def step(ctx: Context):
        ran.append(ctx.path)
        if ran == ["1", "2", "3"]:
            raise RuntimeError
        return ctx.path

    crew = Crew("c", [Task(str(n), step, needs=[str(n - 1)] * (n > 1)) for n in range(1, 6)])
    with pytest.raises(RunFailed):
        crew.run(run_id="r")
    assert crew.resume("r").output == crew.resume("r").output == "5"
    assert "".join(ran) == "123345"
    with pytest.raises(RunNotFound):
        crew.resume("other")


def test_parallel_calls_get_their_own_records_when_timing_is_reversed():
    delays, ran = [0.0, 0.02, 0.04], []

    async def leaf(n):
        ran.append(n)
        return n * 10

    async def branch(ctx, n):
        await asyncio.sleep(delays[n])
        return await ctx.call(leaf, n)

    async def main(ctx: Context):
        values = await asyncio.gather(*(branch(ctx, n) for n in range(3)))
        if delays[0] == 0:
            raise Crash
        return values

    with pytest.raises(Crash):
        node(main).run(run_id="r")
    delays.reverse()
    assert node(main).resume("r").output == [0, 10, 20]
    assert ran == [0, 1, 2]


def cut_off_mailer(**options):
    sent = []

    @tool(**options)
    def send(to: str, ctx: Context) -> str:
        sent.append(ctx.idempotency_key)
        if len(sent) == 1:
            raise Crash
        return "sent"

    return send, sent


@pytest.mark.parametrize(
    ("answer", "sends", "told"), [(True, 2, "sent"), (False, 1, "is unknown"), ({"result": "by hand"}, 1, "by hand")]
)
def test_a_cut_off_tool_waits_for_a_person(answer, sends, told):
    send, sent = cut_off_mailer()
    model = ScriptedModel([Call("send", to="a"), "done"])
    agent = Agent("a", model, tools=[send])
    with pytest.raises(Crash):
        agent.run("go", run_id="r")
    (pending,) = agent.resume("r").pending
    assert (pending.kind, pending.path, pending.tool) == ("unknown_outcome", "turn:0/tool:0", "send")
    assert pending.arguments == {"to": "a"} and agent.resume("r").pending == [pending]
    with pytest.raises(InvalidAnswer, match="takes True"):
        agent.resume("r", answers={pending.id: "yes"})
    assert agent.resume("r", answers={pending.id: answer}).output == "done"
    assert len(sent) == sends and len(set(sent)) == 1
    assert told in last(model) and len(model.requests) == 2


def test_an_answer_permits_one_more_run_only():
    @tool
    def send():
        raise Crash

    for _ in range(3):
        pending = Runs().get("r").history.waiting() if Runs().list() else []
        with pytest.raises(Crash):
            send.run(run_id="r", answers={p.id: True for p in pending})
        assert send.resume("r", answers={p.id: True for p in pending}).status == "paused"


@pytest.mark.parametrize("flag", ["read_only", "idempotent"])
def test_a_safe_tool_just_runs_again(flag):
    send, sent = cut_off_mailer(**{flag: True})
    with pytest.raises(Crash):
        send.run({"to": "a"}, run_id="r")
    assert send.resume("r").output == "sent" and len(sent) == 2


@pytest.mark.parametrize("where", ["tool", "task"])
def test_the_timeout_of_an_unsafe_tool_is_an_unknown_outcome(where):
    slow = tool(lambda: time.sleep(0.4), name="slow", timeout=0.1 if where == "tool" else None)
    task = Task("t", slow, retries=3, on_error="skip", timeout=0.1 if where == "task" else None)
    assert [pending.kind for pending in Crew("c", [task]).run().pending] == ["unknown_outcome"]


def test_a_tool_whose_result_cannot_be_stored_is_not_repeated():
    sent = []
    crew = Crew("c", [Task("t", tool(lambda: sent.append(1) or object(), name="send"))])
    with pytest.raises(RunFailed, match="send ran, but its result is a object"):
        crew.run(run_id="r")
    assert crew.resume("r").pending[0].kind == "unknown_outcome" and sent == [1]


def test_a_tool_error_is_replayed_if_handled_and_retried_if_not():
    flaky, calls = failing(1)
    crash, _ = failing(1, error=Crash)

    async def careful(ctx: Context):
        try:
            await ctx.call(tool(flaky))
        except ToolError as error:
            return crash() + str(error)

    with pytest.raises(Crash):
        node(careful).run(run_id="r")
    assert "boom" in node(careful).resume("r").output and len(calls) == 1

    flaky, calls = failing(1)

    async def careless(ctx: Context):
        return await ctx.call(tool(flaky))

    assert Crew("c", [Task("t", careless, retries=1), Task("u", tool(failing(1)[0]), retries=1)]).run().output == {
        "t": "ok",
        "u": "ok",
    }


@pytest.mark.parametrize("key", [None, "mail"])
def test_a_timestamp_in_the_input_does_not_repeat_a_side_effect(key):
    send, sent = mailer()
    crash, _ = failing(1, error=Crash)
    clock = itertools.count()

    async def main(ctx: Context):
        return [await ctx.call(send, f"at {next(clock)}", key=key and f"{key}{n}") for n in range(2)], crash()

    with pytest.raises(Crash):
        node(main).run(run_id="r")
    result = node(main).resume("r")
    if key is None:
        (pending,) = result.pending
        assert "key=" in pending.question
        result = node(main).resume("r", answers={pending.id: {"result": "kept"}})
    assert result.status == "completed" and sent == ["at 0", "at 1"]


def test_deps_are_given_again_and_never_stored(tmp_path):
    crash, _ = failing(1, error=Crash)
    work = node(lambda ctx: crash() + str(len(ctx.deps["token"])))
    with pytest.raises(Crash):
        work.run(run_id="r", deps={"token": "hunter2-secret"})
    assert work.resume("r", deps={"token": "abc"}).output == "ok3"
    assert b"hunter2" not in (tmp_path / ".crewgraph/runs.db").read_bytes()


def test_a_new_scripted_model_takes_up_where_the_run_is():
    send, _ = mailer()

    def make():
        script = [Call("send", to="a"), Call("send", to="b"), "first", "second"]
        agent = Agent("a", ScriptedModel(script), tools=[send])
        return Crew("c", [Task("one", agent, "go"), Task("two", agent, "{one}")])

    assert check_crashes(make) > 6
    assert check_crashes(make, power_cut=True) > 6


def editable(prompt="about {topic}", instructions="", fix=False):
    model = ScriptedModel(echo)
    tasks = [
        Task("intro", Agent("w", model), "intro"),
        Task("facts", Agent("r", model, instructions=instructions), prompt),
        Task("risks", Agent("w", model), "risks of {facts}"),
        Task("end", lambda risks, intro: risks if fix else 1 / 0),
    ]
    return Crew("c", tasks), model


@pytest.fixture
def _failed():
    with pytest.raises(RunFailed):
        editable()[0].run({"topic": "tea"}, run_id="r")


def test_fixing_a_function_and_resuming_just_works(_failed):
    crew, model = editable(fix=True)
    assert crew.resume("r").output == "risks of about tea" and not model.requests


@pytest.mark.parametrize(
    ("edit", "given", "reason"),
    [
        ({"prompt": "on {topic}"}, None, "prompt"),
        ({"instructions": "x"}, None, "definition"),
        ({}, {"topic": "ale"}, "input"),
    ],
)
def test_an_edit_is_refused_before_any_spend(_failed, edit, given, reason):
    crew, model = editable(**edit, fix=True)
    with pytest.raises(RunChanged, match=f"facts: .*{reason}"):
        crew.run(given, run_id="r")
    assert not model.requests and Runs().get("r").info.status == "failed"
    assert editable(fix=True)[0].resume("r").output == "risks of about tea"


def test_preview_rerun_and_keep(_failed):
    crew, model = editable("on {topic}", fix=True)
    outlook = {step.path: step.action for step in crew.preview("r")}
    assert outlook == {"intro": "keep", "facts": "rerun", "risks": "recheck", "end": "run"}
    assert crew.resume("r", on_change="keep").output == crew.resume("r").output == "risks of about tea"
    assert not model.requests
    crew, model = editable("re {topic}", fix=True)
    assert crew.resume("r", on_change="rerun").output == "risks of re tea"
    assert len(model.requests) == 2 and Runs().get("r").to_dict()["output"] == "risks of re tea"


def test_a_rerun_that_gives_the_same_result_keeps_what_follows(_failed):
    crew, model = editable(instructions="new", fix=True)
    crew.resume("r", on_change="rerun")
    assert len(model.requests) == 1


def test_another_node_cannot_take_a_run_by_accident(_failed):
    with pytest.raises(RunChanged, match="started by 'c'"):
        node(lambda topic: 1).run(run_id="r")


@pytest.mark.parametrize("way", ["rerun", "fork", "rename"])
def test_redoing_an_unsafe_call_asks_first(way):
    send, sent = mailer()

    def make(name="mail"):
        return Crew("c", [Task("to", lambda who: who), Task(name, send)])

    make().run({"who": "a"}, run_id="r")
    if way == "rerun":
        result = make().run({"who": "b"}, run_id="r", on_change="rerun")
    else:
        result = make("post").resume("r") if way == "rename" else make().resume(Runs().fork("r", "to"))
    (pending,) = result.pending
    assert "already ran" in pending.question and len(sent) == 1
    make("post" if way == "rename" else "mail").resume(result.run_id, answers={pending.id: True})
    assert len(sent) == 2


def test_a_fork_keeps_earlier_work_and_leaves_the_original_alone():
    editable(fix=True)[0].run({"topic": "tea"}, run_id="r")
    crew, model = editable("on {topic}", fix=True)
    result = crew.resume(Runs().fork("r", "facts", new_id="f"))
    assert (result.output, result.usage.calls, len(model.requests)) == ("risks of on tea", 2, 2)
    assert Runs().get("r").to_dict()["output"] == "risks of about tea"
    with pytest.raises(UsageError, match="Did you mean 'facts'"):
        Runs().fork("r", "fact")
    with pytest.raises(UsageError, match="already a run"):
        Runs().fork("r", "facts", new_id="f")


def test_a_fork_from_inside_a_nested_crew():
    ran = []

    def work(ctx: Context):
        ran.append(ctx.path)

    inner = Crew("in", [Task("a", work), Task("b", work, needs=["a"]), Task("c", work, needs=["b"])])
    crew = Crew("out", [Task("in", inner), Task("after", work, needs=["in"]), Task("aside", work)])
    crew.run(run_id="r")
    ran.clear()
    crew.resume(Runs().fork("r", "in/b"))
    assert ran == ["in/b", "in/c", "after"]


def test_prune_removes_only_old_completed_runs(_failed):
    node(lambda: 1).run(run_id="done")
    assert Runs().prune(60) == []
    assert Runs().prune(0) == ["done"]
    assert [info.run_id for info in Runs().list()] == ["r"]
