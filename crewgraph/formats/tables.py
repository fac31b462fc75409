"""CSV as spreadsheets save it: any separator, a title above the header, and empty rows and columns."""

from __future__ import annotations

import csv
import io
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from crewgraph.errors import UsageError
from crewgraph.formats.text import MAX_BYTES, read_text

Row = tuple[int, list[str]]
"""The line that it starts on, and its cells."""

csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))


def read_table(path: Path, is_header: Callable[[list[str]], bool] | None = None) -> tuple[list[Row], list[Row]]:
    """The rows above the header, and the rows from the header on. With no `is_header`, the first full row is it."""
    text, choices = read_text(path), []
    for separator in ",;\t|":
        sample = [cells for _, cells in itertools.islice(_rows(path, text, separator, strict=False), 200)]
        if is_header is not None:
            at = next((at for at, cells in enumerate(sample) if is_header(cells)), None)
            fit = () if at is None else (len(sample[at]),)
        elif sample:
            width, count = max(Counter(map(len, sample)).items(), key=lambda pair: (pair[1], pair[0]))
            filled = [sum(bool(cell.strip()) for cell in cells) for cells in sample]
            at = next((at for at, cells in enumerate(filled) if cells > 1 and 2 * cells > max(filled)), 0)
            below = sample[at + 1] if at + 2 < len(sample) else []
            if filled[at] < max(filled) and sample[at][0] and below and all(it and not it[0].isdigit() for it in below):
                at += 1  # the first row only names groups of columns
            fit = (width > 1 and count, width)  # type: ignore[assignment]
        if sample and at is not None:
            choices.append((fit, separator, at))
    if not choices:
        return [], []
    _, separator, at = max(choices, key=lambda choice: choice[0])
    rows = list(_rows(path, text, separator, strict=is_header is not None))
    return rows[:at], rows[at:]


def _rows(path: Path, text: str, separator: str, *, strict: bool) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and not cells[0].lower().startswith("sep="):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f'{path}, line {line}: {error}. Quote a whole cell, and write a quote inside it as "".'
        ) from None
