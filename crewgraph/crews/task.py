"""A task: a node, a name, and the edges that its prompt and parameters imply."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from crewgraph.engine.context import as_node
from crewgraph.engine.frozen import Frozen
from crewgraph.engine.node import Node, checked_name, checked_options
from crewgraph.engine.templates import holes
from crewgraph.engine.typed import codec_for
from crewgraph.engine.usage import Budget
from crewgraph.errors import UsageError

ITEM = "item"
_NO_EDGES: Mapping[str, str] = {}


class Task(Frozen):
    """One job of a crew.

    Args:
        node: Who does it. In a hierarchical crew, a list of candidates for the manager to choose among.
        prompt: A template. `{facts}` is the output of task `facts`, or else a run input.
        needs: More edges, as a list of names, or as `{own name: task}` to rename.
        when: A predicate whose parameters are edges. If it is false, the task is skipped.
        each: A task or input that gives a list. The node runs once for each element, given as `item`.
        key: A field name or function that names each item, so that an edited list still resumes.
        output: The type of the result, or of each item's.
        context: What an agent gets of the agents that it needs: their `"outputs"`, their last N messages,
            `"all"` their messages, or a `"summary"` of them.
        spread: In a cluster, hand the task, or each of its items, to any worker.
    """

    def __init__(
        self,
        name: str,
        node: Any,
        prompt: str | None = None,
        *,
        needs: Sequence[str] | Mapping[str, str] = (),
        when: Callable[..., Any] | Node | None = None,
        each: str | None = None,
        key: str | Callable[[Any], object] | None = None,
        output: Any = None,
        retries: int = 0,
        timeout: float | None = None,
        on_error: Literal["fail", "skip", "collect"] = "fail",
        budget: Budget | None = None,
        context: Literal["outputs", "all", "summary"] | int = "outputs",
        spread: bool = False,
    ) -> None:
        checked_name(name, "a Task")
        if budget is not None:
            checked_options(budget)
        if not isinstance(prompt, str | None):
            raise UsageError(f"the prompt of task {name!r} must be text, but is {prompt!r:.80}.")
        candidates = tuple(map(as_node, node)) if isinstance(node, list | tuple) else (as_node(node),)
        if not candidates:
            raise UsageError(f"task {name!r} has an empty list of candidates. Give it a node.")
        if output is not None:
            candidates = tuple(candidate.returning(codec_for(output)) for candidate in candidates)
        edges = _edges(name, needs) if needs else _NO_EDGES
        # Set in one go, since a graph may have 100,000 of these.
        vars(self).update(
            name=name, candidates=candidates, node=candidates[0], prompt=prompt, needs=edges, each=each, key=key,
            when=None if when is None else as_node(when), retries=retries, timeout=timeout, on_error=on_error,
            budget=budget, context=context, spread=spread,
        )  # fmt: skip

    name: str
    candidates: tuple[Node, ...]
    node: Node
    prompt: str | None
    needs: Mapping[str, str]
    """The source of each further value, by the name that the task knows it by."""
    when: Node | None
    each: str | None
    key: str | Callable[[Any], object] | None
    retries: int
    timeout: float | None
    on_error: str
    budget: Budget | None
    context: str | int
    spread: bool

    def __repr__(self) -> str:
        return f"task {self.name!r}"

    def uses(self) -> Mapping[str, bool]:
        """The names in its prompt, or else its node's parameters, and whether each is required."""
        if self.prompt is not None:
            return holes(self.prompt)
        if self.each is not None and self.item_name() != ITEM:
            return {ITEM: True}
        return self.node.inputs

    def item_name(self) -> str:
        """A node with just one input gets the item as that, whatever it is called."""
        inputs = self.node.inputs
        sole = len(inputs) == 1 and self.prompt is None and not inputs.keys() & self.needs.keys()
        return next(iter(inputs)) if sole else ITEM

    def faults(self) -> Iterator[str]:
        if "/" in self.name or ":" in self.name:
            yield f"{self} has a / or : in its name, and those separate the parts of a path. Rename it."
        if self.on_error not in ("fail", "skip", "collect"):
            yield f'{self} has on_error={self.on_error!r}. Choose "fail", "skip" or "collect".'
        if not isinstance(self.retries, int) or self.retries < 0:
            yield f"{self} has retries={self.retries!r}. Give a whole number, zero or more."
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            yield f"{self} has timeout={self.timeout!r}. Give a number of seconds above zero."
        if self.context != "outputs":
            if self.context not in ("all", "summary") and not (isinstance(self.context, int) and self.context > 0):
                yield f'{self} has context={self.context!r}. Choose "outputs", "all", "summary" or a number.'
            if self.node.kind != "agent":
                yield f"{self} has context=, which only an agent can read."
        if self.prompt is not None and sum(self.node.inputs.values()) > 1:
            yield f"{self} has a prompt, but {self.node} takes several inputs by name. Drop the prompt."
        if self.each is None:
            if self.key is not None:
                yield f"{self} has key= without each=."
        elif not (self.node.takes_any or self.node.takes_prompt or ITEM in self.uses() or ITEM in self.needs.values()):
            yield f"{self} runs for each of {self.each!r}, but never uses the item. Name a parameter or a hole `item`."


def _edges(task: str, needs: Any) -> Mapping[str, str]:
    named = [needs] if isinstance(needs, str | Task) else needs
    pairs: Iterable[tuple[Any, Any]] = named.items() if isinstance(named, Mapping) else ((need, need) for need in named)
    edges = {getattr(own, "name", own): getattr(source, "name", source) for own, source in pairs}
    if not all(isinstance(name, str) for pair in edges.items() for name in pair):
        raise UsageError(f"task {task!r} has needs={needs!r:.80}. Give the names of tasks.")
    return edges
