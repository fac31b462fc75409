"""Answers a question from the answer to one that means the same."""

from __future__ import annotations

import os
import re
import time
from typing import Any

from crewgraph.checkpoints.encoding import dumps, loads
from crewgraph.engine.context import Context
from crewgraph.engine.middleware import Next
from crewgraph.engine.typed import digest
from crewgraph.knowledge.embedding import DEFAULT, Embedder
from crewgraph.knowledge.index import Document
from crewgraph.knowledge.memory import Scoped, Whose
from crewgraph.models import Reply, Request

MAX_QUESTION = 500
"""In a longer text, a difference that matters hardly moves the vector."""
_TELLING = re.compile(r"\d+(?:[.,]\d+)*|\b(?:not|no|never|without|cannot)\b|n['’]t\b|[-+*/<>=]")


class SemanticCache(Scoped):
    """Reuses a direct answer to a short question. All else in the request must be the same, as must the question's
    numbers and negations. An answer that took a tool call is never reused.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = ".crewgraph/semantic-cache.db",
        *,
        scope: Whose,
        threshold: float = 0.95,
        seconds: float = 3600,
        embedder: Embedder | str = DEFAULT,
    ) -> None:
        super().__init__(path, "cache", scope, embedder)
        self._threshold, self._seconds = threshold, seconds

    async def model(self, ctx: Context, request: Request, next: Next) -> Any:
        *earlier, last = request.messages
        question, model = last["content"], request.model
        if last["role"] != "user" or not isinstance(question, str) or len(question) > MAX_QUESTION or "\0" in question:
            return await next(request)
        rest = [model.name, model.base_url, model.params, request.params, earlier, [it.spec for it in request.tools]]
        setting = digest(dumps([rest, _TELLING.findall(question.lower())], lossy=True))
        space, vectors = f"{self._space(ctx)} {setting}", await self._embedder.embed([question], ctx)
        for hit in (await self._index.find(space, [], vectors[0], 1, {}))[1].values() if not ctx.redone else ():
            if hit.score >= self._threshold:
                return Reply(**loads(bytes.fromhex(hit.metadata["reply"])))
        reply: Reply = await next(request)
        if reply.finish == "stop" and not reply.calls:
            about, expires = {"reply": dumps(reply.to_dict()).hex()}, time.time() + self._seconds
            await self._index.put(space, [Document(question, "", about, [(question, "")], vectors, expires)])
        return reply
