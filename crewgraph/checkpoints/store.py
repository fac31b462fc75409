"""The contract of a store: an append-only list of opaque entries per run, with one owner at a time."""

from __future__ import annotations

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, Protocol

from crewgraph.errors import RunLocked

QUEUED = "queued"
UNFINISHED = (QUEUED, "running", "crashed")
"""A service sees a run with one of these statuses through, without being asked again."""
SESSION = "session"
"""The status of a log that holds a conversation rather than a run. Listings leave these out."""


@dataclass(frozen=True, slots=True)
class RunInfo:
    """One row of a listing. A run that says it is running but has no live owner is `crashed`.

    One that a service has accepted, and has yet to start or go on with, is `queued`.
    """

    run_id: str
    node: str
    status: str
    created: float
    updated: float
    summary: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("run_id", "node", "status", "created", "updated")} | self.summary


@dataclass(slots=True)
class Claim:
    """The right to write to a run. `info` and `entries` are the run as it was found."""

    info: RunInfo
    epoch: int
    entries: list[bytes]


class Store(Protocol):
    """Keeps runs. `crewgraph.testing.check_store` tests an implementation."""

    async def claim(self, run_id: str, node: str | None = None) -> Claim:
        """Become the owner, or raise `RunLocked`. A missing run is created if `node` names its top node."""

    def append(self, claim: Claim, entry: bytes, *, flush: bool) -> Awaitable[None]:
        """Commit an entry, so that it survives this process. With `flush`, all of them survive a power cut.

        Without it, the store flushes by itself within 100 ms.

        An empty entry only flushes. Raises `RunLocked` if the run has had another owner since the claim.
        """

    async def release(self, claim: Claim, status: str, summary: dict[str, Any], entry: bytes = b"") -> None:
        """Append a last entry, set the status, flush and give up the run, all in one transaction."""

    async def delete(self, claim: Claim) -> None:
        """Remove a run that the caller owns."""

    async def info(self, run_id: str) -> RunInfo:
        """Raises `RunNotFound`."""

    async def read(self, run_id: str, start: int = 0) -> tuple[RunInfo, list[bytes]]:
        """A run and its entries from `start` on, without owning it. Raises `RunNotFound`."""

    async def runs(self, *, status: str | None = None, limit: int | None = 50, offset: int = 0) -> list[RunInfo]:
        """Runs, newest first."""

    async def send(self, run_id: str, message: bytes) -> None:
        """Leave a message for the run's present owner. The next claim discards any that were not received."""

    async def addressed(self) -> set[str]:
        """The ids of the runs that may have messages waiting. This is polled, so it must be cheap."""

    async def receive(self, claim: Claim) -> list[bytes]:
        """Take the waiting messages."""

    async def close(self) -> None:
        """Free connections and locks."""


def locked(run_id: str) -> RunLocked:
    return RunLocked(
        f"run {run_id!r} is being run by another process or thread. "
        "Wait for it to end, or stop it with `crewgraph cancel`."
    )


def taken_over(run_id: str) -> RunLocked:
    return RunLocked(f"run {run_id!r} was taken over by another owner, so this one has stopped and wrote nothing more.")
