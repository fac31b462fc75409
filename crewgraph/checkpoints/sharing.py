"""Resources that runs share while they overlap on one event loop, and that the last of them closes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable
from typing import Any, Generic, Protocol, TypeVar


class Closable(Protocol):
    async def close(self) -> None: ...


T = TypeVar("T", bound=Closable)

_open: dict[Hashable, list[Any]] = {}


class Share(Generic[T]):
    """One user's share of the resource called `name`, from now until it is exited."""

    __slots__ = ("_key", "resource")

    def __init__(self, name: Hashable, make: Callable[[], T]) -> None:
        self._key = (asyncio.get_running_loop(), name)
        held = _open.get(self._key) or _open.setdefault(self._key, [make(), 0])
        held[1] += 1
        self.resource: T = held[0]

    async def __aenter__(self) -> T:
        return self.resource

    async def __aexit__(self, *_: object) -> None:
        held = _open[self._key]
        held[1] -= 1
        if not held[1]:
            del _open[self._key]
            await self.resource.close()
