"""The two time limits of a request: for the whole answer, and for silence once the answer has begun."""

from __future__ import annotations

import asyncio
from types import TracebackType

from crewgraph.models.model import Model
from crewgraph.models.parser import Fault, Parser


class Deadline:
    """Turns lateness into a `Fault`. One timer serves both limits, so that a chunk costs nothing."""

    __slots__ = ("_cancels", "_end", "_late", "_model", "_parser", "_task", "_timer")

    def __init__(self, model: Model, parser: Parser) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._model, self._parser, self._task = model, parser, task
        self._cancels, self._late = task.cancelling(), ""
        self._end = task.get_loop().time() + model.timeout

    def __enter__(self) -> None:
        first = min(self._model.stall_timeout, self._model.timeout)
        self._timer = self._task.get_loop().call_later(first, self._look, 0)

    def _look(self, seen: int) -> None:
        loop, model, chunks = self._task.get_loop(), self._model, self._parser.chunks
        if (now := loop.time()) < self._end and not chunks == seen > 0:
            self._timer = loop.call_at(min(now + model.stall_timeout, self._end), self._look, chunks)
            return
        silent = now < self._end
        self._late = f"silent for {model.stall_timeout} s" if silent else f"no whole answer in {model.timeout} s"
        self._task.cancel()

    def __exit__(self, kind: type[BaseException] | None, *_: BaseException | TracebackType | None) -> None:
        self._timer.cancel()
        if self._late and self._task.uncancel() <= self._cancels and kind is asyncio.CancelledError:
            raise Fault(f"timed out: {self._late}") from None
        if kind is not None and issubclass(kind, TimeoutError):
            raise Fault("timed out") from None
