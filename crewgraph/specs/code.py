"""Finds the Python that a file names: modules, objects in them, and types."""

from __future__ import annotations

import importlib
import keyword
import re
from pathlib import Path
from typing import Any, Literal

from crewgraph.engine.importing import import_file
from crewgraph.errors import UsageError, suggest

_TYPES = {kind.__name__: kind for kind in (str, int, float, bool, list, dict)}


def find(reference: str, folder: Path) -> Any:
    """`module:name`, `module.name`, `file.py:name`, or a bare name in the folder's tools.py."""
    source, _, name = reference.rpartition(":" if ":" in reference else ".")
    file = (folder / (source if source.endswith(".py") else f"{source.replace('.', '/') or 'tools'}.py")).resolve()
    if file.is_file():
        module = import_file(file)
    elif not source or source.endswith(".py"):
        raise UsageError(f"{reference!r} would be in {file}, which does not exist. Name code as module:name.")
    else:
        try:
            module = importlib.import_module(source)
        except ImportError as error:
            raise UsageError(f"{reference!r} cannot be imported: {error}") from None
    if not hasattr(module, name):
        raise UsageError(f"{source or 'tools.py'} has no {name!r}.{suggest(name, dir(module))}")
    return getattr(module, name)


def type_from(form: Any, folder: Path) -> Any:
    """A type from its name, a mapping of its fields, a list of one such form, or a list of the allowed texts."""
    if isinstance(form, dict):
        from pydantic import create_model

        for name in form:
            if not name.isidentifier() or name.startswith("_") or keyword.iskeyword(name):
                raise UsageError(f"{name!r} cannot name a field. Use letters, digits and underscores.")
        fields: dict[str, Any] = {name: (type_from(part, folder), ...) for name, part in form.items()}
        return create_model("Output", **fields)
    if isinstance(form, list) and form:
        return list[type_from(form[0], folder)] if len(form) == 1 else Literal[tuple(form)]  # type: ignore[misc]
    if not isinstance(form, str):
        if isinstance(form, int | float | list | None):
            raise UsageError(f"{form!r} is not a type. Write a name such as int, or a mapping of fields.")
        return form
    if inner := re.fullmatch(r"list\[(.+)\]", form):
        return list[type_from(inner[1], folder)]  # type: ignore[misc]
    if form.endswith("?"):
        return type_from(form[:-1], folder) | None
    if form.islower() and form.isalpha() and form not in _TYPES:
        raise UsageError(f"{form!r} is not a type. Use {', '.join(_TYPES)}, list[...] or module:Class.")
    return _TYPES.get(form) or find(form, folder)
