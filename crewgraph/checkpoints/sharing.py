"""Resources that runs share while they overlap on one event loop, and that the last of them closes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from typing import Any, Protocol, TypeVar


class Closable(Protocol):
    async def close(self) -> None: ...


T = TypeVar("T", bound=Closable)

_open: dict[Hashable, list[Any]] = {}


@asynccontextmanager
async def shared(name: Hashable, make: Callable[[], T]) -> AsyncIterator[T]:
    key = (asyncio.get_running_loop(), name)
    if key not in _open:
        _open[key] = [make(), 0]
    held = _open[key]
    held[1] += 1
    try:
        yield held[0]
    finally:
        held[1] -= 1
        if not held[1]:
            del _open[key]
            await held[0].close()
