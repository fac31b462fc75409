"""Turns tool calls that a small model wrote as text into real ones."""

from __future__ import annotations

import json
import re
from typing import Any

from crewgraph.engine.context import Context
from crewgraph.engine.middleware import Middleware, Next
from crewgraph.models import Reply, Request

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>\s*|\Z)", re.DOTALL)
_BARE = re.compile(r"(?:```(?:json)?|\[TOOL_CALLS\]|<\|python_tag\|>)?(.*?)(?:```)?", re.DOTALL)


class TextToolCalls(Middleware):
    """Reads `<tool_call>` tags at the end of a reply, or a reply that is nothing but `{"name", "arguments"}`.

    Only tools of this request count. Where the agent's answer is to be JSON, only tags do.
    """

    async def model(self, ctx: Context, request: Request, next: Next) -> Any:
        reply: Reply = await next(request)
        if reply.calls or reply.finish != "stop" or request.params.get("tool_choice") == "none":
            return reply
        text = reply.text.strip()
        before, tag, rest = text.partition("<tool_call>")
        if tag and _json(text) is None:
            written = [] if _TAGGED.sub("", tag + rest) else [_json(part) for part in _TAGGED.findall(text)]
        elif request.typed or not (bare := _BARE.fullmatch(text)):
            return reply
        else:
            before, data = "", _json(bare[1])
            written = data if isinstance(data, list) else [data]
        names = [each.name for each in request.tools]
        if not written or not all(_is_call(call, names) for call in written):
            return reply
        calls = [
            {"id": "", "type": "function", "function": {"name": call["name"], "arguments": json.dumps(_given(call))}}
            for call in written
        ]
        message = reply.message | {"content": before.strip() or None, "tool_calls": calls}
        return reply.replace(message=message, finish="tool_calls")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _given(call: dict[str, Any]) -> Any:
    return call.get("arguments", call.get("parameters"))


def _is_call(data: Any, names: list[str]) -> bool:
    return isinstance(data, dict) and len(data) == 2 and data.get("name") in names and isinstance(_given(data), dict)
