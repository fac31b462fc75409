"""Follows a run's events on stderr: as a live tree on a terminal, and as plain lines anywhere else."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

from crewgraph.engine.events import Event
from crewgraph.engine.result import Result
from crewgraph.engine.usage import Usage
from crewgraph.viz.text import duration, one_line

_LINES = 50
"""A crew or `each` with more parts than this is reported in tenths, not part by part."""


@dataclass
class Row:
    """One step that this attempt has started. Only those under way, and the last few to end, are kept."""

    path: str
    kind: str
    label: str
    parent: Row | None
    began: float
    ended: float | None = None
    status: str = "running"
    tokens: int = 0
    text: str = ""
    total: int = 0
    done: int = 0
    failed: int = 0
    active: dict[str, Row] = field(default_factory=dict)
    recent: list[Row] = field(default_factory=list)


class Board:
    """What the events so far add up to."""

    def __init__(self) -> None:
        self.run_id = ""
        self.top: Row | None = None
        self.rows: dict[str, Row] = {}
        self.usage = Usage()
        self.limits: dict[str, float] = {}
        self.spent_before: dict[str, float] = {}

    def nearest(self, path: str) -> Row | None:
        while path and path not in self.rows:
            path = path.rpartition("/")[0]
        return self.rows.get(path)

    def take(self, event: Event) -> str | None:
        """Update the board, and return a line if the event deserves one in a log."""
        data, row = event.data, self.nearest(event.path)
        where = event.path or (self.top.label if self.top else "")
        if event.type == "run_started":
            self.run_id = event.run_id
            return f"{'Resuming' if data['resumed'] else 'Starting'} run {event.run_id}"
        if event.type == "started":
            self._start(event, row)
        elif event.type == "finished" and row is not None and row.path == event.path:
            return self._finish(event, row)
        elif event.type in ("text", "reasoning", "tool_output") and row is not None and "text" in data:
            row.text = (row.text + str(data["text"]))[-300:]
        elif event.type == "items" and row is not None and row.path == event.path:
            row.total, row.done = data["count"], data["done"]
        elif event.type == "usage":
            self.usage += Usage(**{name: value for name, value in data.items() if name != "model"})
            while row is not None:
                row.tokens, row = row.tokens + data["input_tokens"] + data["output_tokens"], row.parent
        elif event.type == "budget" and not event.path:
            self.limits, self.spent_before = data["limits"], data["spent"]
        elif event.type == "skipped" and row is not None:
            row.done += 1
            return f"{where} skipped: {data['reason']}" if row.total <= _LINES else None
        elif event.type == "retry":
            return f"{where} will try again: {one_line(data['error'])}"
        elif event.type == "budget_warning":
            return f"{data['owner']} has used {data['spent'] / (data['of'] or 1):.0%} of its budget of {data['limit']}"
        return None

    def _start(self, event: Event, parent: Row | None) -> None:
        name, task = event.data["name"], event.data["task"]
        key = event.path.rpartition("/")[2]
        label = key if parent and parent.kind == "each" else name if task in (None, name) else f"{task} ({name})"
        row = self.rows[event.path] = Row(event.path, event.data["kind"], label, parent, event.time)
        if parent is None:
            self.top = row
        else:
            parent.active[event.path] = row

    def _finish(self, event: Event, row: Row) -> str | None:
        parent, status = row.parent, event.data["status"]
        row.ended, row.status, row.text = event.time, status, event.data.get("message") or ""
        del self.rows[row.path]
        if parent is None:
            return None
        parent.active.pop(row.path, None)
        if row.kind != "model":
            parent.recent = [*parent.recent[-11:], row]
        is_part = parent.total and not row.path.endswith(":when")
        if is_part:
            parent.done += status in ("completed", "failed")
            parent.failed += status == "failed"
        if status == "failed" and parent.failed <= _LINES:
            return f"{row.path} failed: {one_line(row.text, 200)}"
        if parent.total > _LINES:
            step = parent.total // 10
            if is_part and status == "completed" and parent.done % step == 0:
                return f"{parent.path or parent.label} {parent.done:,} of {parent.total:,}"
        elif status == "completed" and (is_part or row.kind in ("tool", "agent")) and not _in_a_crowd(parent):
            called = f" {row.label}" if row.kind == "tool" and not is_part else ""
            return f"{row.path}{called} done in {duration(event.time - row.began)}"
        return None


def _in_a_crowd(row: Row | None) -> bool:
    return row is not None and (row.total > _LINES or _in_a_crowd(row.parent))


def watch(events: Generator[Event, None, None]) -> Result:
    """Show a run's progress, and return its result: `watch(crew.stream(...))`."""
    board = Board()
    view: AbstractContextManager[Any] = nullcontext()
    if live := sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from crewgraph.viz.terminal import live_tree

        view = live_tree(board)
    with view, closing(events):
        for event in events:
            line = board.take(event)
            if line and (not live or event.type in ("run_started", "retry", "budget_warning")):
                print(one_line(line, 300), file=sys.stderr, flush=True)
    result: Result = event.data["result"]
    return result
