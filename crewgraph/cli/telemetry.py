"""Exports spans and metrics over OTLP, if the standard variables ask for it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from crewgraph.errors import UsageError, needs_extra


def _wanted(signal: str) -> bool:
    env = os.environ
    if env.get("OTEL_SDK_DISABLED", "").lower() == "true" or "otlp" not in env.get(f"OTEL_{signal}_EXPORTER", "otlp"):
        return False
    asked = any(
        map(
            env.get, ("OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT", f"OTEL_{signal}_EXPORTER")
        )
    )
    if asked and (env.get(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL") or env.get("OTEL_EXPORTER_OTLP_PROTOCOL")) == "grpc":
        raise UsageError("the command line exports OTLP over HTTP. Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf.")
    return asked


@contextmanager
def exporting() -> Iterator[None]:
    """A provider that the crew's own file has set is left alone."""
    traces, measures = _wanted("TRACES"), _wanted("METRICS")
    with ExitStack() as stack:
        if traces or measures:
            _install(stack, traces, measures)
        yield


def _install(stack: ExitStack, traces: bool, measures: bool) -> None:
    with needs_extra("exporting over OTLP", "otlp"):
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = Resource.create({"service.name": "crewgraph"})
    if traces and not isinstance(trace.get_tracer_provider(), TracerProvider):
        tracing = TracerProvider(resource=resource)
        backlog = int(os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE", 200_000))  # a wide crew ends spans in bursts
        tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), max_queue_size=backlog))
        trace.set_tracer_provider(tracing)
        stack.callback(tracing.shutdown)
    if measures and not isinstance(metrics.get_meter_provider(), MeterProvider):
        metering = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())], resource)
        metrics.set_meter_provider(metering)
        stack.callback(metering.shutdown)
