"""The transport for `local/` models: llama.cpp inside this process."""

from __future__ import annotations

import asyncio
import importlib.util
import os
import secrets
import threading
from typing import Any

from crewgraph.engine.run import Run
from crewgraph.errors import MissingExtra, ModelUnavailable
from crewgraph.models.model import Model
from crewgraph.models.parser import Fault, Parser
from crewgraph.threads import Job

_servers: dict[tuple[str, int | None], Any] = {}
_loading = threading.Lock()


def obstacle(model: Model) -> str | None:
    source = model.name.removeprefix("local/")
    if importlib.util.find_spec("xllamacpp") is None:
        return str(MissingExtra(f"model {model.name!r}", "local"))
    if not os.path.isfile(os.path.expanduser(source)) and not _hub_name(source):
        return f"model {model.name!r} is neither a GGUF file nor a hub name. Write local/PATH.gguf or local/OWNER/REPO."
    return None


def _hub_name(source: str) -> bool:
    parts = source.split("/")
    return source[:1].isalnum() and (len(parts) > 2 if source.endswith(".gguf") else len(parts) == 2)


async def prepare(model: Model) -> None:
    if (model.name, model.context_tokens) not in _servers:
        await Job(lambda: _load(model)).result()


def _load(model: Model) -> None:
    import xllamacpp

    from crewgraph.models.weights import gguf_file

    with _loading:
        if (key := (model.name, model.context_tokens)) in _servers:
            return
        params = xllamacpp.CommonParams()
        params.model.path = str(gguf_file(model.name.removeprefix("local/")))
        params.n_ctx = model.context_tokens
        params.verbosity, params.offline, params.warmup, params.ui = -1, True, False, False
        # The library always listens on a port too. We never use it, so lock it with a key that nobody has.
        params.hostnames, params.api_keys = ["127.0.0.1"], [secrets.token_hex(32)]
        try:
            _servers[key] = xllamacpp.Server(params)
        except RuntimeError as error:
            raise ModelUnavailable(
                f"llama.cpp cannot load {params.model.path}: {error}. Is it a whole GGUF file?"
            ) from None


async def send(model: Model, body: dict[str, Any], parser: Parser, run: Run) -> None:
    chunks: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
    abandoned = False

    def deliver(chunk: dict[str, Any] | None) -> bool:
        if not abandoned:
            run.loop.call_soon_threadsafe(chunks.put_nowait, chunk)
        return abandoned  # True stops the generation

    def generate() -> None:
        try:
            _servers[model.name, model.context_tokens].handle_chat_completions(body, deliver)
        except Exception as error:
            raise Fault(str(error), 400) from None
        finally:
            deliver(None)

    job = Job(generate)
    try:
        while (chunk := await chunks.get()) is not None:
            parser.feed(chunk)
        await job.result()
    finally:
        abandoned = True
