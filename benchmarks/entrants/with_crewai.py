"""CrewAI: a Flow with @persist for the graphs, and an agent that saves nothing for the rest."""

import work
from crewai import LLM, Agent
from crewai.flow import flow as flows
from crewai.flow.persistence import SQLiteFlowPersistence, persist
from crewai.tools import tool


async def measure(steps):
    def method(name, needs, where):
        async def run(self):
            await work.nap(*where) if where else work.tick()

        run.__name__ = run.__qualname__ = name
        return (flows.listen(flows.and_(*needs) if len(needs) > 1 else needs[0]) if needs else flows.start())(run)

    methods = {name: method(name, needs, where) for name, needs, where in steps}
    kind = type(flows.Flow)("Bench", (flows.Flow,), methods | {"__module__": __name__})
    flow = persist(SQLiteFlowPersistence("runs.db"))(kind)(suppress_flow_events=True, max_method_calls=10**6)
    with work.timed():
        await flow.kickoff_async()


def chain(size):
    work.sys.setrecursionlimit(100_000)
    return measure([(f"t{n}", [f"t{n - 1}"] if n else [], None) for n in range(size)])


def fan(size):
    middle = [(f"t{n}", ["first"], None) for n in range(size)]
    return measure([("first", [], None), *middle, ("last", [name for name, _, _ in middle], None)])


def skew(_):
    return measure([(f"c{c}l{n}", [f"c{c}l{n - 1}"] if n else [], (c, n)) for c in range(8) for n in range(8)])


def asker():
    @tool
    def lookup(key: str) -> str:
        """Look up a key."""
        return str(work.tick())

    llm = LLM(model="openai/gpt-4o-mini")

    async def ask():
        agent = Agent(role="agent", goal="answer", backstory="brief", llm=llm, tools=[lookup], cache=False)
        return (await agent.kickoff_async("go")).raw

    return ask


work.main(globals())
