"""Repeats a node until a judge is satisfied."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from crewgraph.checkpoints.encoding import dumps
from crewgraph.engine.context import as_node
from crewgraph.engine.node import Node, checked_name
from crewgraph.engine.scope import Scope
from crewgraph.engine.typed import codec_for
from crewgraph.engine.values import NOTHING, Input, Value, as_text
from crewgraph.errors import StepFailed
from crewgraph.nodes.agent import Agent

_OWN = ("previous", "round", "feedback", "output")
MAX_UNCHANGED = 2
"""Rounds in a row that may give the same output as the one before."""


@dataclass(frozen=True)
class Verdict:
    """Whether the work is good enough. If it is not, the feedback says what to change."""

    done: bool
    feedback: str = ""


def as_judge(node: Node) -> Node:
    """An agent without an output type of its own gives a `Verdict`."""
    return node.returning(codec_for(Verdict)) if isinstance(node, Agent) and not node.typed else node


class Loop(Node):
    """Runs `body` until `until` accepts its output. Running out of rounds is a failure.

    Both get the loop's inputs, `round` (from 1), and the last round's `previous` output and `feedback`.
    `until` also gets `output`, and answers with a bool or a `Verdict`.
    """

    kind = "loop"

    def __init__(self, body: Any, *, until: Any, max_rounds: int, name: str | None = None) -> None:
        self.body, judge, self.max_rounds = as_node(body), as_node(until), max_rounds
        self.name = self.body.name if name is None else checked_name(name, "a Loop")
        self.until = as_judge(judge)
        # A predicate's only parameter is the output, whatever it is called, unless the body has an input so named.
        only = next(iter(judge.inputs)) if len(judge.inputs) == 1 else "output"
        self._output_as = "output" if only in (*_OWN, *self.body.inputs) else only
        inputs: dict[str, bool] = {}
        for name, required in [*self.body.inputs.items(), *judge.inputs.items()]:
            if name not in (*_OWN, self._output_as):
                inputs[name] = inputs.get(name, False) or required
        self.inputs, self.takes_any, self.takes_prompt = inputs, self.body.takes_any, self.body.takes_prompt

    def members(self) -> Iterable[Node]:
        return (self.body, self.until)

    def faults(self) -> Iterator[str]:
        if not isinstance(self.max_rounds, int) or self.max_rounds < 1:
            yield f"{self} has max_rounds={self.max_rounds!r}. Give a whole number, 1 or more."
        if self.body.inputs.get("output"):
            yield f"the body of {self} takes 'output', which only `until` gets. Use 'previous'."

    async def execute(self, scope: Scope, given: Input) -> Value:
        inputs, last, unchanged = self.bind(given), dict[str, Value](), 0
        for number in range(1, self.max_rounds + 1):
            values = inputs | last | {"round": Value(dumps(number))}
            output = await self.body.enter(scope.child(f"round:{number}"), _share(self.body, values))
            values[self._output_as] = output
            judge = scope.child(f"until:{number}")
            judge.hand_down(conversation=())
            verdict = (await self.until.enter(judge, _share(self.until, values))).plain
            done = verdict.get("done") if isinstance(verdict, dict) else verdict
            if not isinstance(done, bool | int | None) or (done is None and verdict is not None):
                raise StepFailed(
                    f"`until` of {self} must give a bool or a Verdict, but gave {as_text(verdict)[:200]!r}.",
                    redo=judge.step.path,
                )
            if done:
                return output
            feedback = verdict.get("feedback") if isinstance(verdict, dict) else None
            now = {"previous": output} | ({"feedback": Value(dumps(feedback))} if feedback else {})
            unchanged = unchanged + 1 if "previous" in last and last["previous"].digest == output.digest else 0
            if unchanged >= MAX_UNCHANGED and "round" not in self.until.inputs:
                raise StepFailed(
                    f"{self} has stalled: rounds {number - unchanged} to {number} gave the same output, "
                    f"and `until` would not accept it. Change a prompt and resume, or make `until` a function that "
                    f"takes round, to poll or to accept a last draft.{_remark(now)}"
                )
            last = now
        raise StepFailed(
            f"{self} was not done after max_rounds={self.max_rounds}. Raise it and resume to go on.{_remark(last)}"
        )


def _remark(last: dict[str, Value]) -> str:
    return f" The last feedback was: {as_text(last['feedback'].plain)[:500]}" if "feedback" in last else ""


def _share(node: Node, values: dict[str, Value]) -> Input:
    """What a node takes of a round's values. In the first round, a required `previous` or `feedback` is None."""
    blanks = {name: NOTHING for name in ("previous", "feedback") if node.inputs.get(name)}
    return blanks | {name: value for name, value in values.items() if node.takes_any or name in node.inputs}
