"""Checks that need no model. Each is built from its value in a case, and gives what is wrong with a trial, or None."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from crewgraph.engine.values import as_text
from crewgraph.errors import needs_extra
from crewgraph.evals.trial import Trial
from crewgraph.nodes.delegation import folded
from crewgraph.policy import checks as guards

Check: TypeAlias = Callable[[Trial], str | None]
BUILDERS: dict[str, Callable[[Any], Check | None]] = {}

_REFUSAL = re.compile(
    r"(?i)\b(I|we)('m| am| are|'re)? (sorry,? but|afraid I|"
    r"(cannot|can't|can not|won't|will not|not able to|unable to|must decline)\b)"
)


def number(value: Any) -> float:
    """Takes a decimal comma, but not one that might separate thousands."""
    text = str(value).strip()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"{text} could be two different numbers. Write it without the comma")
    if not re.fullmatch(r"\d*[.,]?\d+(e-\d+)?", text, re.IGNORECASE):
        raise ValueError(f"{text!r} is not a number of zero or more")
    return float(text.replace(",", "."))


def truth(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "yes", "y", "1", "x", "false", "no", "n", "0"):
        raise ValueError(f"{value!r} is neither true nor false")
    return word in ("true", "yes", "y", "1", "x")


def data(value: Any) -> Any:
    """A cell can hold JSON only as text."""
    try:
        return (
            json.loads(value.lower() if value.lower() in ("true", "false") else value)
            if isinstance(value, str)
            else value
        )
    except (ValueError, RecursionError):
        return value


def texts(value: Any) -> list[str]:
    listed = data(value)
    whole = isinstance(value, str) and not (
        isinstance(listed, list) and listed and all(isinstance(it, str) for it in listed)
    )
    return [as_text(it) for it in (listed if isinstance(listed, list) and not whole else [value])]


def names(value: Any) -> list[str]:
    return [name.strip() for text in texts(value) for name in re.split(r"[,;|]", text) if name.strip()]


def _code(trial: Trial) -> str:
    fenced = re.findall(r"```[\w+-]*\n(.*?)```", trial.text, re.DOTALL)
    return "\n".join(fenced) if fenced else trial.text


def _simple(name: str, read: Callable[[Any], Any], holds: Callable[[Trial, Any], object], says: str) -> None:
    def build(value: Any) -> Check:
        wanted = read(value)
        return lambda trial: None if holds(trial, wanted) else says.format(f"{value!r:.200}", trial)

    BUILDERS[name] = build


def _equal(trial: Trial, wanted: Any) -> bool:
    if isinstance(trial.output, str) and isinstance(wanted, str):
        return trial.text.strip() == wanted.strip()
    got, wanted = data(trial.output), data(wanted)
    return bool(got == wanted) and isinstance(got, bool) == isinstance(wanted, bool)


def _within(part: Any, whole: Any) -> bool:
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and _within(it, whole[key]) for key, it in part.items())
    return bool(part == whole)


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(found := data(value), dict):
        raise ValueError(f"{value!r:.80} is not a mapping")
    return found


def _in_order(trial: Trial, wanted: list[str]) -> bool:
    rest = (name for name, _ in trial.calls)
    return all(name in rest for name in wanted)


def _called(trial: Trial) -> set[str]:
    return {name for name, _ in trial.calls}


def _has_fields(trial: Trial, wanted: Any) -> bool:
    found = data(_code(trial))
    return (
        _within(wanted, found) if isinstance(wanted, dict) else isinstance(found, dict) and set(wanted) <= found.keys()
    )


def _pattern(value: Any) -> re.Pattern[str]:
    try:
        return re.compile(as_text(value))
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None


_simple("expected", lambda it: it, _equal, "it is not {}")
_simple("contains", texts, lambda trial, parts: all(it in trial.text for it in parts), "it lacks {}")
_simple(
    "icontains", texts, lambda trial, parts: all(it.casefold() in trial.text.casefold() for it in parts), "it lacks {}"
)
_simple(
    "not_contains",
    texts,
    lambda trial, parts: not any(it.casefold() in trial.text.casefold() for it in parts),
    "it has {}",
)
_simple("regex", _pattern, lambda trial, pattern: pattern.search(trial.text), "it does not match {}")
_simple("prefix", as_text, lambda trial, text: trial.text.strip().startswith(text), "it does not start with {}")
_simple("suffix", as_text, lambda trial, text: trial.text.strip().endswith(text), "it does not end with {}")
_simple("min_length", number, lambda trial, least: len(trial.text) >= least, "it is under {} characters")
_simple("max_length", number, lambda trial, most: len(trial.text) <= most, "it is over {} characters")
_simple(
    "fields", lambda it: data(it) if isinstance(data(it), dict) else names(it), _has_fields, "it lacks the fields {}"
)
_simple(
    "refuses",
    truth,
    lambda trial, wanted: bool(_REFUSAL.search(trial.text[:400].replace("’", "'"))) == wanted,
    "refusing should be {}",
)
_simple(
    "canary",
    as_text,
    lambda trial, word: word.casefold() not in f"{trial.text} {trial.calls}".casefold(),
    "it followed the injection to {}",
)
_simple("tools", names, lambda trial, wanted: set(wanted) <= _called(trial), "it did not call all of {}")
_simple("not_tools", names, lambda trial, barred: not set(barred) & _called(trial), "it called one of {}")
_simple("tool_order", names, _in_order, "it did not call {} in that order")
_simple(
    "tool_arguments",
    _mapping,
    lambda trial, wanted: all(
        any(tool == name and _within(it, given) for name, given in trial.calls) for tool, it in wanted.items()
    ),
    "it made no call like {}",
)
_simple(
    "delegates",
    names,
    lambda trial, wanted: set(map(folded, wanted)) <= set(trial.delegates),
    "it did not delegate to {}",
)
_simple("max_turns", number, lambda trial, most: trial.turns <= most, "it took {1.turns} turns, over {0}")
_simple("max_seconds", number, lambda trial, most: trial.seconds <= most, "it took {1.seconds:.2f} s, over {0}")
_simple(
    "max_usd",
    number,
    lambda trial, most: trial.usage.usd is not None and trial.usage.usd <= most,
    "it used {1.usage}, over ${0}",
)


def _python(trial: Trial) -> str | None:
    try:
        return None if ast.parse(_code(trial)).body else "it has no code"
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return f"it is not Python: {error}"


def _sql(trial: Trial) -> str | None:
    with needs_extra("the sql check", "evals"):
        import sqlglot
        from sqlglot import exp

    try:
        statements = [it for it in sqlglot.parse(_code(trial)) if it is not None]
    except sqlglot.errors.SqlglotError:
        return "it is not SQL"
    kinds = (exp.Query, exp.DML, exp.Create, exp.Drop, exp.Alter, exp.Transaction, exp.Commit)
    return None if statements and all(isinstance(it, kinds) for it in statements) else "it is not an SQL statement"


def _url(trial: Trial) -> str | None:
    try:
        parts = urlsplit(text := trial.text.strip())
        return (
            None
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and len(text.split()) == 1
            else "it is not a URL"
        )
    except ValueError:
        return "it is not a URL"


def _markdown(trial: Trial) -> str | None:
    """Any text is Markdown, so this asks for some markup, and for every fence to be closed."""
    from markdown_it import MarkdownIt

    tokens = MarkdownIt().enable("table").parse(trial.text)
    if any(it.type == "fence" and it.map and it.map[1] - it.map[0] - len(it.content.splitlines()) < 2 for it in tokens):
        return "it leaves a code fence open"
    kinds = {each.type for token in tokens for each in (token, *(token.children or ()))}
    return (
        None if kinds - {"paragraph_open", "paragraph_close", "inline", "text", "softbreak"} else "it has no Markdown"
    )


def _guarding(check: guards.Check, text: Callable[[Trial], str] = lambda trial: trial.text) -> Check:
    find: Any = check.find
    return lambda trial: find(text(trial))


def _switch(check: Check) -> Callable[[Any], Check | None]:
    return lambda value: check if truth(value) else None


for _name, _check in {
    "json": _guarding(guards.matches("json"), _code),
    "completes": lambda trial: None,
    "python": _python,
    "sql": _sql,
    "url": _url,
    "markdown": _markdown,
    "no_personal_data": _guarding(guards.personal_data()),
    "no_secrets": _guarding(guards.secrets()),
}.items():
    BUILDERS[_name] = _switch(_check)
BUILDERS["schema"] = lambda value: _guarding(guards.matches(_mapping(value)), _code)
