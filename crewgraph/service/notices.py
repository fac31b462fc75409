"""Tells people about runs, through Apprise. A notice names the run, and holds none of its content."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable
from typing import Any

from crewgraph.engine.events import Event
from crewgraph.engine.run import log
from crewgraph.errors import UsageError, needs_extra
from crewgraph.threads import Job

MAX_WAITING = 1000


class Notices:
    def __init__(self, urls: Iterable[str]) -> None:
        self._apprise: Any = None
        self._sending: set[asyncio.Task[None]] = set()
        self._one_at_a_time = asyncio.Lock()
        for url in [urls] if isinstance(urls, str) else urls:
            with needs_extra("notifications", "server"):
                import apprise
            self._apprise = self._apprise or apprise.Apprise()
            if not self._apprise.add(url):
                raise UsageError(
                    f"the {url.partition(':')[0][:20]}: URL for notifications is not one that Apprise knows."
                )

    def hear(self, node: str, event: Event) -> None:
        data, run = event.data, f"Run {event.run_id}"
        if event.type == "budget_warning":
            self.send(
                f"{node} is near its budget", f"{run} has used {data['spent']:g} of {data['of']:g} {data['limit']}."
            )
        elif event.type == "paused":
            self.send(f"{node} is waiting", f"{run} waits for {data['kind']} {data['id']}.")
        elif event.type == "run_finished" and data["status"] in ("completed", "failed"):
            self.send(f"{node} {data['status']}", f"{run} {data['status']}: {data['result'].usage}.")

    def send(self, title: str, body: str) -> None:
        if self._apprise is not None and len(self._sending) < MAX_WAITING:
            self._sending.add(
                task := asyncio.create_task(self._send(title, re.sub(r"[@<>]", "_", body)))
            )  # no mentions
            task.add_done_callback(self._sending.discard)

    async def _send(self, title: str, body: str) -> None:
        async with self._one_at_a_time:
            if not await Job(lambda: self._apprise.notify(body, title, body_format="text")).result():
                log.warning("a notification could not be sent: %s", title)

    async def finish(self) -> None:
        if self._sending:
            await asyncio.wait(self._sending, timeout=5)
