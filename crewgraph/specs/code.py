"""Finds the Python that a file names: modules, objects in them, and types."""

from __future__ import annotations

import importlib
import importlib.util
import keyword
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from crewgraph.engine import launch
from crewgraph.errors import CrewgraphError, UsageError, describe, suggest

_TYPES = {kind.__name__: kind for kind in (str, int, float, bool, list, dict)}


def import_file(path: Path) -> ModuleType:
    """Import a file as `python FILE` would see it, but not as the main program."""
    own = f"crewgraph_file_{path.stem}"
    for known in map(sys.modules.get, (path.stem, own)):
        if known is not None and getattr(known, "__file__", None) == str(path):
            return known
    name = own if path.stem in sys.modules or path.stem in sys.stdlib_module_names else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python or YAML file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        with launch.import_only():
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        if isinstance(error, CrewgraphError) and not isinstance(error, UsageError):
            raise
        raise UsageError(f"{where}: {describe(error)}") from error
    return module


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
