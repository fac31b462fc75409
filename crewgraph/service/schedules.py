"""Runs that start by the clock. A slot's time is its run's id, so no slot fires twice."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from crewgraph.checkpoints import Store
from crewgraph.checkpoints.store import SESSION, UNFINISHED
from crewgraph.engine.context import as_node
from crewgraph.engine.run import log
from crewgraph.engine.sessions import PREFIX
from crewgraph.errors import CrewgraphError, RunLocked, RunNotFound, UsageError, needs_extra

if TYPE_CHECKING:
    from crewgraph.service.core import Service


class Schedule:
    """Runs a node `every` so many seconds, or by a `cron` line in the time zone `tz`.

    A slot is skipped while the last run is still going. After `max_failures` failed runs in a row, it pauses.
    """

    def __init__(
        self,
        node: Any,
        input: Any = None,
        *,
        every: int | None = None,
        cron: str | None = None,
        tz: str = "UTC",
        name: str | None = None,
        max_failures: int = 5,
    ) -> None:
        self.node, self.input, self.every, self.cron, self.tz = as_node(node), input, every, cron, tz
        self.name, self.max_failures = name or self.node.name, max_failures
        if (every is None) == (cron is None) or not (every is None or (isinstance(every, int) and every > 0)):
            raise UsageError("a Schedule takes either every=, in whole seconds, or cron=.")
        self.node.validate({} if input is None else input)
        self.next_after(time.time())

    def next_after(self, moment: float) -> float:
        if self.every is not None:
            return (moment // self.every + 1) * self.every
        with needs_extra("a cron schedule", "server"):
            import cronsim
        try:
            return next(cronsim.CronSim(str(self.cron), datetime.fromtimestamp(moment, ZoneInfo(self.tz)))).timestamp()
        except (cronsim.CronSimError, StopIteration, ZoneInfoNotFoundError) as error:
            raise UsageError(
                f"cron={self.cron!r}, tz={self.tz!r} is no good: {error}. Write as in '0 9 * * 1-5' and 'Europe/Paris'."
            ) from None

    async def keep(self, service: Service) -> None:
        """Of the slots missed while the server was down, one is made up."""
        slot = self.next_after((await self.state(service.store)).get("slot") or time.time())
        while True:
            while (wait := slot - time.time()) > 0:
                await asyncio.sleep(min(wait, 30))  # the clock may be set, or the machine asleep
            await self.fire(service, slot)
            slot = self.next_after(time.time())

    async def fire(self, service: Service, slot: float) -> None:
        try:
            async with self._editing(service.store) as state:
                if state.get("paused") or slot <= state.get("slot", 0):
                    return
                state["slot"], status = slot, None
                with suppress(RunNotFound):
                    status = state.get("run") and (await service.store.info(state["run"])).status
                if status in UNFINISHED:
                    return
                failed = status == "failed" or state.pop("refused", False)
                state["failures"], state["run"] = state.get("failures", 0) + 1 if failed else 0, None
                if state["failures"] >= self.max_failures:
                    state["paused"] = True
                    service.notices.send(f"{self.name} has paused", f"Its last {self.max_failures} runs failed.")
                    return
                state["refused"] = True
                run_id = f"{self.name}-{datetime.fromtimestamp(slot, UTC):%Y%m%dT%H%M%SZ}".replace("/", "-")
                await service.accept(self.node.name, self.input, run_id, same_input=False)
                state.update(run=run_id, refused=False)
        except RunLocked:  # another server has this slot
            return
        except CrewgraphError as error:
            log.error("schedule %s: %s", self.name, error)

    async def state(self, store: Store) -> dict[str, Any]:
        try:
            return (await store.info(f"{PREFIX}schedule {self.name}")).summary
        except RunNotFound:
            return {}

    async def unpause(self, store: Store) -> None:
        async with self._editing(store) as state:
            state.update(paused=False, failures=0, run=None)

    @asynccontextmanager
    async def _editing(self, store: Store) -> AsyncIterator[dict[str, Any]]:
        claim = await store.claim(f"{PREFIX}schedule {self.name}", SESSION)
        state = dict(claim.info.summary)
        try:
            yield state
        finally:
            await store.release(claim, SESSION, state)
