"""The one stream of events that spans, progress views and callers all read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened in a run. Replayed work emits nothing."""

    type: str
    run_id: str
    path: str
    time: float
    data: dict[str, Any]


Subscriber: TypeAlias = Callable[[Event], object]
