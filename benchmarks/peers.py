"""Runs the six workloads on crewgraph and its peers, side by side: python benchmarks/peers.py [WORKLOAD]..."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from chart import chart
from rig import HERE, header, model_server, python_with, row

# Each workload's size, its unit, and its figure in that unit.
WORKLOADS = {
    "chain": (1000, "ms", lambda run: run["seconds"] * 1000),
    "fan": (1000, "ms", lambda run: run["seconds"] * 1000),
    "skew": (64, "ms", lambda run: run["seconds"] * 1000),
    "loop": (200, "ms a turn", lambda run: run["seconds"] * 1000 / 200),
    "http": (200, "ms CPU a call", lambda run: run["cpu"] * 1000 / 600),
    "start": (1, "ms", lambda run: run["process"] * 1000),
}
LANGGRAPH = "langgraph==1.3.6 langgraph-checkpoint-sqlite==3.2.0 langchain==1.7.1 langchain-openai==1.8.11"
PEERS = {
    "langgraph": (LANGGRAPH, "chain fan skew loop http start"),
    "dbos": ("dbos==3.9.0", "chain fan skew loop"),
    "agno": ("agno==3.3.7 openai", "http start"),
    "selectools": ("selectools==1.3.0", "chain http start"),
    "crewai": ("crewai==1.15.56", "chain fan skew http start"),
    "pydantic_ai": ("pydantic-ai-slim[openai]==2.85.0", "http start"),
}


def once(entrant, workload, size=None, **env):
    python = python_with(entrant, PEERS[entrant][0].split()) if entrant in PEERS else sys.executable
    command = [python, HERE / "entrants" / f"with_{entrant}.py", workload, str(size or WORKLOADS[workload][0])]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True, input="")
        elapsed = time.perf_counter() - began
    if done.returncode:
        sys.exit(f"{entrant} failed at {workload}:\n{done.stderr[-3000:]}")
    figures = re.search(r'\{[^{}]*"disk"[^{}]*\}', done.stdout)  # a peer may be printing at the same time
    return json.loads(figures[0]) | {"process": elapsed}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    args = parser.parse_args()
    table = {}
    header("Workload", "crewgraph", *args.peers, "Best peer over crewgraph", "Our store")
    with model_server():
        for workload in args.workloads:
            _, unit, figure = WORKLOADS[workload]
            entrants = ["crewgraph", *(peer for peer in args.peers if workload in PEERS[peer][1])]
            rounds = [{entrant: once(entrant, workload) for entrant in entrants} for _ in range(args.repeats)]
            medians = {name: statistics.median(figure(runs[name]) for runs in rounds) for name in entrants}
            table[f"{workload}, {unit}"] = medians
            ours, *theirs = medians.values()
            cells = {name: f"{value:,.2f}" if value < 20 else f"{value:,.0f}" for name, value in medians.items()}
            ratio = f"{min(theirs) / ours:.1f}x" if theirs else ""
            stored = f"{rounds[0]['crewgraph']['disk'] / 1e6:.2f} MB"
            row(f"{workload}, {unit}", *(cells.get(name, "") for name in ("crewgraph", *args.peers)), ratio, stored)
    if args.chart:
        args.chart.write_text(chart(table))


if __name__ == "__main__":
    main()
