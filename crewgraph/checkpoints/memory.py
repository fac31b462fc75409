"""A store that lasts as long as the object."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any

from crewgraph.checkpoints.store import SESSION, Claim, RunInfo, locked, taken_over
from crewgraph.errors import RunNotFound


@dataclass
class _Run:
    info: RunInfo
    epoch: int = 0
    owned: bool = False
    entries: list[bytes] = field(default_factory=list)


class MemoryStore:
    """Keeps runs in this process only. Share one between calls to resume in tests."""

    def __init__(self) -> None:
        self._runs: dict[str, _Run] = {}
        self._inbox: dict[str, list[bytes]] = {}
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return ":memory:"

    async def claim(self, run_id: str, node: str | None = None) -> Claim:
        with self._lock:
            if run_id not in self._runs and node is not None:
                self._runs[run_id] = _Run(RunInfo(run_id, node, "running", time.time(), time.time(), {}))
            run = self._find(run_id)
            if run.owned:
                raise locked(run_id)
            run.epoch += 1
            claim = Claim(run.info, run.epoch, list(run.entries))
            self._inbox.pop(run_id, None)
            run.owned, run.info = True, replace(run.info, status="running")
            return claim

    async def append(self, claim: Claim, entry: bytes, *, flush: bool) -> None:
        self._append(claim, entry)

    async def release(self, claim: Claim, status: str, summary: dict[str, Any], entry: bytes = b"") -> None:
        run = self._append(claim, entry)
        run.info = replace(run.info, status=status, summary=summary, updated=time.time())
        run.owned = False

    async def delete(self, claim: Claim) -> None:
        del self._runs[self._append(claim, b"").info.run_id]
        self._inbox.pop(claim.info.run_id, None)

    async def info(self, run_id: str) -> RunInfo:
        return self._find(run_id).info

    async def read(self, run_id: str, start: int = 0) -> tuple[RunInfo, list[bytes]]:
        run = self._find(run_id)
        return run.info, run.entries[start:]

    async def runs(self, *, status: str | None = None, limit: int | None = 50, offset: int = 0) -> list[RunInfo]:
        infos = [run.info for run in reversed(list(self._runs.values()))]
        return [i for i in infos if (i.status == status if status else i.status != SESSION)][offset:][:limit]

    async def send(self, run_id: str, message: bytes) -> None:
        with self._lock:
            self._inbox.setdefault(self._find(run_id).info.run_id, []).append(message)

    async def addressed(self) -> set[str]:
        return set(self._inbox)

    async def receive(self, claim: Claim) -> list[bytes]:
        with self._lock:
            return self._inbox.pop(self._find(claim.info.run_id).info.run_id, [])

    async def close(self) -> None:
        """There is nothing to free."""

    def _find(self, run_id: str) -> _Run:
        if run_id not in self._runs:
            raise RunNotFound(run_id, self)
        return self._runs[run_id]

    def _append(self, claim: Claim, entry: bytes) -> _Run:
        run = self._runs.get(claim.info.run_id)
        if run is None or run.epoch != claim.epoch or not run.owned:
            raise taken_over(claim.info.run_id)
        if entry:
            run.entries.append(entry)
        return run
