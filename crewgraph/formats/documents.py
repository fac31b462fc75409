"""Documents as Markdown."""

from __future__ import annotations

import io
import itertools
import zipfile
from pathlib import Path
from typing import Any

from crewgraph.errors import InvalidValue, describe, needs_extra
from crewgraph.formats.tables import read_table
from crewgraph.formats.text import read_bytes, read_text

MAX_UNPACKED = 1_000_000_000
_OFFICE = {".docx": "DocxConverter", ".pptx": "PptxConverter", ".xlsx": "XlsxConverter"}
BINARY = (".pdf", *_OFFICE)


def from_binary(data: bytes, suffix: str) -> str:
    """The text of a PDF or Office file."""
    if suffix != ".pdf":
        with needs_extra(f"reading {suffix} files", "documents"):
            import markitdown
    try:
        if suffix == ".pdf":
            import pypdf

            return "\n\n".join(page.extract_text() for page in pypdf.PdfReader(io.BytesIO(data)).pages)
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_UNPACKED:
            raise InvalidValue(f"it unpacks to over {MAX_UNPACKED // 10**6} MB")
        converter = getattr(markitdown.converters, _OFFICE[suffix])()
        return str(converter.convert(io.BytesIO(data), markitdown.StreamInfo(extension=suffix)).markdown)
    except Exception as error:
        raise InvalidValue(f"it cannot be read as a {suffix} file ({describe(error)[:200]})") from error


def from_html(html: bytes | str, encoding: str | None = None) -> str:
    import bs4
    import markdownify

    soup = bs4.BeautifulSoup(html, "html.parser", from_encoding=encoding)
    for unseen in soup(["script", "style", "noscript", "template", "svg"]):
        unseen.decompose()
    options: dict[str, Any] = {"heading_style": "ATX", "escape_underscores": False, "escape_asterisks": False}
    return str(markdownify.MarkdownConverter(**options).convert_soup(soup)).strip()


def read_document(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in BINARY:
        return from_binary(read_bytes(path), suffix)
    if suffix in (".html", ".htm", ".xhtml"):
        return from_html(read_bytes(path))
    if suffix in (".csv", ".tsv"):
        return _from_table(path)
    if "\0" in (text := read_text(path)):
        raise InvalidValue("it is not text")
    return text


def _from_table(path: Path) -> str:
    """Each row names its columns, so that it still makes sense in a chunk of its own."""
    titles, rows = read_table(path)
    header = [name.strip() for name in rows[0][1]] if rows else []
    named = (
        "; ".join(
            f"{name}: {cell.strip()}".removeprefix(": ")
            for name, cell in itertools.zip_longest(header, cells, fillvalue="")
            if cell.strip()
        )
        for _, cells in rows[1:]
    )
    return "\n\n".join([*(" ".join(cells).strip() for _, cells in titles or rows[:1] * (len(rows) == 1)), *named])
