"""Requests and replies. Messages have one shape, OpenAI chat completions; providers' own fields ride along."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from crewgraph.engine.typed import digest
from crewgraph.engine.values import Attachment

if TYPE_CHECKING:
    from crewgraph.models.model import Model

Message = dict[str, Any]


class Offered(Protocol):
    """A tool, as far as a request is concerned."""

    @property
    def name(self) -> str: ...

    @property
    def spec(self) -> dict[str, Any]: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True, slots=True)
class Request:
    """One call to a model. Its lists are shared with the agent, so change them only through `replace`."""

    model: Model
    messages: Sequence[Message]
    tools: Sequence[Offered] = ()
    params: dict[str, Any] = field(default_factory=dict)
    """Further fields of the request, such as `response_format`. The model's own `params` win over these."""
    agent: str = ""
    """Whose turn it is. Empty for a call of crewgraph's own, such as a summary."""
    typed: bool = False
    """Whether the agent's final answer is to be JSON."""
    authors: frozenset[str] = frozenset()
    """The models that wrote the assistant's messages so far."""

    def replace(self, **changes: Any) -> Request:
        return replace(self, **changes)

    def instructed(self, text: str) -> Request:
        """A copy with more text at the end of its system message."""
        first, *rest = self.messages
        if first["role"] != "system":
            return self.replace(messages=[{"role": "system", "content": text}, *self.messages])
        return self.replace(messages=[first | {"content": f"{first['content']}\n\n{text}"}, *rest])


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's whole answer."""

    message: Message
    finish: str = "stop"
    """`stop`, `tool_calls`, `length`, or `overflow` if the request did not fit in the context."""
    model: str = ""
    input_tokens: int = 0
    feedback: str | None = None
    """Set by middleware to send an agent that has stopped back to work, with this message."""

    @property
    def text(self) -> str:
        return self.message.get("content") or ""

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.message.get("tool_calls") or []

    def replace(self, **changes: Any) -> Reply:
        """A changed copy. `text=` rewrites the message's content."""
        if "text" in changes:
            changes["message"] = {**self.message, "content": changes.pop("text")}
        return replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        data = {"message": self.message, "finish": self.finish, "model": self.model, "input_tokens": self.input_tokens}
        return data if self.feedback is None else data | {"feedback": self.feedback}


class Authored(Message):
    """An assistant's message that knows which model wrote it."""

    __slots__ = ("author",)
    author: str


def sendable(text: str) -> str:
    """Valid Unicode: the halves of a surrogate pair are joined, and a lone one becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def user_message(text: str, files: Sequence[Attachment] = ()) -> Message:
    text = sendable(text)
    if not files:
        return {"role": "user", "content": text}
    parts: list[dict[str, Any]] = [{"type": "text", "text": text}]
    for file in files:
        url = f"data:{file.media_type};base64,{file.base64}"
        if file.media_type.startswith("image/"):
            parts.append({"type": "image_url", "image_url": {"url": url}})
        else:
            parts.append({"type": "file", "file": {"filename": file.name, "file_data": url}})
    return {"role": "user", "content": parts}


def text_of(message: Message) -> str:
    """A message as plain text, with its tool calls and without its attachments."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part.get("text", "[attachment]") for part in content)
    calls = (f"{call['function']['name']}({call['function']['arguments']})" for call in message.get("tool_calls", ()))
    return "\n".join(filter(None, [content, *calls]))


def as_dialogue(messages: Sequence[Message]) -> str:
    return "\n\n".join(f"{message['role']}: {text_of(message)}" for message in messages)


def portable(messages: Sequence[Message], reader: str | None = None) -> list[Message]:
    """The messages for a model that did not write them all: no foreign signatures, and ids that any provider takes."""
    renamed: dict[str, str] = {}
    result = []
    for message in messages:
        if message["role"] == "assistant" and getattr(message, "author", "") != reader:
            calls = []
            for call in message.get("tool_calls", ()):
                id = call["id"]
                renamed[id] = id if re.fullmatch(r"[\w-]{1,40}", id, re.ASCII) else f"call_{digest(ascii(id).encode())}"
                function = {"name": call["function"]["name"], "arguments": call["function"]["arguments"]}
                calls.append({"id": renamed[id], "type": "function", "function": function})
            message = {"role": "assistant", "content": message.get("content")} | (
                {"tool_calls": calls} if calls else {}
            )
        elif message.get("tool_call_id") in renamed:
            message = {**message, "tool_call_id": renamed[message["tool_call_id"]]}
        result.append(message)
    return result
