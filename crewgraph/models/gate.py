"""What all callers of one model share, across runs and threads: its rate limits, its waits and its breaker."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from crewgraph.models.model import Model

WINDOW = 60.0
COOL_OFF = 30.0
"""Seconds for which a model that used up its retries is passed over in favour of its fallbacks."""


@dataclass
class Ticket:
    at: float
    tokens: int
    counted: bool = True


class Gate:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._not_before = 0.0
        self._next_request = 0.0
        self._recent: deque[Ticket] = deque()
        self._tokens = 0
        self._broken_until = 0.0
        self._answers = self._failing = 0
        self._last_was_good = False
        """Whether a call has been answered since the last one began to fail."""

    async def enter(self, model: Model, tokens: int) -> Ticket | None:
        """Wait for a turn. Requests are spread evenly, since providers enforce `rpm` over spans under a minute."""
        while True:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            if model.rpm:
                with self._lock:
                    turn = max(time.monotonic(), self._next_request)
                    self._next_request = turn + WINDOW / model.rpm
                try:
                    await asyncio.sleep(turn - time.monotonic())
                except asyncio.CancelledError:
                    self._next_request -= WINDOW / model.rpm
                    raise
                if self._not_before > time.monotonic():
                    continue
            if not model.tpm:
                return None
            if ticket := self._take(tokens, model.tpm):
                return ticket
            await asyncio.sleep(min(1.0, WINDOW / 20))

    def _take(self, tokens: int, limit: float) -> Ticket | None:
        with self._lock:
            now = time.monotonic()
            while self._recent and self._recent[0].at <= now - WINDOW:
                old = self._recent.popleft()
                self._tokens, old.counted = self._tokens - old.tokens, False
            if self._tokens and self._tokens + tokens > limit:
                return None
            self._recent.append(Ticket(now, tokens))
            self._tokens += tokens
            return self._recent[-1]

    def correct(self, ticket: Ticket, tokens: int) -> None:
        with self._lock:
            self._tokens += (tokens - ticket.tokens) * ticket.counted
            ticket.tokens = tokens

    def hold_off(self, seconds: float) -> None:
        self._not_before = max(self._not_before, time.monotonic() + seconds)

    def trip(self) -> None:
        self._broken_until = time.monotonic() + COOL_OFF

    def mend(self) -> None:
        self._broken_until, self._last_was_good = 0.0, True
        self._answers += 1

    @contextmanager
    def retrying(self) -> Iterator[Callable[[], bool]]:
        """Around a call's retries. Gives a test of whether the model has plainly been answering others meanwhile."""
        before, self._last_was_good = self._answers, False
        self._failing += 1
        try:
            yield lambda: self._last_was_good and self._answers - before >= 3 * self._failing
        finally:
            self._failing -= 1

    def admits(self) -> bool:
        """False while the breaker is open. After the cool-off, one caller is let through to find out."""
        if not self._broken_until:
            return True
        if time.monotonic() < self._broken_until:
            return False
        self.trip()
        return True


_gates: dict[tuple[str, str | None, int], Gate] = {}


def gate_of(model: Model) -> Gate:
    key = (model.name, model.base_url, hash(model.api_key))
    return _gates.get(key) or _gates.setdefault(key, Gate())
