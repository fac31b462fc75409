"""The commands that need only the store: runs, show, cancel and prune."""

from __future__ import annotations

import argparse
import re
import time
from collections import Counter

from crewgraph.cli.output import say, show, show_json, show_table, show_value
from crewgraph.cli.pauses import describe
from crewgraph.engine.runs import Runs
from crewgraph.engine.usage import Usage, dollars
from crewgraph.errors import UsageError
from crewgraph.viz.boxes import seconds_of
from crewgraph.viz.text import duration, one_line

_ROWS = 40


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def runs(args: argparse.Namespace) -> int:
    infos = Runs(args.store).list(status=args.status, limit=args.limit)
    if args.json:
        show_json([info.to_dict() for info in infos])
    elif infos:
        rows = [("RUN", "NODE", "STATUS", "STARTED", "CALLS", "COST")]
        for info in infos:
            if info.status == "crashed":  # it left no summary
                usage = Runs(args.store).get(info.run_id).history.usage()
            else:
                usage = Usage(**info.summary.get("usage", {}))
            known = info.status == "crashed" or ("usage" in info.summary and info.status != "running")
            spent = (str(usage.calls), "unknown" if usage.usd is None else dollars(usage.usd)) if known else ("", "")
            rows.append((info.run_id, info.node, info.status, _when(info.created), *spent))
        show_table(rows)
    else:
        say("There are no runs.")
    return 0


def show_run(args: argparse.Namespace) -> int:
    run = Runs(args.store).get(args.run_id)
    data, root = run.to_dict(), run.history.root
    if args.json:
        show_json(data)
        return 0
    show(f"Run {run.info.run_id} of {run.info.node}: {data['status']}, started {_when(run.info.created)}")
    show(str(run.history.usage()))
    if tasks := data["tasks"]:
        show(f"\nTasks: {', '.join(f'{count:,} {status}' for status, count in Counter(tasks.values()).items())}")
        names = sorted(tasks, key=lambda name: len(tasks) > _ROWS and tasks[name] == "completed")[:_ROWS]
        steps = {name: root.child(name) for name in names}
        show_table(
            ((name, tasks[name], duration(seconds_of(s)) if seconds_of(s) else "") for name, s in steps.items()),
            "  ",
        )
    for by, table in data["costs"].items():
        if dearest := sorted(table.items(), key=lambda row: (-(row[1]["usd"] or 0), -row[1]["input_tokens"]))[:_ROWS]:
            show(f"\nBy {by}:")
            show_table(((name, f"{usage['tool_calls']:,} tool calls", Usage(**usage)) for name, usage in dearest), "  ")
    if failures := run.failures:
        show(f"\nFailures that the run went on from: {len(failures):,}")
        show_table(((it.path, one_line(it.message, 100)) for it in failures[:_ROWS]), "  ")
    if run.history.pending:
        show("\nWaiting for:")
        for pending in run.history.waiting():
            show(f"  {describe(pending)}")
    if data["error"]:
        show(f"\nError: {data['error']}")
    if data["status"] == "completed":
        show("\nOutput:")
        show_value(data["output"])
    return 0


def cancel(args: argparse.Namespace) -> int:
    store = Runs(args.store)
    store.cancel(args.run_id)
    status = store.get(args.run_id).info.status
    show_json({"run_id": args.run_id, "status": status}) if args.json else show(f"Run {args.run_id} is {status}.")
    return 0


def prune(args: argparse.Namespace) -> int:
    if not (age := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhdw])|0", args.older_than.lower())):
        raise UsageError(f"--older-than takes an age such as 90m, 12h or 7d, but got {args.older_than!r}.")
    seconds = float(age[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}[age[2]] if age[1] else 0
    removed = Runs(args.store).prune(seconds)
    show_json({"removed": removed}) if args.json else show(f"Removed {len(removed):,}.")
    return 0
