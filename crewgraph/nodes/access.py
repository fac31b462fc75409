"""Lets a tool ask about places that its arguments do not name: a file that a search finds, or a redirect."""

from __future__ import annotations

from collections.abc import Callable

from crewgraph.engine.context import Context


def bar(ctx: Context, test: Callable[[str, str], bool]) -> None:
    """Called by middleware. `test` takes a family of rules, such as `Read`, and an absolute path or URL."""
    ctx._scope.hand_down(bars=(*ctx._scope.inherited.bars, test))


def is_barred(ctx: Context, family: str, subject: str) -> bool:
    return any(test(family, subject) for test in ctx._scope.inherited.bars)
