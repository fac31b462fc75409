"""The commands that draw: graph and report."""

from __future__ import annotations

import argparse
import os
import re
import sys
from pathlib import Path

from crewgraph import viz
from crewgraph.cli.output import say
from crewgraph.cli.running import load_quietly
from crewgraph.engine.node import Node
from crewgraph.engine.runs import Runs, StoredRun
from crewgraph.errors import UsageError


def graph(args: argparse.Namespace) -> int:
    subject: Node | StoredRun
    if not (args.run or args.target):
        raise UsageError("name a FILE[:NAME] to draw, or a run's id.")
    if args.run or not (os.path.exists(args.target) or re.search(r"\.(py|ya?ml|json)(:|$)", args.target)):
        subject = Runs(args.store).get(args.run or args.target)
    else:
        subject = load_quietly(args.target)
        subject.validate()
    _deliver(viz.draw(subject, args.format or (Path(args.out).suffix[1:].lower() if args.out else "text")), args.out)
    return 0


def report(args: argparse.Namespace) -> int:
    _deliver(viz.report(Runs(args.store).get(args.run_id)).encode(), args.out)
    return 0


def _deliver(data: bytes, out: str | None) -> None:
    if out is None:
        sys.stdout.buffer.write(data)
    else:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        Path(out).write_bytes(data)
        say(f"Wrote {out}")
