"""Hierarchical mode: a manager assigns a task, then accepts the result or sends it back."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from crewgraph.crews.decisions import choice_of, decide, record
from crewgraph.engine.node import Node
from crewgraph.engine.scope import Scope
from crewgraph.engine.typed import codec_for
from crewgraph.engine.values import Input, Live, Value, as_text
from crewgraph.errors import StepFailed
from crewgraph.models.messages import Message
from crewgraph.nodes.agent import Agent
from crewgraph.nodes.delegation import introduce


@dataclass
class Review:
    """Accept the result, or say what must change."""

    accept: bool
    feedback: str = ""


class Managed(Node):
    kind = "managed"

    def __init__(self, name: str, manager: Agent, candidates: Sequence[Node], max_revisions: int) -> None:
        self.name, self.manager, self.max_revisions = name, manager, max_revisions
        self.candidates = {candidate.name: candidate for candidate in candidates}

    @functools.cached_property
    def _assigner(self) -> Agent:
        return self.manager.returning(record("Assignment", agent=choice_of(self.candidates)))

    @functools.cached_property
    def _reviewer(self) -> Agent:
        return self.manager.returning(codec_for(Review))

    def members(self) -> Iterable[Node]:
        return (self.manager, *self.candidates.values())

    async def execute(self, scope: Scope, given: Input) -> Value:
        task, (worker, *others) = self.manager.prompt(given)[0], self.candidates.values()
        if others:
            roster = "\n".join(map(introduce, self.candidates.values()))
            question = (
                f"Assign this task to the agent best suited to it.\n\n<task>\n{task}\n</task>\n\nAgents:\n{roster}"
            )
            worker = self.candidates[(await decide(self._assigner, scope, "assign", question)).agent]

        said: list[Message] = list(scope.inherited.conversation)
        for revision in range(self.max_revisions + 1):
            work = scope.child(f"work:{revision}")
            work.hand_down(conversation=said)
            output = await worker.enter(work, given)
            question = (
                f"Review what {worker.name} made of this task. Accept it only if it does all that the task asks."
                f"\n\n<task>\n{task}\n</task>\n\n<result>\n{as_text(output.plain)}\n</result>"
            )
            review: Review = await decide(self._reviewer, scope, f"review:{revision}", question)
            if review.accept:
                return output
            feedback = f"Your manager sent that back: {review.feedback or 'it is not good enough.'}"
            if isinstance(worker, Agent):  # it goes on from its own conversation, so it knows what it has done
                said = [*said, *worker.conversation(work.step, given)]
                given = Live(f"{feedback}\nGive the whole result again, corrected.")
            elif worker.takes_prompt or not isinstance(given, dict):
                given = Live(f"{task}\n\n<earlier_result>\n{as_text(output.plain)}\n</earlier_result>\n\n{feedback}")
        raise StepFailed(
            f"{self.manager} did not accept the work of {worker}, after max_revisions={self.max_revisions}. "
            f"The last feedback was: {review.feedback}",
            redo=scope.step.child(f"review:{self.max_revisions}").path,
        )
