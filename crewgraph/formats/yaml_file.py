"""YAML as people mean it, with the line of everything in it.

Only JSON's spellings make a number or a truth value, so `no`, `007` and `2027-01-02` stay text.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml

from crewgraph.errors import UsageError

MAX_BYTES = 20_000_000
MAX_PARTS = 2_000_000
"""Counted with aliases written out."""
MAX_DEPTH = 60

Place = Sequence[str | int]
_JSON = re.compile(r"true|false|-?(0|[1-9]\d{0,99})(\.\d+)?(e[-+]?\d+)?")


class YamlFile:
    """A scalar stays text under one of `text_keys`, at the top or in a list of entries."""

    def __init__(self, path: Path, text: str | None = None, *, text_keys: Collection[str] = ()) -> None:
        self.path, self._text_keys = path, frozenset(text_keys)
        self._lines: dict[tuple[str | int, ...], int] = {}
        self._parts = 0
        if text is None and path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB for a YAML file. Split it.")
        try:
            self._loader = yaml.SafeLoader(path.read_bytes() if text is None else text)
            top = self._loader.get_single_node()
            self.data: Any = top and self._read(top, ())
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            begun = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
            raise UsageError(
                f"{path}, line {mark.line + 1 if mark else 1}: {error.problem}{begun}. "
                "Indent with spaces, and put quotes around text that holds a colon or starts with a brace."
            ) from None
        except yaml.YAMLError as error:
            raise UsageError(f"{path} is not readable text: {error}. Save it as UTF-8.") from None
        except RecursionError:
            raise UsageError(f"{path} is nested over {MAX_DEPTH} deep. Flatten it.") from None

    def where(self, place: Place) -> str:
        """The file, and the line of the part at this place or of the nearest around it."""
        known = (self._lines.get(tuple(place[:length])) for length in range(len(place), 0, -1))
        return f"{self.path.name}, line {next(filter(None, known), 1)}"

    def _read(self, node: yaml.Node, place: tuple[str | int, ...]) -> Any:
        self._parts += 1
        self._lines.setdefault(place, node.start_mark.line + 1)
        if len(place) > MAX_DEPTH or self._parts > MAX_PARTS:
            raise UsageError(f"{self.path} is nested over {MAX_DEPTH} deep, or repeats its aliases too often.")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise UsageError(f"{self.where(place)}: the tag {node.tag} is not supported. Write plain data.")
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*place, at)) for at, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if node.tag.endswith(":null"):
            return None
        in_entry = len(place) == 1 or (len(place) in (2, 3) and isinstance(place[-2], int))
        typed = (
            not (in_entry and place[-1] in self._text_keys)
            and getattr(node, "style", None) is None
            and _JSON.fullmatch(node.value.lower())
        )
        return json.loads(node.value.lower()) if typed else node.value

    def _mapping(self, node: yaml.MappingNode, place: tuple[str | int, ...]) -> dict[str, Any]:
        seen = vars(node).get("checked") or set()
        for key, _ in () if seen else node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{self.where(place)}: put quotes around text that starts with a brace.")
            if key.value in seen:
                raise UsageError(f"{self.path.name}, line {key.start_mark.line + 1}: {key.value!r} is given twice.")
            seen.add(key.value)
        vars(node)["checked"] = seen  # once merged, a key may fairly repeat
        self._loader.flatten_mapping(node)
        self._lines.update({(*place, key.value): key.start_mark.line + 1 for key, _ in node.value})
        return {key.value: self._read(value, (*place, key.value)) for key, value in node.value}
