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
from crewgraph.policy.rules import Rule, touches

_NOTE = f"{CARRIED}lockdown"


class Lockdown(Middleware):
    """After a sensitive result, only local read-only tools may run below this, for the rest of the run and session.

    Args:
        sensitive: The tools whose results are sensitive, or rules such as `Read(payroll/**)`,
            or checks that find such results from any tool.
    """

    def __init__(self, *sensitive: str | Tool | Check) -> None:
        self._checks = [each for each in sensitive if isinstance(each, Check)]
        named = (each if isinstance(each, str) else each.name for each in sensitive if isinstance(each, str | Tool))
        self._rules = list(map(Rule, named))
        if not sensitive or not all(isinstance(each, str | Tool | Check) for each in sensitive):
            raise UsageError("Lockdown takes tools, their names or checks, as in Lockdown('read_payroll').")

    async def tool(self, ctx: Context, call: ToolCall, next: Next) -> Any:
        source, touched = ctx._scope.run.history.root.note(_NOTE), touches(call)
        if source and (not call.tool.read_only or call.tool.remote or touched.keys() & {"WebFetch", "WebSearch"}):
            raise ToolError(f"{call.name} was denied: {source} has given sensitive data, so only local reads may run.")

        async def inspect(result: Any) -> None:
            named = any(
                rule.covers(call.tool, family) and rule.matches(call.tool, family, str(subject), widely=True)
                for rule in self._rules
                for family, subject in touched.items()
            )
            if named or (self._checks and await problem_with(ctx, text_in(result), self._checks)):
                ctx._scope.lineage()[-1].note(_NOTE, call.name)

        try:
            result = await next(call)
        except ToolError as error:
            if ctx._scope.step.status is not None:  # it ran, and its error may hold what it found
                await inspect(str(error))
            raise
        await inspect(result)
        return result
