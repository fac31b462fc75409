"""LangGraph with its SQLite checkpointer. The loop uses DeltaChannel, its fastest way to keep a long history."""

import operator
from typing import Annotated, TypedDict

import work
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send


class Count(TypedDict):
    count: Annotated[int, operator.add]


async def step(state):
    return {"count": work.tick()}


async def measure(graph, state):
    async with AsyncSqliteSaver.from_conn_string("runs.db") as saver:
        compiled = graph.compile(checkpointer=saver)
        with work.timed():
            await compiled.ainvoke(state, {"configurable": {"thread_id": "1"}, "recursion_limit": 10**6})


def chain(size):
    graph = StateGraph(Count).add_sequence([(f"t{n}", step) for n in range(size)]).add_edge(START, "t0")
    return measure(graph, {"count": 0})


def fan(size):
    graph = StateGraph(Count).add_node("first", step).add_node("middle", step).add_node("last", step)
    graph.add_conditional_edges("first", lambda _: [Send("middle", {"count": 0}) for _ in range(size)])
    return measure(graph.add_edge(START, "first").add_edge("middle", "last"), {"count": 0})


def skew(_):
    def node(chain, layer):
        async def nap(state):
            await work.nap(chain, layer)

        return f"c{chain}l{layer}", nap

    graph = StateGraph(Count)
    for chain in range(8):
        graph.add_sequence([node(chain, layer) for layer in range(8)]).add_edge(START, f"c{chain}l0")
    return measure(graph, {"count": 0})


def loop(size):
    from langgraph.channels import DeltaChannel

    def extend(messages, writes):
        return [*messages, *(message for write in writes for message in write)]

    state = TypedDict("State", {"turns": Annotated[list, DeltaChannel(extend)]})  # noqa: UP013

    async def model(state):
        return {"turns": [{"number": len(state["turns"]) // 2}]}

    async def page(state):
        return {"turns": [{"content": work.page(state["turns"][-1]["number"])}]}

    graph = StateGraph(state).add_node(model).add_node(page).add_edge(START, "model").add_edge("page", "model")
    graph.add_conditional_edges("model", lambda state: END if state["turns"][-1]["number"] == size else "page")
    return measure(graph, {"turns": []})


def asker():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="mock"), [work.lookup])

    async def ask():
        return (await agent.ainvoke({"messages": [("user", "go")]}))["messages"][-1].content

    return ask


work.main(globals())
