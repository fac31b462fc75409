"""Finds the node that `FILE[:NAME]` names."""

from __future__ import annotations

import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from crewgraph.crews.crew import batch
from crewgraph.engine import launch
from crewgraph.engine.context import as_node
from crewgraph.engine.node import Node
from crewgraph.errors import CrewgraphError, UsageError, describe, suggest

BATCH = "[]"
"""After a target, this stands for a batch of it."""


def load(target: str | os.PathLike[str]) -> Node:
    """The node in a Python or YAML file. Without a name, it is the one that no other in the file is made of."""
    text = os.fspath(target)
    if text.endswith(BATCH):
        inner = load(text.removesuffix(BATCH))
        node: Node = batch(inner)
        launch.sources[node] = launch.sources[inner] + BATCH
        return node
    file, _, name = (text, "", "") if os.path.exists(text) or ":" not in text[2:] else text.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.exists():
        near = suggest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
        raise UsageError(f"there is no file {file}.{near}")
    name, node = _choose(vars(import_file(path)), name, file)
    launch.sources[node] = f"{path}:{name}".removesuffix(":")
    return node


def import_file(path: Path) -> ModuleType:
    """Import a file as `python FILE` would see it, but not as the main program."""
    known = sys.modules.get(path.stem)
    if known is not None and getattr(known, "__file__", None) == str(path):
        return known
    name = path.stem if known is None and path.stem not in sys.stdlib_module_names else f"crewgraph_file_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python or YAML file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        with launch.import_only():
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        if isinstance(error, CrewgraphError) and not isinstance(error, UsageError):
            raise
        raise UsageError(f"{where}: {describe(error)}") from error
    return module


def _choose(names: dict[str, object], name: str, file: str) -> tuple[str, Node]:
    nodes = {key: value for key, value in names.items() if isinstance(value, Node)}
    if name:
        if name not in names:
            raise UsageError(f"{file} has no {name!r}.{suggest(name, nodes) or f' It defines {list(nodes)}.'}")
        return name, as_node(names[name])
    inside, stack = set[Node](), list(nodes.values())
    while stack:
        members = set(stack.pop().members()) - inside
        inside |= members
        stack += members
    # A task with its own output type holds a copy of its node, so go by name as well.
    used = {(node.kind, node.name) for node in inside}
    tops = {node: key for key, node in nodes.items() if node not in inside and (node.kind, node.name) not in used}
    for kinds in (("crew", "supervisor", "loop", "pipeline"), ("agent",), ("tool", "function")):
        if choices := [key for node, key in tops.items() if node.kind in kinds]:
            if len(choices) == 1 or "crew" in choices:
                key = "crew" if "crew" in choices else choices[0]
                return key, nodes[key]
            raise UsageError(f"{file} defines {', '.join(choices)}. Choose one, as in {file}:{choices[0]}.")
    raise UsageError(f"{file} has no crew, agent or other node at its top level. Assign one to a variable.")
