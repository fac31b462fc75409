"""The behaviour that every `Store` must have."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from crewgraph.checkpoints import Store
from crewgraph.checkpoints.store import SESSION
from crewgraph.errors import RunLocked, RunNotFound


async def check_store(connect: Callable[[], Store]) -> None:
    """Raise `AssertionError` unless the store conforms. `connect` gives a handle on the same, empty, storage."""
    first, second = connect(), connect()
    try:
        for check in (_missing, _entries, _ownership, _races, _listing, _inbox, _deletion):
            await check(first, second)
    finally:
        await first.close()
        await second.close()


def _expect(got: object, wanted: object, what: str) -> None:
    if got != wanted:
        raise AssertionError(f"{what}: expected {wanted!r:.200}, but got {got!r:.200}")


async def _raises(error: type[Exception], action: Awaitable[object], what: str) -> None:
    try:
        await action
    except error:
        return
    raise AssertionError(f"{what} must raise {error.__name__}")


async def _missing(store: Store, other: Store) -> None:
    _expect(await store.runs(), [], "the listing of an empty store")
    await _raises(RunNotFound, store.read("none"), "reading a missing run")
    await _raises(RunNotFound, store.info("none"), "asking about a missing run")
    await _raises(RunNotFound, store.claim("none"), "claiming a missing run without a node")


async def _entries(store: Store, other: Store) -> None:
    entries = [b"one", bytes(range(256)), b"x" * 3_000_000, b"last"]
    claim = await store.claim("it's é; --", "node")
    _expect(claim.entries, [], "the entries of a new run")
    for at, entry in enumerate(entries[:-1]):
        await store.append(claim, entry, flush=at == 1)
    await store.append(claim, b"", flush=True)
    _expect((await other.read("it's é; --"))[1], entries[:-1], "the entries that another handle sees at once")
    _expect((await other.read("it's é; --", 2))[1], entries[2:-1], "the entries from the third on")
    await store.release(claim, "paused", {"pending": 1}, entries[-1])
    again = await other.claim("it's é; --")
    _expect(again.entries, entries, "the entries of a claimed run")
    _expect(
        (again.info.node, again.info.status, again.info.summary), ("node", "paused", {"pending": 1}), "a claim's info"
    )
    await other.delete(again)


async def _ownership(store: Store, other: Store) -> None:
    claim = await store.claim("owned", "node")
    _expect((await other.info("owned")).status, "running", "the status of an owned run")
    for handle in (store, other):
        await _raises(RunLocked, handle.claim("owned"), "claiming an owned run")
    await store.release(claim, "failed", {})
    later = await other.claim("owned")
    await _raises(RunLocked, store.append(claim, b"stale", flush=False), "appending with a stale claim")
    await _raises(RunLocked, store.release(claim, "completed", {}), "releasing a stale claim")
    _expect((await store.read("owned"))[1], [], "the entries after a stale write")
    await other.delete(later)


async def _races(store: Store, other: Store) -> None:
    handles = [store, other] * 4
    outcomes = await asyncio.gather(*(handle.claim("raced", "node") for handle in handles), return_exceptions=True)
    _expect(sum(isinstance(outcome, RunLocked) for outcome in outcomes), 7, "the losers among eight claims")
    for handle, outcome in zip(handles, outcomes, strict=True):
        if not isinstance(outcome, BaseException):
            await handle.delete(outcome)

    async def write(run_id: str) -> None:
        claim = await store.claim(run_id, "node")
        for number in range(5):
            await store.append(claim, f"{run_id} {number}".encode(), flush=False)
        _expect((await other.read(run_id))[1], [f"{run_id} {n}".encode() for n in range(5)], "one of many runs")
        await store.delete(claim)

    await asyncio.gather(*(write(f"many-{number}") for number in range(20)))


async def _listing(store: Store, other: Store) -> None:
    for run_id, status in (("a", "completed"), ("b", "paused"), ("c", "completed"), ("talk", SESSION)):
        await store.release(await store.claim(run_id, "node"), status, {})
    _expect([info.run_id for info in await other.runs()], ["c", "b", "a"], "the listing, newest first")
    _expect([info.run_id for info in await other.runs(limit=1, offset=1)], ["b"], "a page of the listing")
    _expect([info.run_id for info in await other.runs(limit=None, offset=1)], ["b", "a"], "a listing without a limit")
    _expect([info.run_id for info in await other.runs(status="completed")], ["c", "a"], "a listing by status")
    await store.release(await store.claim("b"), "crashed", {})
    _expect([info.run_id for info in await other.runs(status="crashed")], ["b"], "a crashed run, once released")
    _expect([info.run_id for info in await other.runs(status=SESSION)], ["talk"], "the listing of sessions")


async def _inbox(store: Store, other: Store) -> None:
    claim = await store.claim("mail", "node")
    await other.send("mail", b"first")
    await other.send("mail", b"second")
    _expect(await store.addressed(), {"mail"}, "the runs with messages")
    _expect(await store.receive(claim), [b"first", b"second"], "the messages")
    _expect(await store.receive(claim), [], "the messages once taken")
    _expect(await store.addressed(), set(), "the runs with messages, once those are taken")
    await other.send("mail", b"late")
    await store.release(claim, "paused", {})
    claim = await store.claim("mail")
    _expect(await store.receive(claim), [], "the messages meant for an earlier owner")
    await store.delete(claim)


async def _deletion(store: Store, other: Store) -> None:
    claim = await store.claim("gone", "node")
    await store.append(claim, b"old", flush=False)
    await store.delete(claim)
    await _raises(RunNotFound, other.read("gone"), "reading a deleted run")
    claim = await other.claim("gone", "node")
    _expect(claim.entries, [], "the entries of a run with a deleted one's id")
    await other.delete(claim)
