"""Where runs are kept: the record format, the `Store` protocol and its implementations."""

from crewgraph.checkpoints.memory import MemoryStore
from crewgraph.checkpoints.opening import StoreLike, open_store
from crewgraph.checkpoints.sqlite import SQLiteStore
from crewgraph.checkpoints.store import Claim, RunInfo, Store

__all__ = ["Claim", "MemoryStore", "RunInfo", "SQLiteStore", "Store", "StoreLike", "open_store"]
