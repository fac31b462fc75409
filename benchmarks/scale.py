"""crewgraph alone, with other settings and at larger sizes: python benchmarks/scale.py [PART]..."""

import asyncio
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from entrants.work import lookup, megabytes
from peers import WORKLOADS, once
from rig import HERE, header, model_server, row

from crewgraph import Agent, Crew, Model, Task, node
from crewgraph.evals import Case, evaluate
from crewgraph.testing import ScriptedModel

CLI = [sys.executable, "-m", "crewgraph"]


def seconds(work, repeats=3):
    def one():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(one() for _ in range(repeats))


def command(*arguments):
    return seconds(lambda: subprocess.run([*CLI, *arguments], check=True, capture_output=True))


def settings():
    variants = ["default", "blocking", "spans", "budget", "litellm"]
    header("Workload", *variants, "whole command")
    for workload, (size, unit, figure) in WORKLOADS.items():
        wanted = variants[: 5 if workload in ("http", "start") else 4]
        cells = [statistics.median(figure(once("crewgraph", workload, VARIANT=it)) for _ in range(3)) for it in wanted]
        made = f"batch(w.agent(), concurrency={size})" if workload == "http" else f"w.{workload}_crew({size})"
        source = f"import sys\nsys.path.append({str(HERE / 'entrants')!r})\nimport with_crewgraph as w\n"
        Path("c.py").write_text(
            f"{source}from crewgraph import batch\nit = {'w.agent()' if workload == 'start' else made}"
        )
        given = {"http": ["--input", f"inputs={str(['go'] * size).replace(chr(39), chr(34))}"], "start": ["go"]}
        whole = command("run", "c.py:it", *given.get(workload, []))
        shown = [f"{cell:,.{2 * (cell < 20)}f}" for cell in cells] + [""] * (5 - len(cells))
        row(f"{workload}, {unit}", *shown, f"{whole:.2f} s")


def sizes():
    header("Workload", "Size", "Time", "For each", "Peak memory", "Store")
    for workload, counts in {
        "chain": (1000, 10_000),
        "fan": (10_000, 100_000),
        "loop": (200, 2000),
        "http": (200, 2000),
    }.items():
        for size in counts:
            run = once("crewgraph", workload, size)
            times = (f"{run['seconds']:.2f} s", f"{run['seconds'] / size * 1000:.3f} ms")
            row(workload, f"{size:,}", *times, f"{run['memory']:.0f} MB", f"{run['disk'] / 1e6:.1f} MB")


def others():
    async def quick():
        return 1

    async def streams():
        talker = Agent("talker", Model("talker", base_url=os.environ["OPENAI_BASE_URL"]))

        async def listen():
            return sum([event.type == "text" async for event in talker.astream("go")])

        began = time.process_time()
        chunks = sum(await asyncio.gather(*(listen() for _ in range(200))))
        assert chunks == 100_000
        return (time.process_time() - began) / chunks

    async def fill(count):
        one = node(quick)
        for _ in range(count // 1000):
            await asyncio.gather(*(one.arun(store="many.db") for _ in range(1000)))
        await one.arun(store="many.db", run_id="last")

    header("Measure", "Result")
    row("CPU for a chunk, with 200 streams", f"{asyncio.run(streams()) * 1e6:.0f} µs")
    tasks = [Task(f"t{n}", quick, needs=[f"t{n - 1}"] if n else ()) for n in range(10_000)]

    async def ask(ctx, t9999):
        return await ctx.ask("Go on?")

    crew = Crew("long", [*tasks, Task("ask", ask)])
    (pending,) = crew.run(run_id="long").pending
    row(
        "Resuming after 10,000 steps",
        f"{seconds(lambda: crew.resume('long', answers={pending.id: 'yes'}).output, 1):.2f} s",
    )
    asyncio.run(fill(100_000))
    start = command("runs", "--store", "none.db")
    over = [command(*arguments, "--store", "many.db") - start for arguments in (["runs"], ["show", "last"])]
    row("`runs` and `show` on 100,000 runs, over start-up", " and ".join(f"{max(0, it):.2f} s" for it in over))
    agent, marks = Agent("a", ScriptedModel(lambda said: said[-1]["content"])), []
    for count in (1000, 9000):
        each = seconds(lambda: agent.run("go"), count)
        gc.collect()
        marks.append((megabytes(field="VmRSS"), len(os.listdir("/proc/self/fd"))))
    growth = f"{marks[1][0] - marks[0][0]:+.0f} MB, {marks[1][1] - marks[0][1]:+} open files"
    row("From run 1,000 to run 10,000 in one process", f"{growth}, {each * 1000:.1f} ms a run")
    for count in (1000, 10_000):
        cases = [Case(f"case {n}", expected=f"case {n}") for n in range(count)]
        row(f"An eval of {count:,} cases", f"{seconds(lambda: evaluate(agent, cases).assert_passed(), 1):.2f} s")  # noqa: B023


def server():
    url = os.environ["OPENAI_BASE_URL"]
    agents = "".join(f"{name} = Agent({name!r}, Model({name!r}, base_url={url!r}))\n" for name in ("sleeper", "quick"))
    Path("s.py").write_text(f"from crewgraph import *\n{agents}")

    async def load(address, pid):
        async with aiohttp.ClientSession(address) as client:

            async def post(path, **body):
                began = time.perf_counter()
                async with client.post(path, json=body) as response:
                    assert response.status < 300, await response.text()
                    await response.read()
                return (time.perf_counter() - began) * 1000

            async def count(status):
                async with client.get(f"/runs?status={status}&limit=1000") as response:
                    return len((await response.json())["runs"])

            accepts = [await post("/runs", node="sleeper", input="go") for _ in range(1000)]
            await asyncio.sleep(0.3)
            row("Runs in progress at once", f"{await count('running'):,}")
            while await count("completed") < 1000:
                await asyncio.sleep(0.5)
            row("Peak memory of the server", f"{megabytes(pid):.0f} MB")
            row("Accepting a run, median", f"{statistics.median(accepts):.1f} ms")
            said = [{"role": "user", "content": "go"}]
            chats = [await post("/v1/chat/completions", model="quick", messages=said) for _ in range(200)]
            row("A whole chat completion, median", f"{statistics.median(chats):.1f} ms")

    header("Measure", "Result")
    with subprocess.Popen(
        [*CLI, "serve", "s.py:sleeper", "s.py:quick", "--port", "0"], stderr=-1, text=True
    ) as process:
        try:
            asyncio.run(load(process.stderr.readline().split()[-1], process.pid))
        finally:
            process.kill()


def postgres():
    """Needs $DATABASE_URL, of an empty database."""
    import asyncpg

    url = os.environ["DATABASE_URL"]
    agent = Agent("a", Model("mock", base_url=os.environ["OPENAI_BASE_URL"]), tools=[lookup])

    async def measure():
        await agent.arun("go", store=url)
        db = await asyncpg.connect(url)
        totals = """SELECT count(*), txid_current(), pg_total_relation_size('crewgraph.entries')
            + pg_total_relation_size('crewgraph.runs') FROM crewgraph.entries"""
        before, began = await db.fetchrow(totals), time.perf_counter()
        for _ in range(10):
            await asyncio.gather(*(agent.arun("go", store=url) for _ in range(200)))
        elapsed, after = time.perf_counter() - began, await db.fetchrow(totals)
        await db.close()
        header("Rows", "Commits", "Bytes", "Runs a second")
        row(*(f"{(new - old) / 2000:,.1f}" for old, new in zip(before, after, strict=True)), f"{2000 / elapsed:.0f}")

    asyncio.run(measure())


if __name__ == "__main__":
    with model_server(), tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in sys.argv[1:] or ["settings", "sizes", "others", "server"]:
            globals()[part]()
