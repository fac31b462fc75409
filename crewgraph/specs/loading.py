"""Finds the node that `FILE[:NAME]` names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crewgraph.crews.crew import batch
from crewgraph.engine import launch
from crewgraph.engine.context import as_node
from crewgraph.engine.importing import import_file
from crewgraph.engine.node import Node
from crewgraph.errors import UsageError, suggest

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
    if path.is_dir() or path.suffix.lower() in (".yaml", ".yml", ".json"):
        node = _from_data(path, name)
    else:
        name, node = _choose(vars(import_file(path)), name, file)
    launch.sources[node] = f"{path}:{name}".removesuffix(":")
    return node


def from_dict(data: Mapping[str, Any], *, folder: str | os.PathLike[str] = ".") -> Node:
    """A crew from what a YAML file would hold. Models, tools, middleware and types may be the objects themselves."""
    from crewgraph.specs.building import Builder

    return Builder(data, Path(folder), "crew", lambda place: f"at {'.'.join(map(str, place)) or 'the top'}").build()


def _from_data(path: Path, name: str) -> Node:
    from crewgraph.formats.yaml_file import YamlFile
    from crewgraph.specs import crewai
    from crewgraph.specs.building import Builder

    if folder := crewai.config_folder(path):
        return crewai.Project(folder).crew()
    if path.is_dir():
        raise UsageError(f"{path} is a folder without CrewAI's agents.yaml and tasks.yaml. Name a file in it.")
    file = YamlFile(path)
    return Builder(file.data, path.parent, path.name, file.where).build(name)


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
    used = {(node.kind, node.name) for node in inside if node.codec is not None}
    tops = {node: key for key, node in nodes.items() if node not in inside and (node.kind, node.name) not in used}
    for kinds in (("crew", "supervisor", "loop", "pipeline"), ("agent",), ("tool", "function")):
        if choices := [key for node, key in tops.items() if node.kind in kinds]:
            if len(choices) == 1 or "crew" in choices:
                key = "crew" if "crew" in choices else choices[0]
                return key, nodes[key]
            raise UsageError(f"{file} defines {', '.join(choices)}. Choose one, as in {file}:{choices[0]}.")
    raise UsageError(f"{file} has no crew, agent or other node at its top level. Assign one to a variable.")
