"""Guardrails on what goes into and out of agents, functions and tools."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from crewgraph.checkpoints.encoding import plain
from crewgraph.engine.context import Context
from crewgraph.engine.middleware import Middleware, Next
from crewgraph.engine.node import NodeCall
from crewgraph.engine.run import log
from crewgraph.engine.values import attachments_in
from crewgraph.errors import Blocked, ModelError, ModelUnavailable, ToolError, UsageError, suggest
from crewgraph.models import Reply, Request
from crewgraph.nodes.agent import Agent
from crewgraph.nodes.tool import ToolCall
from crewgraph.policy.checks import Check

PLACES = ("input", "output", "arguments", "results")


class Guard(Middleware):
    """Applies checks at some places. A plain function is a check that returns what is wrong, or None.

    Args:
        on: Any of `input` and `output`, of agents and functions, and `arguments` and `results`, of tools.
        action: `block` fails the step, or gives the model an error in the place of a tool's result. `rewrite`
            goes on with cleaned text, and the original is never recorded. `warn` logs it and emits a `guard` event.
    """

    def __init__(
        self,
        *checks: Check | Callable[[str], str | None],
        on: str | Iterable[str] = PLACES,
        action: Literal["block", "rewrite", "warn"] = "block",
    ) -> None:
        self._checks = [check if isinstance(check, Check) else Check(check) for check in checks]
        self._places, self._action = {on} if isinstance(on, str) else set(on), action
        for word, known in [(action, ("block", "rewrite", "warn")), *((place, PLACES) for place in self._places)]:
            if word not in known:
                raise UsageError(f"{word!r} is not one of {', '.join(known)}.{suggest(str(word), known)}")
        if not checks or (action == "rewrite" and not all(check.rewrite for check in self._checks)):
            raise UsageError("a Guard needs checks, and to rewrite, checks that can: not matches, judge or a function.")
        self._rewrites = self._places if action == "rewrite" else set()
        self._blocks = self._places if action == "block" else set()
        self.redacts = "input" in self._rewrites  # an input is recorded by the run and the tasks that it came from

    def redact(self, text: str) -> str:
        for check in self._checks:
            text = check.rewrite(text) if check.rewrite else text
        return text

    async def node(self, ctx: Context, call: NodeCall, next: Next) -> Any:
        node = call.node
        if node.kind not in ("agent", "function"):
            return await next(call)
        given = await self._screen(ctx, "input", call.input, Blocked, f"the input of {node}")
        if isinstance(node, Agent) and (earlier := ctx._scope.inherited.conversation) and not self._rewrites:
            sent = ctx._scope.run.header.conversation  # by a caller, unlike a session's
            await self._screen(ctx, "input", earlier if sent else None, Blocked, f"the conversation of {node}")
        spoken = isinstance(node, Agent) and not any(tool.terminal for tool in node.tools)
        if "output" in self._rewrites:
            ctx.before_recording(self._cleaned)
        elif "output" in self._blocks and not spoken:
            ctx.before_recording(
                lambda output: self._admitted(output, Blocked, f"the output of {node}", _last_turn(ctx))
            )
        output = await next(call if given is call.input else call.replace(input=given))
        return (
            output if spoken else await self._screen(ctx, "output", output, Blocked, f"the output of {node}", redo=True)
        )

    async def model(self, ctx: Context, request: Request, next: Next) -> Any:
        def clean(reply: Any) -> Any:
            if isinstance(reply, str):
                return reply
            message = reply["message"]
            if (
                "output" in self._blocks
                and request.agent
                and reply["finish"] != "overflow"
                and not message.get("tool_calls")
            ):
                self._admitted(message.get("content"), Blocked, f"the answer of agent {request.agent!r}", ctx.path)
            if "output" in self._rewrites and message.get("content"):
                message["content"] = self._cleaned_json(message["content"])
            for call in message.get("tool_calls", ()) if "arguments" in self._rewrites else ():
                call["function"]["arguments"] = self._cleaned_json(call["function"]["arguments"])
            return reply

        if self._action != "warn" and ("output" in self._places or "arguments" in self._rewrites):
            ctx.before_recording(clean)  # which also keeps it from being streamed before it is checked
        reply: Reply = await next(request)
        if request.agent and reply.finish != "overflow" and not reply.calls:
            await self._screen(ctx, "output", reply.text, Blocked, f"the answer of agent {request.agent!r}", redo=True)
        return reply

    async def tool(self, ctx: Context, call: ToolCall, next: Next) -> Any:
        arguments = await self._screen(ctx, "arguments", call.arguments, ToolError, f"the call of {call.name}")
        subject = f"{call.name} ran, but its result"
        if "results" in self._rewrites:
            ctx.before_recording(self._cleaned)
        elif "results" in self._blocks:
            ctx.before_recording(lambda result: self._admitted(result, ToolError, subject))
        try:
            result = await next(call.replace(arguments=arguments))
        except ToolError as error:  # a failed command's output is a result too
            if isinstance(error.__cause__, Blocked):
                raise
            raise ToolError(await self._screen(ctx, "results", str(error), ToolError, subject)) from None
        return await self._screen(ctx, "results", result, ToolError, subject)

    async def _screen(
        self, ctx: Context, place: str, value: Any, error: type[Blocked | ToolError], subject: str, redo: bool = False
    ) -> Any:
        if place not in self._places:
            return value
        if self._action == "rewrite":
            return self._cleaned(value)
        if (text := text_in(value)) and (problem := await problem_with(ctx, text, self._checks)):
            if self._action == "block":
                raise error(f"{subject} was blocked: {problem}.", redo=ctx.path if redo else None)
            log.warning("run %s, %s at %r: %s", ctx.run_id, place, ctx.path, problem)
            ctx.emit("guard", on=place, problem=problem)
        return value

    def _admitted(self, value: Any, error: type[Blocked | ToolError], subject: str, redo: str | None = None) -> Any:
        """Refuse to record what should not be kept. The checks that could rewrite a text are those that find such."""
        text = text_in(value)
        for check in self._checks:
            if text and check.rewrite and not isinstance(check.find, Agent) and (problem := check.find(text)):
                raise error(f"{subject} was blocked: {problem}.", redo=redo) from Blocked(problem)
        return value

    def _cleaned(self, value: Any) -> Any:
        if attachments_in(value):
            return value
        data = plain(value, lossy=True)
        if (cleaned := self._redacted(data)) == data:
            return value
        if isinstance(value, dict) and cleaned.keys() == value.keys():  # members that are clean keep their types
            return {key: value[key] if cleaned[key] == data[key] else cleaned[key] for key in value}
        return cleaned

    def _cleaned_json(self, text: str) -> str:
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            return self.redact(text)
        return text if (cleaned := self._redacted(data)) == data else json.dumps(cleaned, ensure_ascii=False)


def _last_turn(ctx: Context) -> str | None:
    """Where an agent gave its answer. A function has no such step, and simply runs again."""
    return next(
        (
            step.path
            for key, step in reversed(list(ctx._scope.step.children.items()))
            if key.startswith("turn:") and step.status
        ),
        None,
    )


def text_in(value: Any) -> str:
    def parts(data: Any) -> Iterator[str]:
        if isinstance(data, dict):
            for key, member in data.items():
                yield f"{key}: " + "\n".join(parts(member))
        elif isinstance(data, list):
            for item in data:
                yield from parts(item)
        elif data is not None:
            yield str(data)

    return "\n".join(parts(plain(value, lossy=True)))


async def problem_with(ctx: Context, text: str, checks: Iterable[Check]) -> str | None:
    for check in checks:
        if not isinstance(check.find, Agent):
            problem = check.find(text)
        else:
            try:
                ruling = await ctx.call(check.find, text)
                problem = None if ruling.allowed else f"the judge ruled against it ({ruling.reason.rstrip('.')})"
            except ModelUnavailable:
                raise
            except ModelError:
                problem = "the judge gave no readable ruling"
        if problem:
            return problem if isinstance(problem, str) else "it failed a check"
    return None
