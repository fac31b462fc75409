"""Places boxes in columns for a web page, which has to draw itself on machines without Graphviz."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from crewgraph.engine.graph import Graph
from crewgraph.viz.boxes import Box

_ROWS, _COLUMNS = 14, 60
"""Past these, the rest of a column, or of the graph, is drawn as one box."""
_GAP_X, _GAP_Y, _PAD, _HEAD = 44, 14, 12, 44


@dataclass
class Placed:
    box: Box
    width: float
    height: float
    inside: list[Placed]
    edges: list[tuple[str, bool]]
    """SVG paths, and whether each is critical."""
    x: float = 0
    y: float = 0


def place(box: Box, *, framed: bool = True) -> Placed:
    width = max(90, 8.2 * len(box.name) + 24, 6.4 * len(box.detail) + 24)
    if not box.inside:
        return Placed(box, width, 46, [], [])
    left, top = (_PAD, _HEAD) if framed else (2, 2)
    columns, stand_ins = _columns(box.inside)
    placed = {inner: place(inner) for column in columns for inner in column}
    heights = [sum(placed[inner].height + _GAP_Y for inner in column) - _GAP_Y for column in columns]
    x: float = left
    for column, height in zip(columns, heights, strict=True):
        y = top + (max(heights) - height) / 2
        for inner in column:
            placed[inner].x, placed[inner].y = x, y
            y += placed[inner].height + _GAP_Y
        x += max(placed[inner].width for inner in column) + _GAP_X
    edges: dict[str, bool] = {}
    for inner in box.inside:
        for need in inner.needs:
            start, end = (placed[stand_ins.get(it, it)] for it in (need, inner))
            if start is not end:
                x1, y1, x2, y2 = start.x + start.width, start.y + start.height / 2, end.x, end.y + end.height / 2
                path = f"M{x1:.0f} {y1:.0f}C{x1 + 30:.0f} {y1:.0f} {x2 - 30:.0f} {y2:.0f} {x2 - 2:.0f} {y2:.0f}"
                edges[path] = edges.get(path) or inner.on_path_from(need)
    return Placed(box, max(width, x - _GAP_X + left), top + max(heights) + left, [*placed.values()], [*edges.items()])


def _columns(boxes: list[Box]) -> tuple[list[list[Box]], dict[Box, Box]]:
    depth: dict[Box, int] = {}
    columns: dict[int, list[Box]] = {}
    for at in Graph({str(id(box)): [str(id(need)) for need in box.needs] for box in boxes}).order:
        box = boxes[at]
        depth[box] = min(_COLUMNS, max((depth[need] + 1 for need in box.needs), default=0))
        columns.setdefault(depth[box], []).append(box)
    stand_ins: dict[Box, Box] = {}
    for number, column in columns.items():
        keep = 0 if number == _COLUMNS else _ROWS
        if len(column) > keep + 1:
            column.sort(key=lambda box: (box.status in ("completed", "waiting"), not box.critical))
            rest = column[keep:]
            counts = Counter(box.status or "tasks" for box in rest)
            more = Box(f"{len(rest):,} more", ", ".join(f"{count:,} {status}" for status, count in counts.items()))
            stand_ins |= dict.fromkeys(rest, more)
            column[keep:] = [more]
    return [columns[number] for number in sorted(columns)], stand_ins
