"""Cuts a document into chunks. Each comes with context, which helps it to be found and is not shown."""

from __future__ import annotations

import asyncio
import re

import numpy as np
from semantic_text_splitter import MarkdownSplitter, TextSplitter

from crewgraph.engine.context import Context
from crewgraph.knowledge.embedding import Embedder
from crewgraph.nodes.agent import Agent

Chunks = list[tuple[str, str]]

SITUATE = "In one sentence, say what the passage is about and where it sits in the document, to help a search find it."
_HEADING = re.compile(r"^(#{1,6}) +(.+)|^```(?s:.*?)^```", re.MULTILINE)


def by_structure(text: str, size: int) -> Chunks:
    """At headings, then paragraphs, then sentences. The context is the headings that a chunk comes under."""
    headings = [(match.start(), len(match[1]), match[2]) for match in _HEADING.finditer(text) if match[1]][::-1]
    chunks, above = Chunks(), dict[int, str]()
    for start, chunk in MarkdownSplitter(size).chunk_indices(text):
        while headings and headings[-1][0] <= start:
            _, level, title = headings.pop()
            above = {depth: name for depth, name in above.items() if depth < level} | {level: title[:200]}
        context = " > ".join(above.values())
        if chunks and (lone := re.fullmatch(r"#{1,6} +(.*)", chunks[-1][0])) and lone[1] in context:
            chunks.pop()  # a lone heading, which this chunk's context has
        chunks.append((chunk, context))
    return chunks


async def by_meaning(text: str, size: int, embedder: Embedder, ctx: Context | None) -> Chunks:
    """Where neighbouring sentences are least alike."""
    splitter = TextSplitter(size, trim=False)
    sentences = [
        part for it in re.split(r"(?<=[.!?]\s)|(?<=\n\n)", text) for part in splitter.chunks(it) if part.strip()
    ]
    if len(sentences) < 3:
        return by_structure(text, size)
    vectors = await embedder.embed(sentences, ctx)
    likeness = np.sum(vectors[1:] * vectors[:-1], axis=1)
    low, chunks = likeness.mean() - likeness.std(), [sentences[0]]
    for sentence, alike in zip(sentences[1:], likeness, strict=True):
        if alike < low or len(chunks[-1]) + len(sentence) > size:
            chunks.append("")
        chunks[-1] += sentence
    return [(chunk.strip(), "") for chunk in chunks]


async def situated(text: str, chunks: Chunks, writer: Agent, ctx: Context) -> Chunks:
    """Adds a model's sentence to the context of each chunk."""
    places = asyncio.Semaphore(8)

    async def one(chunk: str, context: str) -> tuple[str, str]:
        async with places:
            said = await ctx.call(writer, {"document": text[:6000], "section": context, "passage": chunk})
        return chunk, f"{context}\n{said}".strip()

    outcomes = await asyncio.gather(*(one(*chunk) for chunk in chunks), return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]
