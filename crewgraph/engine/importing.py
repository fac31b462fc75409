"""Imports a user's file for its definitions."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

from crewgraph.errors import CrewgraphError, UsageError, describe

importing = ContextVar("importing", default=False)
"""While a file is imported, it may not start a run."""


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
    token = importing.set(True)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        if isinstance(error, CrewgraphError) and not isinstance(error, UsageError):
            raise
        raise UsageError(f"{where}: {describe(error)}") from error
    finally:
        importing.reset(token)
    return module
