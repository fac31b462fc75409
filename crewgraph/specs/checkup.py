"""Checks that a project could run here: its store, keys, models, definition and extras."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from crewgraph.checkpoints.opening import MEMORY, locate
from crewgraph.engine.node import Node
from crewgraph.engine.runs import Runs
from crewgraph.errors import CrewgraphError, describe
from crewgraph.models.model import Model, as_model
from crewgraph.models.via_litellm import KEYS
from crewgraph.nodes.agent import Agent
from crewgraph.specs.loading import load

_EXTRAS = {
    "local": "xllamacpp",
    "mcp": "mcp",
    "documents": "markitdown",
    "sql": "sqlalchemy",
    "server": "cronsim",
    "postgres": "asyncpg",
    "temporal": "temporalio",
    "knowledge": "fastembed",
    "evals": "sqlglot",
    "otlp": "opentelemetry.exporter",
}


class Finding(NamedTuple):
    level: str
    """`ok`, `note` or `fault`."""
    subject: str
    message: str


def checkup(target: str | None, store: str | None, model: str | None, *, ping: bool = False) -> Iterator[Finding]:
    """Nothing is sent to a model unless `ping` is set."""
    yield _store(store)
    keys = [name for names in KEYS.values() for name in names if os.environ.get(name)]
    yield Finding("ok" if keys else "note", "keys", f"{', '.join(keys) or 'no provider key'} set")
    try:
        node = load(target) if target else None
        model = model or os.environ.get("CREWGRAPH_MODEL")
        if node is not None:
            node.validate()
            faults = dict.fromkeys(node.obstacles_to_run(model, None, None))
            yield from [Finding("fault", str(node), fault) for fault in faults] or [Finding("ok", str(node), "valid")]
        models = {each.name: each for each in [*([as_model(model)] if model else []), *(_models(node) if node else [])]}
        yield from (_model(each, ping) for each in models.values())
        if not models and node is None:
            yield Finding("note", "model", "CREWGRAPH_MODEL is not set, so each agent must name its own")
    except CrewgraphError as error:
        yield Finding("fault", target or "model", str(error))
    missing = [extra for extra, module in _EXTRAS.items() if importlib.util.find_spec(module) is None]
    absent = f"not installed: {', '.join(missing)}. Add one with crewgraph[NAME]"
    yield Finding("note", "extras", absent) if missing else Finding("ok", "extras", "all installed")
    for program, use in (("dot", "SVG and PNG graphs need Graphviz"), ("bwrap", "the sandbox needs bubblewrap")):
        yield Finding("ok", program, "found") if shutil.which(program) else Finding("note", program, use)


def _store(store: str | None) -> Finding:
    where = str(locate(store))
    try:
        Runs(store).list(limit=1)
    except CrewgraphError as error:
        return Finding("fault", "store", str(error))
    if "://" in where or where == MEMORY:
        return Finding("ok", "store", "reachable")
    path = Path(where).expanduser().resolve()
    folder = next(parent for parent in path.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK) and (os.access(path, os.W_OK) or not path.exists())):
        return Finding("fault", "store", f"{path} cannot be written. Choose another path with --store.")
    return Finding("ok", "store", str(path))


def _models(node: Node) -> Iterator[Model]:
    if isinstance(node, Agent) and node.model is not None:
        yield from (node.model, *node.model.fallbacks)
    for member in dict.fromkeys(node.members()):
        yield from _models(member)


def _model(model: Model, ping: bool) -> Finding:
    subject = f"model {model.name}"
    if obstacle := model.transport.obstacle(model):
        return Finding("fault", subject, obstacle)
    if model.route == "via_litellm" and not model.provider:
        return Finding("fault", subject, "it names no provider. Write PROVIDER/MODEL, or give a base_url.")
    try:
        if ping:
            Agent("doctor", model).run("Say ok.", store=MEMORY)
    except CrewgraphError as error:
        return Finding("fault", subject, describe(error))
    if model.price is None:
        return Finding("note", subject, "it is not in the price table. Check its name, or give it a Price.")
    return Finding("ok", subject, "it answers" if ping else "set up; --ping makes one small call")
