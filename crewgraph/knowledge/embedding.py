"""Texts as unit vectors, from a local ONNX model or through litellm, and a local reranker."""

from __future__ import annotations

import asyncio
import functools
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from crewgraph.engine.context import Context
from crewgraph.engine.ledger import Quote, Reservation
from crewgraph.engine.secrets import without_secrets
from crewgraph.engine.usage import Usage
from crewgraph.errors import ModelUnavailable, describe, needs_extra
from crewgraph.models import Model, Price, via_litellm
from crewgraph.models.messages import sendable
from crewgraph.models.prices import listing

Vectors: TypeAlias = NDArray[np.float32]

DEFAULT = "local/Xenova/all-MiniLM-L6-v2"
_BATCH = 96
_loading = threading.Lock()


class Embedder:
    """`local/` and a hub repo or folder with a mean-pooled `onnx/model.onnx`, or any litellm embedding model."""

    def __init__(
        self,
        name: str = DEFAULT,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        price: Price | None = None,
    ) -> None:
        rate = None if name.startswith("local/") else listing(name).get("input_cost_per_token")
        price = price or (None if rate is None else Price(rate * 1e6, 0))
        self.name, self._model = name, Model(name, base_url=base_url, api_key=api_key, price=price)

    async def embed(self, texts: Sequence[str], ctx: Context | None = None) -> Vectors:
        """With a `ctx`, a paid model is charged to the run's budget."""
        texts = [sendable(text).strip() or "." for text in texts]
        if self.name.startswith("local/"):
            rows = await asyncio.to_thread(self._locally, texts)
        else:
            rows = [
                row for at in range(0, len(texts), _BATCH) for row in await self._paid(texts[at : at + _BATCH], ctx)
            ]
        vectors = np.asarray(rows, np.float32)
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9), np.float32)

    def _locally(self, texts: list[str]) -> list[Any]:
        with _loading:
            model = _local(self.name.removeprefix("local/"), ranks=False)
        order = sorted(range(len(texts)), key=lambda at: len(texts[at]))  # a batch is padded to its longest
        found = dict(zip(order, model.embed([texts[at] for at in order], batch_size=16), strict=True))
        return [found[at] for at in range(len(texts))]

    async def _paid(self, texts: list[str], ctx: Context | None) -> list[Any]:
        import tenacity

        model = self._model
        if model.base_url is None and (obstacle := via_litellm.obstacle(model)):
            raise ModelUnavailable(obstacle)
        if ctx and model.price is None and any("usd" in account.limits for account in ctx._scope.inherited.accounts):
            raise ModelUnavailable(model.unpriced().replace("Model(", "Embedder("))
        await via_litellm.prepare(model)
        passing = tenacity.retry_if_exception(
            lambda error: (code := getattr(error, "status_code", 0)) in (408, 429) or code >= 500
        )
        retrying = tenacity.AsyncRetrying(
            retry=passing,
            stop=tenacity.stop_after_attempt(5),
            wait=tenacity.wait_random_exponential(0.5, 30),
            reraise=True,
        )
        try:
            rows: list[Any] = await retrying(self._attempt, texts, ctx)
        except Exception as error:
            raise ModelUnavailable(
                f"the embedder {self.name!r} failed: {without_secrets(describe(error), [model.api_key])[:500]}"
            ) from None
        return rows

    async def _attempt(self, texts: list[str], ctx: Context | None) -> list[Any]:
        model, most = self._model, sum(len(text.encode()) + 4 for text in texts)
        rate = model.price.input / 1e6 if model.price else None
        quote = Quote(self.name, most, None if rate is None else most * rate, 0, 0, 0, 0, 0)
        held, usage = ctx and Reservation(ctx._scope, lambda: quote), None
        try:
            if ctx and held:
                await held.acquire()
                held.record()
                usage = held.worst
                await ctx._scope.run.commit()
            key = model.api_key or (model.base_url and "none")  # a provider's key must not go to another server
            reply = await sys.modules["litellm"].aembedding(
                self.name, texts, api_base=model.base_url, api_key=key, max_retries=0, timeout=120
            )
            if tokens := reply.usage and reply.usage.prompt_tokens:
                usage = Usage(1, tokens, 0, None if rate is None else tokens * rate)
        except Exception as error:
            usage = Usage(refused_calls=1) if getattr(error, "status_code", 408) != 408 else usage
            raise
        finally:
            if held:
                held.settle(usage)
        return [row["embedding"] for row in sorted(reply.data, key=lambda row: row["index"])]


def rerank(repo: str, query: str, texts: list[str]) -> list[float]:
    with _loading:
        model = _local(repo, ranks=True)
    return list(model.rerank(sendable(query), texts, batch_size=8))


@functools.cache
def _local(repo: str, *, ranks: bool) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with needs_extra("a local embedder", "knowledge"):
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
        from fastembed.rerank.cross_encoder import TextCrossEncoder

    name, source = f"crewgraph/{repo}", ModelSource(hf=repo)
    folder = repo if os.path.isdir(repo) else _downloaded(repo)
    if ranks:
        TextCrossEncoder.add_custom_model(name, source)
        return TextCrossEncoder(name, specific_model_path=folder)
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, source, dim=0)
    return TextEmbedding(name, specific_model_path=folder)


def _downloaded(repo: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        for name in (
            "onnx/model.onnx",
            "config.json",
            "tokenizer.json",
            "tokenizer_config.json",
            "special_tokens_map.json",
        ):
            if not isinstance(file := try_to_load_from_cache(repo, name), str):
                if name.endswith(".onnx"):
                    print(f"Getting {repo} from Hugging Face. This happens once.", file=sys.stderr)
                file = hf_hub_download(repo, name)
    except Exception as error:
        raise ModelUnavailable(f"cannot get {name} of {repo}: {error} Check the name, or give a folder.") from None
    return str(Path(str(file)).parent)
