"""Showing crews and runs: a live terminal view, pictures of graphs, and HTML reports."""

from crewgraph.engine.runs import StoredRun
from crewgraph.viz.pictures import draw
from crewgraph.viz.progress import watch

__all__ = ["draw", "report", "watch"]


def report(run: StoredRun) -> str:
    """One page of HTML that needs no other file, and runs no script."""
    from crewgraph.viz import html

    return html.templates().get_template("report.html").render(html.view(run))
