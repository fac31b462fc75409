"""Reads some files, reviews each from two sides at once, and merges the reviews into a typed report.

crewgraph run examples/review.py --input files=README.md --input files=docs
"""

import os
from pathlib import Path

from pydantic import BaseModel, Field

from crewgraph import Agent, Crew, Task

SMALL = "local/HuggingFaceTB/SmolLM2-360M-Instruct"
"""Small enough for any laptop. It shows the machinery, and is too small for good answers."""
os.environ.setdefault("CREWGRAPH_MODEL", SMALL)

DOCS = Path(__file__).parent.parent / "docs"
PART = 6000
"""Characters that one review covers. A longer file is reviewed in parts."""


class Document(BaseModel):
    name: str
    text: str


class Review(BaseModel):
    finding: str = Field(max_length=240)
    score: int = Field(ge=1, le=5)


class Report(BaseModel):
    summary: str = Field(max_length=400)
    next_steps: list[str] = Field(min_length=1, max_length=3)


def read(files: str | list[str] | None = None) -> list[Document]:
    named = [files] if isinstance(files, str) else files or [DOCS / "sessions.md", DOCS / "roles.md"]
    paths = [path for name in map(Path, named) for path in (sorted(name.rglob("*.md")) if name.is_dir() else [name])]
    documents = []
    for path in dict.fromkeys(paths):
        text = path.read_text("utf-8-sig")
        for at in range(0, len(text), PART):
            part = f", part {at // PART + 1}" if len(text) > PART else ""
            documents.append(Document(name=f"{path.name}{part}", text=text[at : at + PART]))
    if not documents:
        raise ValueError(f"there is no text to review in {files}. Name text files, or a folder of Markdown files.")
    return documents


def notes(documents: list[Document], clarity: list[Review], gaps: list[Review]) -> str:
    return "\n".join(
        f"{document.name}: clarity {clear.score}/5, {clear.finding} Coverage {gap.score}/5, {gap.finding}"
        for document, clear, gap in zip(documents, clarity, gaps, strict=True)
    )


reviewer = Agent("reviewer", instructions="You review documents. Give one finding, in one sentence.", output=Review)
editor = Agent("editor", instructions="You merge reviews into a short report.", output=Report)

crew = Crew(
    "review",
    [
        Task("documents", read),
        Task("clarity", reviewer, "{item.text}\n\nWhat is least clear in {item.name}?", each="documents"),
        Task("gaps", reviewer, "{item.text}\n\nWhat does {item.name} leave out?", each="documents"),
        Task("notes", notes),
        Task("report", editor, "Reviews:\n{notes}\n\nSum them up, and say what to do next."),
    ],
    concurrency=2,
)
