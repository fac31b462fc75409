"""What a suite found, and how it compares with another."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crewgraph.checkpoints.encoding import strict_json
from crewgraph.errors import UsageError, listed
from crewgraph.formats.text import read_text

_Z = 1.96


def rate_of(case: dict[str, Any]) -> float:
    return float(sum(trial["passed"] for trial in case["trials"]) / len(case["trials"]))


def why(case: dict[str, Any]) -> str:
    """What went wrong in the first trial that failed."""
    trial = next((trial for trial in case["trials"] if not trial["passed"]), None)
    said = trial and [trial["error"], *(f"{name}: {problem}" for name, problem in trial["problems"].items())]
    gave = [f"it gave {trial['output']!r:.100}"] if trial and trial["problems"] else []
    return "; ".join(filter(None, [*(said or ()), *gave]))


@dataclass(frozen=True)
class Comparison:
    """Over the cases that both have."""

    cases: int
    regressions: list[str]
    improvements: list[str]
    difference: float
    """In the weighted rate of passing."""
    p_value: float
    """Of a two-sided sign test: how often chance alone would split the changed cases so unevenly."""

    def __str__(self) -> str:
        verdict = "could be chance" if self.p_value >= 0.05 else "unlikely to be chance"
        counts = f"{len(self.improvements)} better and {len(self.regressions)} worse of {self.cases}"
        return f"{self.difference:+.1%}: {counts} ({verdict}, p={self.p_value:.2g})"


@dataclass
class Report:
    """A case passes if all its repeats do."""

    node: str
    run_id: str
    cases: list[dict[str, Any]]
    usage: dict[str, Any]
    comparison: Comparison | None = None

    @property
    def failures(self) -> list[dict[str, Any]]:
        return [case for case in self.cases if rate_of(case) < 1]

    @property
    def failed(self) -> int:
        return len(self.failures)

    @property
    def passed(self) -> int:
        return len(self.cases) - self.failed

    @property
    def score(self) -> float:
        """The weighted share of trials that passed."""
        return _mean([(case["weight"], rate_of(case)) for case in self.cases])

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval. Repeats of a case are not independent, so each case counts once."""
        weights = [case["weight"] for case in self.cases]
        size, score = sum(weights) ** 2 / sum(it**2 for it in weights) if any(weights) else 1, self.score
        middle, spread = (
            score + _Z**2 / (2 * size),
            _Z * math.sqrt(max(0, score * (1 - score)) / size + _Z**2 / (4 * size**2)),
        )
        return max(0, (middle - spread) / (1 + _Z**2 / size)), min(1, (middle + spread) / (1 + _Z**2 / size))

    @property
    def tags(self) -> dict[str, float]:
        found: dict[str, list[tuple[float, float]]] = {}
        for case in self.cases:
            for tag in case["tags"]:
                found.setdefault(tag, []).append((case["weight"], rate_of(case)))
        return {tag: _mean(pairs) for tag, pairs in sorted(found.items())}

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.passed:,} passed, {self.failed:,} failed. Score {self.score:.1%} (95%: {low:.0%} to {high:.0%})"

    def assert_passed(self) -> None:
        __tracebackhide__ = True
        if self.failed:
            raise AssertionError(str(self) + listed([f"{case['name']}: {why(case)}" for case in self.failures]))

    def compare(self, baseline: Report | str | os.PathLike[str]) -> Comparison:
        """With another report, or one saved as JSON."""
        before = {
            case["id"]: rate_of(case)
            for case in (baseline if isinstance(baseline, Report) else Report.load(baseline)).cases
        }
        changes = [(case, rate_of(case) - before[case["id"]]) for case in self.cases if case["id"] in before]
        if not changes:
            raise UsageError("the baseline has none of these cases' inputs, so there is nothing to compare.")
        worse, better = ([case["name"] for case, change in changes if change * sign > 0] for sign in (-1, 1))
        count, ways, tail = len(worse) + len(better), 1, 0
        for taken in range(min(len(worse), len(better)) + 1):
            tail, ways = tail + ways, ways * (count - taken) // (taken + 1)
        difference = _mean([(case["weight"], change) for case, change in changes])
        return Comparison(len(changes), worse, better, difference, min(1, 2 * tail / 2**count))

    def match_snapshot(self, path: str | os.PathLike[str], *, update: bool = False) -> None:
        """Fail each trial whose output differs from the file's. Outputs that it lacks are added to it."""
        saved = _json_object(Path(path)) if Path(path).exists() else {}
        for case in self.cases:
            for at, trial in enumerate(it for it in case["trials"] if it["error"] is None):
                now = json.loads(strict_json({"name": case["name"], "output": trial["output"]}))
                if case["id"] not in saved or (update and not at):
                    saved[case["id"]] = now
                elif saved[case["id"]]["output"] != now["output"]:
                    trial["passed"], trial["problems"]["snapshot"] = (
                        False,
                        f"it was {saved[case['id']]['output']!r:.200}",
                    )
        Path(path).write_text(strict_json(saved, 2) + "\n")

    def to_dict(self) -> dict[str, Any]:
        totals = {"passed": self.passed, "failed": self.failed, "score": self.score, "interval": self.interval}
        compared = {"tags": self.tags, "comparison": self.comparison and vars(self.comparison)}
        return {
            "format": 1,
            "node": self.node,
            "run_id": self.run_id,
            **totals,
            **compared,
            "usage": self.usage,
            "cases": self.cases,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """As Markdown, JUnit XML, HTML or JSON, by the file's ending."""
        from crewgraph.evals.writers import writer_for

        text = writer_for(path)(self)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, "utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        if (data := _json_object(Path(path))).get("format") != 1 or {"node", "run_id", "cases", "usage"} - data.keys():
            raise UsageError(f"{path} is not a report that this version can read. Save one with -o FILE.json.")
        return cls(data["node"], data["run_id"], data["cases"], data["usage"])


def _mean(pairs: list[tuple[float, float]]) -> float:
    total = sum(weight for weight, _ in pairs)
    return sum(weight * value for weight, value in pairs) / total if total else 0.0


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)).items())
    except (json.JSONDecodeError, AttributeError) as error:
        raise UsageError(f"{path} is not a JSON object ({error}), and was left as it is.") from None
