"""Typed decisions by a manager or supervisor. One that cannot be read is sent back for repair, never guessed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from crewgraph.engine.scope import Scope
from crewgraph.engine.typed import Codec
from crewgraph.engine.values import Live
from crewgraph.nodes.agent import Agent
from crewgraph.nodes.delegation import folded


def choice_of(names: Iterable[str]) -> Any:
    """The type of one of these names. Case and spaces are forgiven."""
    from pydantic import BeforeValidator

    exact = {folded(name): name for name in names}
    forgive = BeforeValidator(lambda name: exact.get(folded(name), name) if isinstance(name, str) else name)
    return Annotated[Literal[tuple(exact.values())], forgive]


def record(title: str, check: Any = None, **fields: Any) -> Codec:
    """The type of an object with these fields, each a type or a type and a default. `check` may raise ValueError."""
    from pydantic import AfterValidator, create_model

    model = create_model(title, **fields)
    return Codec(model if check is None else Annotated[model, AfterValidator(lambda value: check(value) or value)])


async def decide(decider: Agent, scope: Scope, key: str, question: str) -> Any:
    return (await decider.enter(scope.child(key), Live(question))).load()
