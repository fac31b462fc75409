"""A folder that tools may not leave."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from crewgraph.errors import ToolError, UsageError
from crewgraph.nodes.tool import Tool

_PROTECTED = {".git", ".crewgraph"}
"""Writing in these could run a command, or forge an approval."""


class Root:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = Path(folder).expanduser().resolve()
        if not self.path.is_dir():
            raise UsageError(f"the root {folder} is not a folder. Create it first.")

    def own(self, *tools: Tool) -> list[Tool]:
        for each in tools:
            each.root = self.path
        return list(tools)

    def find(self, path: str, *, writing: bool = False) -> Path:
        """Where a path leads, once its links are followed."""
        target = Path(os.path.realpath(self.path / path))
        if not target.is_relative_to(self.path):
            raise ToolError(f"{path} is outside the root folder. Use a path inside it.")
        if writing and _PROTECTED & {part.casefold() for part in target.relative_to(self.path).parts}:
            raise ToolError(f"{path} is inside .git or .crewgraph, which tools may not write to.")
        return target

    def name(self, target: Path) -> str:
        return target.relative_to(self.path).as_posix()


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """Write a file whole or not at all, keeping its permissions."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".crewgraph-{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
