"""Showing crews and runs: a live terminal view, pictures of graphs, and HTML reports."""

from crewgraph.viz.progress import watch

__all__ = ["watch"]
