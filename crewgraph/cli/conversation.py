"""A conversation at the terminal. Each message is a durable run in one session."""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

from crewgraph import Budget, Node, Result, Session
from crewgraph.checkpoints import Store, open_store
from crewgraph.checkpoints.store import SESSION
from crewgraph.cli.output import say, show_value
from crewgraph.cli.pauses import describe
from crewgraph.cli.values import answer_from
from crewgraph.engine import runs
from crewgraph.engine.answers import reason_in
from crewgraph.engine.history import Pending
from crewgraph.engine.launch import new_run_id
from crewgraph.engine.sessions import PREFIX
from crewgraph.engine.typed import digest
from crewgraph.errors import CrewgraphError, InvalidGraph, RunNotFound, UsageError
from crewgraph.policy import Permissions, shell_syntax
from crewgraph.specs.coding import Project
from crewgraph.toolkit import MCP
from crewgraph.viz.text import inert, one_line

_HELP = "/plan turns plan mode on or off, /retry goes on with a stopped turn, /new starts afresh, /exit leaves."


class Conversation:
    _store: Store

    def __init__(
        self,
        args: argparse.Namespace,
        build: Callable[[Permissions], Node],
        store: str,
        mode: Any,
        project: Project | None,
    ) -> None:
        self._args, self._build, self._where, self._mode, self._project = args, build, store, mode, project
        self._planning, self._allowed = args.plan, list(args.allow)
        self._topic = f"chat-{digest(ascii((os.getcwd(), self._node().name)).encode())}-"
        self._session = self._topic + new_run_id()
        self._unfinished: str | None = None
        self._prompt: Any = None

    def _node(self) -> Node:
        return self._build(
            Permissions(self._allowed, deny=self._args.deny, mode="plan" if self._planning else self._mode)
        )

    async def hold(self, servers: list[MCP]) -> int:
        """Returns 1 if the last turn did not finish."""
        node = self._node()
        if faults := node.obstacles_to_run(self._args.model or os.environ.get("CREWGRAPH_MODEL"), None, None):
            raise InvalidGraph(str(node), faults)
        async with AsyncExitStack() as stack:
            self._store = await stack.enter_async_context(open_store(self._where))
            for server in servers:
                await stack.enter_async_context(server.kept_open())
            say(f"Talking to {node.name}. /help lists the commands.")
            if self._args.again:
                await self._find_last()
            line = getattr(self._args, "prompt", None) or ("/retry" if self._unfinished else "")
            while line is not None and line.strip() not in ("/exit", "/quit"):
                try:
                    await self._act(line.strip())
                except CrewgraphError as error:
                    say(str(error))
                line = await self._read("plan> " if self._planning else "> ")
        return int(self._unfinished is not None)

    async def _find_last(self) -> None:
        for info in await self._store.runs(status=SESSION, limit=100_000):
            if info.run_id.startswith(PREFIX + self._topic):
                self._session, self._unfinished = info.run_id.removeprefix(PREFIX), info.summary.get("open")
                return
        say("There is no earlier conversation here, so this is a new one.")

    async def _read(self, label: str) -> str | None:
        """None at the end of input."""
        if not sys.stdin.isatty():
            return sys.stdin.readline() or None
        from prompt_toolkit import PromptSession

        self._prompt = self._prompt or PromptSession()
        try:
            return str(await self._prompt.prompt_async(label))
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None

    async def _act(self, line: str) -> None:
        if line == "/help":
            say(" ".join([_HELP, *(f"/{name}" for name in (self._project.commands if self._project else ()))]))
        elif line == "/plan":
            self._planning = not self._planning
        elif line == "/new":
            self._session, self._unfinished = self._topic + new_run_id(), None
        elif line == "/retry":
            await self._turn(None) if self._unfinished else say("There is no stopped turn.")
        elif line:
            if self._project is not None and line.startswith("/") and "/" not in line.split()[0][1:]:
                line = self._project.expand(line)
            if self._unfinished:
                with suppress(RunNotFound):  # it was refused before it began
                    await runs.cancel(self._store, self._unfinished)
            self._unfinished = new_run_id()
            await self._turn(line)

    async def _turn(self, line: str | None) -> None:
        answers: dict[str, Any] = {}
        while True:
            work, loop = asyncio.create_task(self._stream(line, answers)), asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGINT, work.cancel)
            await asyncio.wait([work])
            loop.remove_signal_handler(signal.SIGINT)
            result = None if work.cancelled() else work.result()
            if result is not None and result.status == "completed":
                self._unfinished = None
                return None
            if result is None or not (answers := await self._answers(result.pending)):
                return say("\nStopped. /retry goes on from here.")

    async def _stream(self, line: str | None, answers: dict[str, Any]) -> Result:
        budget = None if self._args.budget_usd is None else Budget(usd=self._args.budget_usd)
        options: Any = {
            "run_id": self._unfinished,
            "store": self._store,
            "model": self._args.model,
            "on_change": "keep",
        }
        said = ""
        stream = self._node().astream(line, session=Session(self._session, budget), answers=answers, **options)
        async with aclosing(stream) as events:
            async for event in events:
                data = event.data
                if event.type == "tool_output" or (event.type == "text" and "/" not in event.path):
                    said += data["text"]
                    print(inert(data["text"]), end="", flush=True)
                elif event.type == "retry" or (event.type == "started" and data["kind"] in ("tool", "model")):
                    print(end="\n" * bool(said and not said.endswith("\n")), flush=True)
                    said = ""
                    if event.type == "retry":
                        say(f"* trying again: {one_line(data['error'])}")
                    elif data["kind"] == "tool":
                        say(f"* {data['name']} {one_line(json.dumps(data['arguments'], ensure_ascii=False))}")
        result: Result = event.data["result"]
        print(end="\n" * bool(said), flush=True)
        if result.status == "completed" and said != result.output:
            show_value(result.to_dict()["output"])
        return result

    async def _answers(self, waiting: list[Pending]) -> dict[str, Any]:
        answers: dict[str, Any] = {}
        for pending in waiting:
            say(describe(pending))
            while pending.id not in answers:
                line = await self._read("yes, no or always? " if pending.kind == "approval" else "answer: ")
                if not (line := (line or "").strip()):
                    return answers
                if pending.kind == "approval" and line.lower() in ("a", "always"):
                    self._always(pending)
                    line = "yes"
                try:
                    answer = answer_from(line, pending)
                except UsageError as error:
                    say(str(error))
                else:
                    if pending.kind in ("question", "budget") or isinstance(answer, bool | dict) or reason_in(answer):
                        answers[pending.id] = answer
        return answers

    def _always(self, pending: Pending) -> None:
        """For the rest of this process: the same tool, or for a shell the same commands."""
        rules = [] if pending.tool == "python" else [str(pending.tool)]
        if pending.tool == "bash":
            script = shell_syntax.parse((pending.arguments or {})["command"])
            rules = [f"Bash({it})" for it in script.commands if script.plain and "*" not in "".join(script.commands)]
        self._allowed += rules
        say(f"Allowed from now on: {', '.join(rules)}" if rules else "That is too complex for a rule. Allowed once.")
