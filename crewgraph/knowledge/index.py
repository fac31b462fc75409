"""What an index keeps, and the hybrid search over it. Documents, memories and cached replies all use one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from crewgraph.checkpoints.opening import POSTGRES
from crewgraph.checkpoints.sidecar import terms
from crewgraph.errors import UsageError
from crewgraph.knowledge.embedding import Vectors

FOREVER = 1e18
Where = Mapping[str, list[Any]]


@dataclass
class Document:
    source: str
    stamp: str
    """Changes whenever the document would be indexed differently."""
    metadata: dict[str, Any]
    chunks: list[tuple[str, str]]
    """Each text, with context that is searched but not shown."""
    vectors: Vectors
    expires: float = FOREVER


@dataclass(frozen=True)
class Hit:
    text: str
    source: str
    score: float
    """Higher is better. It orders the hits of one search, and means nothing between searches."""
    metadata: dict[str, Any] = field(default_factory=dict)


class Index(Protocol):
    """Nothing in one `space` is ever found from another."""

    async def stamps(self, space: str) -> dict[str, str]: ...

    async def put(self, space: str, documents: Sequence[Document], remove: Sequence[str] = ()) -> None:
        """Replace documents by source and remove others, along with any that have expired, all or nothing."""

    async def find(
        self, space: str, words: list[str], vector: Vectors, most: int, where: Where
    ) -> tuple[dict[int, Hit], dict[int, Hit]]:
        """The best chunks by words and by vector, each in order. The score of the latter is the cosine."""


def open_index(path: str | os.PathLike[str], kind: str, embedder: str) -> Index:
    if str(path).startswith(POSTGRES):
        from crewgraph.knowledge.postgres_index import PostgresIndex

        return PostgresIndex(str(path), kind, embedder)
    from crewgraph.knowledge.sqlite_index import SQLiteIndex

    return SQLiteIndex(Path(path, f"{kind}.db") if os.path.isdir(path) else Path(path), kind, embedder)


def check_embedder(built_with: str | None, embedder: str) -> None:
    if built_with not in (None, embedder):
        raise UsageError(
            f"this index was built with the embedder {built_with!r}, whose vectors cannot be compared with those of "
            f"{embedder!r}. Use that embedder, or build a new index."
        )


async def search(
    index: Index, space: str, query: str, vector: Vectors, most: int, where: Mapping[str, Any] | None = None
) -> list[Hit]:
    """Reciprocal rank fusion of both searches."""
    wanted = {key: list(it) if isinstance(it, list | tuple | set) else [it] for key, it in (where or {}).items()}
    rankings = await index.find(space, terms(query), vector, max(2 * most, 30), wanted)
    hits, scores = rankings[0] | rankings[1], dict[int, float]()
    for ranking in rankings:
        for rank, id in enumerate(ranking, 1):
            scores[id] = scores.get(id, 0) + 1 / (60 + rank)
    best = sorted(scores, key=scores.__getitem__, reverse=True)[:most]
    return [Hit(hits[id].text, hits[id].source, scores[id], hits[id].metadata) for id in best]
