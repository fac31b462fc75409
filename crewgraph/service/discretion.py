"""What a caller is shown of a run. `inside` is true for one who oversees it. Nobody is shown the server's paths."""

from __future__ import annotations

from dataclasses import replace
from pathlib import PurePath
from typing import Any

from crewgraph.engine.events import Event

_INSIDE = ("reasoning", "tool_output", "guard", "retry", "usage", "skipped", "budget", "budget_warning")


def shown(outcome: dict[str, Any], inside: bool) -> dict[str, Any]:
    """Takes a whole run, or its row in a listing."""
    outcome = dict(outcome)
    if "sources" in outcome:
        sources = (it for it in outcome["sources"] if inside or it["cited"])
        outcome["sources"] = [it | {"source": PurePath(it["source"]).name} for it in sources]
    if inside:
        return outcome
    if error := outcome.get("error"):
        what = "It was blocked by a guardrail" if " was blocked: " in error else "Something went wrong"
        outcome["error"] = f"{what}. An approver can see why."
    if isinstance(outcome.get("pending"), list):
        outcome["pending"] = list(map(_pause, outcome["pending"]))
    return {name: it for name, it in outcome.items() if name not in ("costs", "failures", "answered")}


def shown_event(event: Event, inside: bool) -> Event | None:
    if event.type == "run_finished":
        return replace(event, data=shown(event.data, inside))
    if inside:
        return event
    if event.type == "paused":
        return replace(event, data=_pause(event.data))
    if event.type in ("started", "finished"):
        return replace(event, data={name: it for name, it in event.data.items() if name in ("kind", "name", "status")})
    nested = event.type == "text" and ("tool:" in event.path or "call:" in event.path)  # a delegate's or a judge's
    return None if nested or event.type in _INSIDE else event


def _pause(pause: dict[str, Any]) -> dict[str, Any]:
    if pause["kind"] == "question":
        return pause
    brief = {name: it if name in ("id", "kind", "path") else None for name, it in pause.items()}
    return brief | {"question": "It is waiting for an approver."}
