"""The default store: one SQLite file in WAL mode, shared by any number of processes on one machine.

Reads go to aiosqlite's thread, and writes through a `Writer`.
"""

from __future__ import annotations

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite
import orjson

from crewgraph.checkpoints import schema
from crewgraph.checkpoints.owners import Owners
from crewgraph.checkpoints.store import SESSION, Claim, RunInfo, locked, taken_over
from crewgraph.checkpoints.writer import Writer
from crewgraph.errors import RunNotFound, StoreError

T = TypeVar("T")

_COLUMNS = "id, node, status, created, updated, summary, owner, key, epoch"
_ENTRIES = "entries WHERE key BETWEEN (?1 << 32) + ?2 AND (?1 << 32) + 0xffffffff"
_APPEND = "INSERT INTO entries SELECT ?, ? FROM runs WHERE key = ? AND epoch = ? AND owner = ?"


@dataclass(slots=True)
class _Claim(Claim):
    key: int
    length: int


class _Worker(aiosqlite.Connection):
    """aiosqlite's thread, given whole transactions rather than single statements."""

    @classmethod
    async def open(cls, connect: Callable[[], sqlite3.Connection]) -> _Worker:
        """aiosqlite leaves its thread behind when connecting fails, so it starts on a database that cannot fail."""
        worker = cls(lambda: sqlite3.connect(":memory:"), 64)
        await worker
        try:
            placeholder, worker._connection = worker._conn, await worker.call(connect)
        except BaseException:
            await worker.close()
            raise
        await worker.call(placeholder.close)
        return worker

    async def call(self, function: Callable[[], T]) -> T:
        result: T = await self._execute(function)  # type: ignore[no-untyped-call]
        return result


class SQLiteStore:
    """Keeps runs in the SQLite file at `path`, which is created on first use. Close it when done."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self._owners = Owners(self.path)
        self._mine: set[str] = set()
        self._writer = Writer(self.path, self._call)
        self._worker: asyncio.Future[_Worker] | None = None
        self._db: sqlite3.Connection
        self._mail: tuple[float, set[str]] = (0.0, set())

    def __str__(self) -> str:
        return str(self.path)

    async def claim(self, run_id: str, node: str | None = None) -> Claim:
        def take(db: sqlite3.Connection) -> _Claim:
            self._owners.enter()
            if node is not None:
                db.execute(
                    "INSERT OR IGNORE INTO runs VALUES (NULL, ?1, ?2, 'running', ?3, ?3, '{}', 0, NULL)",
                    (run_id, node, time.time()),
                )
            row = self._row(db, run_id)
            owner, key, epoch = row[6:]
            if self._alive(run_id, owner):
                raise locked(run_id)
            if owner not in (None, self._owners.me):
                self._owners.forget(owner)
            entries = self._entries(db, key) if epoch else []
            claim = _Claim(self._info(row), epoch + 1, entries, key, len(entries))
            db.execute(
                "UPDATE runs SET status = 'running', epoch = ?, owner = ? WHERE key = ?",
                (claim.epoch, self._owners.me, key),
            )
            db.execute("DELETE FROM inbox WHERE run = ?", (run_id,))
            self._mine.add(run_id)
            mine.append(run_id)
            return claim

        mine: list[str] = []
        if node is None:
            self._must_exist(run_id)
        writing = asyncio.ensure_future(self._write(take))
        try:
            return await asyncio.shield(writing)
        except BaseException:
            # The claim may still go through, and nobody would release it.
            await asyncio.gather(writing, return_exceptions=True)
            self._mine.difference_update(mine)
            raise

    async def append(self, claim: Claim, entry: bytes, *, flush: bool) -> None:
        await self._write(lambda db: self._append(db, claim, entry), flush)

    async def release(self, claim: Claim, status: str, summary: dict[str, Any], entry: bytes = b"") -> None:
        def give_up(db: sqlite3.Connection) -> None:
            self._append(db, claim, entry)
            db.execute(
                "UPDATE runs SET status = ?, summary = ?, updated = ?, owner = NULL WHERE id = ?",
                (status, orjson.dumps(summary), time.time(), claim.info.run_id),
            )

        try:
            await self._write(give_up, flush=True)
        finally:
            self._mine.discard(claim.info.run_id)

    async def delete(self, claim: Claim) -> None:
        def remove(db: sqlite3.Connection) -> None:
            key = self._append(db, claim, b"")
            db.execute(f"DELETE FROM {_ENTRIES}", (key, 0))
            db.execute("DELETE FROM inbox WHERE run = ?", (claim.info.run_id,))
            db.execute("DELETE FROM runs WHERE key = ?", (key,))

        try:
            await self._write(remove)
        finally:
            self._mine.discard(claim.info.run_id)

    async def read(self, run_id: str, start: int = 0) -> tuple[RunInfo, list[bytes]]:
        def load() -> tuple[RunInfo, list[bytes]]:
            with self._db:
                self._db.execute("BEGIN")
                row = self._row(self._db, run_id)
                return self._info(row), self._entries(self._db, row[7], start)

        self._must_exist(run_id)
        return await self._call(load)

    async def runs(self, *, status: str | None = None, limit: int = 50, offset: int = 0) -> list[RunInfo]:
        def select() -> list[RunInfo]:
            query = f"SELECT {_COLUMNS} FROM runs WHERE status"
            if status in ("running", "crashed"):  # only the locks tell these two apart
                infos = map(self._info, self._db.execute(f"{query} IN ('running', 'crashed') ORDER BY key DESC"))
                return [info for info in infos if info.status == status][offset : offset + limit]
            page = f"{query} {'=' if status else '!='} ? ORDER BY key DESC LIMIT ? OFFSET ?"
            rows = self._db.execute(page, (status or SESSION, limit, offset))
            return [self._info(row) for row in rows]

        return await self._call(select) if self.path.exists() else []

    async def send(self, run_id: str, message: bytes) -> None:
        def post(db: sqlite3.Connection) -> None:
            db.execute("INSERT INTO inbox VALUES (NULL, ?, ?)", (self._row(db, run_id)[0], message))

        await self._write(post)

    async def receive(self, claim: Claim) -> list[bytes]:
        def take(db: sqlite3.Connection) -> list[bytes]:
            self._append(db, claim, b"")
            rows = db.execute("DELETE FROM inbox WHERE run = ? RETURNING key, message", (claim.info.run_id,))
            return [message for _, message in sorted(rows)]

        checked, addressed = self._mail
        if time.monotonic() - checked > 0.1:  # one look serves every run that this store owns
            self._mail = (time.monotonic(), addressed)
            addressed = await self._call(lambda: {run for (run,) in self._db.execute("SELECT run FROM inbox")})
            self._mail = (time.monotonic(), addressed)
        return await self._write(take) if claim.info.run_id in addressed else []

    async def close(self) -> None:
        await self._writer.close()
        opening, self._worker = self._worker, None
        if opening is not None:
            await asyncio.wait([opening])
            if not opening.cancelled() and opening.exception() is None:
                await opening.result().close()
        self._owners.leave()

    async def _call(self, function: Callable[[], T]) -> T:
        try:
            if self._worker is None:
                self._worker = asyncio.ensure_future(_Worker.open(self._connect))
            worker = self._worker.result() if self._worker.done() else await asyncio.shield(self._worker)
            return await worker.call(function)
        except (sqlite3.Error, OSError) as error:
            raise schema.explained(error, "store", self.path) from error

    def _connect(self) -> sqlite3.Connection:
        self._db = schema.connect(self.path)
        return self._db

    async def _write(self, change: Callable[[sqlite3.Connection], T], flush: bool = False) -> T:
        result: T = await self._writer.write(change, flush, alone=len(self._mine) == 1)
        return result

    def _must_exist(self, run_id: str) -> None:
        if not self.path.exists():
            raise RunNotFound(run_id, self)

    def _append(self, db: sqlite3.Connection, claim: Claim, entry: bytes) -> int:
        assert isinstance(claim, _Claim)
        ownership = (claim.key, claim.epoch, self._owners.me)
        if entry:
            cursor = db.execute(_APPEND, ((claim.key << 32) + claim.length, entry, *ownership))
            claim.length += 1
        else:  # SQLite flushes only a transaction that writes
            cursor = db.execute(
                "UPDATE runs SET updated = ? WHERE key = ? AND epoch = ? AND owner = ?", (time.time(), *ownership)
            )
        if cursor.rowcount != 1:
            raise taken_over(claim.info.run_id)
        return claim.key

    def _row(self, db: sqlite3.Connection, run_id: str) -> tuple[Any, ...]:
        row: tuple[Any, ...] | None = db.execute(f"SELECT {_COLUMNS} FROM runs WHERE id = ?", (run_id,)).fetchone()
        if row is None:
            raise RunNotFound(run_id, self)
        return row

    def _entries(self, db: sqlite3.Connection, key: int, start: int = 0) -> list[bytes]:
        rows = db.execute(f"SELECT key, data FROM {_ENTRIES} ORDER BY key", (key, start)).fetchall()
        if rows and rows[-1][0] != (key << 32) + start + len(rows) - 1:
            raise StoreError(f"the store {self.path} is damaged: a run has lost entries. Restore it from a backup.")
        return [data for _, data in rows]

    def _alive(self, run_id: str, owner: str | None) -> bool:
        return run_id in self._mine if owner == self._owners.me else owner is not None and self._owners.alive(owner)

    def _info(self, row: tuple[Any, ...]) -> RunInfo:
        run_id, node, status, created, updated, summary, owner = row[:7]
        if owner is not None and not self._alive(run_id, owner):
            status = "crashed"
        return RunInfo(run_id, node, status, created, updated, orjson.loads(summary))
