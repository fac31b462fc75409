import asyncio
import threading

import pytest
from helpers import echo, last, mailer, wait_for

from crewgraph import Agent, Context, Crew, Failure, Loop, Runs, Task, Verdict, batch, node
from crewgraph.errors import RunFailed, RunLocked, RunUnfinished
from crewgraph.testing import Call, ScriptedModel, check_crashes


def test_each_keeps_order_retries_per_item_and_collects_failures():
    tries = []

    async def invert(item: int):
        tries.append(item)
        await asyncio.sleep(0.01 / (item + 1))
        return 4 // item

    crew = Crew("c", [Task("t", invert, each="numbers", retries=1, on_error="collect")])
    one, zero, two = crew.run({"numbers": [1, 0, 2]}).output
    assert (one, two) == (4, 2) and sorted(tries) == [0, 0, 1, 2]
    assert isinstance(zero, Failure) and (zero.path, zero.error) == ("t/item:1", "ZeroDivisionError")
    assert crew.run({"numbers": []}).output == []


def test_keys_let_an_edited_list_resume():
    ran = []

    def work(item):
        ran.append(item["id"])
        return 1 / item["n"]

    crew = Crew("c", [Task("t", work, each="rows", key="id")], mode="sequential")
    with pytest.raises(RunFailed):
        crew.run({"rows": [{"id": "a/b", "n": 1}, {"id": "bad", "n": 0}]}, run_id="r")
    assert crew.run({"rows": [{"id": "new", "n": 2}, {"id": "a/b", "n": 1}]}, run_id="r").output == [0.5, 1]
    assert ran == ["a/b", "bad", "new"]
    with pytest.raises(RunFailed, match="two items with the key 'x'"):
        crew.run({"rows": [{"id": "x", "n": 1}] * 2})


async def test_each_over_a_crew_has_no_barrier():
    second_step = asyncio.Event()

    async def first(item):
        if item == "slow":
            await asyncio.wait_for(second_step.wait(), 5)
        return item

    async def second(first):
        second_step.set()
        return first.upper()

    inner = Crew("inner", [Task("first", first), Task("second", second)])
    result = await Crew("c", [Task("t", inner, each="items")]).arun({"items": ["slow", "fast"]})
    assert result.output == ["SLOW", "FAST"]


def test_when_filters_items_and_skips_tasks():
    crew = Crew(
        "c",
        [
            Task("odd", lambda item: item * 10, each="numbers", when=lambda item: item % 2),
            Task("alarm", lambda odd: "many", when=lambda odd: len(odd) > 2),
            Task("page", lambda alarm: 1 / 0),
            Task("note", Agent("a", ScriptedModel(echo)), "{odd} [{page?}]"),
        ],
    )
    assert crew.run({"numbers": [1, 2, 3]}).output == "[10, 30] []"


def test_a_loop_passes_feedback_and_resumes():
    def make():
        critic = Agent("critic", ScriptedModel([Verdict(False, "shorter"), Verdict(True)], name="critic"))
        return Loop(Agent("writer", ScriptedModel(["long draft", "short"])), until=critic, max_rounds=3)

    loop = make()
    assert loop.run("Write.").output == "short"
    assert "long draft" in last(loop.body.model) and "shorter" in last(loop.body.model)
    assert check_crashes(make, "Write.") >= 4


def test_a_loop_fails_when_it_runs_out_or_stalls():
    with pytest.raises(RunFailed, match="max_rounds=2"):
        Loop(lambda round: round, until=lambda output: output == 3, max_rounds=2).run(run_id="r")
    assert Loop(lambda round: round, until=lambda output: output == 3, max_rounds=5).resume("r").output == 3
    with pytest.raises(RunFailed, match="rounds 1 to 3 gave the same output"):
        Loop(lambda: "same", until=lambda output: False, max_rounds=50).run()


def test_a_pipeline():
    pipeline = (lambda text: text.strip()) | Agent("a", ScriptedModel(echo)) | (lambda text: text.upper())
    assert pipeline.run("  hi ").output == "HI"
    assert Crew("c", [Task("text", lambda: " x "), Task("t", pipeline)]).run().output == "X"


@pytest.mark.parametrize(
    ("context", "seen", "unseen"),
    [
        ("outputs", ["FOUND"], ["sent to"]),
        (2, ["sent to"], ["Research"]),
        ("all", ["Research", "sent to"], []),
        ("summary", ["GIST"], ["sent to"]),
    ],
)
def test_a_task_chooses_its_upstream_context(context, seen, unseen):
    first = Agent("first", ScriptedModel([Call("send", to="x"), "FOUND"]), tools=[mailer()[0]])
    second = Agent("second", ScriptedModel(lambda said: "GIST" if len(said) > 1 else echo(said)))
    tasks = [Task("a", first, "Research"), Task("b", second, "Write", needs=["a"], context=context)]
    output = Crew("c", tasks).run().output
    assert all(text in output for text in seen) and not any(text in output for text in unseen)


def test_a_batch_keeps_order_isolates_failures_and_resumes():
    ran = []

    def divide(a, b):
        ran.append(b)
        return a / b

    inputs = [{"a": 1, "b": b} for b in (1, 0, 2)]
    for _ in range(2):
        one, zero, half = batch(divide).run(inputs, run_id="r").output
        assert (one, bool(zero), half) == (1, False, 0.5) and len(ran) == 3


def test_cancel_from_another_thread_leaves_a_resumable_run():
    waits, outcome = [60], []

    async def slow(quick):
        await asyncio.sleep(waits.pop() if waits else 0)
        return quick + 1

    crew = Crew("c", [Task("quick", lambda: 1), Task("slow", slow)])
    thread = threading.Thread(target=lambda: outcome.append(crew.run(run_id="r")))
    thread.start()
    wait_for(lambda: not waits)
    with pytest.raises(RunLocked):
        crew.resume("r")
    Runs().cancel("r")
    thread.join()
    assert outcome[0].status == "cancelled" and outcome[0]["quick"] == 1
    with pytest.raises(RunUnfinished):
        assert outcome[0].output
    assert crew.resume("r").output == 2


def test_calls_of_the_same_node_with_the_same_input_are_separate_steps():
    numbers = iter(range(9))

    async def main(ctx: Context):
        return [await ctx.call(lambda: next(numbers)) for _ in range(3)]

    assert node(main).run().output == [0, 1, 2]
