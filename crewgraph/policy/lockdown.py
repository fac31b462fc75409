"""Once sensitive data has been read, nothing may carry it out."""

from __future__ import annotations

from typing import Any

from crewgraph.engine.context import Context
from crewgraph.engine.middleware import Middleware, Next
from crewgraph.engine.sessions import CARRIED
from crewgraph.errors import ToolError, UsageError
from crewgraph.nodes.tool import Tool, ToolCall
from crewgraph.policy.checks import Check
from crewgraph.policy.guard import problem_with, text_in
from crewgraph.policy.rules import touches

_NOTE = f"{CARRIED}lockdown"


class Lockdown(Middleware):
    """After a sensitive result, the rest of the run and of its session may use only read-only tools, and not the web.

    Args:
        sensitive: The tools whose results are sensitive, or checks that find such results from any tool.
    """

    def __init__(self, *sensitive: str | Tool | Check) -> None:
        self._checks = [each for each in sensitive if isinstance(each, Check)]
        self._names = {
            each if isinstance(each, str) else each.name for each in sensitive if isinstance(each, str | Tool)
        }
        if not sensitive or not all(isinstance(each, str | Tool | Check) for each in sensitive):
            raise UsageError("Lockdown takes tools, their names or checks, as in Lockdown('read_payroll').")

    async def tool(self, ctx: Context, call: ToolCall, next: Next) -> Any:
        source = ctx._scope.run.history.root.note(_NOTE)
        if source and (not call.tool.read_only or touches(call).keys() & {"WebFetch", "WebSearch"}):
            raise ToolError(f"{call.name} was denied: {source} has given sensitive data, so only local reads may run.")
        result = await next(call)
        if call.name in self._names or (self._checks and await problem_with(ctx, text_in(result), self._checks)):
            ctx._scope.lineage()[-1].note(_NOTE, call.name)
        return result
