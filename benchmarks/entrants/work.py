"""The work that every entrant does, and the check that it was done. Only the standard library is used here."""

import asyncio
import json
import os
import sys
import time
from contextlib import contextmanager

URL = os.environ.get("OPENAI_BASE_URL", "")
PAGE = "x" * 2000
done = []
_measured = {}


def delay(chain, layer):
    return 0.2 if chain == layer else 0.01


async def nap(chain, layer):
    await asyncio.sleep(delay(chain, layer))
    done.append(1)


def tick():
    done.append(1)
    return 1


def page(number):
    done.append(1)
    return f"{number}{PAGE}"


async def lookup(key: str) -> str:
    """Look up a key."""
    done.append(1)
    return f"value of {key}"


@contextmanager
def timed():
    done.clear()
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    _measured.update(seconds=time.perf_counter() - wall, cpu=time.process_time() - cpu)


async def many(size, ask):
    """One agent's run to warm up, then `size` of them at once."""
    await ask()
    with timed():
        answers = await asyncio.gather(*(ask() for _ in range(size)))
    assert answers == ["done"] * size, answers[:3]


def megabytes(pid="self", field="VmHWM"):
    """By default, this process's peak memory. getrusage would count its parent's too."""
    with open(f"/proc/{pid}/status") as status:
        return int(status.read().split(f"{field}:")[1].split()[0]) / 1024


def main(entrant):
    """An entrant has a function for each workload. For http and start, it may instead have `asker`."""
    entrant.setdefault("http", lambda size: many(size, entrant["asker"]()))
    entrant.setdefault("start", lambda _: entrant["asker"]()())
    workload, size = sys.argv[1], int(sys.argv[2])
    outcome = entrant[workload](size)
    if asyncio.iscoroutine(outcome):
        asyncio.run(outcome)
    expected = {"chain": size, "fan": size + 2, "skew": 64, "loop": size, "http": 2 * size, "start": 2}[workload]
    assert len(done) == expected, f"{len(done)} pieces of work were done, not {expected}"
    disk = sum(os.path.getsize(os.path.join(folder, name)) for folder, _, names in os.walk(".") for name in names)
    print(json.dumps(_measured | {"disk": disk, "memory": megabytes()}), flush=True)
