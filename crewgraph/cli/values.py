"""Reads inputs and answers as people type them."""

from __future__ import annotations

import argparse
import json
import mimetypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crewgraph.engine.answers import from_json
from crewgraph.engine.history import Pending
from crewgraph.engine.values import Attachment
from crewgraph.errors import UsageError
from crewgraph.formats.text import json_lines, read_text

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
        found.setdefault(key, []).append(Attachment.read(path) if attached else read_text(Path(path)))
    if not found:
        return args.prompt
    named = {key: values[0] if len(values) == 1 else values for key, values in found.items()}
    return named if args.prompt is None else {"input": args.prompt, **named}


def batch_inputs(path: str) -> list[Any]:
    if path.lower().endswith((".jsonl", ".ndjson")):
        return [value for _, value in json_lines(Path(path))]
    return [line for line in read_text(Path(path)).split("\n") if line.strip()]


def answer_from(text: str, pending: Pending | None) -> Any:
    if pending is not None and pending.kind == "question" and (pending.schema or {}).get("type") == "string":
        return text
    value = _WORDS.get(text.strip().lower(), _json_or_text(text))
    return from_json(value, pending)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
