"""An agent's conversation, as its recorded steps tell it. A live agent and a report build it the same way."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from crewgraph.checkpoints.encoding import loads
from crewgraph.engine.history import REFUSED, Step
from crewgraph.engine.values import as_text
from crewgraph.models.messages import Authored, Message, Reply, sendable, user_message


@dataclass(slots=True)
class Asked:
    """A tool call that a model asked for. A broken one has a `problem`, and must not run."""

    id: str
    name: str
    arguments: dict[str, Any]
    problem: str | None = None


class Transcript:
    def __init__(self, opening: list[Message]) -> None:
        self.messages = opening
        self.authors: frozenset[str] = frozenset()
        self._ids = {call["id"] for message in opening for call in message.get("tool_calls", ())}

    def add_reply(self, reply: Reply) -> list[Asked]:
        message = Authored(reply.message)
        message.author = reply.model
        if reply.model not in self.authors:
            self.authors |= {reply.model}
        asked = [self._read(call, reply.finish == "length" and call is reply.calls[-1]) for call in reply.calls]
        if asked:
            message["tool_calls"] = [_for_the_wire(*pair) for pair in zip(reply.calls, asked, strict=True)]
        elif not reply.text.strip():
            message["content"] = "(no answer)"  # providers refuse an empty message
        self.messages.append(message)
        return asked

    def add_result(self, call: Asked, step: Step) -> str:
        if REFUSED in step.notes:
            text = f"Error: {step.note(REFUSED)}"
        else:
            text = as_text(loads(step.outcome or b"null"))
        if "edited" in step.notes:
            text += f"\n(A person changed these arguments before the call: {as_text(step.note('edited'))})"
        self.messages.append({"role": "tool", "tool_call_id": call.id, "content": sendable(text) or "(empty)"})
        return text

    def add_nudge(self, turn: Step) -> bool:
        """Add what the agent was told after this turn, if anything."""
        if nudged := "nudge" in turn.notes:
            self.messages.append(user_message(turn.note("nudge")))
        return nudged

    def _read(self, call: dict[str, Any], cut: bool) -> Asked:
        id, number = call.get("id"), len(self._ids)
        while not id or id in self._ids:
            id, number = f"call_{number}", number + 1
        self._ids.add(id)
        name, text = call["function"]["name"], call["function"]["arguments"]
        try:
            arguments = json.loads(text)
        except (ValueError, RecursionError):
            arguments = None
        if isinstance(arguments, dict):
            return Asked(id, name, arguments)
        cause = (
            "were cut off at the output limit" if cut else "are not one JSON object" if text.strip() else "are empty"
        )
        return Asked(id, name, {}, f"its arguments {cause}: {text[:200]!r}. Send a plain JSON object.")


def _for_the_wire(call: dict[str, Any], asked: Asked) -> dict[str, Any]:
    """Providers refuse a history with an empty name or broken arguments in it."""
    if asked.problem is None and asked.id == call.get("id") and asked.name:
        return call
    arguments = "{}" if asked.problem else call["function"]["arguments"]
    return call | {"id": asked.id, "function": {"name": asked.name or "unnamed", "arguments": arguments}}


def recorded(agent: Step, opening: list[Message]) -> list[Message]:
    """The conversation of the agent at this step, so far, after its `opening` messages."""
    transcript = Transcript(opening)
    number = 0
    while turn := agent.children.get(f"turn:{number}"):
        number += 1
        attempts = [turn, *(step for key, step in turn.children.items() if key.startswith("again:"))]
        if (data := next((step.outcome for step in reversed(attempts) if step.outcome), None)) is None:
            break
        for at, call in enumerate(transcript.add_reply(Reply(**loads(data)))):
            step = turn.children.get(f"tool:{at}")
            if step is not None and (step.outcome is not None or REFUSED in step.notes):
                transcript.add_result(call, step)
        transcript.add_nudge(turn)
    return transcript.messages
