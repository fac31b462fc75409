"""The commands for evals: eval and cases."""

from __future__ import annotations

import argparse
import contextlib
import sys
from typing import Any

from crewgraph import Budget, Runs, estimate
from crewgraph.checkpoints.encoding import strict_json
from crewgraph.cli.output import say, show, show_json, show_table
from crewgraph.cli.running import load_quietly
from crewgraph.cli.telemetry import exporting
from crewgraph.engine.launch import new_run_id
from crewgraph.engine.usage import Usage
from crewgraph.errors import RunUnfinished
from crewgraph.evals import Report, authoring, load_cases
from crewgraph.evals.results import why
from crewgraph.evals.suite import Suite
from crewgraph.evals.writers import writer_for
from crewgraph.viz import watch


def evaluate(args: argparse.Namespace) -> int:
    shared: dict[str, Any] = {name: value or True for name, _, value in (text.partition("=") for text in args.check)}
    shared |= {"completes": True} if args.snapshot else {}
    chosen = [case for case in load_cases(args.cases, **shared) if not args.tag or set(args.tag) & set(case.tags)]
    suites = [
        Suite(load_quietly(target), chosen, args.repeats, args.concurrency, args.judge_model)
        for target in filter(None, [args.target, args.against])
    ]
    if args.estimate or args.history:
        return _estimate(args, suites) if args.estimate else _history(args, suites[0])
    for path in args.out:  # so that a slip shows before any spend
        writer_for(path)
    baseline = Report.load(args.baseline) if args.baseline else None
    run_id = args.run_id or new_run_id()
    budget = None if args.budget_usd is None else Budget(usd=args.budget_usd / len(suites))
    options: Any = {"store": args.store, "model": args.model, "on_change": args.on_change, "budget": budget}
    try:
        with exporting(), contextlib.redirect_stdout(sys.stderr):
            report, *rival = (
                suite.report(
                    suite.run(run_id=id, **options) if args.quiet else watch(suite.stream(run_id=id, **options))
                )
                for suite, id in zip(suites, (run_id, f"{run_id}-against"), strict=False)
            )
    except (RunUnfinished, KeyboardInterrupt) as stop:
        say(f"{stop}\nTo go on, repeat this command with --run-id {run_id}".strip())
        return 3 if isinstance(stop, RunUnfinished) else 130
    if args.snapshot:
        report.match_snapshot(args.snapshot, update=args.update_snapshot)
    try:
        if other := rival[0] if rival else baseline:
            report.comparison = report.compare(other)
    finally:
        for path in args.out:
            report.save(path)
    show_json(report.to_dict()) if args.json else _show(report)
    return int(report.failed > 0)


def _show(report: Report) -> None:
    show_table(("FAIL", case["name"], why(case)) for case in report.failures[:50])
    show_table((f"{score:.0%}", tag) for tag, score in report.tags.items())
    if report.comparison:
        show_table(("WORSE", name) for name in report.comparison.regressions[:50])
        show(f"Against the other: {report.comparison}")
    show(f"{report}\n{Usage(**report.usage)}")


def _estimate(args: argparse.Namespace, suites: list[Suite]) -> int:
    total = Usage(estimated=True)
    for suite in suites:
        for case in suite.cases * suite.repeats:
            total += estimate(suite.subject, suite.input_of(case), model=args.model).usage
            for _ in case.rubrics:
                total += estimate(
                    suite.judge, f"{case.input} {'word ' * 400}", model=args.model, answer_tokens=100
                ).usage
    show_json({"usage": total.to_dict()}) if args.json else show(f"About {total}, assuming answers of 500 tokens.")
    return 0


def _history(args: argparse.Namespace, suite: Suite) -> int:
    runs = Runs(args.store)
    ids = [info.run_id for info in runs.list(status="completed", limit=None) if info.node == suite.name][:20]
    reports = [Report(suite.subject.name, id, runs.get(id).history.output(), {}) for id in ids]
    if args.json:
        show_json(
            [{"run_id": it.run_id, "passed": it.passed, "failed": it.failed, "score": it.score} for it in reports]
        )
    else:
        show_table((it.run_id, it) for it in reports)
    return 0


def cases(args: argparse.Namespace) -> int:
    if args.draft:
        found = authoring.draft(args.draft, args.count, args.model, store=args.store)
    elif args.as_test:
        print(authoring.replay_of(Runs(args.store).get(args.from_run)), end="")
        return 0
    else:
        found = [authoring.case_of(Runs(args.store).get(args.from_run))]
    for case in found:
        print(strict_json(case))
    return 0
