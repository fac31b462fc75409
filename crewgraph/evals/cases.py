"""Cases, and the files that they come from."""

from __future__ import annotations

import json
import os
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from crewgraph.engine.run import log
from crewgraph.engine.values import as_text
from crewgraph.errors import InvalidGraph, UsageError, nearest, suggest
from crewgraph.evals import checks, judging
from crewgraph.evals.trial import composed
from crewgraph.formats.tables import read_table
from crewgraph.formats.text import json_lines, read_text
from crewgraph.formats.yaml_file import YamlFile

_STARTERS = Path(__file__).with_name("starters")
_OWN = ("input", "name", "tags", "weight", "context", "reference", "judge", "written_by", "approve")
_REMARKS = ("id", "note", "notes", "comment", "comments", "description")
_TEXT = ("expected", "contains", "icontains", "not_contains", "regex", "prefix", "suffix", "canary", "name")


class Case:
    """An input, and what must hold of the output. Each further keyword names a check.

    Args:
        context: What judges take as the source material. By default, the results of the run's tools.
        reference: A good answer, for judges to compare with. Unlike `expected`, it need not be matched exactly.
        approve: Waive approvals, so that gated tools run. Otherwise a case that pauses fails.
        judge: Rubrics, by name or as sentences.
        check: Functions of a `Trial` that give True to pass, or else False or what is wrong.
    """

    def __init__(
        self,
        /,
        input: Any,
        *,
        name: Any = None,
        tags: Any = (),
        weight: Any = 1,
        context: Any = None,
        reference: Any = None,
        judge: Any = (),
        check: Callable[..., Any] | Iterable[Callable[..., Any]] = (),
        written_by: str | None = None,
        approve: Any = False,
        **wanted: Any,
    ) -> None:
        self.input, self.name, self.written_by = input, as_text(input)[:80] if name is None else str(name), written_by
        self.context, self.reference = (
            context and as_text(context),
            wanted.get("expected") if reference is None else reference,
        )
        self.functions = list(check) if isinstance(check, Iterable) else [check]
        if not all(map(callable, self.functions)):
            raise UsageError("`check` takes only Python functions.")
        self.checks: dict[str, checks.Check] = {}
        key = "approve"
        try:
            self.approve, key = checks.truth(approve), "weight"
            self.weight, self.tags = checks.number(weight), checks.names(tags) if tags else []
            key, listed = "judge", checks.names(judge) if judge else []
            self.rubrics = listed if all(" " not in it for it in listed) else checks.texts(judge)
            for each in self.rubrics:
                judging.rubric(each)
            for key, value in wanted.items():
                if key not in checks.BUILDERS:
                    known = [*_OWN, *checks.BUILDERS]
                    raise ValueError(f"there is no such check.{suggest(key, known)} Put remarks under `notes`")
                if built := checks.BUILDERS[key](composed(value)):
                    self.checks[key] = built
        except ValueError as error:
            raise UsageError(f"{key}: {error}.") from None

    def __repr__(self) -> str:
        return f"Case({self.name!r})"


def load_cases(source: str | os.PathLike[str], /, **shared: Any) -> list[Case]:
    """From CSV, JSON Lines, JSON or YAML, or `starter:NAME`. `shared` are checks for every case."""
    path = Path(source)
    if str(source).startswith("starter:") and not (path := _STARTERS / f"{str(source)[8:]}.yaml").exists():
        raise UsageError(f"the starter suites are {', '.join(sorted(it.stem for it in _STARTERS.iterdir()))}.")
    cases, faults = [], []
    for where, given, defaults in _entries(path):
        try:
            cases.append(case_from(given, defaults, shared))
        except UsageError as error:
            faults.append(f"{where}: {error}")
    if faults or not cases:
        raise InvalidGraph(str(source), faults or ["it has no cases. Each needs an `input`."])
    return cases


def case_from(given: Any, *shared: Mapping[str, Any]) -> Case:
    """A case's own settings replace shared ones, but checks add up."""
    if not isinstance(given, Mapping):
        raise UsageError(f"a case is a mapping with an `input`, but this is {given!r:.60}.")
    keys: dict[str, Any] = {}
    for key, value in ((_key(key), value) for key, value in given.items() if value is not None):
        if key in keys:
            raise UsageError(f"{key} is given twice.")
        keys[key] = value
    if named := {key[6:]: keys.pop(key) for key in list(keys) if key.startswith("input.")}:
        keys["input"] = named | ({"input": keys["input"]} if "input" in keys else {})
    if "input" not in keys:
        close = nearest("input", keys)
        raise UsageError(f"it has no `input`.{f' Is {close!r} meant to be it?' if close else ''}")
    own = {key: value for key, value in keys.items() if key not in _REMARKS}
    merged = ChainMap(own, *map(dict, shared), {"name": keys.get("id")})
    case = Case(**merged)
    for layer in shared:
        hidden = {key: it for key, it in layer.items() if key in ("judge", *checks.BUILDERS) and merged[key] != it}
        if hidden:
            extra = Case(None, **hidden)
            case.checks |= {f"{name} {hidden[name]!r} (for all)": check for name, check in extra.checks.items()}
            case.rubrics = list(dict.fromkeys(case.rubrics + extra.rubrics))
    return case


def _key(name: Any) -> str:
    word, dot, rest = str(name).strip().partition(".")
    word = re.sub(r"[\s-]+", "_", word.lower().rstrip(" :*"))
    return {"expected_output": "expected", "tag": "tags"}.get(word, word) + dot + rest


def _entries(path: Path) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Where each case is, the case, and what the file gives for all."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        yield from ((f"line {line}", given, {}) for line, given in json_lines(path))
    elif suffix in (".json", ".yaml", ".yml"):
        file = None if suffix == ".json" else YamlFile(path, text_keys=_TEXT)
        try:
            data = file.data if file else json.loads(read_text(path))
        except (json.JSONDecodeError, RecursionError) as error:
            raise UsageError(f"{path} is not JSON: {error}. For one case a line, name the file .jsonl.") from None
        outer = {_key(key): value for key, value in data.items()} if isinstance(data, dict) else {}
        listed, top = (outer.pop("cases"), ["cases"]) if "cases" in outer else (data, [])
        defaults = {key: value for key, value in outer.items() if top and key not in ("name", *_REMARKS)}
        for at, given in enumerate(listed if isinstance(listed, list) else [listed] * bool(listed)):
            yield file.where([*top, at]) if file else f"case {at + 1}", given, defaults
    elif suffix in (".csv", ".tsv", ".txt"):
        yield from ((where, given, {}) for where, given in _rows(path))
    else:
        raise UsageError(f"{path} must be a .csv, .tsv, .jsonl, .json or .yaml file. Save a workbook as CSV UTF-8.")


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    _, rows = read_table(path, lambda cells: any(re.fullmatch(r"input(\.\w+)?", _key(cell)) for cell in cells))
    if not rows:
        raise UsageError(f"{path} has no header row with a column called input.")
    header = [_key(cell) for cell in rows[0][1]]
    for name in {name for name in header if name and header.count(name) > 1}:
        raise UsageError(f"{path} has two columns called {name}. Rename or remove one.")
    known = [*_OWN, *_REMARKS, *checks.BUILDERS]
    others = [it for it in header if it and not it.startswith("input.") and not nearest(it, known, 0.8)]
    others = [it for it in others if not {*it.split("_")} & {"answer", "output", *checks.BUILDERS}]
    if others and {"judge", *checks.BUILDERS} & {*header}:  # with no check, one of them was probably meant as one
        log.warning("%s: the columns %s are not checks, and are ignored.", path.name, others)
    else:
        others = []
    said = {cell.strip().lower() for cell in rows[-1][1] if not re.fullmatch(r"[\d\s.,]*", cell)}
    if said in ({"total"}, {"sum"}) and len(rows) > 2:
        raise UsageError(f"{path}, line {rows[-1][0]}, looks like a row of totals. Remove it, or give it a check.")
    for line, cells in rows[1:]:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}, has more cells than the header. Quote cells that hold the separator."
            )
        if [_key(cell) for cell in cells] != header:
            yield (
                f"line {line}",
                {
                    name: cell.strip()
                    for name, cell in zip(header, cells, strict=False)
                    if name and name not in others and cell.strip()
                },
            )
