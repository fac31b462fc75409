"""Crews from files: Python modules, YAML and dicts, CrewAI projects, and ready-made roles."""

from crewgraph.specs.loading import from_dict, load
from crewgraph.specs.registry import role, roles

__all__ = ["from_dict", "load", "role", "roles"]
