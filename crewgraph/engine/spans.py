"""OpenTelemetry spans and metrics, from the event stream. Every name that crewgraph exports is in this module.

It uses whatever provider the application has set. A `started` event is delivered inside the step's own task, so
making its span current there is what lets a user's spans nest inside it.
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from opentelemetry import context, metrics, trace

from crewgraph.engine.events import Event
from crewgraph.engine.run import Run

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

OPERATION = "gen_ai.operation.name"
PROVIDER = "gen_ai.provider.name"
REQUEST_MODEL = "gen_ai.request.model"
ERROR = "error.type"
COST = "crewgraph.cost.usd"

_OPERATIONS = {
    "agent": ("invoke_agent", "gen_ai.agent.name"),
    "model": ("chat", REQUEST_MODEL),
    "tool": ("execute_tool", "gen_ai.tool.name"),
    **dict.fromkeys(("crew", "loop", "supervisor", "pipeline"), ("invoke_workflow", "gen_ai.workflow.name")),
}
_USAGE = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    "usd": COST,
}
_PROVIDERS = {
    "bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "vertex_ai": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


def subscribe(run: Run) -> None:
    """Does nothing unless the application has set a tracer or meter provider."""
    providers = (trace.get_tracer_provider(), metrics.get_meter_provider())
    if not all("Proxy" in type(provider).__name__ or "NoOp" in type(provider).__name__ for provider in providers):
        run.subscribers.append(_Spans(run).on_event)


@dataclass
class _Open:
    spans: list[trace.Span]
    token: Any
    began: float
    labels: dict[str, Any]
    usage: dict[str, float]


class _Spans:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._tracer = trace.get_tracer("crewgraph")
        meter = metrics.get_meter("crewgraph")
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", explicit_bucket_boundaries_advisory=[4**n for n in range(14)]
        )
        self._duration = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            explicit_bucket_boundaries_advisory=[0.01 * 2**n for n in range(14)],
        )
        self._cost = meter.create_counter("crewgraph.cost", "USD")
        self._capture = os.environ.get(CAPTURE, "").lower() in ("true", "span_only", "span_and_event")
        self._open: dict[str, _Open] = {}

    def on_event(self, event: Event) -> None:
        if event.type == "started":
            self._start(event)
        elif (step := self._open.get(event.path)) is None:
            return
        elif event.type == "finished":
            self._finish(self._open.pop(event.path), event)
        elif event.type == "usage":
            self._count(step, event.data)
        elif event.type in ("retry", "paused", "budget_warning"):
            details: dict[str, Any] = {
                name: event.data[name] for name in ("kind", "model", "seconds", "limit") if name in event.data
            }
            step.spans[-1].add_event(f"crewgraph.{event.type}", details)

    def _start(self, event: Event) -> None:
        data, spans = event.data, list[trace.Span]()
        kind, name = data["kind"], data["name"]
        own = {"crewgraph.run_id": event.run_id, "crewgraph.path": event.path}
        if session := self._run.header.session:
            own["gen_ai.conversation.id"] = session
        parent, links = self._continuing() if not self._open else (None, [])
        if data["task"] is not None:
            spans.append(
                self._tracer.start_span(
                    f"task {data['task']}", parent, attributes=own | {"crewgraph.task": data["task"]}
                )
            )
            parent = trace.set_span_in_context(spans[0])
        labels: dict[str, Any] = {}
        if kind in _OPERATIONS:
            operation, key = _OPERATIONS[kind]
            labels = {OPERATION: operation, key: name}
            if kind == "model":
                labels[PROVIDER] = _PROVIDERS.get(data["provider"], data["provider"])
            role = trace.SpanKind.CLIENT if kind == "model" else trace.SpanKind.INTERNAL
            attributes = own | labels | (self._input(data) if self._capture else {})
            spans.append(self._tracer.start_span(f"{operation} {name}", parent, role, attributes, links))
        elif not spans:  # a question's name is its text, which is content
            spans.append(
                self._tracer.start_span(
                    kind if kind == "question" else f"{kind} {name}", parent, attributes=own, links=links
                )
            )
        root, first = self._run.history.root, spans[0].get_span_context()
        if "run:span" not in root.notes and first.is_valid:
            self._run.write(
                "note", root, "run:span", b'"%x-%x-%x"' % (first.trace_id, first.span_id, first.trace_flags)
            )
        self._open[event.path] = _Open(
            spans, context.attach(trace.set_span_in_context(spans[-1])), event.time, labels, {}
        )

    def _continuing(self) -> tuple[context.Context | None, list[trace.Link]]:
        """A resumed run goes on in the trace that it began in, with a link to whatever resumed it."""
        if (began := self._run.history.root.note("run:span")) is None:
            return None, []
        trace_id, span_id, flags = (int(part, 16) for part in began.split("-"))
        first = trace.NonRecordingSpan(trace.SpanContext(trace_id, span_id, True, trace.TraceFlags(flags)))
        caller = trace.get_current_span().get_span_context()
        return trace.set_span_in_context(first), [trace.Link(caller)] if caller.is_valid else []

    def _count(self, step: _Open, usage: dict[str, Any]) -> None:
        if not usage["calls"]:
            return
        step.labels["gen_ai.response.model"] = usage["model"]
        for field, name in _USAGE.items():
            if usage[field] is not None:
                step.usage[name] = step.usage.get(name, 0) + usage[field]
        for side in ("input", "output"):
            self._tokens.record(usage[f"{side}_tokens"], step.labels | {"gen_ai.token.type": side})
        if usage["usd"] is not None:
            self._cost.add(usage["usd"], step.labels)

    def _finish(self, step: _Open, event: Event) -> None:
        data, span = event.data, step.spans[-1]
        context.detach(step.token)
        span.set_attributes(step.labels | step.usage)
        if data["kind"] == "model" and data["output"]:
            span.set_attribute("gen_ai.response.finish_reasons", [data["output"]["finish"]])
        if self._capture and data["output"] is not None:
            span.set_attributes(self._output(data))
        failure = {ERROR: data["error"]} if data["status"] == "failed" else {}
        for span in reversed(step.spans):
            span.set_attributes({"crewgraph.status": data["status"], **failure})
            if failure:  # an error's message often quotes a prompt or a result
                span.set_status(trace.StatusCode.ERROR, data["message"] if self._capture else data["error"])
            span.end()
        if step.labels:
            self._duration.record(event.time - step.began, step.labels | failure)

    @staticmethod
    def _input(data: dict[str, Any]) -> dict[str, str]:
        if "arguments" in data:
            return {"gen_ai.tool.call.arguments": json.dumps(data["arguments"])}
        if "prompt" in data:
            return {
                "gen_ai.input.messages": json.dumps(
                    [{"role": "user", "parts": [{"type": "text", "content": data["prompt"]}]}]
                )
            }
        return {}

    @staticmethod
    def _output(data: dict[str, Any]) -> dict[str, str]:
        output = data["output"]
        if data["kind"] != "model":
            return {"gen_ai.tool.call.result" if data["kind"] == "tool" else "crewgraph.output": json.dumps(output)}
        message = output["message"]
        parts = [{"type": "text", "content": message["content"]}] if message.get("content") else []
        parts += [{"type": "tool_call", "id": call["id"], **call["function"]} for call in message.get("tool_calls", ())]
        return {
            "gen_ai.output.messages": json.dumps(
                [{"role": "assistant", "parts": parts, "finish_reason": output["finish"]}]
            )
        }
