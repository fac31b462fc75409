"""Reads inputs and answers as people type them."""

from __future__ import annotations

import argparse
import json
import mimetypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crewgraph.engine.history import Pending
from crewgraph.engine.usage import Budget
from crewgraph.engine.values import Attachment
from crewgraph.errors import UsageError

_WORDS = dict.fromkeys(("true", "yes", "y"), True) | dict.fromkeys(("false", "no", "n"), False)


def pairs(texts: list[str], flag: str) -> Iterator[tuple[str, str]]:
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise UsageError(f"{flag} takes KEY=VALUE, but got {text!r}.")
        yield key, value


def run_input(args: argparse.Namespace) -> Any:
    """Values stay text, so that 007 and 1.10 arrive as typed. A parameter's annotation makes one a number."""
    found: dict[str, list[Any]] = {}
    for key, text in pairs(args.input, "--input"):
        found.setdefault(key, []).append(_json_or_text(text) if text.startswith(("[", "{")) else text)
    for key, path in pairs(args.input_file, "--input-file"):
        attached = (mimetypes.guess_type(path)[0] or "").startswith(("image/", "application/pdf"))
        found.setdefault(key, []).append(Attachment.read(path) if attached else text_of_file(path))
    if not found:
        return args.prompt
    named = {key: values[0] if len(values) == 1 else values for key, values in found.items()}
    return named if args.prompt is None else {"input": args.prompt, **named}


def text_of_file(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def batch_inputs(path: str) -> list[Any]:
    lines = [(number, line) for number, line in enumerate(text_of_file(path).split("\n"), 1) if line.strip()]
    inputs = []
    for number, line in lines:
        try:
            inputs.append(json.loads(line) if path.lower().endswith((".jsonl", ".ndjson")) else line)
        except ValueError as error:
            raise UsageError(f"{path}, line {number}, is not JSON: {error}") from None
    return inputs


def answer_from(text: str, pending: Pending | None) -> Any:
    if pending is not None and pending.kind == "question" and (pending.schema or {}).get("type") == "string":
        return text
    value = _WORDS.get(text.strip().lower(), _json_or_text(text))
    if pending is None or pending.kind != "budget" or isinstance(value, bool | str | list | None):
        return value
    limits: dict[str, Any] = pending.budget or {}
    if not isinstance(value, dict):
        if len(limits) > 1 and "usd" not in limits:
            raise UsageError(f"this budget has several limits. Give the new ones as JSON, like {json.dumps(limits)}.")
        value = {"usd" if "usd" in limits else next(iter(limits)): value}
    try:
        return Budget(**limits | value)
    except TypeError:
        raise UsageError(f"a budget's limits are usd, tokens, calls, tool_calls and seconds, not {text}.") from None


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
