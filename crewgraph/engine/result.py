"""What a run gives back."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from crewgraph.engine.history import History, Pending, Step
from crewgraph.engine.retrying import failures_of
from crewgraph.engine.sources import Source, sources_of
from crewgraph.engine.usage import Usage
from crewgraph.engine.values import Failure, Value
from crewgraph.errors import RunUnfinished, listed, suggest


class Result:
    """The state of a run when it returned: `completed`, `paused`, `cancelled`, or `failed` inside `RunFailed`."""

    def __init__(
        self, run_id: str, status: str, history: History, output: Value | None, tasks: Mapping[str, Value]
    ) -> None:
        self.run_id, self.status = run_id, status
        self.usage: Usage = history.usage()
        """Totals over every attempt at the run."""
        self.pending: list[Pending] = history.waiting()
        self._history, self._output, self._tasks = history, output, tasks

    @functools.cached_property
    def output(self) -> Any:
        if self._output is None:
            waits = listed([f"{pending.id}: {pending.question}" for pending in self.pending])
            how = f"Resume it with answers={{id: value}}. It waits for:{waits}" if waits else "Resume it first."
            raise RunUnfinished(f"run {self.run_id!r} is {self.status}, so it has no output. {how}")
        return self._output.load()

    def __getitem__(self, task: str) -> Any:
        """The output of one of the crew's tasks. A skipped task gives None."""
        if task in self._tasks:
            return self._tasks[task].load()
        known = self._history.root.note("graph", {})
        if task in known:
            raise RunUnfinished(f"task {task!r} has not finished: run {self.run_id!r} is {self.status}.")
        raise KeyError(f"run {self.run_id!r} has no task {task!r}.{suggest(str(task), known)}")

    def __contains__(self, task: str) -> bool:
        return task in self._tasks

    @functools.cached_property
    def costs(self) -> dict[str, dict[str, Usage]]:
        """Usage by `task`, `agent`, `tool` and `model`."""
        return costs(self._history)

    @functools.cached_property
    def sources(self) -> list[Source]:
        """The passages that searches gave to agents, by their numbers."""
        return sources_of(self._history, self._output and self._output.plain)

    @functools.cached_property
    def failures(self) -> list[Failure]:
        """What `on_error` collected or skipped. Resume with `retry_failed=True` to try these again."""
        return failures_of(self._history)

    def to_dict(self) -> dict[str, Any]:
        return outcome_of(self.run_id, self.status, self._history, self._output and self._output.plain)

    def _repr_html_(self) -> str:
        from crewgraph.viz.html import notebook_result

        return notebook_result(self.run_id, self.status, self._history)

    def __repr__(self) -> str:
        return f"<Result of run {self.run_id!r}: {self.status}; {self.usage}>"


def outcome_of(run_id: str, status: str, history: History, output: Any) -> dict[str, Any]:
    failures = list(map(asdict, failures_of(history)))
    sources = [asdict(source) for source in sources_of(history, output)]
    return (
        {
            "run_id": run_id,
            "status": status,
            "output": output,
            "usage": history.usage().to_dict(),
            "pending": [asdict(pending) for pending in history.waiting()],
        }
        | ({"failures": failures} if failures else {})
        | ({"sources": sources} if sources else {})
    )


def costs(history: History) -> dict[str, dict[str, Usage]]:
    """Each call counts under the nearest task, agent and tool above it, so no table counts a call twice."""

    @functools.cache
    def owners(step: Step) -> dict[str, str]:
        above = owners(step.parent) if step.parent else {}
        info = step.info
        own = {info["kind"]: info["name"]} if info.get("kind") in ("agent", "tool") else {}
        if step.parent and "graph" in step.parent.notes:
            own["task"] = "/".join(filter(None, [above.get("task"), step.key.partition(":")[0]]))
        return above | own

    tables: dict[str, dict[str, Usage]] = {"task": {}, "agent": {}, "tool": {}, "model": {}}
    for step in history.spenders:
        for model, usage in step.spends:
            for by, name in (owners(step) | ({"model": model} if model else {})).items():
                tables[by][name] = tables[by].get(name, Usage()) + usage
    return tables
