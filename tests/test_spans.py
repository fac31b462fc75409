"""The real OTLP exporter, sending to a collector of our own."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from helpers import cli, write
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

CREW = """
from opentelemetry import trace
from crewgraph import Agent, Crew, Price, Task, tool
from crewgraph.testing import Call, ScriptedModel

@tool(approval=True)
def send(text: str) -> str:
    with trace.get_tracer("mine").start_as_current_span("smtp"):
        return "private result"

model = ScriptedModel([Call("send", text="private argument"), "private answer"], price=Price(1, 1))
crew = Crew("brief", [Task("first", lambda: 1), Task("mail", Agent("mailer", model, tools=[send]), "private {first}")])
"""


@pytest.fixture
def collector(monkeypatch):
    got = {"/v1/traces": [], "/v1/metrics": []}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            got[self.path].append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield got
        server.shutdown()


def test_a_resumed_run_continues_its_trace_without_content(collector):
    write("c.py", CREW)
    (pending,) = json.loads(cli("run", "c.py", "--run-id", "r", "--json", code=3).stdout)["pending"]
    cli("resume", "r", "--answer", f"{pending['id']}=yes")
    sent = ExportTraceServiceRequest.FromString(b"".join(collector["/v1/traces"]))
    spans = [span for resource in sent.resource_spans for scope in resource.scope_spans for span in scope.spans]
    names = {span.span_id: span.name for span in spans}
    edges = [(names.get(span.parent_span_id), span.name) for span in spans]
    assert {("execute_tool send", "smtp"), ("task mail", "invoke_agent mailer")} <= set(edges)
    assert edges.count(("invoke_agent mailer", "chat scripted")) == 2
    assert edges.count(("invoke_workflow brief", "task first")) == 1
    assert len({span.trace_id for span in spans}) == 1 and not any(span.status.code == 2 for span in spans)
    chat = next(span for span in spans if span.name == "chat scripted")
    assert {"gen_ai.usage.input_tokens", "crewgraph.cost.usd"} <= {pair.key for pair in chat.attributes}
    assert b"private" not in b"".join(collector["/v1/traces"])
    measured = ExportMetricsServiceRequest.FromString(collector["/v1/metrics"][0]).resource_metrics[0]
    assert {"gen_ai.client.token.usage", "gen_ai.client.operation.duration"} <= {
        metric.name for metric in measured.scope_metrics[0].metrics
    }


def test_content_is_sent_when_asked_for(collector):
    env = os.environ | {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
    cli("run", write("c.py", CREW), env=env, code=3)
    assert b"private argument" in b"".join(collector["/v1/traces"])


def test_every_span_ends_when_a_stream_is_left(monkeypatch):
    import asyncio

    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from crewgraph import Crew, Task

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)

    async def slow():
        await asyncio.sleep(30)

    for event in Crew("c", [Task("slow", slow)]).stream():
        if event.path == "slow":
            break
    assert [span.name for span in exporter.get_finished_spans()] == ["task slow", "invoke_workflow c"]
