"""Looks for messages for all the runs that one event loop drives from a store, so that a waiting run costs nothing."""

from __future__ import annotations

import asyncio
from typing import Any

from crewgraph.checkpoints import Store

POLL = 0.1


class Inbox:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._bells: dict[str, asyncio.Future[None]] = {}
        self._watching = asyncio.create_task(self._watch())

    async def wait(self, run_id: str, work: asyncio.Future[Any]) -> None:
        """Return when the work has ended, or when the run may have a message."""
        bell = self._bells[run_id] = asyncio.Future()

        def ring(_: object) -> None:
            if not bell.done():
                bell.set_result(None)

        work.add_done_callback(ring)
        try:
            await bell
        finally:
            work.remove_done_callback(ring)
            self._bells.pop(run_id, None)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL)
            try:
                addressed = await self._store.addressed()
            except Exception:  # each run looks for itself, and so gets the error
                addressed = set(self._bells)
            for run_id in addressed & self._bells.keys():
                if not self._bells[run_id].done():
                    self._bells[run_id].set_result(None)

    async def close(self) -> None:
        self._watching.cancel()
        await asyncio.wait([self._watching])
