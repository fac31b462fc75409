"""The commands that help to set a project up: new, roles, schema and doctor."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from pathlib import Path

from crewgraph import specs
from crewgraph.cli.output import show, show_json, show_table
from crewgraph.specs.checkup import checkup
from crewgraph.specs.projects import create


def new(args: argparse.Namespace) -> int:
    main = create(Path(args.folder), args.template)
    if args.json:
        show_json({"file": str(main)})
    else:
        show(f'Made {main}. Set CREWGRAPH_MODEL and its key, then: crewgraph run {main} "your topic"')
    return 0


def roles(args: argparse.Namespace) -> int:
    found = specs.roles(args.query)
    show_json([asdict(role) for role in found]) if args.json else show_table((it.name, it.description) for it in found)
    return 0


def schema(_: argparse.Namespace) -> int:
    from crewgraph.specs.shape import json_schema

    show_json(json_schema())
    return 0


def doctor(args: argparse.Namespace) -> int:
    findings = list(checkup(args.target, args.store, args.model, ping=args.ping))
    if args.json:
        show_json([finding._asdict() for finding in findings])
    else:
        for finding in findings:
            show(f"{finding.level:5}  {finding.subject}: {finding.message}")
    return int(any(finding.level == "fault" for finding in findings))
