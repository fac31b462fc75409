"""Checks answers against the pauses that they are for."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from crewgraph.checkpoints.encoding import dumps, loads
from crewgraph.engine.history import History, Pending
from crewgraph.engine.journal import Journal
from crewgraph.engine.usage import Budget
from crewgraph.errors import InvalidAnswer, listed

_ANSWERERS = "run:answerers"
_APPROVAL = 'True, False, "no: " and a reason, or a dict of edited arguments'


def encode_answers(
    run_id: str, history: History, answers: Mapping[str, Any], redact: Callable[[bytes], bytes] | None = None
) -> dict[str, bytes]:
    """The answers to record. One that was already given, word for word, is left out: a retry is harmless."""
    encoded = {}
    for id, answer in answers.items():
        data = dumps(answer, f"the answer to {id}")
        if id in history.pending:
            _check(history.pending[id], answer)
            encoded[id] = as_recorded(history.pending[id], data, redact)
        elif id not in history.answers:
            waits = listed(
                [f"{pending.id} ({pending.kind} at {pending.path or 'the top'})" for pending in history.waiting()]
            )
            raise InvalidAnswer(
                f"run {run_id!r} is not waiting for {id!r}. It waits for{':' + waits if waits else ' nothing.'}"
            )
        elif history.answers[id] not in (data, redact and redact(data)):
            raise InvalidAnswer(f"{id!r} of run {run_id!r} was already answered, and an answer is final.")
    return encoded


def as_recorded(pending: Pending, answer: bytes, redact: Callable[[bytes], bytes] | None) -> bytes:
    return redact(answer) if redact and pending.kind == "question" else answer


def record_answer(journal: Journal, id: str, answer: bytes, by: str | None) -> None:
    root = journal.history.root
    journal.write("answer", root, id, answer)
    if by is not None:
        journal.write("note", root.child(_ANSWERERS).child(f"{id}:{len(journal.history.given)}"), "run:by", dumps(by))


def answered(history: History) -> list[dict[str, Any]]:
    """Who gave what answer, and when, in order."""
    names = history.root.children.get(_ANSWERERS)
    return [
        {name: getattr(pause, name) for name in ("id", "kind", "path", "tool", "arguments")}
        | {"answer": loads(answer), "time": time, "by": by and by.note("run:by")}
        for number, (pause, answer, time) in enumerate(history.given, 1)
        for by in [names and names.children.get(f"{pause.id}:{number}")]
    ]


def from_json(value: Any, pending: Pending | None) -> Any:
    """A new budget can be given as one number, or as a mapping of the limits that change."""
    if pending is None or pending.kind != "budget" or isinstance(value, bool | str | list | None):
        return value
    limits: dict[str, Any] = pending.budget or {}
    if not isinstance(value, dict):
        if len(limits) > 1 and "usd" not in limits:
            raise InvalidAnswer(
                f"this budget has several limits. Give the new ones as JSON, like {json.dumps(limits)}."
            )
        value = {"usd" if "usd" in limits else next(iter(limits)): value}
    try:
        return Budget(**limits | value)
    except TypeError:
        raise InvalidAnswer(f"a budget's limits are usd, tokens, calls, tool_calls and seconds, not {value}.") from None


def reason_in(answer: Any) -> str | None:
    """The reason that a denial gives, if it is one."""
    match = isinstance(answer, str) and re.fullmatch(r"no[:,]\s*(.+)", answer, re.IGNORECASE | re.DOTALL)
    return match[1] if match else None


def _check(pending: Pending, answer: Any) -> None:
    if pending.kind == "approval":
        fits, takes = (isinstance(answer, bool | dict) and answer != {}) or reason_in(answer) is not None, _APPROVAL
    elif pending.kind == "unknown_outcome":
        fits = isinstance(answer, bool) or (isinstance(answer, dict) and set(answer) == {"result"})
        takes = 'True (run it again), False (leave the outcome unknown) or {"result": ...}'
    elif pending.kind == "budget":
        limits = pending.budget or {}
        fits = isinstance(answer, Budget) and any(answer.limits.get(name, old) > old for name, old in limits.items())
        takes = f"a Budget larger than {limits}"
    else:
        return  # a question's type is in the code, which checks the answer when it gets there
    if not fits:
        raise InvalidAnswer(f"{pending.id} ({pending.kind}) takes {takes}, but got {answer!r}.")
