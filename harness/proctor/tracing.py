"""Records each trial's spans in its `trace.jsonl`, as OTLP JSON Lines. A span is written when it ends."""

import json
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, Status, StatusCode, Tracer, set_span_in_context

from proctor.trace_export import create_export_processor, is_export_configured
from proctor.utils.redaction import NULL_REDACTOR, Redactor

AttributeValue = str | bool | int | float | list[str]

RESOURCE_ATTRIBUTES = {"service.name": "proctor"}
SELF_REPORTED_ATTRIBUTE = "proctor.self_reported"
"""Marks a span that the agent sent, as opposed to one that the host recorded."""


def _encode_value(value: Any) -> dict[str, Any]:
    """Convert `value` to an OTLP `AnyValue`."""
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, float):
        return {"doubleValue": value}
    return {"arrayValue": {"values": [_encode_value(item) for item in value]}}


def _decode_value(encoded_value: dict[str, Any]) -> Any:
    """Convert an OTLP `AnyValue` to a Python value."""
    if "arrayValue" in encoded_value:
        return [_decode_value(item) for item in encoded_value["arrayValue"].get("values", ())]
    if "kvlistValue" in encoded_value:
        return decode_attributes(encoded_value["kvlistValue"].get("values", ()))
    if "intValue" in encoded_value:
        return int(encoded_value["intValue"])
    return next(iter(encoded_value.values()), None)


def encode_attributes(attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Convert `attributes` to a list of OTLP `KeyValue` objects."""
    return [{"key": key, "value": _encode_value(value)} for key, value in attributes.items()]


def decode_attributes(entries: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Convert a list of OTLP `KeyValue` objects to a mapping."""
    return {entry["key"]: _decode_value(entry.get("value", {})) for entry in entries}


def _encode_span(span: ReadableSpan) -> dict[str, Any]:
    assert span.context
    return {
        "traceId": f"{span.context.trace_id:032x}",
        "spanId": f"{span.context.span_id:016x}",
        **({"parentSpanId": f"{span.parent.span_id:016x}"} if span.parent else {}),
        "name": span.name,
        "kind": span.kind.value + 1,  # OTLP reserves 0 for SPAN_KIND_UNSPECIFIED.
        "startTimeUnixNano": str(span.start_time),
        "endTimeUnixNano": str(span.end_time),
        "attributes": encode_attributes(span.attributes or {}),
        "status": {"code": span.status.status_code.value, "message": span.status.description or ""},
    }


_HOST_LINE_PREFIX = (
    f'{{"resourceSpans":[{{"resource":{json.dumps({"attributes": encode_attributes(RESOURCE_ATTRIBUTES)})},'
    '"scopeSpans":[{"scope":{"name":"proctor"},"spans":['
).encode()
_HOST_LINE_SUFFIX = b"]}]}]}\n"


def _encode_host_line(span: ReadableSpan) -> bytes:
    return _HOST_LINE_PREFIX + json.dumps(_encode_span(span)).encode() + _HOST_LINE_SUFFIX


class _FileSpanProcessor(SpanProcessor):
    """Passes each ended span to the `TrialTrace` that is registered for its trace id."""

    def __init__(self) -> None:
        self.trace_by_id: dict[int, TrialTrace] = {}
        self.write_error_by_trace_id: dict[int, OSError] = {}

    def on_end(self, span: ReadableSpan) -> None:
        assert span.context
        trace_id = span.context.trace_id
        if trace := self.trace_by_id.get(trace_id):
            try:
                trace.append_host_span(span)
            except OSError as error:  # The SDK would only log it, so `open_trial_trace` raises it.
                self.write_error_by_trace_id[trace_id] = error


class RunTracer:
    """The tracer provider of one run. The host's `OTEL_*` variables affect export only, never trace files."""

    def __init__(self) -> None:
        no_limits = SpanLimits(*[sys.maxsize] * 8)
        self._provider = TracerProvider(
            ALWAYS_ON, Resource(RESOURCE_ATTRIBUTES), shutdown_on_exit=False, span_limits=no_limits
        )
        self._provider._disabled = False  # OTEL_SDK_DISABLED sets it.
        self._file_processor = _FileSpanProcessor()
        self._provider.add_span_processor(self._file_processor)
        if is_export_configured():
            self._provider.add_span_processor(create_export_processor(RESOURCE_ATTRIBUTES["service.name"]))
        self._tracer = self._provider.get_tracer("proctor")

    @contextmanager
    def open_trial_trace(
        self,
        path: Path,
        task_key: str,
        attributes: Mapping[str, AttributeValue],
        redactor: Redactor = NULL_REDACTOR,
    ) -> Iterator["TrialTrace"]:
        """Start a trial's root span with `attributes`, and write the spans of its trace to `path`.

        On exit, raise the OSError of any failed write.
        """
        root_span = self._tracer.start_span(f"trial {task_key}", Context(), attributes=attributes)
        trace_id = root_span.get_span_context().trace_id
        with path.open("wb") as file:
            trace = TrialTrace(self._tracer, root_span, path, file, redactor)
            self._file_processor.trace_by_id[trace_id] = trace
            try:
                yield trace
            finally:
                root_span.end()
                del self._file_processor.trace_by_id[trace_id]
                write_error = self._file_processor.write_error_by_trace_id.pop(trace_id, None)
        if write_error:
            raise write_error

    def close(self) -> None:
        """Export any queued spans and shut down the provider."""
        self._provider.shutdown()


class TrialTrace:
    """The open trace of one trial."""

    is_recording = True

    def __init__(
        self, tracer: Tracer, root_span: Span, path: Path, file: BinaryIO, redactor: Redactor
    ) -> None:
        self.root_span = root_span
        self.redactor = redactor
        """Applies to the spans, and to everything else that the trial writes."""
        self._original_by_redacted_line: dict[bytes, bytes] = {}
        self._tracer = tracer
        self._path = path
        self._file = file

    def start_span(
        self,
        name: str,
        parent: Span,
        attributes: Mapping[str, AttributeValue],
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        """Start a child span of `parent`. The caller must end it."""
        return self._tracer.start_span(name, set_span_in_context(parent, Context()), kind, attributes)

    def open_span(self, name: str, attributes: Mapping[str, AttributeValue]) -> AbstractContextManager[Span]:
        """Run the block in a child span of `root_span`, and record any exception as the span's error."""
        return _end_span_on_exit(self.start_span(name, self.root_span, attributes))

    def append_host_span(self, span: ReadableSpan) -> None:
        """Append `span` to the trace file. It is redacted in place, because the exporter receives it next."""
        line = original_line = _encode_host_line(span)
        if self.redactor.secrets:
            fields = span.name, dict(span.attributes or {}), span.status.description
            span._name, span._attributes, description = self.redactor.redact_value(fields, is_truncated=True)
            span._status = Status(span.status.status_code, description)
            line = _encode_host_line(span)
            if line != original_line:
                self._original_by_redacted_line[line] = original_line
        self._file.write(line)
        self._file.flush()

    def append_self_reported_spans(self, traces_data: dict[str, Any]) -> None:
        """Append `traces_data`, an OTLP `TracesData` object from the agent, to the trace file."""
        self._file.write(json.dumps(self.redactor.redact_value(traces_data)).encode() + b"\n")
        self._file.flush()

    def iter_host_lines(self) -> Iterator[bytes]:
        """Yield the lines of the trace file so far, unredacted, and excluding self-reported spans."""
        with self._path.open("rb") as file:
            for line in file:
                if line.startswith(_HOST_LINE_PREFIX):
                    yield self._original_by_redacted_line.get(line, line)


class NullTrace(TrialTrace):
    """The trace of a trial that has no directory and no sandbox. It discards every span."""

    is_recording = False

    def __init__(self, redactor: Redactor) -> None:
        self.root_span = INVALID_SPAN
        self.redactor = redactor

    def start_span(
        self,
        name: str,
        parent: Span,
        attributes: Mapping[str, AttributeValue],
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        return INVALID_SPAN

    def open_span(self, name: str, attributes: Mapping[str, AttributeValue]) -> AbstractContextManager[Span]:
        return nullcontext(INVALID_SPAN)


def set_span_error(span: Span, error_type: str, message: str) -> None:
    """Set the status of `span` to ERROR with `message`, and its `error.type` attribute to `error_type`."""
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR, message.encode(errors="replace").decode())


@contextmanager
def _end_span_on_exit(span: Span) -> Iterator[Span]:
    try:
        yield span
    except BaseException as error:
        set_span_error(span, type(error).__name__, str(error))
        raise
    finally:
        span.end(time.time_ns())


def read_spans(path: Path, ignored_operations: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    """Return the spans of the trace file at `path`, sorted by start time, with `attributes` as a dict.

    The host writes one span on a line. It is not parsed if its name starts with one of `ignored_operations`.
    """
    complete_lines = path.read_bytes().split(b"\n")[:-1]  # A line with no newline is an interrupted write.
    if ignored_operations:
        ignored_name = re.compile(f'"name": "(?:{"|".join(ignored_operations)})[ "]'.encode())
        marker = SELF_REPORTED_ATTRIBUTE.encode()
        complete_lines = [line for line in complete_lines if marker in line or not ignored_name.search(line)]
    spans = [
        span | {"attributes": decode_attributes(span.get("attributes", ()))}
        for line in complete_lines
        for resource in json.loads(line).get("resourceSpans", ())
        for scope in resource.get("scopeSpans", ())
        for span in scope.get("spans", ())
    ]
    return sorted(spans, key=lambda span: int(span.get("startTimeUnixNano", 0)))
