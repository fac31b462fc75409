"""Child processes with a scrubbed environment and bounded output, whose whole group ends with them."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

KEPT = 15_000
"""Characters kept from each end of a long output."""
_PASSED_ON = ("PATH", "HOME", "USER", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR", "VIRTUAL_ENV")


class Process(asyncio.SubprocessProtocol):
    _transport: asyncio.SubprocessTransport

    def __init__(self, on_output: Callable[[str], object] | None) -> None:
        self._on_output = on_output
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = self._tail = ""
        self._length = 0
        self._exited, self._drained = asyncio.Event(), asyncio.Event()

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        folder: Path,
        env: Mapping[str, str],
        on_output: Callable[[str], object] | None = None,
    ) -> Process:
        kept = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        transport, process = await asyncio.get_running_loop().subprocess_exec(
            lambda: cls(on_output),
            *command,
            cwd=folder,
            env={**kept, "TERM": "dumb", **env},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        process._transport = transport
        return process

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        text = self._decoder.decode(data)
        room = KEPT - len(self._head)
        self._head, self._tail = self._head + text[:room], (self._tail + text[room:])[-KEPT:]
        self._length += len(text)
        if self._on_output is not None and self._length < 100 * KEPT:
            self._on_output(text)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._drained.set()

    def process_exited(self) -> None:
        self._exited.set()

    @property
    def code(self) -> int | None:
        return self._transport.get_returncode()

    def take_output(self) -> str:
        """What it has printed since the last time."""
        cut = self._length - len(self._head) - len(self._tail)
        text = self._head + f"\n[{cut:,} characters left out]\n" * bool(cut) + self._tail
        self._head, self._tail, self._length = "", "", 0
        return text

    async def wait(self, seconds: float) -> bool:
        """Whether it ended in time."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), seconds)
        return self._exited.is_set()

    async def finish(self, seconds: float) -> bool:
        try:
            return await self.wait(seconds)
        finally:
            await self.close()

    async def close(self) -> None:
        if self._transport.is_closing():
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._transport.get_pid(), signal.SIGKILL)
        try:
            await self._exited.wait()
            with contextlib.suppress(TimeoutError):  # a process that left the group may hold the pipe open
                await asyncio.wait_for(self._drained.wait(), 0.5)
        finally:
            self._transport.close()
