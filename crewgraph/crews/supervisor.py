"""A model that leads a team through a task, by one of four strategies."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from crewgraph.crews.strategies import STRATEGIES, Meeting
from crewgraph.engine.context import as_node
from crewgraph.engine.middleware import Middleware
from crewgraph.engine.node import Node, checked_name, checked_options
from crewgraph.engine.scope import Scope
from crewgraph.engine.usage import Budget
from crewgraph.engine.values import Input, Value
from crewgraph.errors import suggest
from crewgraph.models.model import Model
from crewgraph.nodes.agent import Agent
from crewgraph.nodes.delegation import Delegation, Roster


class Supervisor(Node):
    """Leads `team` until the task is done, then gives the answer.

    Args:
        model: The supervisor's own, which may be stronger than the team's.
        strategy: `plan_and_execute` writes a graph of steps and runs it. `round_robin` lets each member speak in
            turn. `dynamic` chooses who works next. `magentic` also keeps ledgers, and replans after a stall.
        handoffs: For a member, the only members whose work may follow its own. Under the supervisor's own name,
            the only ones who may start.
        max_turns: The most pieces of work that members may be given. Running out is a failure.
        max_replans: How often a failed or stalled plan may be written again.
    """

    kind = "supervisor"
    takes_any = takes_prompt = True

    def __init__(
        self,
        name: str,
        model: Model | str | None,
        team: Iterable[Any],
        *,
        strategy: Literal["plan_and_execute", "round_robin", "dynamic", "magentic"],
        instructions: str = "",
        description: str = "",
        handoffs: Mapping[str, Sequence[str]] | None = None,
        max_turns: int = 20,
        max_replans: int = 2,
        output: Any = None,
        budget: Budget | None = None,
        middleware: Sequence[Middleware] = (),
    ) -> None:
        self.name, self.description, self.strategy = checked_name(name, "a Supervisor"), description, strategy
        self.lead = Agent(name, model, instructions=instructions, output=output)
        self.roster = Roster(name, tuple(map(as_node, team)), Delegation())
        self.handoffs = {giver: tuple(takers) for giver, takers in (handoffs or {}).items()}
        self.max_turns, self.max_replans = max_turns, max_replans
        self.budget, self.middleware = budget, checked_options(budget, middleware)

    @functools.cached_property
    def team(self) -> dict[str, Node]:
        return {member.name: member for member in self.roster.members}

    def may_follow(self, giver: str | None) -> Sequence[str]:
        return self.handoffs.get(giver or self.name, tuple(self.team))

    async def execute(self, scope: Scope, given: Input) -> Value:
        return await STRATEGIES[self.strategy](Meeting(self, scope, self.lead.prompt(given)[0]))

    def returning(self, codec: Any) -> Node:
        return self.variant(lead=self.lead.returning(codec))

    def members(self) -> Iterable[Node]:
        return (self.lead, *self.roster.members)

    def traits(self) -> Any:
        return [self.strategy, self.handoffs]

    def faults(self) -> Iterator[str]:
        yield from self.roster.faults()
        if not self.team:
            yield f"{self} has an empty team."
        if self.strategy not in STRATEGIES:
            hint = suggest(str(self.strategy), STRATEGIES)
            yield f"strategy={self.strategy!r} is not one of {', '.join(STRATEGIES)}.{hint}"
        for option, least in (("max_turns", 1), ("max_replans", 0)):
            if not isinstance(limit := getattr(self, option), int) or limit < least:
                yield f"{option}={limit!r} must be a whole number, {least} or more."
        for giver, takers in self.handoffs.items():
            for name in (giver, *takers) if giver != self.name else takers:
                if name not in self.team:
                    yield f"handoffs names {name!r}, who is not in the team.{suggest(name, self.team)}"
        if not self.may_follow(None) and self.team:
            yield "handoffs lets nobody start."
        if self.strategy == "round_robin":
            names = list(self.team)
            for giver, taker in zip([self.name, *names], [*names, *names[:1]], strict=False):
                if taker not in self.may_follow(giver):
                    yield f"round_robin has {taker!r} follow {giver!r}, which handoffs forbids."
