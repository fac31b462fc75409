"""A report as a file."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from crewgraph.checkpoints.encoding import strict_json
from crewgraph.engine.usage import Usage
from crewgraph.engine.values import as_text
from crewgraph.errors import UsageError
from crewgraph.evals.results import Report, rate_of, why
from crewgraph.viz.text import inert, one_line


def writer_for(path: str | os.PathLike[str]) -> Callable[[Report], str]:
    writers = {".md": _markdown, ".xml": _junit, ".html": _html, ".json": lambda it: strict_json(it.to_dict(), 2)}
    if (suffix := Path(path).suffix.lower()) not in writers:
        raise UsageError(f"a report's name must end in {', '.join(writers)}, unlike {path}.")
    return writers[suffix]


def _markdown(report: Report) -> str:
    def cell(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&@~:]", lambda it: f"&#{ord(it[0])};", one_line(text, 300))

    lines = [f"# Eval of {cell(report.node)}", "", str(report), "", str(Usage(**report.usage)), ""]
    lines += [f"Against the baseline: {report.comparison}", ""] * bool(report.comparison)
    lines += ["| Case | Passed | Problem |", "|---|---|---|"]
    lines += [
        f"| {cell(it['name'])} | {rate_of(it):.0%} | {cell(why(it))} |" for it in sorted(report.cases, key=rate_of)
    ]
    return "\n".join([*lines, ""])


def _junit(report: Report) -> str:
    def legal(text: str) -> str:
        return re.sub("[\ufffe\uffff]", "", inert(text))

    top = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(top, "testsuite", name=report.node, tests=str(len(report.cases)))
    kinds = Counter[str]()
    for case in report.cases:
        seconds = f"{sum(trial['seconds'] for trial in case['trials']):.3f}"
        test = ElementTree.SubElement(suite, "testcase", name=legal(case["name"]), classname=report.node, time=seconds)
        if trial := next((trial for trial in case["trials"] if not trial["passed"]), None):
            kinds[kind := "error" if trial["error"] else "failure"] += 1
            ElementTree.SubElement(test, kind, message=legal(why(case))).text = legal(as_text(trial["output"]))
    suite.attrib |= {"failures": str(kinds["failure"]), "errors": str(kinds["error"])}
    return ElementTree.tostring(top, "utf-8", xml_declaration=True).decode()  # type: ignore[no-any-return]


def _html(report: Report) -> str:
    from crewgraph.viz.html import templates

    trials = [trial for case in report.cases for trial in case["trials"]]
    causes = Counter(name for trial in trials for name in [*trial["problems"], *(["error"] * bool(trial["error"]))])
    cases = [case | {"rate": rate_of(case), "why": why(case)} for case in sorted(report.cases, key=rate_of)]
    seconds = sorted(trial["seconds"] for trial in trials)
    times = {
        label: seconds[int(share * (len(seconds) - 1))]
        for label, share in (("median", 0.5), ("90%", 0.9), ("slowest", 1))
    }
    page = templates().get_template("evals.html")
    return page.render(
        report=report, usage=Usage(**report.usage), cases=cases, causes=causes.most_common(), times=times
    )
