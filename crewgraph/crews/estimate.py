"""A guess at what a run will cost, from its definition alone. Only a budget is a cap."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from crewgraph.checkpoints.encoding import dumps
from crewgraph.crews.crew import Crew
from crewgraph.crews.manager import Managed
from crewgraph.crews.supervisor import Supervisor
from crewgraph.engine.node import Node
from crewgraph.engine.usage import Usage
from crewgraph.engine.values import Input, as_input
from crewgraph.models.quotes import BYTES_PER_TOKEN
from crewgraph.nodes.agent import Agent
from crewgraph.nodes.loop import Loop

TOOL_TURNS = 2
"""The turns of tool calls assumed for an agent that has tools."""


@dataclass
class Estimate:
    usage: Usage = field(default_factory=Usage)
    assumptions: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"usage": self.usage.to_dict(), "assumptions": self.assumptions}

    def __str__(self) -> str:
        return "\n  ".join([f"About {self.usage}, assuming:", *self.assumptions])


def estimate(
    node: Node, input: Any = None, *, model: str | None = None, answer_tokens: int = 500, items: int = 10
) -> Estimate:
    """Nothing is run. `answer_tokens` is the assumed length of each answer, and of each function's result.
    `items` is that of a list that only a task will produce.
    """
    node.validate(input)
    walker = _Walker(model or os.environ.get("CREWGRAPH_MODEL"), answer_tokens, items)
    given = as_input(input)
    walker.visit(node, sum(map(_tokens, given.values())) if isinstance(given, dict) else _tokens(given), 1, given)
    return Estimate(walker.usage, [f"answers and results of {answer_tokens} tokens", *dict.fromkeys(walker.assumed)])


def _tokens(value: Any) -> int:
    return len(value.data) // BYTES_PER_TOKEN


class _Walker:
    def __init__(self, model: str | None, answer: int, items: int) -> None:
        self.model, self.answer, self.items = model, answer, items
        self.usage, self.assumed = Usage(estimated=True), list[str]()

    def visit(self, node: Node, tokens: int, times: int, given: Input | None = None) -> None:
        if isinstance(node, Agent):
            self._agent(node, tokens, times)
        elif isinstance(node, Crew):
            self._crew(node, tokens, times, node.bind(given or {}))
        elif isinstance(node, Loop):
            self.assumed.append(f"all {node.max_rounds} rounds of {node}")
            for member in node.members():
                self.visit(member, tokens + self.answer, times * node.max_rounds)
        elif isinstance(node, Supervisor | Managed):
            lead, *team = node.members()
            team = team if isinstance(node, Supervisor) else team[:1]
            self.assumed.append(f"one piece of work by each member under {lead.name}, and a decision for each")
            self.visit(lead, tokens + self.answer * len(team), times * (len(team) + 1))
            for member in team:
                self.visit(member, tokens + self.answer, times)
        else:
            if getattr(getattr(node, "signature", None), "context", None):
                self.assumed.append(f"no model calls by {node}")
            for member in node.members():
                self.visit(member, tokens, times)

    def _agent(self, agent: Agent, tokens: int, times: int) -> None:
        model = agent.model_in(self.model)
        fixed = len(dumps([agent.system, [each.spec for each in agent.offered]])) // BYTES_PER_TOKEN
        if (model.max_output_tokens or self.answer) < self.answer:
            self.assumed.append(f"but {model.max_output_tokens} from model {model.name!r}, which is its limit")
        if agent.offered:
            self.assumed.append(
                f"{TOOL_TURNS} turns of tool calls by an agent with tools, and one task for each delegate"
            )
        for turn in range(1 + TOOL_TURNS * bool(agent.offered)):
            call = Usage(
                1, fixed + tokens + turn * self.answer, min(self.answer, model.max_output_tokens or self.answer)
            )
            usd = None if model.price is None else model.price.of(call) * times
            self.usage += Usage(times, call.input_tokens * times, call.output_tokens * times, usd)
        for member in agent.roster.members:
            self.visit(member, self.answer, times)

    def _crew(self, crew: Crew, tokens: int, times: int, inputs: dict[str, Any]) -> None:
        counts: dict[str, int] = {}
        for name in (crew.wiring.graph.names[at] for at in crew.wiring.graph.order):
            task = crew.wiring.tasks[name]
            size, count = len(task.prompt or "") // BYTES_PER_TOKEN + tokens * (name in crew.wiring.open), 1
            for edge in crew.wiring.edges[name]:
                known = inputs.get(edge.source)
                if edge.role == "each":
                    items = known.plain if known is not None and isinstance(known.plain, list) else None
                    count = counts[name] = len(items) if items is not None else counts.get(edge.source, self.items)
                    size += _tokens(known) // max(1, count) if items is not None else self.answer
                    if items is None and edge.source not in counts:
                        self.assumed.append(f"{self.items} items in {edge.source}")
                elif edge.role != "when" and not (task.each and edge.source == "item"):
                    size += _tokens(known) if known is not None else self.answer * counts.get(edge.source, 1)
            self.visit(crew.workers[name], size, times * count, inputs)
