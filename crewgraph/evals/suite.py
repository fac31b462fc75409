"""A suite is a node, so it is parallel, budgeted and resumable like any other.

Only the subject's and the judges' work is recorded. Checks are worked out on every pass, so a run can be resumed with
new checks and scored again for nothing.
"""

from __future__ import annotations

import inspect
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from crewgraph.checkpoints.encoding import dumps
from crewgraph.engine.context import Context, as_node
from crewgraph.engine.middleware import Middleware, Next
from crewgraph.engine.node import Node
from crewgraph.engine.result import Result
from crewgraph.engine.run import Pause
from crewgraph.engine.scheduler import schedule
from crewgraph.engine.scope import Scope
from crewgraph.engine.typed import digest
from crewgraph.engine.values import Input, Live, Value, as_input, input_digest
from crewgraph.errors import InvalidGraph, RunUnfinished, StepFailed, UsageError, describe, stops_run
from crewgraph.evals import checks, judging
from crewgraph.evals.cases import Case, case_from, load_cases
from crewgraph.evals.results import Report
from crewgraph.evals.trial import Trial
from crewgraph.models import Model


class _Approving(Middleware):
    async def tool(self, ctx: Context, call: Any, next: Next) -> Any:
        return await next(call.replace(approval=False))


class Suite(Node):
    kind = "suite"

    def __init__(
        self,
        subject: Node,
        cases: list[Case],
        repeats: int = 1,
        concurrency: int = 16,
        judge_model: Model | str | None = None,
    ) -> None:
        if not cases or min(repeats, concurrency) < 1:
            raise UsageError("a suite needs cases, and repeats and concurrency of 1 or more.")
        self.name, self.subject, self.cases = f"eval of {subject.name}", subject, cases
        self.repeats, self.concurrency = repeats, concurrency
        self.judge = judging.judge_on(judge_model)

    def members(self) -> Iterable[Node]:
        return (self.subject, *([self.judge] if any(case.rubrics for case in self.cases) else []))

    def input_of(self, case: Case) -> Any:
        """In a CSV cell, several inputs are written as a JSON object."""
        named = checks.data(case.input) if self.subject.inputs else None
        return named if isinstance(named, dict) and named.keys() & self.subject.inputs.keys() else case.input

    async def execute(self, scope: Scope, given: Input) -> Value:
        seen, keys = Counter[str](), []
        inputs = [as_input(self.input_of(case)) for case in self.cases]
        for each in inputs:  # by input, so that an edited file still resumes
            seen[mark := input_digest(each)] += 1
            keys.append(f"{mark}.{seen[mark]}")
        outcomes: list[Any] = [None] * (len(keys) * self.repeats)

        async def attempt(at: int) -> None:
            number, repeat = divmod(at, self.repeats)
            step = scope.child(f"case:{keys[number]}.{repeat}")
            details = dumps({"kind": "case", "name": self.cases[number].name})
            outcomes[at] = (
                await step.perform(details, None, self._score, step, self.cases[number], inputs[number])
            ).load()

        scope.emit("items", {"count": len(outcomes), "done": 0})
        await schedule(scope, len(outcomes), attempt, self.concurrency)
        rows = [
            {"id": key, "name": case.name, "input": case.input, "tags": case.tags, "weight": case.weight}
            | {"written_by": case.written_by, "trials": outcomes[at * self.repeats : (at + 1) * self.repeats]}
            for at, (key, case) in enumerate(zip(keys, self.cases, strict=True))
        ]
        return Live(rows)

    async def _score(self, scope: Scope, case: Case, given: Input) -> Value:
        work, problems, error = scope.child("subject"), dict[str, str](), None
        trial = Trial(case, None, work.step)
        try:
            if faults := self.subject.all_faults(given):
                raise StepFailed(" ".join(faults))
            if not (case.checks or case.functions or case.rubrics):
                raise StepFailed("it has no check. If it only has to finish, give it `completes: true`.")
            if case.approve:
                work.hand_down(chain=work.inherited.chain.plus([_Approving()]))
            trial.output = (await self.subject.enter(work, given)).plain
            problems |= {name: problem for name, check in case.checks.items() if (problem := check(trial))}
            for function in case.functions:
                said = await said if inspect.isawaitable(said := function(trial)) else said
                if isinstance(said, str) or not said:
                    problems[getattr(function, "__name__", "check")] = said or f"it returned {said!r}"
            for name in case.rubrics:
                brief = as_input(judging.brief(name, trial))
                grade = (
                    await self.judge.enter(scope.child(f"judge:{digest(name.encode())}{input_digest(brief)}"), brief)
                ).load()
                if grade.score < judging.PASS:
                    problems[name] = f"{grade.score} of 5: {grade.reason}"
        except Pause:
            if not (own := scope.pauses()):  # it is the suite's budget
                raise
            error = f"it paused: {own[0].question}"
            scope.withdraw()
        except Exception as failure:
            if scope.run.dry or (stops_run(failure) and not isinstance(failure, InvalidGraph)):
                raise
            scope.reopen(failure)
            scope.withdraw()
            error = describe(failure)
        used = {"seconds": trial.seconds, "usd": trial.usage.usd}
        return Live(
            {"passed": not (problems or error), "output": trial.output, "problems": problems, "error": error} | used
        )

    def report(self, result: Result) -> Report:
        if result.status != "completed":
            why = " ".join(pending.question for pending in result.pending)
            raise RunUnfinished(f"the suite is {result.status}. {why} Run it again with the run id {result.run_id}.")
        return Report(self.subject.name, result.run_id, result.to_dict()["output"], result.usage.to_dict())


def evaluate(
    node: Any,
    cases: str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]],
    *,
    repeats: int = 1,
    concurrency: int = 16,
    judge_model: Model | str | None = None,
    **options: Any,
) -> Report:
    """Run a node on each case, and check it. `options` are those of `run`; with a `run_id`, this resumes."""
    if isinstance(cases, str | os.PathLike):
        cases = load_cases(cases)
    listed = [case if isinstance(case, Case) else case_from(case) for case in cases]
    suite = Suite(as_node(node), listed, repeats, concurrency, judge_model)
    return suite.report(suite.run(**options))
