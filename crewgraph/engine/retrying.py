"""Gives the failures that `on_error` absorbed another try."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from crewgraph.engine.history import HANDLED, Step


def absorbed(step: Step) -> Iterator[Step]:
    """Those inside a finished function or agent are left out: its result stands, so nothing would try them again."""
    if HANDLED in step.notes:
        yield step
    if step.outcome is None:
        for child in step.children.values():
            yield from absorbed(child)


def reopen_absorbed(root: Step, write: Callable[[str, Step, str, bytes], None]) -> None:
    """Each keeps the steps that it finished, as in any retry."""
    for step in list(absorbed(root)):
        write("note", step, HANDLED, b"")
        above = step.parent
        while above is not None:
            if above.status == "done":
                write("start", above, above.fingerprint, above.details)
            above = above.parent
