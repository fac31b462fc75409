"""What a caller is not shown of a run: the server's paths, and unless they oversee it, its prompts and tool calls."""

from __future__ import annotations

from dataclasses import replace
from pathlib import PurePath
from typing import Any

from crewgraph.engine.events import Event

_INSIDE = ("reasoning", "tool_output", "guard", "retry")


def without_paths(outcome: dict[str, Any]) -> dict[str, Any]:
    if "sources" not in outcome:
        return outcome
    return outcome | {"sources": [it | {"source": PurePath(it["source"]).name} for it in outcome["sources"]]}


def as_shown(event: Event, inside: bool) -> Event | None:
    if event.type == "run_finished":
        return replace(event, data=without_paths(event.data))
    if inside:
        return event
    if event.type in ("started", "finished"):
        return replace(event, data={name: it for name, it in event.data.items() if name in ("kind", "name", "status")})
    nested = event.type == "text" and ("tool:" in event.path or "call:" in event.path)  # a delegate's or a judge's
    return None if nested or event.type in _INSIDE else event
