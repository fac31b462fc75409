"""Small tools: a to-do list, a question to the user, and the tools in a folder."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from crewgraph.engine.context import Context
from crewgraph.engine.importing import import_file
from crewgraph.errors import UsageError
from crewgraph.nodes.tool import Tool, tool


@dataclass
class Item:
    text: str
    status: Literal["open", "doing", "done"] = "open"


@tool(read_only=True)  # the list lives in the conversation
async def todo(ctx: Context, items: list[Item]) -> str:
    """Set your whole to-do list. Keep it up to date during a task of several steps."""
    text = "".join(f"[{ {'open': ' ', 'doing': '>', 'done': 'x'}[item.status] }] {item.text}\n" for item in items)
    ctx.emit("tool_output", text=text)
    return text


@tool(read_only=True)
async def ask_user(ctx: Context, question: str) -> str:
    """Ask the user something that you cannot find out yourself."""
    return str(await ctx.ask(question))


def tools_in(folder: str | os.PathLike[str]) -> list[Tool]:
    """Import each Python file in a folder, other than those that start with `_`, and collect its `@tool`s."""
    modules = [import_file(path.resolve()) for path in sorted(Path(folder).glob("[!_.]*.py"))]
    found = dict.fromkeys(value for module in modules for value in vars(module).values() if isinstance(value, Tool))
    if not found:
        raise UsageError(f"{folder} has no Python file with a @tool in it.")
    return list(found)
