"""An index that a cluster shares, on PostgreSQL with pgvector 0.8 or later. Words are ranked by `ts_rank`."""

from __future__ import annotations

import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from crewgraph.errors import StoreError, describe, needs_extra
from crewgraph.knowledge.embedding import Vectors
from crewgraph.knowledge.index import Document, Hit, Where, check_embedder

with needs_extra("an index on PostgreSQL", "postgres"):
    import asyncpg

_TABLES = """
CREATE EXTENSION IF NOT EXISTS vector SCHEMA public;
CREATE SCHEMA crewgraph_{kind};
CREATE TABLE embedder (name text NOT NULL, format int NOT NULL DEFAULT 1);
CREATE TABLE documents (id bigserial PRIMARY KEY, space text, source text, stamp text, metadata jsonb, expires float8,
    UNIQUE (space, source));
CREATE INDEX ON documents (expires);
CREATE TABLE chunks (id bigserial PRIMARY KEY, document bigint REFERENCES documents ON DELETE CASCADE, text text,
    words tsvector, vector halfvec({size}));
CREATE INDEX ON chunks (document);
CREATE INDEX ON chunks USING gin (words);
CREATE INDEX ON chunks USING hnsw (vector halfvec_cosine_ops)
"""
_FIND = """
SELECT c.id, c.text, d.source, {score}, d.metadata FROM chunks c JOIN documents d ON d.id = c.document
WHERE d.space = $2 AND d.expires > $3 AND NOT EXISTS (
    SELECT FROM jsonb_each($4::jsonb) w WHERE NOT EXISTS (
        SELECT FROM jsonb_array_elements(w.value) v WHERE d.metadata -> w.key @> v.value)) {order} LIMIT $5"""
_ADD = "INSERT INTO chunks VALUES (DEFAULT, $1, $2, to_tsvector('english', $2 || ' ' || $3), $4::text::halfvec)"
_QUERY = "websearch_to_tsquery('english', $1)"
_BY_WORDS = _FIND.format(score=f"ts_rank(words, {_QUERY}, 1)", order=f"AND words @@ {_QUERY} ORDER BY 4 DESC")
_BY_VECTOR = _FIND.format(score="1 - (vector <=> $1::text::halfvec)", order="ORDER BY vector <=> $1::text::halfvec")


class PostgresIndex:
    def __init__(self, url: str, kind: str, embedder: str) -> None:
        self._url, self._kind, self._embedder = url, kind, embedder

    @asynccontextmanager
    async def _transaction(self, *, writes: bool = False) -> AsyncIterator[tuple[Any, bool]]:
        """A connection, and whether the index has been built."""
        settings = {"search_path": f"crewgraph_{self._kind},public", "hnsw.iterative_scan": "strict_order"}
        try:
            db = await asyncpg.connect(self._url, timeout=10, server_settings=settings)
            try:
                async with db.transaction():
                    if writes:
                        await db.execute("SELECT pg_advisory_xact_lock(hashtext($1))", f"crewgraph_{self._kind}")
                    if built := await db.fetchval(
                        "SELECT count(*) FROM pg_namespace WHERE nspname = $1", f"crewgraph_{self._kind}"
                    ):
                        ((name, format),) = await db.fetch("SELECT name, format FROM embedder")
                        if format > 1:
                            raise StoreError(f"the {self._kind} index has a newer format. Upgrade crewgraph.")
                        check_embedder(name, self._embedder)
                    yield db, bool(built)
            finally:
                await db.close()
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            raise StoreError(f"cannot use the {self._kind} index: {describe(error)}. It needs pgvector.") from error

    async def stamps(self, space: str) -> dict[str, str]:
        query = "SELECT source, stamp FROM documents WHERE space = $1 AND expires > $2"
        async with self._transaction() as (db, built):
            return dict(await db.fetch(query, space, time.time())) if built else {}

    async def put(self, space: str, documents: Sequence[Document], remove: Sequence[str] = ()) -> None:
        async with self._transaction(writes=True) as (db, built):
            if not built:
                if not documents:
                    return
                await db.execute(_TABLES.format(kind=self._kind, size=documents[0].vectors.shape[1]))
                await db.execute("INSERT INTO embedder VALUES ($1)", self._embedder)
            old = [*remove, *(document.source for document in documents)]
            await db.execute(
                "DELETE FROM documents WHERE space = $1 AND source = ANY($2) OR expires < $3", space, old, time.time()
            )
            for it in documents:
                row = (space, it.source, it.stamp, json.dumps(it.metadata), it.expires)
                id = await db.fetchval("INSERT INTO documents VALUES (DEFAULT, $1, $2, $3, $4, $5) RETURNING id", *row)
                await db.executemany(
                    _ADD,
                    [(id, *texts, str(vector.tolist())) for texts, vector in zip(it.chunks, it.vectors, strict=True)],
                )

    async def find(
        self, space: str, words: list[str], vector: Vectors, most: int, where: Where
    ) -> tuple[dict[int, Hit], dict[int, Hit]]:
        async def best(query: str, wanted: str) -> dict[int, Hit]:
            rows = await db.fetch(query, wanted, space, time.time(), json.dumps(where), most)
            return {id: Hit(text, source, score, json.loads(metadata)) for id, text, source, score, metadata in rows}

        async with self._transaction() as (db, built):
            if not built:
                return {}, {}
            return await best(_BY_WORDS, " or ".join(words)), await best(_BY_VECTOR, str(vector.tolist()))
