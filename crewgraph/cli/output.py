"""Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from crewgraph.checkpoints.encoding import strict_json
from crewgraph.viz.text import inert, one_line


def say(text: str) -> None:
    print(inert(text), file=sys.stderr)


def show(text: str) -> None:
    print(inert(text))


def show_json(data: Any) -> None:
    print(strict_json(data, 2))


def show_value(value: Any) -> None:
    show(value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False))


def show_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[one_line(str(cell), 200) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
