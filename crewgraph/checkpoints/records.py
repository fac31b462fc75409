"""The format of a run's log.

An entry is what one commit writes: a CRC-32 in 8 hex digits, then one line for each record. A line is the
JSON array `[kind, path, time, label]`, a tab, and a payload. A payload of `SHARED` bytes or more is written
once; a repeat is `@n`, the n-th such payload of the run.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator

import orjson

from crewgraph.errors import StoreError

FORMAT = 1
SHARED = 256

Record = tuple[str, str, float, str, bytes]
"""Kind, path, time, label and payload. `crewgraph.engine.history` gives each kind its meaning."""


class Records:
    """Reads and writes the entries of one run, in order."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._shared: dict[bytes, int] = {}

    def line(self, kind: str, path: str, time: float, label: str, payload: bytes) -> bytes:
        if len(payload) >= SHARED:
            if payload in self._shared:
                payload = b"@%d" % self._shared[payload]
            else:
                self._shared[payload] = len(self._shared)
        return b"%b\t%b" % (orjson.dumps((kind, path, time, label)), payload)

    @staticmethod
    def entry(lines: list[bytes]) -> bytes:
        body = b"\n".join(lines)
        return b"%08x%b" % (zlib.crc32(body), body) if lines else b""

    def read(self, entries: Iterable[bytes]) -> Iterator[Record]:
        shared = list(self._shared)
        for number, entry in enumerate(entries):
            body = entry[8:]
            if entry[:8] != b"%08x" % zlib.crc32(body):
                raise StoreError(
                    f"run {self._run_id!r} is damaged: entry {number} fails its checksum. "
                    "Restore the store from a backup, or start a new run."
                )
            for line in body.split(b"\n"):
                head, _, payload = line.partition(b"\t")
                if payload.startswith(b"@"):
                    payload = shared[int(payload[1:])]
                elif len(payload) >= SHARED:
                    self._shared[payload] = len(shared)
                    shared.append(payload)
                kind, path, time, label = orjson.loads(head)
                yield kind, path, time, label, payload
