"""A model that says what it is told to. Its replies go through the same parser, ledger and journal as any other's."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from crewgraph.checkpoints.encoding import loads, plain
from crewgraph.engine.run import Run, stand_ins
from crewgraph.engine.values import as_text
from crewgraph.errors import ModelUnavailable
from crewgraph.models import Model, Price
from crewgraph.models.messages import Message, text_of
from crewgraph.models.model import Transport
from crewgraph.models.parser import Parser


class Call:
    """A tool call in a script."""

    def __init__(self, tool: str, /, **arguments: Any) -> None:
        self.tool, self.arguments = tool, arguments

    def __repr__(self) -> str:
        return f"Call({self.tool!r}, **{self.arguments})"


class ScriptedModel(Model):
    """Gives the replies of a script, in order, and fails on a call too many.

    A reply is text, a `Call`, a list of `Call`s for one turn, data to be sent as JSON, or an exception to raise.
    In the place of a script, give a function from the request's messages to a reply.
    A new model that resumes a run passes over the replies that the run has already recorded.
    Used in a `with` block, it also fails on script left unused.
    """

    def __init__(
        self, script: Iterable[Any] | Callable[[list[Message]], Any], *, name: str = "scripted", **options: Any
    ) -> None:
        self._script = _Script(script if callable(script) else list(script))
        super().__init__(name, **{"price": Price(0, 0), **options})

    def connect(self) -> Transport:
        return self._script

    @property
    def listing(self) -> dict[str, Any]:
        return {}

    @property
    def requests(self) -> list[dict[str, Any]]:
        """Each request so far, as chat completions would get it."""
        return [body | {"messages": body["messages"][:length]} for body, length in self._script.requests]

    def __enter__(self) -> ScriptedModel:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        script = self._script
        if error is None and not callable(script.replies) and (unused := script.replies[script.position :]):
            raise AssertionError(f"{self} was not asked for the rest of its script: {unused}")


@contextmanager
def using_models(models: Mapping[str, Model]) -> Iterator[None]:
    """In this block, the agents of these names use these models in the place of their own."""
    token = stand_ins.set({**stand_ins.get(), **models})
    try:
        yield
    finally:
        stand_ins.reset(token)


class _Script:
    def __init__(self, replies: list[Any] | Callable[[list[Message]], Any]) -> None:
        self.replies, self.position = replies, 0
        self.requests: list[tuple[dict[str, Any], int]] = []

    async def prepare(self, model: Model) -> None:
        """There is nothing to load."""

    def obstacle(self, model: Model) -> None:
        """Nothing can be missing."""

    async def send(self, model: Model, body: dict[str, Any], parser: Parser, run: Run) -> None:
        messages = body["messages"]
        first = not self.requests
        self.requests.append((body, len(messages)))  # an agent only ever appends to the list
        reply = (
            self.replies(messages)
            if callable(self.replies)
            else self._next(self.replies, model, run if first else None)
        )
        reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        message = _message(reply)
        text, limit = text_of(message), body.get("max_tokens")
        tokens, finish = len(text) // 4 + 1, "tool_calls" if "tool_calls" in message else "stop"
        if limit is not None and tokens > limit:
            message, tokens, finish = {"content": text[: limit * 4]}, limit, "length"
        counted = run.keep((self, id(messages)), lambda: [messages, 0, 0])  # counts only what each turn adds
        counted[1:] = len(messages), counted[2] + sum(len(text_of(each)) // 4 + 1 for each in messages[counted[1] :])
        usage = {"prompt_tokens": counted[2], "completion_tokens": tokens}
        parser.feed({"choices": [{"delta": message, "finish_reason": finish}], "usage": usage})

    def _next(self, replies: list[Any], model: Model, resumed: Run | None) -> Any:
        if resumed is not None:
            steps = [step for step in resumed.history.spenders if step.value and step.spends[-1][0] == model.name]
            recorded = [text_of(loads(step.value or b"")["message"]) for step in steps]
            while self.position < len(replies) - 1 and (said := text_of(_message(replies[self.position]))) in recorded:
                recorded.remove(said)
                self.position += 1
        if self.position == len(replies):
            raise ModelUnavailable(
                f"{model} was called {self.position + 1} times, but its script has {len(replies)} replies."
            )
        self.position += 1
        return replies[self.position - 1]


def _message(reply: Any) -> Message:
    calls = [reply] if isinstance(reply, Call) else reply
    if not (isinstance(calls, list | tuple) and calls and all(isinstance(call, Call) for call in calls)):
        return {"content": "" if isinstance(reply, BaseException) else as_text(plain(reply))}
    functions = [{"name": call.tool, "arguments": json.dumps(plain(call.arguments))} for call in calls]
    return {"tool_calls": [{"index": at, "function": function} for at, function in enumerate(functions)]}
