import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crewgraph import Agent, Budget, Context, Crew, Loop, Price, Task, node, tool
from crewgraph.testing import Call, ScriptedModel, check_crashes

leaves = st.sampled_from(["function", "tool", "gated", "question", "agent"])
shapes = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(["loop", "each", "delegate", "call"]), inner),
        st.tuples(st.just("crew"), st.lists(st.tuples(inner, st.sets(st.integers(0, 2))), min_size=2, max_size=3)),
    ),
    max_leaves=4,
)


def build(shape, names):
    """A node that takes any input."""
    name = f"n{next(names)}"
    kind, inner = (shape, None) if isinstance(shape, str) else shape

    async def echo(**inputs):
        return [name, inputs]

    async def ask(ctx: Context, **inputs):
        return await ctx.ask(name)

    def agent(call, **options):
        model = ScriptedModel(lambda said: said[-1]["content"][:80] if said[1:] else call, price=Price(1, 1))
        return Agent(name, model, **options)

    def prompted(worker):
        async def call(ctx: Context, **inputs):
            return await ctx.call(worker, {"x": name})

        return node(call, name=name)

    if kind in ("function", "question"):
        return node(echo if kind == "function" else ask, name=name)
    if kind in ("tool", "gated"):
        return tool(echo, name=name, approval=kind == "gated")
    if kind == "agent":
        return prompted(agent([Call("echo", x=1), Call("echo", x=2)], tools=[echo]))
    if kind == "crew":
        tasks = [
            Task(f"t{at}", build(part, names), needs=[f"t{need}" for need in sorted(needs) if need < at])
            for at, (part, needs) in enumerate(inner)
        ]
        return prompted(Crew(name, tasks))
    worker = build(inner, names)
    if kind == "loop":
        return prompted(Loop(worker, until=lambda round: round == 2, max_rounds=2))
    if kind == "each":
        return prompted(Crew(name, [Task("list", lambda: [1, 2]), Task("all", worker, each="list")]))
    if kind == "delegate":
        return prompted(agent(Call("delegate", agent=worker.name, task="go"), delegates=[worker]))
    return prompted(worker)


def answer(pending):
    if pending.kind == "budget":
        return Budget(calls=pending.budget["calls"] * 2)
    return "yes" if pending.kind == "question" else True


@settings(max_examples=settings().max_examples * 2 // 3)
@given(shapes, st.booleans(), st.sampled_from([None, Budget(calls=2)]))
def test_random_graphs_survive_a_crash_at_every_write(shape, power_cut, budget):
    def make():
        return Crew("top", [Task("all", build(shape, itertools.count()))], budget=budget)

    assert check_crashes(make, answer=answer, power_cut=power_cut) > 0


def test_the_kit_finds_a_crew_that_does_not_come_to_the_same_end():
    counter = itertools.count()
    with pytest.raises(AssertionError, match="after a crash"):
        check_crashes(node(lambda: next(counter)))
