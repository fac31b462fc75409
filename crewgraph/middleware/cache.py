"""Answers a repeated model request or tool call from an earlier one, across runs and processes."""

from __future__ import annotations

import functools
import hashlib
import os
import sqlite3
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

from crewgraph.checkpoints.encoding import dumps, loads
from crewgraph.checkpoints.sidecar import Sidecar
from crewgraph.engine.context import Context
from crewgraph.engine.middleware import Middleware, Next
from crewgraph.errors import InvalidGraph, UsageError
from crewgraph.models import Reply, Request
from crewgraph.nodes.tool import Tool, ToolCall

_TABLES = """
CREATE TABLE cache (key BLOB PRIMARY KEY, made REAL NOT NULL, expires REAL NOT NULL, value BLOB NOT NULL);
CREATE INDEX cache_by_expiry ON cache (expires)
"""


class Cache(Middleware):
    """An exact cache. A hit costs nothing, and is recorded like any other result.

    Args:
        seconds: How long an entry is good for.
        tools: The read-only tools whose results may be reused. Only you know which go stale, so none is by default.
        models: Whether to reuse models' replies.
        scope: A function of the `Context` that names who an entry belongs to. A tool that takes a `Context` may
            answer each user differently, so caching it needs one.
        path: The SQLite file that holds the entries.
    """

    def __init__(
        self,
        seconds: float = 3600,
        *,
        tools: Iterable[str | Tool] = (),
        models: bool = True,
        scope: Callable[[Context], object] | None = None,
        path: str | os.PathLike[str] = ".crewgraph/cache.db",
    ) -> None:
        if not isinstance(seconds, int | float) or seconds <= 0:
            raise UsageError(f"Cache(seconds={seconds!r}) must be a number above zero.")
        self._seconds, self._models, self._scope = seconds, models, scope
        self._names = {getattr(each, "name", each) for each in ([tools] if isinstance(tools, str) else tools)}
        self._file = Sidecar(Path(path), "cache", _TABLES)

    async def model(self, ctx: Context, request: Request, next: Next) -> Any:
        if not self._models:
            return await next(request)
        model = request.model
        asked = [model.name, model.base_url, model.params, model.max_output_tokens, request.params, request.messages]

        async def ask() -> bytes:
            return dumps((await next(request)).to_dict())

        return Reply(**loads(await self._recall(ctx, [asked, [each.spec for each in request.tools]], ask)))

    async def tool(self, ctx: Context, call: ToolCall, next: Next) -> Any:
        tool = call.tool
        if tool.name not in self._names or tool.approval or call.approval:
            return await next(call)
        if not tool.read_only or tool.name == "delegate":
            raise InvalidGraph("a Cache", [f"{tool} is not read_only, so its calls cannot be skipped."])
        if tool.signature.context and self._scope is None:
            raise InvalidGraph("a Cache", [f"{tool} takes a Context, so say whose results they are with scope=."])

        async def run() -> bytes:
            return tool.codec.dump(await next(call), "result")

        return tool.codec.load(await self._recall(ctx, [tool.fn.__module__, tool.spec, call.arguments], run))

    async def _recall(self, ctx: Context, question: Any, work: Callable[[], Awaitable[bytes]]) -> bytes:
        key = hashlib.sha256(dumps([self._scope and self._scope(ctx), question], lossy=True)).digest()
        # A step that is being done again wants another answer, not the one that failed it.
        if not ctx.redone and (found := await self._file.acall(functools.partial(self._get, key), writes=False)):
            return found
        value = await work()
        await self._file.acall(functools.partial(self._put, key, value))
        return value

    def _get(self, key: bytes, db: sqlite3.Connection) -> bytes | None:
        query = "SELECT value FROM cache WHERE key = ? AND min(expires, made + ?) > ?"
        row = db.execute(query, (key, self._seconds, time.time())).fetchone()
        return bytes(row[0]) if row else None

    def _put(self, key: bytes, value: bytes, db: sqlite3.Connection) -> None:
        now = time.time()
        db.execute("DELETE FROM cache WHERE expires < ?", (now,))
        db.execute("REPLACE INTO cache VALUES (?, ?, ?, ?)", (key, now, now + self._seconds, value))
