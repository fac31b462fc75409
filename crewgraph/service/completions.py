"""Nodes as models, in OpenAI's chat completions protocol."""

from __future__ import annotations

import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Literal

from fastapi import Response
from pydantic import BaseModel, Field

from crewgraph.checkpoints.encoding import strict_json
from crewgraph.engine.values import as_text
from crewgraph.errors import UsageError
from crewgraph.nodes.agent import Agent
from crewgraph.service.core import Service
from crewgraph.service.discretion import shown
from crewgraph.service.following import follow
from crewgraph.service.replies import as_events, as_json, refusal


class Text(BaseModel):
    type: Literal["text"]
    text: str


class Said(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Text]


class Chat(BaseModel):
    """Other fields, such as temperature, are ignored: the node has its own."""

    model: str
    messages: list[Said] = Field(min_length=1)
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None


async def complete(service: Service, chat: Chat, user: str | None, inside: bool) -> Response:
    node = service.node(chat.model)
    *earlier, last = [
        {
            "role": "assistant"
            if said.role == "assistant"
            else "user",  # only the node's own instructions are the system's
            "content": said.content if isinstance(said.content, str) else "\n".join(it.text for it in said.content),
        }
        for said in chat.messages
    ]
    if last["role"] != "user":
        raise UsageError("the last message must be the user's.")
    given: Any = last["content"]
    if sum(node.inputs.values()) > 1:
        with suppress(ValueError):
            given = json.loads(given)
    run_id, _ = await service.accept(node.name, given, user=user, conversation=earlier)
    head = {"id": run_id, "created": int(time.time()), "model": node.name}

    def chunk(delta: dict[str, str], finish: str | None = None, **more: Any) -> str:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return f"data: {strict_json(head | {'object': 'chat.completion.chunk', 'choices': choices} | more)}\n\n"

    async def stream() -> AsyncIterator[str]:
        """Text goes out as it comes only where it cannot be sent back, repaired or checked afterwards."""
        direct = isinstance(node, Agent) and not node.typed and not node.middleware
        turn, sent = "", ""
        yield chunk({"role": "assistant", "content": ""})
        async for _, event in follow(service, run_id):
            if event is None:
                yield ": waiting\n\n"
            elif direct and event.type == "text" and "/" not in event.path:
                gap = "\n\n" * bool(sent and turn != event.path)
                turn, sent = event.path, (sent if turn == event.path else "") + event.data["text"]
                yield chunk({"content": gap + event.data["text"]})
            elif event.type == "retry" and event.path == turn and sent:
                problem = f"the model broke off. Run {run_id} goes on, and will have the whole answer."
                yield f"data: {strict_json({'error': {'message': problem}})}\n\n"
                return
        assert event is not None
        if (run := shown(event.data, inside))["status"] != "completed":
            yield f"data: {strict_json({'error': _problem(run)})}\n\n"
            return
        answer = as_text(run["output"])
        if rest := answer[len(sent) :] if answer.startswith(sent) else f"\n\n{answer}":
            yield chunk({"content": rest})
        yield chunk({}, "stop", **_sources(run))
        if (chat.stream_options or {}).get("include_usage"):
            yield chunk({}, choices=[], usage=_usage(run))
        yield "data: [DONE]\n\n"

    if chat.stream:
        return as_events(stream())
    run = [event.data async for _, event in follow(service, run_id) if event and event.type == "run_finished"][-1]
    if (run := shown(run, inside))["status"] != "completed":
        return refusal(500 if run["status"] == "failed" else 409, **_problem(run))
    choice = {"index": 0, "message": {"role": "assistant", "content": as_text(run["output"])}, "finish_reason": "stop"}
    return as_json(head | {"object": "chat.completion", "choices": [choice], "usage": _usage(run)} | _sources(run))


def _problem(run: dict[str, Any]) -> dict[str, Any]:
    why = run["error"] or " ".join(pending["question"] for pending in run["pending"])
    state = "has failed" if run["status"] == "failed" else f"is {run['status']}"
    message = f"run {run['run_id']} {state}. {why} See /runs/{run['run_id']}."
    return {"message": message, "run_id": run["run_id"], "run_status": run["status"]}


def _sources(run: dict[str, Any]) -> dict[str, Any]:
    return {"sources": run["sources"]} if run.get("sources") else {}


def _usage(run: dict[str, Any]) -> dict[str, int]:
    inputs, outputs = run["usage"]["input_tokens"], run["usage"]["output_tokens"]
    return {"prompt_tokens": inputs, "completion_tokens": outputs, "total_tokens": inputs + outputs}
