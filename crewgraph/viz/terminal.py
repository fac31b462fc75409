"""Draws a board as a live tree, with rich."""

from __future__ import annotations

import time
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from crewgraph.engine.ledger import amounts_of
from crewgraph.engine.usage import dollars
from crewgraph.viz.progress import Board, Row
from crewgraph.viz.text import duration, one_line

_MARKS = {"completed": ("✓", "green"), "failed": ("✗", "red"), "paused": ("?", "yellow"), "cancelled": ("■", "dim")}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


def live_tree(board: Board) -> Live:
    console = Console(stderr=True)
    return Live(
        console=console, get_renderable=lambda: draw(board, console.width, console.height), refresh_per_second=8
    )


def draw(board: Board, width: int, height: int) -> RenderableType:
    """The whole board. Each step shows fewer of its children until it all fits the screen."""
    lines: list[Text] = []
    for children in (12, 6, 3, 2, 1) if board.top else ():
        assert board.top is not None
        lines = list(_lines(board.top, "", "", children, width))
        if len(lines) < height - 2:
            break
    return Group(*lines[: height - 2], _totals(board))


def _lines(row: Row, lead: str, indent: str, most: int, width: int) -> Iterator[Text]:
    now = time.time()
    mark, colour = _MARKS.get(row.status, (_SPINNER[int(now * 8) % len(_SPINNER)], "cyan"))
    line = Text.assemble((lead, "dim"), (mark, colour), " ", (one_line(row.label, 50), "bold" * (row.kind != "model")))
    line.no_wrap, line.overflow = True, "ellipsis"
    if row.total and (row.kind == "each" or row.total > most):
        line.append_text(_bar(row.done / row.total)).append(f" {row.done:,}/{row.total:,}")
        line.append(f" ({row.failed:,} failed)" * bool(row.failed), "red")
    line.append(f"  {duration((row.ended or now) - row.began)}" + f"  {row.tokens:,} tokens" * bool(row.tokens), "dim")
    if row.text and (room := width - len(line) - 3) > 10:
        text = one_line(row.text, 300)
        line.append(f"  {text[:room] if row.ended else text[-room:]}", "red" if row.ended else "italic dim")
    yield line
    if row.status == "completed" and row.parent is not None:
        return
    active = list(row.active.values())
    room = max(0, most - len(active))
    ended = [child for child in row.recent if row.kind != "each" or child.status != "completed"]
    shown = [*(ended[-room:] if room else ()), *active[:most]]
    hidden = len(active) - most
    for at, child in enumerate(shown):
        last = at == len(shown) - 1 and hidden <= 0
        yield from _lines(child, indent + ("└─ " if last else "├─ "), indent + ("   " if last else "│  "), most, width)
    if hidden > 0:
        yield Text(f"{indent}└─ and {hidden:,} more under way", "dim")


def _bar(share: float) -> Text:
    filled = round(20 * min(1, share))
    return Text.assemble("  ", ("█" * filled, "cyan"), ("░" * (20 - filled), "dim"))


def _totals(board: Board) -> Text:
    line = Text(str(board.usage), "dim", no_wrap=True)
    for name, limit in board.limits.items():
        spent = board.spent_before[name] + amounts_of(board.usage).get(name, 0)
        if name != "seconds":
            used = f"{dollars(spent)} of {dollars(limit)}" if name == "usd" else f"{spent:,.0f} of {limit:,} {name}"
            line.append_text(_bar(spent / (limit or 1))).append(f" {used}")
    return line
