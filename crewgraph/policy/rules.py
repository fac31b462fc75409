"""Permission rules, and what a tool call touches."""

from __future__ import annotations

import fnmatch
import os
import re
from pathlib import Path
from typing import Any

from crewgraph.errors import UsageError, nearest
from crewgraph.nodes.delegation import folded
from crewgraph.nodes.tool import Tool, ToolCall

_FAMILIES: dict[str, dict[str, str]] = {
    "bash": {"Bash": "command"},
    "python": {"Bash": ""},
    **{name: {"Read": "path"} for name in ("read_file", "glob", "grep", "git_diff")},
    **{name: {"Edit": "path"} for name in ("write_file", "edit_file", "multi_edit")},
    "web_fetch": {"WebFetch": "url"},
    "download": {"WebFetch": "url", "Edit": "path"},
    "web_search": {"WebSearch": "query"},
    "delegate": {"delegate": "agent"},
}
"""For each tool, the families of rules that cover it, and the argument that their patterns match."""


def touches(call: ToolCall) -> dict[str, Any]:
    """The call's families, each with its subject. Any other tool is its own family, with its first argument."""
    first = next(iter(call.tool.inputs or call.tool.parameters.get("properties") or [""]))
    arguments = call.tool.signature.defaults | call.tool._checked(call.arguments)
    return {family: arguments.get(key) for family, key in _FAMILIES.get(call.name, {call.name: first}).items()}


class Rule:
    """`name` or `name(pattern)`, where the name is a tool's or a family's, and may hold `*`."""

    def __init__(self, text: str) -> None:
        if not (
            isinstance(text, str) and (parts := re.fullmatch(r"\s*([\w*.-]+)\s*(?:\((.+)\))?\s*", text, re.DOTALL))
        ):
            raise UsageError(
                f"{text!r} is not a rule. Write a tool's name, or as in 'Bash(npm test*)' or 'Edit(src/**)'."
            )
        families = {family for covered in _FAMILIES.values() for family in covered} | {"Write"}
        if parts[1][0].isupper() and (close := nearest(parts[1], families, 0.75)) and folded(close) != folded(parts[1]):
            raise UsageError(f"{text!r} is not a rule. Did you mean {close}? For a tool of that name, use lower case.")
        self.text, self._name = text, folded(parts[1])
        self.pattern = None if parts[2] in (None, "*") else parts[2].strip()

    def covers(self, tool: Tool, family: str) -> bool:
        names = [tool.name, family, *(["Write"] if family == "Edit" else [])]
        return any(fnmatch.fnmatchcase(folded(name), self._name) for name in names)

    def matches(self, tool: Tool, family: str, subject: str, *, widely: bool) -> bool:
        """`widely` is for rules that restrict: any spelling of the subject is enough."""
        pattern = self.pattern or "*"
        if family in ("Read", "Edit"):
            return _path_matches(pattern, subject, tool.root or Path.cwd(), widely)
        if family == "WebFetch":
            from yarl import URL

            subject = str(url := URL(subject))
        if family == "WebFetch" and pattern.startswith("domain:"):
            host = (url.raw_host or "").rstrip(".")
            domain = pattern.removeprefix("domain:").strip().lower().removeprefix("*.").encode("idna").decode()
            return host == domain or host.endswith(f".{domain}")
        if family == "delegate":
            subject, pattern = folded(subject), folded(pattern)
        pattern = re.sub(r":\*$", " *", pattern) if family == "Bash" else pattern
        program = pattern.partition(" ")[0]
        if family == "Bash" and not widely and subject.partition(" ")[0].count("/") > program.count("/"):
            return False  # pytest* is not to allow pytest/../anything
        wild = re.sub(r"[\[?]", r"[\g<0>]", pattern)  # only * is special
        return fnmatch.fnmatchcase(subject, wild) or f"{subject} *" == pattern


def _path_matches(pattern: str, path: str, root: Path, widely: bool) -> bool:
    from wcmatch import glob

    pattern = os.path.expanduser(pattern).removeprefix("./").rstrip("/")
    if "/" not in pattern and "*" in pattern:
        pattern = f"**/{pattern}"
    places = [os.path.realpath(root / path), *([os.path.normpath(root / path)] if widely else [])]
    names = [*places, *(Path(os.path.relpath(place, root)).as_posix() for place in places)]
    patterns = [f"**/{pattern.lstrip('/')}", pattern] if widely else [pattern]
    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.IGNORECASE * widely
    return any(glob.globmatch(name, [*patterns, *(f"{it}/**" for it in patterns)], flags=flags) for name in names)
