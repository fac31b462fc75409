"""Documents as Markdown."""

from __future__ import annotations

import io
import zipfile
from typing import Any

from crewgraph.errors import InvalidValue, describe, needs_extra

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
