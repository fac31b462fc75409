"""Prompts with holes. `{name}`, `{name.field}` and `{name?}` are filled in one pass; other braces stay as typed."""

from __future__ import annotations

import re
from collections.abc import Mapping

from crewgraph.engine.values import Attachment, Value, as_text
from crewgraph.errors import InvalidValue

_NAME = r"[^\W\d][\w-]*"
_PLAIN_HOLE = re.compile(rf"\{{{_NAME}(?:\.[\w-]+)*\??\}}")
_HOLE = re.compile(rf"\{{(\{{{_NAME}(?:\.[\w-]+)*\??\}})\}}|\{{({_NAME})((?:\.[\w-]+)*)(\??)\}}")


def holes(template: str) -> dict[str, bool]:
    """The names that a template uses, and whether each is required."""
    names: dict[str, bool] = {}
    for _, name, _, optional in _HOLE.findall(template):
        if name:
            names[name] = names.get(name, False) or not optional
    return names


def literal(text: str) -> str:
    """A template that gives exactly this text."""
    return _PLAIN_HOLE.sub(r"{\g<0>}", text)


def fill(template: str, values: Mapping[str, Value], files: list[Attachment]) -> str:
    """The finished text. Attachments that it mentions are added to `files`."""

    def replacement(match: re.Match[str]) -> str:
        escaped, name, fields, optional = match.groups()
        if escaped or name not in values:
            return escaped or ""
        if not fields:
            return shown(values[name], files)
        data = values[name].plain
        for field in fields[1:].split("."):
            if isinstance(data, dict) and field in data:
                data = data[field]
            elif isinstance(data, list) and field.isdecimal() and int(field) < len(data):
                data = data[int(field)]
            elif optional:
                return ""
            else:
                has = f"has the fields {', '.join(data)}" if isinstance(data, dict) else f"is {as_text(data)[:60]!r}"
                raise InvalidValue(f"the prompt uses {match[0]}, but there is no {field!r} there: the value {has}.")
        return "" if data is None else as_text(data)

    return _HOLE.sub(replacement, template)


def shown(value: Value, files: list[Attachment]) -> str:
    if attached := value.files():
        files += [file for file in attached if file not in files]
        return ", ".join(f"[attached: {file.name}]" for file in attached)
    return "" if value.plain is None else as_text(value.plain)


def labelled(values: Mapping[str, Value], files: list[Attachment]) -> str:
    return "\n\n".join(f"<{name}>\n{shown(value, files)}\n</{name}>" for name, value in values.items())
