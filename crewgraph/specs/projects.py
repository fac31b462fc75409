"""Starts a project from a template."""

from __future__ import annotations

from pathlib import Path

from crewgraph.errors import UsageError, suggest

_FOLDER = Path(__file__).with_name("templates")
_README = """# {name}

Set `CREWGRAPH_MODEL`, such as `anthropic/claude-sonnet-5`, and that provider's key. Then:

    crewgraph doctor {file}
    crewgraph run {file} "your topic"
"""


def create(folder: Path, template: str) -> Path:
    """Returns the file that defines the crew."""
    names = sorted(path.name for path in _FOLDER.iterdir())
    if template not in names:
        raise UsageError(
            f"there is no template {template!r}. Choose from {', '.join(names)}.{suggest(template, names)}"
        )
    files = {path.name: path.read_text() for path in (_FOLDER / template).glob("*.*")}
    main = next(name for name in files if name.startswith("crew."))
    files["README.md"] = _README.format(name=folder.resolve().name, file=main)
    if taken := [name for name in files if (folder / name).exists()]:
        raise UsageError(f"{folder} already has {', '.join(taken)}. Nothing was changed. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder / main
