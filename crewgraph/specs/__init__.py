"""Crews from files: Python modules, YAML and dicts, and ready-made roles."""

from crewgraph.specs.loading import load

__all__ = ["load"]
