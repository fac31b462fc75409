"""Builds one reply from a stream of chat-completion chunks, whichever transport they came by."""

from __future__ import annotations

import email.utils
import json
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from crewgraph.engine.usage import Usage
from crewgraph.models.messages import Message, sendable

_OVERFLOW = re.compile(
    r"context.length.exceeded|maximum context (length|limit)|exceeds? (the )?(available |model's )?context"
    r"|(prompt|input) is too long|input too long|longer than the model's context|maximum number of tokens allowed"
    r"|ContextWindowExceeded",
    re.IGNORECASE,
)


class Fault(Exception):
    """An attempt that gave no reply. `status` is the HTTP status, or None if the connection failed or was cut."""

    def __init__(
        self, message: str, status: int | None = None, headers: Mapping[str, str] | None = None, *, sent: bool = True
    ) -> None:
        super().__init__(message)
        self.status = status
        self.refused = status is not None or not sent
        """True if the provider cannot have billed it, provided that no output had come yet."""
        self.overflow = status != 429 and bool(_OVERFLOW.search(message))
        self.out_of_credit = "insufficient_quota" in message or "credit balance is too low" in message
        self.passing = (
            not self.overflow
            and not self.out_of_credit
            and (status in (None, 408, 409, 425, 429) or (status or 0) >= 500)
        )
        self.retry_after = _retry_after({name.lower(): value for name, value in (headers or {}).items()})


def _retry_after(headers: dict[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return date and max(0.0, email.utils.mktime_tz(date) - time.time())


class Parser:
    def __init__(self, on_delta: Callable[[str, str], None] | None = None) -> None:
        self.chunks = 0
        self.finish: str | None = None
        self.model: str | None = None
        self._on_delta = on_delta
        self._usage: dict[str, Any] = {}
        self._texts: dict[str, list[str]] = {"content": []}
        self._calls: list[dict[str, Any]] = []
        self._call_at: dict[int, dict[str, Any]] = {}
        self._thinking: list[dict[str, Any]] = []
        self._rest: dict[str, Any] = {}

    def feed(self, chunk: dict[str, Any]) -> None:
        """Take a chunk, or a whole response from a server that does not stream."""
        if error := chunk.get("error"):
            code = error.get("code") if isinstance(error, dict) else None
            raise Fault(json.dumps(error), code if isinstance(code, int) else None)
        self.chunks += 1
        self.model = self.model or chunk.get("model")
        if usage := chunk.get("usage"):
            self._usage = usage
        if not (choices := chunk.get("choices")):
            return
        choice = choices[0]
        self.finish = choice.get("finish_reason") or self.finish
        for name, value in (choice.get("delta") or choice.get("message") or {}).items():
            if not value or name == "role":
                continue
            if isinstance(value, str):
                self._texts.setdefault(name, []).append(value)
                if self._on_delta and name in ("content", "reasoning_content", "reasoning"):
                    self._on_delta("text" if name == "content" else "reasoning", value)
            elif name == "tool_calls":
                for piece in value:
                    self._add_call(piece)
            elif name == "thinking_blocks":
                for piece in value:
                    self._add_thinking(piece)
            elif name == "content":
                raise Fault(f"the reply's content is not text: {value!r:.200}", 422)
            elif isinstance(value, list):
                self._rest.setdefault(name, []).extend(value)
            elif isinstance(value, dict):
                self._rest.setdefault(name, {}).update((k, v) for k, v in value.items() if k != "thinking_blocks" and v)

    def _add_call(self, piece: dict[str, Any]) -> None:
        function, id, index = piece.get("function") or {}, piece.get("id"), piece.get("index")
        call = self._call_at.get(index) if index is not None else self._calls[-1] if self._calls else None
        # Some servers give every call the same index, or none. A second name then marks the next call.
        named_twice = call and function.get("name") and call["function"]["name"]
        if call is None or (named_twice and (index is None or (id and id != call["id"]))):
            call = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
            self._calls.append(call)
            self._call_at[index or 0] = call
        arguments = function.get("arguments")
        call["function"]["name"] = call["function"]["name"] or function.get("name") or ""
        call["function"]["arguments"] += (
            arguments if isinstance(arguments, str) else "" if arguments is None else json.dumps(arguments)
        )
        call.update(
            (name, value) for name, value in piece.items() if value and name not in ("index", "function", "type")
        )

    def _add_thinking(self, piece: dict[str, Any]) -> None:
        """Thinking comes in pieces, and a signature closes the block."""
        last = self._thinking[-1] if self._thinking else {}
        if piece.get("type") != "thinking" or last.get("type") != "thinking" or last.get("signature"):
            self._thinking.append(dict(piece))
            return
        text = piece.get("thinking") or ""
        repeats_block = piece.get("signature") and text == last.get("thinking")
        last.update(piece, thinking=text if repeats_block else (last.get("thinking") or "") + text)

    def message(self) -> Message:
        message: Message = {
            "role": "assistant",
            **{name: sendable("".join(parts)) for name, parts in self._texts.items()},
        }
        for call in self._calls:
            call["function"]["arguments"] = sendable(call["function"]["arguments"])
        if self._calls:
            message.update(content=message["content"] or None, tool_calls=self._calls)
        if self._thinking:
            message["thinking_blocks"] = self._thinking
        return message | {name: value for name, value in self._rest.items() if value}

    def size(self) -> int:
        """The bytes of output so far."""
        texts = [*map("".join, self._texts.values()), *(json.dumps(call["function"]) for call in self._calls)]
        return sum(len(text.encode(errors="replace")) for text in texts)

    def usage(self) -> Usage | None:
        """What the provider reported, without a price."""
        usage = self._usage
        inputs, outputs = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
        if not inputs and not outputs:
            return None
        cache = usage.get("prompt_tokens_details") or {}
        read = (
            cache.get("cached_tokens") or usage.get("cache_read_input_tokens") or usage.get("prompt_cache_hit_tokens")
        )
        written = usage.get("cache_creation_input_tokens") or cache.get("cache_write_tokens")
        reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        # A few providers count reasoning in the total but not in the completion.
        outputs = max(outputs, (usage.get("total_tokens") or 0) - inputs)
        return Usage(1, inputs, outputs, None, read or 0, written or 0, min(reasoning or 0, outputs))
