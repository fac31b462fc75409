"""Turns a `store=` argument into a `Store`."""

from __future__ import annotations

import os
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TypeAlias
from weakref import WeakKeyDictionary

from crewgraph.checkpoints.memory import MemoryStore
from crewgraph.checkpoints.sharing import Share
from crewgraph.checkpoints.sqlite import SQLiteStore
from crewgraph.checkpoints.store import Store
from crewgraph.errors import StoreError

StoreLike: TypeAlias = str | os.PathLike[str] | Store | None

DEFAULT = os.path.join(".crewgraph", "runs.db")
MEMORY = ":memory:"
POSTGRES = ("postgresql://", "postgres://")

_memories: WeakKeyDictionary[object, MemoryStore] = WeakKeyDictionary()


def locate(store: StoreLike) -> str | Store:
    if store is None:
        return os.environ.get("CREWGRAPH_STORE") or DEFAULT
    if type(store) is SQLiteStore:  # a handle belongs to one event loop, and each run may have its own
        return str(store)
    return os.fspath(store) if isinstance(store, str | os.PathLike) else store


def absolute(where: str) -> str:
    """A store's place, in a form that means the same from any folder."""
    return where if "://" in where or where == MEMORY else os.path.abspath(os.path.expanduser(where))


def open_store(store: StoreLike = None, user: object = None) -> AbstractAsyncContextManager[Store]:
    """Open a store for a block. `":memory:"` is private to `user`, a node, and lasts as long as it does."""
    where = locate(store)
    if not isinstance(where, str):
        return nullcontext(where)
    if where == MEMORY:
        return nullcontext(MemoryStore() if user is None else _memories.setdefault(user, MemoryStore()))
    if where.startswith(POSTGRES):
        from crewgraph.checkpoints.postgres import PostgresStore

        return Share(where, lambda: PostgresStore(where))
    if "://" in where:
        raise StoreError(f"there is no store for {where.partition('://')[0]}:// URLs. Give a path or postgresql://.")
    path = absolute(where)
    return Share(path, lambda: SQLiteStore(path))
