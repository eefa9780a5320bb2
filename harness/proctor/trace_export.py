"""Exports a run's spans to the OpenTelemetry collector that the host's `OTEL_*` variables name."""

import os
from collections.abc import Sequence
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from proctor.errors import UsageError

MAX_BATCH_BYTES = 3 * 1024**2
"""Below the Collector's limits of 20 MiB over HTTP, and 4 MiB for a batch that it forwards over gRPC."""
MAX_SPAN_BYTES = 16 * 1024**2
MAX_QUEUED_SPANS = 65536

_FIELD_OVERHEAD_BYTES = 64
_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


def is_export_configured() -> bool:
    """Return whether the environment names a collector. Raises UsageError if its protocol is unsupported."""
    is_disabled = (
        os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
        or os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none"
    )
    if is_disabled or not any(map(os.environ.get, _ENDPOINT_VARIABLES)):
        return False
    variable = next(filter(os.environ.get, _PROTOCOL_VARIABLES), None)
    if variable and os.environ[variable].strip() != "http/protobuf":
        raise UsageError(
            f"{variable} is {os.environ[variable]!r}, but Proctor exports spans only as http/protobuf; "
            "set it to that, with the collector's HTTP endpoint (usually port 4318), "
            "or set OTEL_TRACES_EXPORTER=none"
        )
    return True


def create_export_processor(service_name: str) -> SpanProcessor:
    """Return a processor that exports spans in the background. OTEL_SERVICE_NAME overrides `service_name`."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    resource = Resource({SERVICE_NAME: service_name}).merge(OTELResourceDetector().detect())
    return BatchSpanProcessor(
        _SizeLimitedExporter(OTLPSpanExporter(), resource), max_queue_size=MAX_QUEUED_SPANS
    )


class _SizeLimitedExporter(SpanExporter):
    """Passes spans to `exporter` with `resource`, in batches of at most MAX_BATCH_BYTES or one span."""

    def __init__(self, exporter: SpanExporter, resource: Resource) -> None:
        self._exporter = exporter
        self._resource = resource

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        batches: list[list[ReadableSpan]] = []
        batch_bytes = 0
        for span in spans:
            attributes, span_bytes = _limit_attributes(dict(span.attributes or {}))
            span_bytes += _estimate_bytes(span.name) + _estimate_bytes(span.status.description)
            if not batches or batch_bytes + span_bytes > MAX_BATCH_BYTES:
                batches.append([])
                batch_bytes = 0
            batches[-1].append(self._copy_span(span, attributes))
            batch_bytes += span_bytes
        # Stops at the first failure, because each one waits for the exporter's timeout.
        is_exported = all(self._exporter.export(batch) is SpanExportResult.SUCCESS for batch in batches)
        return SpanExportResult.SUCCESS if is_exported else SpanExportResult.FAILURE

    def shutdown(self) -> None:
        self._exporter.shutdown()

    def _copy_span(self, span: ReadableSpan, attributes: dict[str, Any]) -> ReadableSpan:
        return ReadableSpan(
            span.name,
            span.context,
            span.parent,
            self._resource,
            attributes,
            kind=span.kind,
            status=span.status,
            start_time=span.start_time,
            end_time=span.end_time,
            instrumentation_scope=span.instrumentation_scope,
        )


def _limit_attributes(attributes: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Truncate the largest of `attributes` until they fit in MAX_SPAN_BYTES. Return them and their size."""
    sizes = {name: len(name) + _estimate_bytes(value) for name, value in attributes.items()}
    while sum(sizes.values()) > MAX_SPAN_BYTES:
        name = max(sizes, key=sizes.__getitem__)
        value = str(attributes[name])
        attributes[name] = value[: len(value) // 2]
        sizes[name] = len(name) + _estimate_bytes(attributes[name])
    return attributes, sum(sizes.values())


def _estimate_bytes(value: Any) -> int:
    return len(str(value).encode(errors="replace")) + _FIELD_OVERHEAD_BYTES
