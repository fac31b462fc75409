"""A searchable collection of files."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from crewgraph.checkpoints.encoding import dumps, plain
from crewgraph.engine.context import Context
from crewgraph.engine.run import log
from crewgraph.engine.sources import number_for
from crewgraph.engine.usage import Budget
from crewgraph.engine.views import run_sync
from crewgraph.errors import CrewgraphError, InvalidGraph, InvalidValue, RunFailed, RunUnfinished, UsageError, describe
from crewgraph.formats.documents import BINARY, read_document
from crewgraph.knowledge import chunking as cutting
from crewgraph.knowledge.embedding import DEFAULT, Embedder, rerank
from crewgraph.knowledge.index import Document, Hit, open_index, search
from crewgraph.models import Model
from crewgraph.models.messages import sendable
from crewgraph.nodes.agent import Agent
from crewgraph.nodes.function import node
from crewgraph.nodes.tool import Tool, tool

__all__ = ["Changes", "Hit", "Knowledge"]

_READ = {*BINARY, ".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".html", ".htm", ".xhtml", ".csv", ".tsv"}
_QUIET_SECONDS = 3
_BATCH = 256
"""Chunks that are embedded and saved together. An interrupted `add` loses no more than these."""


@dataclass
class Changes:
    """What `add` did, as lists of files."""

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Of a kind that is not read, or a link that leads out of the folder."""
    failed: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return ", ".join(f"{len(files):,} {what}" for what, files in vars(self).items() if files) or "no files"


class Knowledge:
    """An index at `path`, which is a SQLite file or a `postgresql://` URL.

    Args:
        chunking: Cut by `structure`, or where the `meaning` shifts.
        context_model: A model that writes a sentence of context for each chunk.
        reranker: Puts the best hits in a better order: a hub repo or folder with an ONNX cross-encoder, or a
            function of the query and the texts that gives their scores.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = ".crewgraph/knowledge.db",
        *,
        embedder: Embedder | str = DEFAULT,
        chunking: Literal["structure", "meaning"] = "structure",
        chunk_size: int = 900,
        context_model: Model | str | None = None,
        reranker: str | Callable[[str, list[str]], Iterable[float]] | None = None,
    ) -> None:
        if chunking not in ("structure", "meaning") or not (isinstance(chunk_size, int) and chunk_size >= 50):
            raise UsageError('chunking must be "structure" or "meaning", and chunk_size 50 characters or more.')
        self._embedder = Embedder(embedder) if isinstance(embedder, str) else embedder
        self._index = open_index(path, "knowledge", self._embedder.name)
        self._chunking, self._size = chunking, chunk_size
        self._reranker = functools.partial(rerank, reranker) if isinstance(reranker, str) else reranker
        self._writer = Agent("context", context_model, instructions=cutting.SITUATE) if context_model else None

    def add(
        self, source: str | os.PathLike[str], *, metadata: Mapping[str, Any] | None = None, budget: Budget | None = None
    ) -> Changes:
        """Bring the index up to date with a file or folder. `budget` caps what embedders and models spend on it."""
        if budget is None and self._writer is None:
            return run_sync(self.aadd(source, metadata=metadata))

        async def indexing(ctx: Context) -> Changes:
            return await self.aadd(source, metadata=metadata, ctx=ctx)

        try:
            result = node(indexing).run(store=":memory:", budget=budget)
        except RunFailed as failure:
            raise failure.__cause__ or failure from None
        if result.pending:
            raise RunUnfinished(f"indexing has used its budget ({result.usage}). Add again to go on from there.")
        added: Changes = result.output
        return added

    async def aadd(
        self, source: str | os.PathLike[str], *, metadata: Mapping[str, Any] | None = None, ctx: Context | None = None
    ) -> Changes:
        """Inside a run, pass `ctx`, and the run is charged."""
        if self._writer is not None and ctx is None:
            return await asyncio.to_thread(self.add, source, metadata=metadata)
        top, report, known = Path(source).expanduser().resolve(), Changes(), await self._index.stamps("")
        gone = {name for name in known if name == str(top) or name.startswith(os.path.join(top, ""))}
        if not (top.exists() or gone):
            raise UsageError(f"there is no file or folder {source}.")
        files, batch, waiting, shown = list(_files(top, report)), list[Document](), 0, time.monotonic()
        settings = dumps([metadata, self._chunking, self._size, bool(self._writer)], "metadata")
        for done, file in enumerate(files):
            name = sendable(str(file))
            try:
                stamp, text = await asyncio.to_thread(_read, file, settings, known.get(name))
            except (CrewgraphError, OSError) as error:
                report.failed[name] = describe(error)
            else:
                (report.unchanged if text is None else report.updated if name in known else report.added).append(name)
                if text is not None:
                    about = {"source": name, "name": sendable(file.name), "type": file.suffix[1:].lower()} | plain(
                        metadata or {}
                    )
                    batch.append(Document(name, stamp, about, await self._chunks(text, ctx), None))  # type: ignore[arg-type]
                    waiting += len(batch[-1].chunks)
            if waiting >= _BATCH or (batch and (self._writer or done + 1 == len(files))):
                await self._save(batch, ctx)
                batch, waiting = [], 0
            if time.monotonic() - shown > _QUIET_SECONDS:
                shown = time.monotonic()
                print(f"Indexing: {done + 1:,} of {len(files):,} files", file=sys.stderr)
        # What a file that can no longer be read once said may be untrue by now.
        gone -= {*report.added, *report.updated, *report.unchanged}
        gone -= {name for name in report.skipped if not os.path.islink(name)}  # it was once added by name
        await self._index.put("", [], sorted(gone))
        report.removed = sorted(gone - report.failed.keys())
        for name, problem in report.failed.items():
            log.warning("%r was not indexed: %s", name, problem)
        return report

    async def _chunks(self, text: str, ctx: Context | None) -> cutting.Chunks:
        if self._chunking == "meaning":
            chunks = await cutting.by_meaning(text, self._size, self._embedder, ctx)
        else:
            chunks = cutting.by_structure(text, self._size)
        chunks = chunks or [(text[: self._size], "")]
        return await cutting.situated(text, chunks, self._writer, ctx) if self._writer and ctx else chunks

    async def _save(self, documents: list[Document], ctx: Context | None) -> None:
        texts = [f"{context}\n{text}" for document in documents for text, context in document.chunks]
        vectors = await self._embedder.embed(texts, ctx)
        for document in documents:
            document.vectors, vectors = vectors[: len(document.chunks)], vectors[len(document.chunks) :]
        await self._index.put("", documents)

    def search(self, query: str, k: int = 5, where: Mapping[str, Any] | None = None) -> list[Hit]:
        """`where` maps keys of the metadata, or `source`, `name` or `type`, to a value or a list of allowed ones."""
        return run_sync(self.asearch(query, k, where))

    async def asearch(
        self, query: str, k: int = 5, where: Mapping[str, Any] | None = None, *, ctx: Context | None = None
    ) -> list[Hit]:
        if not isinstance(k, int) or k < 1:
            raise UsageError(f"k={k!r} must be a whole number above zero.")
        if not (query := sendable(query[:4000]).strip()):
            return []
        (vector,) = await self._embedder.embed([query], ctx)
        hits = await search(self._index, "", query, vector, max(k, 20) if self._reranker else k, plain(where or {}))
        if self._reranker and hits:
            scores = await asyncio.to_thread(self._reranker, query, [hit.text for hit in hits])
            hits = [replace(hit, score=float(score)) for hit, score in zip(hits, scores, strict=True)]
        return sorted(hits, key=lambda hit: -hit.score)[:k]

    def tool(self, name: str = "search_knowledge", *, k: int = 5, where: Any = None) -> Tool:
        """A search for agents, with numbered passages. `where` may be a function of the `Context`."""

        async def search_knowledge(ctx: Context, query: str) -> str:
            """Search the documents. Cite each passage that you rely on by its number, as in [1]."""
            if not (wanted := where(ctx) if callable(where) else where) and callable(where):
                raise InvalidGraph(name, ["its where= gave no filter, which would show every document."])
            hits = await self.asearch(query, k, wanted, ctx=ctx)
            shown = (f"[{number_for(ctx._scope, it.source, it.text)}] {Path(it.source).name}\n{it.text}" for it in hits)
            return "\n\n".join(shown) or "Nothing was found."

        return tool(search_knowledge, name=name, read_only=True)


def _files(top: Path, report: Changes) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        report.failed[str(error.filename)] = describe(error)

    if not top.is_dir():
        yield from [top] * top.exists()
        return
    for folder, below, names in os.walk(top, onerror=unreadable):
        below[:] = sorted(name for name in below if not name.startswith(".") and name != "node_modules")
        for file in (Path(folder, name) for name in sorted(names) if not name.startswith((".", "~$"))):
            if (
                file.suffix.lower() in _READ
                and file.is_file()
                and (not file.is_symlink() or file.resolve().is_relative_to(top))
            ):
                yield file
            else:
                report.skipped.append(str(file))


def _read(file: Path, settings: bytes, known: str | None) -> tuple[str, str | None]:
    """The file's stamp, and its text unless that is the `known` one."""
    with file.open("rb") as data:
        stamp = hashlib.file_digest(data, lambda: hashlib.sha256(settings)).hexdigest()
    if stamp == known:
        return stamp, None
    if not (text := sendable(read_document(file)).replace("\0", "").strip()):
        raise InvalidValue("it has no text. A scan needs OCR first")
    return stamp, text
