"""Whether a tool call may go ahead: approvals, calls in doubt, and calls that would repeat a side effect."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from crewgraph.checkpoints.encoding import dumps, loads
from crewgraph.engine.answers import reason_in
from crewgraph.engine.history import RAN
from crewgraph.engine.run import Pause
from crewgraph.engine.scope import Scope
from crewgraph.engine.typed import digest
from crewgraph.engine.values import Value
from crewgraph.errors import InvalidValue, ToolError

if TYPE_CHECKING:
    from crewgraph.nodes.tool import Tool, ToolCall

DENIED = "a person denied this call. That is final: do not make it again."
_CHOICES = "Answer true to run it again, false to go on without knowing, or give its result."


class Consent:
    """`arguments` are the ones to use. A person's edits are put in before middleware, which so checks them too."""

    def __init__(self, scope: Scope, tool: Tool, arguments: dict[str, Any]) -> None:
        self._scope, self._tool = scope, tool
        self.arguments = self._asked = scope.step.note("asked", arguments) if scope.pinned else arguments
        self._answer = self._answer_to(self._id()) if scope.run.history.answers else None
        if isinstance(self._answer, dict):
            self.arguments = self._asked | self._answer
            try:
                tool.signature.check(self.arguments)
            except InvalidValue as error:
                raise self._ask(self._asked, "", rejecting=str(error)) from None
            scope.note("edited", self._answer)

    async def obtain(self, at: Scope, call: ToolCall, arguments: dict[str, Any]) -> Value | None:
        """Return if the call may be made, or return the result that a person gave in its place."""
        tool, step = self._tool, at.step
        if self._answer is False or isinstance(self._answer, str):
            said = f" (they said: {reason_in(self._answer)})" * bool(self._answer)
            raise ToolError(f"{tool.name} was not run{said}: {DENIED}")
        if self._answer is None and step.status != "running":
            if tool.unsafe and any(tool.name in scope.step.effects for scope in at.lineage()):
                raise self._ask(call.arguments, " It already ran here before, in work that is being done again.")
            try:
                wanted = tool.wants_approval(arguments) if call.approval is None else call.approval
            except Exception as error:
                raise ToolError(
                    f"{tool.name} was not run: its approval predicate raised {at.run.describe(error)}"
                ) from error
            if wanted or self._asked_before():
                again = tool.unsafe and tool.details_of(call) in at.run.history.effects
                raise self._ask(call.arguments, " This run has made the same call before." * again)
        if any(scope.held_back for scope in at.lineage()):
            raise Pause
        if step.status == "running" or RAN in step.notes:
            if not (tool.unsafe and step.unsafe):
                return None
            why = "ran, but its result was not kept" if RAN in step.notes else "was cut off"
            result = self._decide(at, at.pause_id("unknown", step.tries), call, why)
            at.note(RAN, None)
            return result
        return await self._beside_unclaimed(at, call) if tool.unsafe and step.status is None else None

    @staticmethod
    def in_doubt(at: Scope, call: ToolCall, why: str, id: str | None = None, rejecting: str | None = None) -> Pause:
        question = f"{call.name} {why}, and may or may not have taken effect. {_CHOICES}"
        id = id or at.pause_id("unknown", at.step.tries)
        return at.pause(
            id, "unknown_outcome", question, tool=call.name, arguments=_shown(call.arguments), rejecting=rejecting
        )

    def _decide(self, at: Scope, id: str, call: ToolCall, why: str) -> Value | None:
        answer = self._answer_to(id)
        if answer is None:
            raise self.in_doubt(at, call, why, id)
        if answer is False:
            raise ToolError(f"the outcome of {call.name} is unknown: it {why}, and may or may not have taken effect.")
        try:
            return (
                None if answer is True else Value(self._tool.codec.dump(answer["result"], "result"), self._tool.codec)
            )
        except InvalidValue as error:
            raise self.in_doubt(at, call, why, id, str(error)) from None

    async def _beside_unclaimed(self, at: Scope, call: ToolCall) -> Value | None:
        """A replay that makes this call with another input than last time would repeat its effect."""
        for scope in at.lineage():
            if not scope.unclaimed:
                continue
            await asyncio.sleep(0)  # calls that were started together claim their records first
            for key, earlier in scope.unclaimed.items():
                if "superseded" not in earlier.notes and any(name == call.name for name, _ in earlier.side_effects()):
                    # This call's own path changes with its input, so the pause is named after the caller's state.
                    id = scope.run.keep((scope, call.name), lambda: scope.pause_id("unclaimed", key, call.name))  # noqa: B023
                    why = "was called before with another input (give ctx.call a key= to match them)"
                    if id in scope.run.history.answers:
                        scope.run.write("note", earlier, "superseded", b"true")
                    return self._decide(at, id, call, why)
        return None

    def _id(self) -> str:
        return self._scope.pause_id("approval", digest(dumps(self._asked, lossy=True)))

    def _asked_before(self) -> bool:
        pending = self._scope.run.history.pending
        return bool(pending) and self._id() in pending

    def _answer_to(self, id: str) -> Any:
        return loads(self._scope.run.history.answers.get(id, b"null"))

    def _ask(self, arguments: dict[str, Any], remark: str, rejecting: str | None = None) -> Pause:
        scope, name = self._scope, self._tool.name
        if scope.pinned:
            scope.note("asked", _shown(self._asked))
        return scope.pause(
            self._id(),
            "approval",
            f"Allow this call to {name}?{remark}",
            tool=name,
            arguments=_shown(arguments),
            schema=self._tool.edits,
            rejecting=rejecting,
        )


def _shown(arguments: dict[str, Any]) -> Any:
    return loads(dumps(arguments, lossy=True))
