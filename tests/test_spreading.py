"""The hard cases of lending work, with the other worker in this process. test_cluster.py has real ones."""

import asyncio
import time

import pytest
from helpers import Crash

from crewgraph import Agent, Budget, Context, Crew, Price, Task, tool
from crewgraph.checkpoints import open_store
from crewgraph.crews.spreading import parts_in
from crewgraph.engine import runs
from crewgraph.engine.driver import Driver
from crewgraph.errors import UsageError
from crewgraph.testing import ScriptedModel


class Neighbour:
    def __init__(self, crew, store, dies=False):
        self.parts, self.store, self.dies, self.work = dict(parts_in(crew)), store, dies, []

    async def run_part(self, part, run_id):
        self.work.append(asyncio.create_task(Driver(part, None, {"run_id": run_id}).drive_queued(self.store)))
        await asyncio.wait(self.work[-1:])
        if self.dies:
            raise Crash


async def run(crew, dies=False, budget=None):
    async with open_store() as store:
        driver = Driver(crew, None, {"run_id": "r", "budget": budget or Budget(usd=1)})
        driver.elsewhere = neighbour = Neighbour(crew, store, dies)
        result = await driver.drive()
        await asyncio.gather(*neighbour.work)
        return result, len(neighbour.work)


@pytest.fixture
def sent():
    return []


def mail(sent, seconds=0):
    async def send():
        sent.append(1)
        await asyncio.sleep(seconds)

    return tool(send)


async def test_a_renamed_task_asks_before_repeating_its_effect(sent):
    assert (await run(Crew("c", [Task("mail", mail(sent), spread=True)])))[1] == 1
    result, lent = await run(Crew("c", [Task("mails", mail(sent), spread=True)]))
    assert (result.pending[0].kind, lent, sent) == ("approval", 0, [1])


async def test_a_timeout_leaves_the_outcome_unknown(sent):
    result, lent = await run(Crew("c", [Task("mail", mail(sent, 30), spread=True, timeout=1, on_error="collect")]))
    assert (result.pending[0].kind, lent, sent, result.usage.usd) == ("unknown_outcome", 1, [1], 0)


async def test_a_part_that_finished_during_a_crash_is_taken_back_even_outside_the_cluster(sent):
    crew = Crew("c", [Task("mail", mail(sent), spread=True)])
    with pytest.raises(Crash):
        await run(crew, dies=True)
    async with open_store() as store:
        with pytest.raises(UsageError, match="other workers"):
            await runs.fork(store, "r", "mail")
        result = await crew.aresume("r")
        assert (result.status, result.usage.usd, sent, len(await store.runs())) == ("completed", 0, [1], 1)


async def test_a_call_waits_for_money_that_is_out_on_loan(sent):
    dear = Agent("a", ScriptedModel(["hi"], price=Price(0, 60_000)))  # its shortest answer needs $0.96
    tasks = [
        Task("mail", mail(sent, 0.3), spread=True),
        Task("soon", lambda: time.sleep(0.1) or "go"),
        Task("a", dear, "{soon}"),
    ]
    result, lent = await run(Crew("c", tasks))
    assert (result.status, lent) == ("completed", 1)


async def test_a_tool_waits_for_calls_that_are_out_on_loan():
    async def far(item):
        await asyncio.sleep(0.3)

    async def near(ctx: Context):
        await asyncio.sleep(0.15)
        return [await ctx.call(tool(lambda n: n, name="look", read_only=True), n) for n in range(15)]

    tasks = [Task("items", lambda: list(range(30))), Task("far", far, each="items", spread=True), Task("near", near)]
    result, _ = await run(Crew("c", tasks), budget=Budget(tool_calls=100))
    assert (result.status, result.usage.tool_calls) == ("completed", 15)
