"""Commits writes to a SQLite store.

Writes that are waiting together, from however many runs, share a transaction, which uses `synchronous=FULL` only
if one of them asks for a flush. Whatever may have to wait, which is a flush or another process's lock, goes to a
thread. The rest only reaches the OS's cache, in less time than that trip takes, so it is done in place. So is
a flush, for as long as the disk proves quicker than the trip.
"""

from __future__ import annotations

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crewgraph.checkpoints import schema
from crewgraph.errors import CrewgraphError

FLUSH_WITHIN = 0.08
_QUICK = 0.0005


@dataclass(slots=True)
class _Write:
    change: Callable[[sqlite3.Connection], Any]
    flush: bool
    done: asyncio.Future[None] | None = None
    result: Any = None
    error: Exception | None = None


def _touch(db: sqlite3.Connection) -> None:
    """SQLite flushes only a transaction that changes something."""
    db.execute("UPDATE runs SET updated = updated + 1e-6 WHERE key = (SELECT max(key) FROM runs)")


class Writer:
    def __init__(self, path: Path, in_thread: Callable[[Callable[[], Any]], Awaitable[Any]]) -> None:
        self._path, self._in_thread = path, in_thread
        self._dbs: dict[bool, sqlite3.Connection] = {}
        """One that flushes and one that does not. Changing the setting would recompile every statement."""
        self._waiting: list[_Write] = []
        self._pump: asyncio.Task[None] | None = None
        self._slow = True
        self._due: asyncio.TimerHandle | None = None
        self._broken: Exception | None = None
        """Why a flush that nobody waited for failed. The next write reports it."""

    async def write(self, change: Callable[[sqlite3.Connection], Any], flush: bool, *, alone: bool) -> Any:
        """A change may refuse, with a `CrewgraphError`, before it has written. `alone` expects no company."""
        if (broken := self._broken) is not None:
            self._broken = None
            raise broken
        write = _Write(change, flush)
        if (flush and self._slow) or not alone or self._pump is not None or not self._in_place(write):
            loop = asyncio.get_running_loop()
            write.done = loop.create_future()
            self._waiting.append(write)
            self._pump = self._pump or loop.create_task(self._drain())
            await write.done
        else:
            self._committed(flush and write.error is None)
        if write.error is not None:
            raise write.error
        return write.result

    def _committed(self, flushed: bool) -> None:
        """One flush covers every commit before it, so one timer serves all runs."""
        if flushed and self._due is not None:
            self._due.cancel()
            self._due = None
        elif not flushed and self._due is None:
            self._due = asyncio.get_running_loop().call_later(FLUSH_WITHIN, self._flush)

    def _flush(self) -> None:
        self._due = None
        self._waiting.append(_Write(_touch, True))
        self._pump = self._pump or asyncio.create_task(self._drain())

    async def close(self) -> None:
        while self._pump is not None and not self._pump.done():
            await asyncio.wait([self._pump])
        self._committed(True)  # every run was flushed when it was released
        while self._dbs:
            self._dbs.popitem()[1].close()

    def _in_place(self, write: _Write) -> bool:
        try:
            if (db := self._dbs.get(write.flush)) is None or not self._begin(db, [write]):
                return False
            self._timed(db) if write.flush else db.commit()
        except Exception as error:
            self._fail([write], error)
        return True

    async def _drain(self) -> None:
        try:
            while self._waiting:
                writes, self._waiting = self._waiting, []
                try:
                    await self._commit(writes)
                    self._committed(any(write.flush and write.error is None for write in writes))
                except Exception as error:
                    self._fail(writes, error)
                for write in writes:
                    if write.done is None:
                        self._broken = write.error
                    elif not write.done.done():
                        write.done.set_result(None)
        finally:
            self._pump = None

    async def _commit(self, writes: list[_Write]) -> None:
        if not self._dbs:
            await self._in_thread(self._connect)
        flush = any(write.flush for write in writes)
        db = self._dbs[flush]

        def patiently() -> None:
            db.execute(f"PRAGMA busy_timeout = {schema.PATIENCE * 1000:.0f}")
            try:
                self._begin(db, writes, waited=True)
                db.commit()
            finally:
                db.execute("PRAGMA busy_timeout = 0")

        if not self._begin(db, writes):
            await self._in_thread(patiently)
        elif flush and self._slow:
            await self._in_thread(lambda: self._timed(db))
        else:
            self._timed(db) if flush else db.commit()

    def _timed(self, db: sqlite3.Connection) -> None:
        began = time.perf_counter()
        db.commit()
        self._slow = time.perf_counter() - began > _QUICK

    def _begin(self, db: sqlite3.Connection, writes: list[_Write], waited: bool = False) -> bool:
        """Make the changes, short of committing them. False if another process holds the lock."""
        try:
            db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if waited or error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
            return False
        for write in writes:
            try:
                write.result = write.change(db)
            except (CrewgraphError, UnicodeError) as error:  # its own fault, found before it wrote
                write.error = error
        return True

    def _fail(self, writes: list[_Write], error: Exception) -> None:
        for write in writes:
            write.error = error if isinstance(error, CrewgraphError) else schema.explained(error, "store", self._path)
        for db in self._dbs.values():
            db.rollback()

    def _connect(self) -> None:
        quick, flushing = schema.connect(self._path), schema.connect(self._path)
        quick.executescript("PRAGMA wal_autocheckpoint = 0; PRAGMA busy_timeout = 0")  # a checkpoint waits for the disk
        flushing.executescript("PRAGMA synchronous = FULL; PRAGMA busy_timeout = 0")
        self._dbs = {False: quick, True: flushing}
