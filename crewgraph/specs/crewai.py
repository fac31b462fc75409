"""Builds a crew from a CrewAI project's agents.yaml and tasks.yaml.

As there, tasks run in order, a task without `context` sees all earlier outputs, and the last output is the crew's.
A key that only tunes CrewAI itself is named in a warning. Any other that we cannot honour is an error.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from crewgraph.crews.crew import Crew
from crewgraph.crews.task import Task
from crewgraph.engine.context import Context
from crewgraph.engine.run import log
from crewgraph.engine.templates import holes
from crewgraph.engine.usage import Budget
from crewgraph.engine.values import as_text
from crewgraph.errors import InvalidGraph, ToolError, UsageError, suggest
from crewgraph.formats.yaml_file import YamlFile
from crewgraph.models import Model
from crewgraph.nodes.agent import Agent
from crewgraph.nodes.function import node
from crewgraph.nodes.loop import Loop, Verdict
from crewgraph.nodes.tool import Tool, tool
from crewgraph.specs.code import find
from crewgraph.toolkit.root import Root

_HONOURED = {
    "agents": "role goal backstory llm tools allow_delegation max_rpm max_iter max_execution_time max_retry_limit",
    "tasks": "name description expected_output agent context tools markdown human_input output_file output_json "
    "output_pydantic",
}
_NUMBERS = ("max_rpm", "max_iter", "max_execution_time", "max_retry_limit")
_TUNING = "verbose cache memory respect_context_window use_system_prompt function_calling_llm reasoning "
_TUNING += "max_reasoning_attempts async_execution create_directory multimodal"


def config_folder(path: Path) -> Path | None:
    folders = [path.parent] if path.name in ("agents.yaml", "tasks.yaml") else []
    folders += [path, path / "config", *sorted(path.glob("src/*/config"))] if path.is_dir() else []
    return next((it for it in folders if (it / "agents.yaml").is_file() and (it / "tasks.yaml").is_file()), None)


class Project:
    def __init__(self, folder: Path) -> None:
        self._code = folder.parent if folder.name == "config" else folder
        self._files = {part: YamlFile(folder / f"{part}.yaml") for part in _HONOURED}
        self._faults: list[str] = []
        self._agents, self._tasks = (self._entries(part) for part in _HONOURED)

    def crew(self) -> Crew:
        tasks: list[Task] = []
        for at, (name, given) in enumerate(self._tasks.items()):
            try:
                tasks += self._task(name, given, list(self._tasks)[:at])
            except UsageError as error:
                self._faults.append(f"{self._files['tasks'].where([name])}: task {name!r}: {error}")
        if self._faults:
            raise InvalidGraph(f"the CrewAI project {self._code.name}", self._faults)
        return Crew(self._code.name, tasks, mode="sequential", output=list(self._tasks)[-1])

    def _entries(self, part: str) -> dict[str, dict[str, Any]]:
        file, known = self._files[part], _HONOURED[part].split()
        if not (isinstance(file.data, dict) and file.data and all(isinstance(it, dict) for it in file.data.values())):
            raise UsageError(f"{file.path} must map each name to its settings.")
        for name, given in file.data.items():
            for key, value in given.items():
                where = f"{file.where([name, key])}: {key} of {name!r}"
                if key in _NUMBERS and not isinstance(value, int | None):
                    raise UsageError(f"{where} must be a whole number, but is {value!r:.60}.")
                if key in _TUNING.split():
                    log.warning("%s is not honoured: it has no counterpart here.", where)
                elif key not in known and value:
                    self._faults.append(f"{where} cannot be honoured.{suggest(key, known) or ' Remove it to go on.'}")
        return dict(file.data)

    def _agent(self, name: str, tools: Any = None, *, leads: bool = True) -> tuple[Agent, str]:
        """The agent, and its persona if that holds inputs, which only a prompt can."""
        given = self._agents[name]
        role, goal, story = (str(given.get(key) or "").strip() for key in ("role", "goal", "backstory"))
        persona = f"You are {role or name}. {story}\nYour goal: {goal}"
        names = tools or given.get("tools") or []
        others = [other for other in self._agents if other != name and leads and _yes(given.get("allow_delegation"))]
        if given.get("max_rpm") and not given.get("llm"):
            raise UsageError(f"max_rpm of {name!r} cannot be honoured without llm. Name its model.")
        agent = Agent(
            name,
            Model(given["llm"], rpm=given.get("max_rpm")) if given.get("llm") else None,
            instructions="" if leads and holes(persona) else persona,
            description=role,
            tools=[find(str(each), self._code) for each in ([names] if isinstance(names, str) else names)],
            delegates=[self._agent(other, leads=False)[0] for other in others],
            budget=Budget(calls=given["max_iter"] + 1) if given.get("max_iter") else None,
        )
        return agent, "" if agent.instructions else persona

    def _task(self, name: str, given: dict[str, Any], earlier: list[str]) -> list[Task]:
        who = str(given.get("agent") or "").strip()
        if who not in self._agents:
            raise UsageError(f"its agent must be one of {', '.join(self._agents)}.{suggest(who, self._agents)}")
        if not given.get("description"):
            raise UsageError("it needs a description.")
        needs = earlier if "context" not in given else given["context"] or []
        for need in [needs] if isinstance(needs, str) else needs:
            if need not in earlier:
                raise UsageError(f"its context {need!r} is not an earlier task.{suggest(str(need), earlier)}")
        agent, persona = self._agent(who, given.get("tools"))
        expected = given.get("expected_output") and f"The answer should be: {given['expected_output']}"
        parts = [persona, given["description"], expected, "Write in Markdown." * _yes(given.get("markdown"))]
        typed = given.get("output_pydantic") or given.get("output_json")
        limits = self._agents[who]
        task = Task(
            name,
            Loop(agent, until=_person, max_rounds=20) if _yes(given.get("human_input")) else agent,
            "\n\n".join(str(part).strip() for part in parts if part),
            needs=needs,
            output=find(str(typed), self._code) if typed else None,
            timeout=limits.get("max_execution_time"),
            retries=limits.get("max_retry_limit") or 0,
        )
        if not given.get("output_file"):
            return [task]
        path = Task(f"{name}_path", node(lambda path: path), str(given["output_file"]))
        return [task, path, Task(f"{name}_file", _save, needs={"path": path.name, "output": name})]


def _yes(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "on")


async def _person(ctx: Context, output: Any) -> Verdict:
    said = await ctx.ask(f"{as_text(output)}\n\nAnswer ok to accept this, or say what to change.")
    return Verdict(said.strip().lower() in ("", "ok"), said)


def save(path: str, output: Any) -> str:
    if ".." in Path(path).parts:
        raise ToolError(f"the output_file {path} has .. in it. Give a path that stays in its folder.")
    target = Root(".").find(path, writing=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(output.model_dump_json() if hasattr(output, "model_dump_json") else as_text(output), "utf-8")
    return path


_save: Tool = tool(save, idempotent=True)
