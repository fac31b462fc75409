"""Pictures of a crew or a run: DOT, SVG and PNG through graphviz, Mermaid, and text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from crewgraph.engine.node import Node
from crewgraph.engine.runs import StoredRun
from crewgraph.errors import UsageError
from crewgraph.viz.boxes import Box, boxes_of

FORMATS = {"dot": "dot", "gv": "dot", "svg": "svg", "png": "png", "mmd": "mermaid", "mermaid": "mermaid"}
FORMATS |= {"txt": "text", "text": "text"}
_FILLS = {"completed": "#d3f2dc", "failed": "#fbd5d5", "running": "#d6e6ff", "paused": "#fdeebb", "stopped": "#e9dcf7"}
_PLAIN, _CRITICAL = "#f1f3f5", "#c2410c"


def draw(subject: Node | StoredRun, format: str = "svg") -> bytes:
    """A run is coloured by status, with its critical path marked."""
    if format not in FORMATS:
        raise UsageError(f"there is no picture format {format!r}. Choose dot, svg, png, mermaid (.mmd) or text (.txt).")
    top, format = boxes_of(subject), FORMATS[format]
    if format in ("text", "mermaid"):
        return "".join(f"{line}\n" for line in (_text if format == "text" else _mermaid)(top)).encode()
    import graphviz

    graph = _digraph(top)
    try:
        return bytes(graph.source.encode() if format == "dot" else graph.pipe(format=format, quiet=True))
    except graphviz.ExecutableNotFound:
        raise UsageError(
            f"{format.upper()} needs Graphviz's `dot`. Install it with `apt install graphviz`, `brew install graphviz` "
            "or `winget install graphviz`, or write .mmd or .txt instead."
        ) from None


def _caption(box: Box) -> str:
    return ", ".join(filter(None, [box.status, box.detail]))


def _digraph(top: Box) -> Any:
    import graphviz

    ids = {box: f"n{at}" for at, box in enumerate(top.walk())}

    def label(box: Box) -> Any:
        lines = (graphviz.escape(line.replace("&", "&amp;")) for line in (box.name, _caption(box)))
        return graphviz.nohtml("\\n".join(lines))

    def end(box: Box, at: int) -> str:
        return end(box.inside[at], at) if box.inside else ids[box]

    def add(graph: Any, boxes: list[Box]) -> None:
        for box in boxes:
            outline = {"color": _CRITICAL, "penwidth": "2"} if box.critical else {"color": "#adb5bd", "penwidth": "1"}
            if box.inside:
                with graph.subgraph(name=f"cluster_{ids[box]}") as cluster:
                    cluster.attr(label=label(box), style="rounded", **outline)
                    add(cluster, box.inside)
            else:
                graph.node(ids[box], label(box), fillcolor=_FILLS.get(box.status, _PLAIN), **outline)

    font = {"fontname": "Helvetica", "fontsize": "11"}
    graph = graphviz.Digraph(
        graph_attr={"rankdir": "LR", "compound": "true", "label": label(top), "labelloc": "t", **font},
        node_attr={"shape": "box", "style": "rounded,filled", **font},
        edge_attr={"color": "#868e96"},
    )
    add(graph, top.inside or [top])
    for box in ids:
        for need in box.needs:
            ends = {side: f"cluster_{ids[it]}" for side, it in (("ltail", need), ("lhead", box)) if it.inside}
            marked = {"color": _CRITICAL, "penwidth": "2"} if box.on_path_from(need) else {}
            graph.edge(end(need, -1), end(box, 0), **ends, **marked)
    return graph


def _mermaid(top: Box) -> Iterator[str]:
    ids = {box: f"n{at}" for at, box in enumerate(top.walk())}

    def lines(box: Box, indent: str) -> Iterator[str]:
        label = "<br>".join(
            re.sub(r'["<>&#`%\\]', lambda it: f"#{ord(it[0])};", it) for it in (box.name, _caption(box))
        )
        yield f'{indent}{"subgraph " * bool(box.inside)}{ids[box]}["{label}"]'
        for inner in box.inside:
            yield from lines(inner, f"{indent}  ")
        yield from [f"{indent}end"] * bool(box.inside)

    yield "flowchart LR"
    for box in top.inside or [top]:
        yield from lines(box, "  ")
    for box, id in ids.items():
        yield from (f"  {ids[need]} {'==>' if box.on_path_from(need) else '-->'} {id}" for need in box.needs)
        if box.status and not (box is top and top.inside):
            outline = f",stroke:{_CRITICAL},stroke-width:2px" * box.critical
            yield f"  style {id} fill:{_FILLS.get(box.status, _PLAIN)},color:#111{outline}"


def _text(box: Box, indent: str = "") -> Iterator[str]:
    needs = f" <- {', '.join(need.name for need in box.needs)}" * bool(box.needs)
    yield f"{indent}{box.name} ({_caption(box)}){needs}{' [critical path]' * box.critical}"
    for inner in box.inside:
        yield from _text(inner, f"{indent}  ")
