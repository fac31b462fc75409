"""The agent behind `crewgraph code`. What it reads from a project is only ever text for the model."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from crewgraph import Agent, Middleware, Model, tool, toolkit
from crewgraph.errors import ToolError, UsageError, suggest
from crewgraph.formats.yaml_file import YamlFile
from crewgraph.middleware import StopCheck
from crewgraph.policy import shell_syntax
from crewgraph.specs.registry import role

_EDITS = ("write_file", "edit_file", "multi_edit")
_TESTS = re.compile(
    r"(?!git |cat |ls |echo |grep |rm )(\./|.*?(tests?|\b(check|lint|build|r?spec|make|tox|nox|mypy|ruff"
    r"|tsc|python[\d.]*|node|ruby|cargo|go|sh|bash))\b)"
)


class Project:
    """AGENTS.md, and the rules, commands and skills under .agents/ or .claude/."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.rules = [text for pattern in ("AGENTS.md", "rules/*.md") for _, _, text in self._read(pattern)]
        self.commands = {path.stem: text for path, _, text in self._read("commands/*.md")}
        self.skills = {
            str(head.get("name") or path.parent.name): (str(head.get("description") or ""), path, text)
            for path, head, text in self._read("skills/*/SKILL.md")
        }

    def _read(self, pattern: str) -> Iterator[tuple[Path, dict[str, Any], str]]:
        for folder in (".claude", ".agents") if "/" in pattern else (".",):
            for path in sorted((self.root / folder).glob(pattern)):
                if path.resolve().is_relative_to(self.root) and path.is_file():  # a link must not fetch a private file
                    text = path.read_text("utf-8-sig", "replace")
                    if front := re.match(r"---\n(.*?)\n---\n", text, re.DOTALL):
                        yield path, _front_matter(path, front[1]), text[front.end() :]
                    else:
                        yield path, {}, text

    def expand(self, line: str) -> str:
        """A slash command as its prompt."""
        name, _, rest = line[1:].partition(" ")
        if name not in self.commands:
            raise UsageError(f"there is no command /{name}.{suggest(name, self.commands, '/{}')} /help lists them.")
        text = self.commands[name]
        return text.replace("$ARGUMENTS", rest) if "$ARGUMENTS" in text else f"{text}\n{rest}".strip()

    def agent(
        self,
        model: Model | None,
        tools: Sequence[Any],
        middleware: Sequence[Middleware],
        *,
        test: str | None,
        sandbox: bool,
    ) -> Agent:
        @tool(read_only=True)
        def load_skill(name: str) -> str:
            """Read a skill's instructions, before a task that it covers."""
            if name not in self.skills:
                raise ToolError(f"there is no skill {name!r}. The skills are {', '.join(self.skills)}.")
            _, path, text = self.skills[name]
            return f"{text}\n(Its files are in {path.parent.relative_to(self.root)}.)"

        skills = "".join(f"\n- {name}: {about}" for name, (about, _, _) in self.skills.items())
        notes = [*self.rules, skills and f"Skills that load_skill can read:{skills}", test and f"The tests: {test}"]
        own = [toolkit.files(self.root), toolkit.shell(self.root, sandbox=sandbox, timeout=600), toolkit.git(self.root)]
        return role(
            "coder",
            model,
            folder=Path(__file__).parent,
            instructions="\n\n".join(filter(None, notes)),
            tools=[*own, toolkit.todo, toolkit.ask_user, *([load_skill] if skills else []), *tools],
            middleware=[*middleware, StopCheck(lambda messages: tested(messages, test))],
        )


def _front_matter(path: Path, text: str) -> dict[str, Any]:
    try:
        data = YamlFile(path, text).data
    except UsageError:  # descriptions are often written with a bare colon in them
        data = dict(re.findall(r"^(\w+): *(.*)", text, re.MULTILINE))
    return data if isinstance(data, dict) else {}


def tested(messages: list[dict[str, Any]], test: str | None) -> str | bool:
    """True, or what to tell an agent whose last edit is untested. A refusal to run the tests lets it stop."""
    calls = {call["id"]: call["function"] for message in messages for call in message.get("tool_calls", ())}
    for message in reversed(messages):
        if (call := calls.get(message.get("tool_call_id"))) is None:
            continue
        result = message["content"]
        if call["name"] in _EDITS and not result.startswith("Error: "):
            return f"you have edited files since the last good test. Run {test or 'the tests'}, without a pipe."
        command = str(json.loads(call["arguments"]).get("command")) if call["name"] == "bash" else ""
        commands = shell_syntax.parse(command).commands
        decides = test and test in command and not re.search(r"[|;\n]|(?<![&>])&(?!&)", command.partition(test)[2])
        if decides if test else any(map(_TESTS.match, commands)):
            refused = result.startswith("Error: bash was") and "denied" in result
            if refused or ("[exit code 0]" if test else "[exit code") in result:
                break
    return True
