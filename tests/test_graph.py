import asyncio
import contextvars
import threading
import time

import pytest
from helpers import echo, failing, mailer
from hypothesis import given
from hypothesis import strategies as st

from crewgraph import Agent, Context, Crew, Failure, Task, node
from crewgraph.engine.templates import fill, literal
from crewgraph.errors import InvalidGraph, RunFailed, RunUnfinished, UsageError
from crewgraph.testing import Call, ScriptedModel

parrot = Agent("parrot", ScriptedModel(echo))


def test_edges_come_from_prompts_parameters_and_needs():
    crew = Crew(
        "c",
        [
            Task("all", lambda text, **more: [text, more], needs={"text": "loud", "n": "size"}),
            Task("loud", lambda facts: facts.upper()),
            Task("size", lambda facts: len(facts)),
            Task("facts", parrot, "about {topic}"),
            Task("labelled", parrot, "Go on.", needs=["size"]),
        ],
    )
    result = crew.run({"topic": "tea"})
    assert result.output == {"all": ["ABOUT TEA", {"n": 9}], "labelled": "Go on.\n\n<size>\n9\n</size>"}
    assert result["facts"] == "about tea"
    with pytest.raises(KeyError, match="Did you mean 'facts'"):
        result["fact"]


def test_an_input_that_is_not_a_dict():
    assert node(lambda n: n + 1).run(1).output == 2
    assert Crew("c", [Task("a", parrot, "on {topic}")]).run("tea").output == "on tea"
    assert Crew("c", [Task("a", parrot), Task("b", parrot, needs=["a"])]).run("hi").output == "<a>\nhi\n</a>"


def test_every_fault_is_reported_at_once_before_any_spend():
    model = ScriptedModel([])
    agent = Agent("a", model)
    tasks = [
        Task("facts", agent, "{risks}"),
        Task("risks", agent, "{facts}"),
        Task("report", agent, "{risk}", retries=-1),
        Task("twin", agent, "x"),
        Task("twin", agent, "x"),
        Task("inner", Crew("in", [Task("self", lambda self: 1)])),
    ]
    with pytest.raises(InvalidGraph) as caught:
        Crew("brief", tasks, output="reprot", mode="paralel").run()
    message = str(caught.value)
    assert "crew 'brief' has 7 problems" in message
    assert "task 'report' uses {risk}, which is neither a task nor an input. Did you mean {risks}?" in message
    assert "cycle: facts -> risks -> facts" in message
    assert "in crew 'in': cycle: self -> self" in message
    assert "Did you mean 'report'?" in message and "Did you mean 'parallel'?" in message
    assert not model.requests


def test_wrong_arguments_name_the_right_ones():
    with pytest.raises(UsageError, match="Wrap it"):
        Crew("c", [parrot])
    with pytest.raises(UsageError, match="not a node"):
        Task("t", "a prompt")
    with pytest.raises(UsageError, match="delegates="):
        Agent("a", tools=[parrot])
    with pytest.raises(TypeError, match="Did you mean 'run_id'"):
        parrot.run("x", runid="a")
    with pytest.raises(AttributeError, match="cannot be changed"):
        parrot.name = "other"


def test_braces_stay_as_typed_and_inserted_text_is_not_scanned():
    prompt = 'Like {"a": {"b": 1}} and {} {{x}} {1} { x }: {doc.title} {doc.tags.1} {doc}'
    crew = Crew("c", [Task("doc", lambda: {"title": "{secret}", "tags": ["a", "b"]}), Task("say", parrot, prompt)])
    assert crew.run({"secret": "no"}).output == (
        'Like {"a": {"b": 1}} and {} {x} {1} { x }: {secret} b {"title": "{secret}", "tags": ["a", "b"]}'
    )
    with pytest.raises(RunFailed, match="has the fields a"):
        Crew("c", [Task("say", parrot, "{doc.__class__}")]).run({"doc": {"a": 1}})


@given(st.text(alphabet="{}ab.? "))
def test_any_text_can_be_a_literal_template(text):
    assert fill(literal(text), {}, []) == text


@given(st.lists(st.sets(st.integers(0, 11)), min_size=1, max_size=12), st.sampled_from([None, 1, 2, 3]), st.randoms())
def test_each_task_runs_once_after_its_needs_within_the_concurrency(rows, limit, random):
    needs = {f"t{at}": [f"t{n}" for n in row if n < at] for at, row in enumerate(rows)}
    done, active = [], set()

    async def work(ctx: Context):
        assert set(needs[ctx.path]) <= set(done)
        active.add(ctx.path)
        for _ in range(random.randrange(4)):
            await asyncio.sleep(0)
        assert len(active) <= (limit or 99)
        active.remove(ctx.path)
        done.append(ctx.path)

    tasks = [Task(name, work, needs=before) for name, before in needs.items()]
    random.shuffle(tasks)
    Crew("c", tasks, concurrency=limit).run(store=":memory:")
    assert sorted(done) == sorted(needs)


async def test_there_are_no_layer_barriers():
    reached = asyncio.Event()

    async def slow():
        await asyncio.wait_for(reached.wait(), 10)
        return 1

    async def third(second):
        reached.set()
        return second

    tasks = [Task("slow", slow), Task("first", lambda: 2), Task("second", lambda first: first), Task("third", third)]
    assert (await Crew("c", [*tasks, Task("join", lambda slow, third: slow + third)]).arun()).output == 3


def test_order_of_starts():
    def order(**options):
        seen = []

        async def work(ctx: Context):
            seen.append(ctx.path)

        tasks = [Task("a", work), Task("b", work), Task("long", work), Task("tail", work, needs=["long"])]
        Crew("c", tasks, **options).run()
        return seen

    assert order(mode="sequential") == ["a", "b", "long", "tail"]
    assert order(concurrency=2)[:2] == ["long", "a"]


def test_nested_crews_do_not_deadlock():
    crew = Crew("c0", [Task("t", lambda n: n + 1)], concurrency=1)
    for depth in range(1, 6):
        crew = Crew(f"c{depth}", [Task("inner", crew), Task("t", lambda inner: inner + 1)], concurrency=1)
    assert crew.run({"n": 0}).output == 6


def test_blocking_functions_run_together_with_the_callers_context():
    user, barrier = contextvars.ContextVar("user"), threading.Barrier(40, timeout=10)
    user.set("ada")
    crew = Crew("c", [Task(f"t{n}", lambda: barrier.wait() * 0 or user.get()) for n in range(40)])
    assert set(crew.run().output.values()) == {"ada"}


def test_a_join_after_either_or_runs_once():
    crew = Crew(
        "c",
        [
            Task("big", lambda: "big", when=lambda n: n > 5),
            Task("small", lambda: "small", when=lambda n: n <= 5),
            Task("after_big", lambda big: big),
            Task("join", lambda big=None, small=None: big or small),
            Task("say", parrot, "[{big?}|{small?}]"),
        ],
    )
    assert crew.run({"n": 1}).output == {"after_big": None, "join": "small", "say": "[|small]"}


@pytest.mark.parametrize("how", ["raise", "cancel"])
async def test_one_succeeds_one_raises_one_cancels_itself(how):
    async def good():
        await asyncio.sleep(0.05)
        return "saved"

    async def bad():
        raise ValueError("bad")

    async def quitter():
        if how == "raise":
            raise asyncio.CancelledError
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    before = asyncio.all_tasks()
    with pytest.raises(RunFailed) as caught:
        await Crew("c", [Task("good", good), Task("bad", bad), Task("quitter", quitter)]).arun()
    assert caught.value.result["good"] == "saved"
    assert asyncio.all_tasks() == before
    with pytest.raises(RunUnfinished):
        caught.value.result.output  # noqa: B018
    with pytest.raises(RunFailed, match="cancelled itself"):
        await Crew("c", [Task("quitter", quitter)]).arun()


def test_retries_and_on_error():
    flaky, calls = failing(2)
    assert Crew("c", [Task("t", flaky, retries=2)]).run().output == "ok"
    assert len(calls) == 3

    tasks = [
        Task("skipped", failing(9)[0], on_error="skip"),
        Task("dependent", lambda skipped: "ran"),
        Task("collected", failing(9)[0], on_error="collect"),
    ]
    failure = Failure("collected", "RuntimeError", "RuntimeError: boom")
    assert Crew("c", tasks).run().output == {"dependent": None, "collected": failure}


def test_a_failure_names_the_task_and_keeps_its_cause():
    with pytest.raises(RunFailed, match="failed at outer/t: ZeroDivisionError") as caught:
        Crew("c", [Task("outer", Crew("d", [Task("t", lambda: 1 / 0)]))]).run()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_retry_never_runs_beside_a_timed_out_thread(caplog):
    log = []

    def slow_once():
        log.append("start")
        time.sleep(0.5 if len(log) == 1 else 0)
        log.append("end")

    assert Crew("c", [Task("t", slow_once, timeout=0.2, retries=1)]).run().status == "completed"
    assert log == ["start", "end", "start", "end"]
    assert "cannot be stopped" in caplog.text


@pytest.mark.parametrize("trouble", ["error", "timeout"])
def test_retrying_a_task_does_not_send_its_email_again(trouble):
    send, sent = mailer()
    tries = []

    async def script(messages):
        if messages[-1]["role"] == "user":
            return Call("send", to="a")
        tries.append(1)
        if len(tries) == 1:
            await asyncio.sleep(5 if trouble == "timeout" else 0)
            return RuntimeError("hiccup")
        return "done"

    agent = Agent("a", ScriptedModel(script), tools=[send])
    assert Crew("c", [Task("t", agent, "go", retries=1, timeout=0.5)]).run().output == "done"
    assert sent == ["a"]


def test_sys_exit_in_a_task_is_a_failure():
    with pytest.raises(RunFailed, match=r"sys\.exit"):
        node(lambda: __import__("sys").exit(3)).run()


def test_endless_recursion_is_refused():
    async def down(ctx: Context, n):
        return await ctx.call(down, n + 1)

    with pytest.raises(RunFailed, match="nested over 100 deep"):
        node(down).run(0)


def test_a_list_past_the_size_limit_is_refused_before_any_item_runs():
    ran = []
    crew = Crew("c", [Task("items", lambda: [0] * 1_000_001), Task("all", lambda item: ran.append(item), each="items")])
    with pytest.raises(RunFailed, match="the limit is 1,000,000"):
        crew.run()
    assert not ran


def test_a_crew_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr("crewgraph.crews.wiring.MAX_JOBS", 2)
    with pytest.raises(InvalidGraph, match="it has 3 tasks, and the limit is 2"):
        Crew("c", [Task(name, lambda: 1) for name in "abc"]).run()
