"""Builds a crew from YAML or a dict, and reports every mistake with its line."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from crewgraph.crews.crew import Crew
from crewgraph.crews.supervisor import Supervisor
from crewgraph.crews.task import Task
from crewgraph.engine.context import as_node
from crewgraph.engine.node import Node, Pipeline
from crewgraph.engine.usage import Budget
from crewgraph.errors import InvalidGraph, UsageError, describe, suggest
from crewgraph.formats.variables import expanded
from crewgraph.formats.yaml_file import Place
from crewgraph.models import Model, Price
from crewgraph.nodes.agent import Agent
from crewgraph.nodes.delegation import Delegation
from crewgraph.nodes.loop import Loop
from crewgraph.specs import shape
from crewgraph.specs.code import find, type_from
from crewgraph.specs.registry import role

_SECTIONS = ("agents", "crews", "loops", "supervisors")


class _Reported(Exception):
    """A part cannot be built, for a mistake that is already on the list."""


class Builder:
    def __init__(self, data: Mapping[str, Any], folder: Path, title: str, where: Callable[[Place], str]) -> None:
        self._folder, self._title, self._where = folder, title, where
        try:
            self._spec = shape.FileShape.model_validate(data)
        except ValidationError as error:
            found = shape.problems(error, shape.FileShape)
            raise InvalidGraph(title, [f"{where(place)}: {text}" for place, text in found]) from None
        self._faults: list[str] = []
        self._sections: dict[str, str] = {}
        for section in _SECTIONS:
            for name in getattr(self._spec, section):
                if self._sections.setdefault(name, section) != section:
                    self._faults.append(f"{where((section, name))}: {name!r} is already in {self._sections[name]}.")
        self._built: dict[str, Node] = {}
        self._building: list[str] = []

    def build(self, name: str = "") -> Node:
        """The file's crew, or one of its named parts."""
        spec = self._spec
        own = spec.name or Path(self._title).stem
        if name and name != own and name not in self._sections:
            raise UsageError(f"{self._title} has no {name!r}.{suggest(name, self._sections)}")
        for part in self._sections:
            with suppress(_Reported):
                self._node(part)
        with suppress(_Reported):
            top: Node = self._crew(own, spec, ())
        if self._faults:
            raise InvalidGraph(self._title, self._faults)
        return self._built.get(name, top)

    def _at(self, place: Place, make: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return make(*args, **options)
        except _Reported:
            raise
        except Exception as error:
            self._faults.append(f"{self._where(place)}: {describe(error)}")
            raise _Reported from None

    def _node(self, name: str) -> Node:
        if "|" in name:
            return Pipeline(*(self._node(stage.strip()) for stage in name.split("|")))
        if name in self._building:
            raise UsageError(f"{' -> '.join([*self._building, name])} goes in a circle. A node cannot contain itself.")
        if name not in self._sections:
            try:
                return as_node(find(name, self._folder))
            except UsageError as error:
                why = suggest(name, self._sections) or f" The file defines {list(self._sections)}, and {error}"
                raise error if re.search("[:.]", name) else UsageError(f"nothing is named {name!r}.{why}") from None
        if name not in self._built:
            section = self._sections[name]
            self._building.append(name)
            try:
                make = getattr(self, f"_{section[:-1]}")
                self._built[name] = make(name, getattr(self._spec, section)[name], (section, name))
            finally:
                self._building.pop()
        return self._built[name]

    def _options(self, spec: shape.Shape, place: Place, *without: str) -> dict[str, Any]:
        """The keys that were given, as Python arguments. A key means the same wherever it is used."""

        def nodes(names: list[str]) -> list[Node]:
            return [self._node(name) for name in names]

        readers: dict[str, Callable[[Any], Any]] = {
            "budget": lambda given: Budget(**given.given()),
            "delegation": lambda given: Delegation(**given.given()),
            "price": lambda given: Price(**given.given()),
            "model": lambda given: self._model(given, (*place, "model")),
            "fallbacks": lambda given: [self._model(each, (*place, "fallbacks")) for each in given],
            "output": lambda given: type_from(given, self._folder),
            "key": lambda given: find(given, self._folder) if ":" in given else given,
            **dict.fromkeys(("tools", "middleware"), self._objects),
            **dict.fromkeys(("delegates", "team", "agent", "node"), nodes),
            **dict.fromkeys(("body", "until", "when"), self._node),
            **dict.fromkeys(("base_url", "api_key"), expanded),
        }
        return {
            key: self._at((*place, key), readers[key], given) if key in readers else given
            for key, given in spec.given(*without).items()
        }

    def _objects(self, references: list[shape.Code]) -> list[Any]:
        objects: list[Any] = []
        for each in references:
            found = find(each.use, self._folder) if isinstance(each.use, str) else each.use
            if each.arguments is not None or isinstance(found, type):
                found = found(**each.arguments or {})
            objects += found if isinstance(found, list | tuple) else [found]
        return objects

    def _model(self, spec: shape.OneModel, place: Place) -> Model:
        if isinstance(spec.name, Model):
            return spec.name
        return Model(expanded(str(spec.name)), **self._options(spec, place, "name"))

    def _agent(self, name: str, spec: shape.AgentShape, place: Place) -> Any:
        options = self._options(spec, place, "role")
        if spec.role is None:
            return self._checked(place, self._at(place, Agent, name, **options))
        return self._at((*place, "role"), role, spec.role, name=name, folder=self._folder, **options)

    def _supervisor(self, name: str, spec: shape.SupervisorShape, place: Place) -> Any:
        return self._checked(place, self._at(place, Supervisor, name, **{"model": None} | self._options(spec, place)))

    def _loop(self, name: str, spec: shape.LoopShape, place: Place) -> Any:
        return self._checked(place, self._at(place, Loop, name=name, **self._options(spec, place)))

    def _task(self, name: str, spec: shape.TaskShape, place: Place) -> Any:
        if (spec.agent is None) == (spec.node is None):
            raise UsageError(f"task {name!r} needs either agent: or node: to say who does it.")
        options = self._options(spec, place)
        return Task(name, options.pop("agent" if spec.node is None else "node"), **options)

    def _crew(self, name: str, spec: shape.CrewShape, place: Place) -> Any:
        tasks = []
        for key, task in spec.tasks.items():
            try:
                tasks.append(self._at((*place, "tasks", key), self._task, key, task, (*place, "tasks", key)))
            except _Reported:
                continue
        options = self._options(spec, place, "name", "tasks", "output", "manager", *_SECTIONS)
        if manager := spec.manager:
            at = (*place, "manager")
            named = isinstance(manager.name, str) and manager.name in self._sections
            options["manager"] = self._node(manager.name) if named else self._at(at, self._model, manager, at)
        if len(tasks) < len(spec.tasks):
            raise _Reported
        crew = self._at(place, Crew, name, tasks, output=spec.output, **options)
        return self._checked(place, crew, crew.wiring.missing(None))

    def _checked(self, place: Place, node: Node, more: Any = ()) -> Node:
        """A fault's line is that of the first task that it names, or else that of the node."""
        for fault in [*node.faults(), *more]:
            named = re.match(r"task '(.+?)' |cycle: (.+?) ->", fault)
            self._faults.append(f"{self._where((*place, 'tasks', named[1] or named[2]) if named else place)}: {fault}")
        return node
