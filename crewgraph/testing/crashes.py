"""Crashes a run at every journal write in turn, and checks that it comes to the same end."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from crewgraph.checkpoints import Claim, Store, StoreLike, open_store
from crewgraph.checkpoints.encoding import loads
from crewgraph.checkpoints.opening import MEMORY
from crewgraph.checkpoints.records import Records
from crewgraph.engine.history import History, Pending
from crewgraph.engine.launch import new_run_id
from crewgraph.engine.node import Node
from crewgraph.engine.result import Result
from crewgraph.engine.views import run_sync
from crewgraph.errors import RunFailed, StoreError

_MAX_PAUSES = 200


class _Crash(StoreError):
    """Stands for the death of the process: nothing more is written."""


class _Fragile:
    """A store that dies at one write. With `power_cut`, it also loses all that was not flushed."""

    def __init__(self, store: Store, fatal: int, power_cut: bool) -> None:
        self._store, self._fatal, self._power_cut = store, fatal, power_cut
        self._unflushed: list[bytes] = []
        self.writes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def append(self, claim: Claim, entry: bytes, *, flush: bool) -> None:
        if claim.info.run_id.startswith("session:"):
            return await self._store.append(claim, entry, flush=flush)
        self.writes += 1
        if self.writes == self._fatal:
            self._unflushed.clear()
            raise _Crash("a simulated crash")
        self._unflushed.append(entry)
        if flush or not self._power_cut:
            entries, self._unflushed = self._unflushed, []
            for each in entries:
                await self._store.append(claim, each, flush=flush)
        return None

    async def release(self, claim: Claim, status: str, summary: dict[str, Any], entry: bytes = b"") -> None:
        try:
            await self.append(claim, entry, flush=True)
        except _Crash:
            await self._store.release(claim, "crashed", {})
            raise
        await self._store.release(claim, status, summary)


def check_crashes(
    make: Node | Callable[[], Node],
    input: Any = None,
    *,
    answer: Callable[[Pending], Any] | None = None,
    power_cut: bool = False,
    store: StoreLike = MEMORY,
    **options: Any,
) -> int:
    """Run a node to its end, then again with a crash at each write. Returns the number of crashes tried.

    After each crash the run is resumed. It must give the same output, repeat no step that was recorded as
    finished, and start no unsafe call twice without asking. Otherwise this raises `AssertionError`.

    Args:
        make: The node, or a function that builds it afresh for each attempt, as a new process would.
        answer: Answers pauses. By default a call in doubt is run again, and any other pause ends the run.
        power_cut: Also lose what was committed but not flushed.
        store: Where to keep the trial runs, which are deleted afterwards.
        options: Passed to `run`.
    """

    async def play(real: Store, fatal: int) -> tuple[tuple[str, Any], bool]:
        fragile, run_id = _Fragile(real, fatal, power_cut), new_run_id()
        result, permitted = await _to_the_end(make, input, answer, options | {"run_id": run_id, "store": fragile})
        claim = await real.claim(run_id)
        await real.delete(claim)
        _check_journal(run_id, claim.entries, permitted, fatal)
        return (result.status, result.to_dict()["output"]), 0 < fatal <= fragile.writes

    async def play_all() -> int:
        async with open_store(store) as real:
            expected, _ = await play(real, 0)
            for fatal in itertools.count(1):
                outcome, crashed = await play(real, fatal)
                if outcome != expected:
                    raise AssertionError(
                        f"after a crash at write {fatal} it gave {outcome!r:.500}, not {expected!r:.500}"
                    )
                if not crashed:
                    break
        return fatal - 1

    return run_sync(play_all())


async def _to_the_end(
    make: Any, input: Any, answer: Callable[[Pending], Any] | None, options: Any
) -> tuple[Result, list[str]]:
    answers: dict[str, Any] = {}
    permitted: dict[str, str] = {}
    for _ in range(_MAX_PAUSES):
        node: Node = make if isinstance(make, Node) else make()
        try:
            result = await node.arun(input, **options, answers=answers)
        except _Crash:
            answers = {}
            continue
        except RunFailed as failure:
            result = failure.result
            break
        doubts = {pending.id: pending.path for pending in result.pending if pending.kind == "unknown_outcome"}
        answers = {pending.id: answer(pending) for pending in result.pending} if answer else dict.fromkeys(doubts, True)
        permitted |= doubts
        if not answers:
            break
    else:
        raise AssertionError(f"the run was still pausing after {_MAX_PAUSES} answers")
    return result, list(permitted.values())


def _check_journal(run_id: str, entries: list[bytes], permitted: list[str], fatal: int) -> None:
    history = History()
    for kind, path, time, label, payload in Records(run_id).read(entries):
        step = history.at(path)
        if kind == "start" and step.value is not None:
            raise AssertionError(f"after a crash at write {fatal}, the finished step {path!r} ran again")
        if kind == "start" and step.status == "running" and loads(payload).get("unsafe"):
            if path not in permitted:
                raise AssertionError(f"after a crash at write {fatal}, the unsafe call {path!r} ran again unasked")
            permitted.remove(path)
        history.apply(kind, step, time, label, payload)
