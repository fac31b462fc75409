"""Replays the errors of a function's `ctx.call`s, so that one that caught an error takes the same branch again.

Only crewgraph's own errors and Python's can be made again without their code. A call that raised another is retried.
"""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any

from crewgraph import errors
from crewgraph.engine.history import REFUSED
from crewgraph.engine.scope import Scope
from crewgraph.engine.values import Input
from crewgraph.errors import InvalidValue, StepFailed

if TYPE_CHECKING:
    from crewgraph.engine.node import Node

_RAISED = "raised"


async def call(worker: Node, scope: Scope, given: Input) -> Any:
    definition = worker.definition(scope.run.model)
    if (raised := scope.step.note(_RAISED)) is not None:
        if raised["of"] == definition:
            error: Any = _type(raised["type"])(*raised["args"])
            error.redo = raised["redo"]
            raise error
        scope.note(_RAISED, None)
    try:
        return (await worker.enter(scope, given)).load()
    except Exception as error:
        if (args := _arguments(error, scope)) is not None and REFUSED not in scope.step.notes and not scope.open:
            redo = getattr(error, "redo", None)
            scope.note(_RAISED, {"of": definition, "type": type(error).__name__, "args": args, "redo": redo})
        raise


def forget(caller: Scope, prefix: str) -> None:
    """When the function itself fails, its next attempt retries the calls that did."""
    for key, step in caller.step.children.items():
        if key.startswith(prefix) and _RAISED in step.notes:
            caller.run.write("note", step, _RAISED)


def _type(name: str) -> Any:
    kind = getattr(errors, name, None) or getattr(builtins, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, Exception) else StepFailed


def _arguments(error: Exception, scope: Scope) -> list[Any] | None:
    ours = isinstance(error, StepFailed | InvalidValue) and not error.stops_run
    if _type(type(error).__name__) is not type(error) or not (ours or type(error).__module__ == "builtins"):
        return None
    args = [*error.args, *filter(None, [getattr(error, "filename", None)] * isinstance(error, OSError))]
    if not all(type(arg) in (str, int) for arg in args):
        return None
    return [scope.run.describe(StepFailed(arg)) if isinstance(arg, str) else arg for arg in args]
