"""Replays the errors of a function's `ctx.call`s, so that one that caught an error takes the same branch again.

Only a failed step's error, or a built-in one with plain arguments, can be made again. Any other call is retried.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from crewgraph import errors
from crewgraph.engine.history import RAISED, REFUSED
from crewgraph.engine.scope import Scope
from crewgraph.engine.values import Input
from crewgraph.errors import InvalidValue, StepFailed

if TYPE_CHECKING:
    from crewgraph.engine.node import Node


async def call(worker: Node, scope: Scope, given: Input, is_awaited: Callable[[], bool]) -> Any:
    """`is_awaited` is false once the function has unwound, and so cannot catch anything."""
    definition = worker.definition(scope.run.model)
    if (raised := scope.step.note(RAISED)) is not None:
        if raised["of"] == definition:
            raise _rebuilt(raised)
        scope.note(RAISED, None)
    try:
        return (await worker.enter(scope, given)).load()
    except Exception as error:
        if (args := _arguments(error)) is None or REFUSED in scope.step.notes or scope.open or not is_awaited():
            raise
        kept = [scope.message_of(StepFailed(arg)) if isinstance(arg, str) else arg for arg in args]
        redo = getattr(error, "redo", None)
        scope.note(RAISED, {"of": definition, "type": type(error).__name__, "args": kept, "redo": redo})
        if (raised := scope.step.note(RAISED))["args"] != args:  # a replay must get the same as this
            raise _rebuilt(raised) from None
        raise


def _rebuilt(raised: dict[str, Any]) -> Any:
    error = _type(raised["type"])(*raised["args"])
    error.redo = raised["redo"]
    return error


def _type(name: str) -> Any:
    kind = getattr(errors, name, None) or getattr(builtins, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, Exception) else StepFailed


def _arguments(error: Exception) -> list[Any] | None:
    ours = isinstance(error, StepFailed | InvalidValue) and not error.stops_run
    if _type(type(error).__name__) is not type(error) or not (ours or type(error).__module__ == "builtins"):
        return None
    args = [*error.args, *filter(None, [getattr(error, "filename", None)] * isinstance(error, OSError))]
    return args if all(type(arg) in (str, int) for arg in args) else None
