"""Follows a run from its journal, so that a reader can pick up where it left off, after any restart.

The n-th record has the id 2n, and a stop after it 2n + 1. Live events that are never recorded have no id.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from crewgraph.checkpoints.encoding import loads
from crewgraph.checkpoints.records import Records
from crewgraph.checkpoints.store import UNFINISHED
from crewgraph.engine.events import Event
from crewgraph.engine.history import History, Step
from crewgraph.engine.runs import StoredRun
from crewgraph.service.core import Service

POLL = 0.25
_BACKLOG = 10_000
_RECORDED = ("run_started", "run_finished", "started", "finished", "usage", "paused", "skipped")


async def follow(
    service: Service, run_id: str, after: int = 0
) -> AsyncGenerator[tuple[int | None, Event | None], None]:
    """Events until the run stops. While nothing happens, it gives None now and then."""
    records, history, entries, count = Records(run_id), History(), 0, 0
    live: list[Event] = []
    woken, looked, spoke, stale = asyncio.Event(), 0.0, time.monotonic(), True

    def hear(event: Event) -> None:
        nonlocal stale
        stale |= event.type in _RECORDED
        if event.type not in _RECORDED and len(live) < _BACKLOG:
            live.append(event)
        woken.set()

    with service.listening(run_id, hear):
        while True:
            woken.clear()
            info, new = None, list[bytes]()
            if stale or time.monotonic() - looked >= POLL:
                stale, looked = False, time.monotonic()
                info, new = await service.store.read(run_id, entries)
                entries += len(new)
            heard, live[:] = live[:], []
            for kind, path, at, label, payload in records.read(new):
                step, count = history.at(path), count + 1
                history.apply(kind, step, at, label, payload)
                if 2 * count > after and (told := _told(kind, step, label, payload)):
                    while heard and heard[0].time <= at:
                        yield None, heard.pop(0)
                    yield 2 * count, Event(told[0], run_id, path, at, told[1])
            for event in heard:
                yield None, event
            if info is not None and info.status not in UNFINISHED:
                if 2 * count + 1 > after:
                    yield (
                        2 * count + 1,
                        Event("run_finished", run_id, "", info.updated, StoredRun(info, history).to_dict()),
                    )
                return
            if time.monotonic() - spoke > 10:
                spoke = time.monotonic()
                yield None, None
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL):
                    await woken.wait()


def _told(kind: str, step: Step, label: str, payload: bytes) -> tuple[str, dict[str, Any]] | None:
    if kind == "start":
        return "started", step.info
    if kind in ("done", "fail"):
        about = {"kind": step.info.get("kind"), "name": step.info.get("name")}
        if kind == "fail":
            return "finished", about | {"status": "failed"} | loads(payload)
        return "finished", about | {"status": "completed"}  # a value may yet be held back by a guard
    if kind == "spend" and label:
        return "usage", {"model": label, **loads(payload)}
    if kind == "note" and label == "skipped" and payload:
        return "skipped", {"reason": loads(payload)}
    return ("paused", {"id": label, **loads(payload)}) if kind == "pause" else None
