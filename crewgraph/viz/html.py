"""A run as HTML. The report, the server's page and Jupyter all use these templates."""

from __future__ import annotations

import functools
import json
import time
from pathlib import Path
from typing import Any

import jinja2

from crewgraph.checkpoints import RunInfo
from crewgraph.checkpoints.encoding import loads
from crewgraph.engine.history import REFUSED, History, Step, path_order
from crewgraph.engine.node import Node
from crewgraph.engine.result import costs
from crewgraph.engine.runs import StoredRun
from crewgraph.engine.usage import Usage, dollars
from crewgraph.models.messages import text_of
from crewgraph.nodes.transcript import recorded
from crewgraph.viz.boxes import boxes_of
from crewgraph.viz.layout import place
from crewgraph.viz.text import duration, inert

PAGES = Path(__file__).with_name("pages")
_BARS = 400
"""Rows of the timeline. Shallow steps come first, then failed ones."""


@functools.cache
def templates() -> jinja2.Environment:
    env = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGES),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: inert(value) if type(value) is str else value,
    )
    env.filters |= {
        "duration": duration,
        "cost": lambda usd: "unknown" if usd is None else dollars(usd),
        "count": "{:,}".format,
        "shown": lambda value: value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False),
        "when": lambda moment: time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment)),
    }
    return env


def notebook(subject: Node | StoredRun) -> str:
    run = subject if isinstance(subject, StoredRun) else None
    return templates().get_template("notebook.html").render(graph=place(boxes_of(subject), framed=False), run=run)


def notebook_result(run_id: str, status: str, history: History) -> str:
    return notebook(StoredRun(RunInfo(run_id, history.root.info.get("name", ""), status, 0, 0, {}), history))


def view(run: StoredRun) -> dict[str, Any]:
    """What `run.html` draws."""
    history = run.history
    steps = [step for step in history.root.walk() if step.began]
    began = min((step.began for step in steps), default=run.info.created)
    last = max((max(step.began, step.ended) for step in steps), default=began)
    span = max((time.time() if run.info.status == "running" else last) - began, 1e-6)

    def bar(step: Step) -> dict[str, Any]:
        seconds = (step.ended if step.ended >= step.started else began + span) - step.began
        info = step.info
        return {
            "path": step.path,
            "label": step.key
            if step.key == info["name"] or (step.parent and "graph" in step.parent.notes)
            else f"{step.key} {info['name']}",
            "depth": step.path.count("/") + bool(step.path),
            "status": run.status_of(step),
            "left": round(100 * (step.began - began) / span, 2),
            "width": round(100 * seconds / span, 2),
            "seconds": seconds,
        }

    shown = set(sorted(steps, key=lambda step: (step.path.count("/"), step.status == "done"))[:_BARS])
    tables = {by: sorted(table.items(), key=lambda row: _weight(row[1])) for by, table in costs(history).items()}
    parts = [step for step in steps if step.info["kind"] == "agent" or _is_task(step)]
    return {
        "run": run,
        "data": run.to_dict(),
        "usage": history.usage(),
        "seconds": span,
        "graph": place(boxes_of(run), framed=False),
        "bars": [bar(step) for step in steps if step in shown],
        "hidden": len(steps) - len(shown),
        "costs": {by: rows for by, rows in tables.items() if rows},
        "transcripts": [
            _transcript(run, step) for step in sorted(parts, key=lambda it: (it.began, path_order(it.path)))
        ],
    }


def _weight(usage: Usage) -> tuple[float, int]:
    return -(usage.usd or 0), -usage.input_tokens - usage.output_tokens


def _is_task(step: Step) -> bool:
    above = step.parent
    listed = above is None or "graph" in above.notes or above.info.get("kind") == "each"
    return listed and (step.outcome is not None or step.error is not None)


def _transcript(run: StoredRun, step: Step) -> dict[str, Any]:
    info = step.info
    said: list[tuple[str, Any]] = [("user", info["prompt"])] if "prompt" in info else []
    said += [(message["role"], text_of(message)) for message in recorded(step, [])]
    if (
        run.status_of(step) == "completed"
        and step.outcome is not None
        and (not said or said[-1][1] != loads(step.outcome))
    ):
        said.append(("output", loads(step.outcome)))
    if step.error is not None or REFUSED in step.notes:
        said.append(("error", loads(step.error)["message"] if step.error else step.note(REFUSED)))
    return {"path": step.path or info["name"], "name": info["name"], "status": run.status_of(step), "said": said}
