"""A crew: tasks in a validated graph."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from crewgraph.checkpoints.encoding import dumps
from crewgraph.crews.manager import Managed
from crewgraph.crews.shift import Shift
from crewgraph.crews.task import Task
from crewgraph.crews.wiring import Wiring
from crewgraph.engine.context import as_node
from crewgraph.engine.middleware import Middleware
from crewgraph.engine.node import Node, Setting, checked_name, checked_options
from crewgraph.engine.scope import Scope
from crewgraph.engine.usage import Budget
from crewgraph.engine.values import Input, Value
from crewgraph.errors import UsageError, nearest, suggest
from crewgraph.models.model import Model
from crewgraph.nodes.agent import Agent

MODES = ("parallel", "sequential", "hierarchical")


class Crew(Node):
    """Runs each task as soon as the tasks that it needs are done.

    Args:
        mode: `sequential` runs one task at a time. `hierarchical` has `manager` assign and review agents' tasks.
        concurrency: The most tasks, and items of an `each`, at work at once. A nested crew counts as one.
        output: The task whose result is the crew's. By default the only final task, or a dict of them all.
        max_revisions: How often a manager may send one task back.
    """

    kind = "crew"

    def __init__(
        self,
        name: str,
        tasks: Iterable[Task],
        *,
        mode: Literal["parallel", "sequential", "hierarchical"] = "parallel",
        manager: Agent | Model | str | None = None,
        concurrency: int | None = None,
        output: str | None = None,
        budget: Budget | None = None,
        middleware: Sequence[Middleware] = (),
        description: str = "",
        max_revisions: int = 2,
    ) -> None:
        self.name, self.description = checked_name(name, "a Crew"), description
        self.tasks = tuple(tasks)
        for task in self.tasks:
            if not isinstance(task, Task):
                raise UsageError(f"{self} has {task!r:.80} among its tasks. Wrap it, as in Task('name', node).")
        self.mode, self.concurrency, self.output, self.max_revisions = mode, concurrency, output, max_revisions
        self.manager = manager if isinstance(manager, Agent | None) else Agent("manager", manager)
        self.budget, self.middleware = budget, checked_options(budget, middleware)
        self.wiring = Wiring(self.tasks)
        self.inputs = self.wiring.inputs
        self.takes_any = self.takes_prompt = bool(self.wiring.open)

    @functools.cached_property
    def workers(self) -> dict[str, Node]:
        """Who carries out each task, under the manager if there is one."""

        def worker(task: Task) -> Node:
            if self.manager is None or (len(task.candidates) == 1 and task.node.kind != "agent"):
                return task.node
            return Managed(task.name, self.manager, task.candidates, self.max_revisions)

        return {task.name: worker(task) for task in self.tasks}

    @functools.cached_property
    def shape(self) -> bytes:
        """The graph as it is recorded, for reports and forks."""
        return dumps(self.wiring.graph.needs)

    async def execute(self, scope: Scope, given: Input) -> Value:
        return await Shift(self, scope, self.bind(given)).run()

    def members(self) -> Iterable[Node]:
        return (*self.workers.values(), *(task.when for task in self.tasks if task.when is not None))

    def traits(self) -> Any:
        return [self.output, [[task.name, task.prompt, task.needs, task.each, task.context] for task in self.tasks]]

    def faults(self) -> Iterator[str]:
        yield from self.wiring.faults()
        if self.mode not in MODES:
            yield f"mode={self.mode!r} is not one of {', '.join(MODES)}.{suggest(str(self.mode), MODES)}"
        if (self.mode == "hierarchical") != (self.manager is not None):
            yield 'mode="hierarchical" and manager= go together. Give both, or neither.'
        if self.concurrency is not None and not (isinstance(self.concurrency, int) and self.concurrency > 0):
            yield f"concurrency={self.concurrency!r} must be a whole number above zero, or None for no limit."
        if not isinstance(self.max_revisions, int) or self.max_revisions < 0:
            yield f"max_revisions={self.max_revisions!r} must be a whole number, zero or more."
        if self.output is not None and self.output not in self.wiring.tasks:
            hint = (
                suggest(self.output, self.wiring.tasks) if isinstance(self.output, str) else " A type goes on a Task."
            )
            yield f"output={self.output!r} must name one of its tasks.{hint}"
        for task in self.tasks if self.manager is None else ():
            if len(task.candidates) > 1:
                yield f'{task} has several candidates, so it needs mode="hierarchical" and a manager to choose.'

    def input_faults(self, given: Input | None) -> Iterator[str]:
        named = None if given is None else self.bind(given)
        yield from self.wiring.missing(named)
        for name in (given.keys() & self.wiring.tasks.keys()) if isinstance(given, dict) else ():
            yield f"the input {name!r} has the name of a task, whose output would hide it. Rename one of them."
        if isinstance(given, dict) and not self.takes_any:
            absent = [name for name, required in self.inputs.items() if not required and name not in given]
            for name in given.keys() - self.inputs.keys():
                if meant := nearest(name, absent, 0.8):
                    yield f"nothing uses the input {name!r}. Did you mean {meant!r}?"
        for name in sorted(self.wiring.open) if named == {} else ():
            yield f"task {name!r} has nothing to work on. Give it a prompt or needs=, or give the crew an input."

    def obstacles(self, setting: Setting) -> Iterator[str]:
        for task in self.tasks:
            for node in (self.workers[task.name], task.when):
                if node is not None and node.kind != "function":
                    yield from node.obstacles_once(setting.under(task.budget))


def batch(node: Any, *, concurrency: int | None = 16, **options: Any) -> Crew:
    """A crew that runs `node` on each of a list of inputs. `options` are those of a `Task`.

    Its output keeps the order of the inputs, with a `Failure` in the place of each that failed.
    """
    worker = as_node(node)
    task = Task("results", _Whole(worker), each="inputs", **{"on_error": "collect", **options})
    return Crew(f"batch of {worker.name}", [task], concurrency=concurrency)


class _Whole(Node):
    """Gives a node its item as `run` would give it an input."""

    kind = "batch"
    inputs = {"item": True}  # noqa: RUF012

    def __init__(self, inner: Node) -> None:
        self.inner, self.name = inner, inner.name

    def members(self) -> Iterable[Node]:
        return (self.inner,)

    def returning(self, codec: Any) -> Node:
        return _Whole(self.inner.returning(codec))

    async def enter(self, scope: Scope, given: Input) -> Value:
        item = self.bind(given)["item"]
        named = isinstance(item.plain, dict) and all(
            name in item.plain for name, needed in self.inner.inputs.items() if needed
        )
        return await self.inner.enter(
            scope, {name: Value(dumps(v)) for name, v in item.plain.items()} if named else item
        )
