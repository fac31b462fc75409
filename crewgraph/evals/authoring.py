"""Makes cases and tests: from a stored run, or by asking a model."""

from __future__ import annotations

import os
import pprint
from dataclasses import dataclass
from typing import Any

from crewgraph.checkpoints.encoding import loads
from crewgraph.engine.header import INPUT
from crewgraph.engine.runs import StoredRun
from crewgraph.errors import UsageError
from crewgraph.models.messages import Reply
from crewgraph.nodes.agent import Agent
from crewgraph.nodes.transcript import Transcript
from crewgraph.testing import Call

_DRAFTING = (
    "You write test cases for the system described. Mix ordinary requests with edge cases, and make no two alike. "
    "For each give the input, a good answer as the reference, and a few tags."
)
_TEST = '''"""Replays the model replies of a stored run. Tools run for real."""

from math import inf, nan  # noqa: F401

from crewgraph.specs import load
from crewgraph.testing import Call, ScriptedModel, using_models  # noqa: F401

SCRIPTS = {scripts}


def test_replay():
    with using_models({{agent: ScriptedModel(script) for agent, script in SCRIPTS.items()}}):
        result = load({source!r}).run({input!r}, store=":memory:")
    assert result.to_dict()["output"] == {expected!r}
'''


@dataclass
class Draft:
    input: str
    reference: str
    tags: list[str]


def draft(description: str, count: int, model: str | None, **options: Any) -> list[dict[str, Any]]:
    writer = Agent("case writer", instructions=_DRAFTING, output=list[Draft])
    result = writer.run(f"Write {count} cases for: {description}", model=model, **options)
    author = f"model: {', '.join(result.costs['model'])}"
    return [vars(case) | {"judge": "correctness", "written_by": author} for case in result.output[:count]]


def case_of(run: StoredRun) -> dict[str, Any]:
    if run.info.status != "completed":
        raise UsageError(f"run {run.info.run_id!r} is {run.info.status}. Only a completed run can become a case.")
    given = run.history.root.note(INPUT, {"value": {}})["value"]
    return {"name": run.info.run_id, "input": given, "expected": run.history.output()}


def replay_of(run: StoredRun) -> str:
    case, scripts = case_of(run), dict[str, list[Any]]()
    if not (source := run.header.source):
        raise UsageError(f"run {run.info.run_id!r} does not know its file. Run it with `crewgraph run`.")
    for step in sorted(run.history.root.walk(), key=lambda step: step.started):
        if step.value and step.info["kind"] == "model":
            agent = step
            while agent.parent is not None and agent.info.get("kind") != "agent":
                agent = agent.parent
            reply = Reply(**loads(step.value))
            calls = [Call(asked.name, **asked.arguments) for asked in Transcript([]).add_reply(reply)]
            scripts.setdefault(agent.info["name"], []).append(calls or reply.text)
    return _TEST.format(scripts=pprint.pformat(scripts), source=os.path.relpath(source), **case)
