"""Puts a run's pauses to a person: at the terminal, or as commands to run later."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import Any

from crewgraph.cli.output import say
from crewgraph.cli.values import answer_from
from crewgraph.engine.history import Pending
from crewgraph.errors import UsageError
from crewgraph.viz.text import inert

_FORMS = {
    "approval": "yes, no, no: and a reason, or edited arguments as JSON",
    "unknown_outcome": 'yes, no, or {"result": ...}',
    "budget": "a new limit",
}
_EXAMPLES = {"approval": "yes", "unknown_outcome": "yes", "budget": "NEW_LIMIT", "question": "ANSWER"}
_LISTED = 20


def describe(pending: Pending) -> str:
    arguments = "" if pending.arguments is None else f"\n    {json.dumps(pending.arguments, ensure_ascii=False)}"
    if pending.kind == "question" and pending.schema and pending.schema.get("type") != "string":
        arguments = f"\n    The answer is JSON that fits: {json.dumps(pending.schema, ensure_ascii=False)}"
    return f"[{pending.id}] {pending.kind}{f' at {pending.path}' * bool(pending.path)}: {pending.question}{arguments}"


def explain(waiting: Sequence[Pending], resume: str | None) -> None:
    for pending in waiting[:_LISTED]:
        say(describe(pending))
        if resume:
            say(f"  {resume} --answer {pending.id}={_EXAMPLES[pending.kind]}")
    if len(waiting) > _LISTED:
        say(f"And {len(waiting) - _LISTED} more, which `crewgraph show` lists.")


def ask_at_terminal(waiting: Sequence[Pending]) -> dict[str, Any]:
    """An empty line leaves a pause open, and the end of input leaves all the rest."""
    answers: dict[str, Any] = {}
    for pending in waiting:
        say(describe(pending))
        schema = pending.schema or {}
        form = _FORMS.get(pending.kind) or " or ".join(map(str, schema.get("enum", ()))) or schema.get("type", "JSON")
        while pending.id not in answers:
            print(inert(f"  Answer ({form}; Enter to leave it open): "), end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()):
                return answers
            if not line.strip():
                break
            try:
                answers[pending.id] = answer_from(line.removesuffix("\n"), pending)
            except UsageError as error:
                say(f"  {error}")
    return answers
