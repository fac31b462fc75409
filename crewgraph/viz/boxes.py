"""A crew or a run as nested boxes, which every kind of picture is drawn from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from crewgraph.crews.crew import Crew
from crewgraph.crews.supervisor import Supervisor
from crewgraph.engine.graph import Graph
from crewgraph.engine.history import Step, path_order
from crewgraph.engine.node import Node, Pipeline
from crewgraph.engine.runs import StoredRun
from crewgraph.nodes.agent import Agent
from crewgraph.nodes.loop import Loop
from crewgraph.viz.text import duration, one_line

_MOST_INSIDE = 12
"""A step that called more nodes than this shows their number only."""


@dataclass(eq=False)
class Box:
    name: str
    detail: str
    inside: list[Box] = field(default_factory=list)
    needs: list[Box] = field(default_factory=list)
    status: str = ""
    critical: bool = False
    path: str = ""

    def __post_init__(self) -> None:
        self.name, self.detail = one_line(self.name, 60), one_line(self.detail, 80)

    def walk(self) -> Iterator[Box]:
        yield self
        for box in self.inside:
            yield from box.walk()

    def on_path_from(self, need: Box) -> bool:
        """Whether the edge from `need` is part of the critical path."""
        return (
            self.critical and need.critical and not any(need in other.needs for other in self.needs if other.critical)
        )


def boxes_of(subject: Node | StoredRun) -> Box:
    if isinstance(subject, Node):
        return _of_node(subject.name, subject)
    box = _of_step(subject.info.node, subject.history.root, subject, critical=True)
    box.critical = False
    return box


def _chained(boxes: list[Box]) -> list[Box]:
    for before, after in zip(boxes, boxes[1:], strict=False):  # noqa: RUF007
        after.needs = [before]
    return boxes


def _of_node(name: str, node: Node, remark: str = "") -> Box:
    box = Box(name, f"{node.kind}{f' {node.name}' * (node.name != name)}{remark}")
    members = list(node.members())
    if isinstance(node, Crew):
        tasks = {
            task.name: _of_node(
                task.name,
                task.node,
                f", for each of {task.each}" * bool(task.each) + ", if its condition holds" * bool(task.when),
            )
            for task in node.tasks
        }
        for key, needs in node.wiring.graph.needs.items():
            tasks[key].needs = [tasks[need] for need in needs]
        box.inside = list(tasks.values())
    elif isinstance(node, Agent | Supervisor) and node.roster.members:
        box.inside = [Box(node.name, "lead"), *(_of_node(each.name, each) for each in node.roster.members)]
        for member in box.inside[1:]:
            member.needs = box.inside[:1]
    elif isinstance(node, Loop | Pipeline):
        box.inside = _chained([_of_node(each.name, each) for each in members])
    elif not isinstance(node, Agent) and len(members) == 1:
        return _of_node(name, members[0], remark)
    return box


def seconds_of(step: Step) -> float:
    return step.ended - (step.began or step.started) if step.ended >= step.started > 0 else 0.0


def _of_step(name: str, step: Step, run: StoredRun, *, critical: bool) -> Box:
    info, inside = step.info, list[Box]()
    about = [info.get("kind", ""), duration(seconds_of(step)) if seconds_of(step) else ""]
    if needs := step.note("graph"):
        slowest = set(Graph(needs).critical_path({key: seconds_of(step.child(key)) for key in needs}))
        tasks = {key: _of_step(key, step.child(key), run, critical=critical and key in slowest) for key in needs}
        for key, box in tasks.items():
            box.needs = [tasks[need] for need in needs[key]]
        inside = list(tasks.values())
    elif info.get("kind") == "each":
        counts = Counter(run.status_of(item) for key, item in step.children.items() if not key.endswith(":when"))
        about[0] = ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "no items"
    elif len(called := sorted(_called(step), key=lambda it: (it.began, path_order(it.path)))) > _MOST_INSIDE:
        about.append(f"called {len(called):,} nodes")
    else:
        inside = [_of_step(each.info["name"], each, run, critical=False) for each in called]
        inside = _chained(inside) if info.get("kind") in ("loop", "pipeline") else inside
    status = run.status_of(step)
    if inside and info.get("kind") == "agent":
        lead = Box(info["name"], "lead", status=status)
        for box in inside:
            box.needs = [lead]
        inside.insert(0, lead)
    detail = ", ".join(filter(None, about))
    return Box(name, detail, inside, [], status, critical and step.started > 0, step.path)


def _called(step: Step) -> Iterator[Step]:
    for child in step.children.values():
        if child.status is None or child.info.get("kind") in ("model", "tool", "job", "question", "summary", "toolset"):
            yield from _called(child)
        else:
            yield child
