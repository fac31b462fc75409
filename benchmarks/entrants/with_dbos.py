"""DBOS on SQLite. It has no graph or agent, so each workload is a workflow written by hand."""

import asyncio

import work
from dbos import DBOS

DBOS(config={"name": "bench", "system_database_url": "sqlite:///runs.db", "log_level": "ERROR"})


@DBOS.step()
async def step():
    return work.tick()


@DBOS.step()
def blocking_step():
    return work.tick()


@DBOS.step()
def model(number):
    return {"role": "assistant", "number": number}


page, nap = DBOS.step()(work.page), DBOS.step()(work.nap)


@DBOS.workflow()
def run_chain(size):
    for _ in range(size):
        blocking_step()


@DBOS.workflow()
async def run_fan(size):
    await step()
    await asyncio.gather(*(step() for _ in range(size)))
    await step()


@DBOS.workflow()
async def arm(chain):
    for layer in range(8):
        await nap(chain, layer)


@DBOS.workflow()
def run_loop(size):
    messages = []
    for number in range(size):
        messages += [model(number), page(number)]


def chain(size):
    with work.timed():
        run_chain(size)


async def fan(size):
    with work.timed():
        await run_fan(size)


async def skew(_):
    with work.timed():
        await asyncio.gather(*map(arm, range(8)))


def loop(size):
    with work.timed():
        run_loop(size)


DBOS.launch()
work.main(globals())
DBOS.destroy()
