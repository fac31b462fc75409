"""selectools. Its graph saves to SQLite after each step, but saves a parallel group only as a whole."""

import work
from selectools import Agent, AgentConfig, AgentGraph, OpenAIProvider, tool
from selectools.orchestration.checkpoint import SQLiteCheckpointStore


async def step(state):
    work.tick()
    return state


async def chain(size):
    graph = AgentGraph(max_steps=size + 1, enable_loop_detection=False)
    for n in range(size):
        graph.add_node(f"t{n}", step, next_node=f"t{n + 1}" if n + 1 < size else graph.END)
    graph.set_entry("t0")
    store = SQLiteCheckpointStore("runs.db")
    with work.timed():
        await graph.arun("go", checkpoint_store=store)


def asker():
    provider, lookup = OpenAIProvider(), tool()(work.lookup)

    async def ask():  # an agent holds its conversation, so each run needs its own
        return (await Agent([lookup], provider, config=AgentConfig(model="mock")).arun("go")).content

    return ask


work.main(globals())
