"""One attempt at one case, as checks see it."""

from __future__ import annotations

import functools
import unicodedata
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from crewgraph.checkpoints.encoding import loads
from crewgraph.engine.history import Step
from crewgraph.engine.usage import Usage
from crewgraph.engine.values import as_text
from crewgraph.models.messages import Reply
from crewgraph.nodes.delegation import folded
from crewgraph.nodes.transcript import Transcript

if TYPE_CHECKING:
    from crewgraph.evals.cases import Case


def composed(value: Any) -> Any:
    """An accented letter can be spelled in two ways that look the same."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


@dataclass
class Trial:
    case: Case
    output: Any
    """In its JSON form."""
    _step: Step

    @functools.cached_property
    def text(self) -> str:
        return str(composed(as_text(self.output)))

    @functools.cached_property
    def usage(self) -> Usage:
        return self._step.usage()

    @property
    def seconds(self) -> float:
        return max(0.0, self._step.ended - self._step.started)

    @functools.cached_property
    def _steps(self) -> list[Step]:
        return sorted((step for step in self._step.walk() if step.status), key=lambda step: step.started)

    @property
    def turns(self) -> int:
        return sum(step.info["kind"] == "model" for step in self._steps)

    @functools.cached_property
    def calls(self) -> list[tuple[str, dict[str, Any]]]:
        """Each tool call in order, with its arguments. One that a model asked for counts even if it was refused."""
        calls = []
        for step in self._steps:
            if step.info["kind"] == "model" and step.outcome:
                calls += [(it.name, it.arguments) for it in Transcript([]).add_reply(Reply(**loads(step.outcome)))]
            elif step.info["kind"] == "tool" and not step.key.startswith(("tool:", "retry:")):
                calls.append((step.info["name"], step.info["arguments"]))
        return calls

    @property
    def delegates(self) -> list[str]:
        """Every node that did some of the work."""
        named = (step.info for step in self._steps if step is not self._step)
        return [folded(info["name"]) for info in named if info["kind"] != "model"]

    @property
    def context(self) -> str:
        """The case's own, or else all that tools returned."""
        results = (as_text(loads(it.outcome)) for it in self._steps if it.outcome and it.info["kind"] == "tool")
        return self.case.context or "\n\n".join(results)
