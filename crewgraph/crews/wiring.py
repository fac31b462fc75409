"""Turns the names that tasks use into a graph, and finds everything that is wrong with it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from crewgraph.crews.task import ITEM, Task
from crewgraph.engine.graph import MAX_JOBS, Graph
from crewgraph.errors import nearest, suggest

_SUGGESTIONS = 20
"""Looking for a near miss is slow in a large crew, so only the first faults get one."""


class Edge(NamedTuple):
    name: str
    """What the task calls the value."""
    source: str
    """A task, or else a run input."""
    required: bool
    role: str
    """`use` (in a prompt or as a parameter), `need`, `when` or `each`."""


def edges_of(task: Task) -> list[Edge]:
    needs, uses = task.needs, task.uses()
    edges = [Edge(name, needs.get(name, name), required, "use") for name, required in uses.items()]
    edges += [Edge(name, source, True, "need") for name, source in needs.items() if name not in uses]
    if task.when is not None:
        edges += [Edge(name, needs.get(name, name), required, "when") for name, required in task.when.inputs.items()]
    if task.each is not None:
        edges.append(Edge(task.each, needs.get(task.each, task.each), True, "each"))
    return edges


def is_item(task: Task, edge: Edge) -> bool:
    return task.each is not None and edge.source == ITEM and edge.role != "each"


class Wiring:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self._listed = tasks
        self.tasks = {task.name: task for task in tasks}
        self.edges = {name: edges_of(task) for name, task in self.tasks.items()}
        self.inputs: dict[str, bool] = {}
        self.open: set[str] = set()
        """The tasks that name nothing to work on, and so get the crew's whole input."""
        needs: dict[str, list[str]] = {}
        for name, task in self.tasks.items():
            before: dict[str, None] = {}
            for edge in self.edges[name]:
                if is_item(task, edge):
                    continue
                if edge.source in self.tasks:
                    before[edge.source] = None
                else:
                    self.inputs[edge.source] = edge.required or self.inputs.get(edge.source, False)
            needs[name] = list(before)
            if task.node.takes_prompt and task.prompt is None and task.each is None and not task.needs:
                self.open.add(name)
        self.graph = Graph(needs)
        self.finals = [name for name, after in zip(needs, self.graph.successors, strict=True) if not after]

    def faults(self) -> Iterator[str]:
        if not self.tasks:
            yield "it has no tasks."
        if len(self._listed) > MAX_JOBS:
            yield f"it has {len(self._listed):,} tasks, and the limit is {MAX_JOBS:,}. Split it over several runs."
        if len(self.tasks) < len(self._listed):
            for name, count in Counter(task.name for task in self._listed).items():
                if count > 1:
                    yield f"{count} tasks are named {name!r}. Give each its own name."
        for task in self._listed:
            yield from task.faults()
        for cycle in self.graph.cycles():
            path = cycle if len(cycle) < 20 else [*cycle[:10], "...", *cycle[-3:]]
            yield f"cycle: {' -> '.join(path)}. To repeat steps, put them in a Loop."

    def missing(self, given: Collection[str] | None) -> Iterator[str]:
        """Names that nothing supplies. While the input is unknown, only those that look like a slip."""
        unknown = {name for name in self.inputs if given is None or name not in given}
        budget = _SUGGESTIONS
        for task in self.tasks.values() if unknown else ():
            for edge in self.edges[task.name]:
                if edge.source not in unknown or is_item(task, edge):
                    continue
                budget -= 1
                others = [name for name in (*self.tasks, *(given or ())) if name != task.name] if budget > 0 else []
                in_prompt = edge.role == "use" and task.prompt is not None and edge.name == edge.source
                if given is None:
                    slip = edge.required and (
                        (edge.role == "need" and edge.name == edge.source) or nearest(edge.source, others, 0.85)
                    )
                    if not slip or (edge.role == "each" and not nearest(edge.source, others, 0.85)):
                        continue
                elif not edge.required:
                    continue
                form = "{{{}}}" if in_prompt else "{!r}"
                hint = suggest(edge.source, others, form) or " Pass it as an input, or add a task of that name."
                verb = "uses" if edge.role in ("use", "when") else "needs"
                yield f"{task} {verb} {form.format(edge.source)}, which is neither a task nor an input.{hint}"
