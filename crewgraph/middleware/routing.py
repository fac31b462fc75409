"""Sends easy steps to a fast model, and the rest to the agent's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from crewgraph.engine.context import Context
from crewgraph.engine.middleware import Middleware, Next
from crewgraph.models import Model, Reply, Request
from crewgraph.models.messages import text_of
from crewgraph.models.model import as_model

_LONG = 4000
"""Characters of prompt past which the first step is worth the strong model."""


def looks_easy(request: Request) -> bool:
    """A short first prompt, or a step after tool calls that all worked. Not a correction, nor a step after an error."""
    for message in reversed(request.messages):
        if message["role"] == "assistant":
            return bool(request.messages[-1]["role"] == "tool")
        if message["role"] == "tool" and message["content"].startswith("Error: "):
            return False
    return len(text_of(request.messages[-1])) < _LONG


class Router(Middleware):
    """`easy` decides for each request. One that does not fit the fast model's context goes to the strong one."""

    def __init__(self, fast: Model | str, *, easy: Callable[[Request], bool] = looks_easy) -> None:
        self._fast, self._easy = as_model(fast), easy

    async def model(self, ctx: Context, request: Request, next: Next) -> Any:
        if not ctx.redone and self._easy(request):
            reply: Reply = await next(request.replace(model=self._fast))
            if reply.finish != "overflow":
                return reply
        return await next(request)
