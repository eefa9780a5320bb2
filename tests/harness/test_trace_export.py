"""The export of spans to a collector."""

from contextlib import closing

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from proctor import UsageError
from proctor.tracing import RunTracer
from tests.support.script_tasks import serve_http


def test_large_spans_are_exported_in_small_batches_with_the_service_name(monkeypatch, tmp_path):
    with serve_http() as (port, requests):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_SERVICE_NAME", "evals")
        with (
            closing(RunTracer()) as tracer,
            tracer.open_trial_trace(tmp_path / "trace.jsonl", "t", {}) as trace,
        ):
            for length in [60_000] * 500 + [22_000_000]:
                trace.start_span("large", trace.root_span, {"text": "x" * length}).end()
    assert max(len(body) for _, body in requests) < 20 * 1024**2
    batches = [ExportTraceServiceRequest.FromString(body).resource_spans[0] for _, body in requests]
    assert sum(len(batch.scope_spans[0].spans) for batch in batches) == 502
    assert {batch.resource.attributes[0].value.string_value for batch in batches} == {"evals"}


def test_grpc_is_refused_before_the_run_starts(monkeypatch, run_evaluation, write_refund_suite, tmp_path):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(UsageError, match=r"OTEL_EXPORTER_OTLP_PROTOCOL is 'grpc'.*http/protobuf"):
        run_evaluation(write_refund_suite(), agent="nop", sandbox="none", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
