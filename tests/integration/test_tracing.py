"""A trial's trace: span hierarchy, OTLP format, export and self-reported spans."""

import asyncio
import base64
import json
import re

import httpx
import pytest
from google.protobuf import json_format
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proctor.tracing import read_spans
from tests.support.script_tasks import (
    EXPECT_DONE_FILES,
    FAILED,
    PASSED,
    RAW_HTTP_CLIENT_CODE,
    build_expected_files,
    build_mock_files,
    build_python_command,
    serve_http,
)

MOCK_FILES = build_mock_files(
    look={"response": {"found": "é" * 100}}, wipe={"error": "AccessDenied: Not yours."}
)
AGENT_SCRIPT = """tool look '{"query": "a long question"}'; tool wipe; echo done"""
EXPECTED_SPAN_NAMES = [
    "trial suite/task",
    "invoke_agent command",
    "execute_tool look",
    "execute_tool wipe",
    "verify",
]


def extract_spans(requests):
    return [
        span
        for request in requests
        for resource in request.resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def parse_otlp_spans(trial):
    """Parse the trace of `trial` with the official protobuf types, which reject unknown fields."""

    def convert_id_to_base64(match):  # OTLP JSON encodes ids as hex; protobuf JSON uses base64.
        return f'{match[1]}"{base64.b64encode(bytes.fromhex(match[2])).decode()}"'

    trace_json = re.sub(
        r'("(?:traceId|spanId|parentSpanId)": ?)"(\w*)"', convert_id_to_base64, trial.read_text("trace.jsonl")
    )
    spans = extract_spans(
        json_format.Parse(line, ExportTraceServiceRequest()) for line in trace_json.splitlines()
    )
    assert {(len(span.trace_id), len(span.span_id)) for span in spans} == {(16, 8)}
    return sorted(spans, key=lambda span: span.start_time_unix_nano)


def test_trace_is_a_single_tree_of_valid_otlp_spans(run_scripts, any_sandbox):
    trial = run_scripts(any_sandbox, {"task": AGENT_SCRIPT}, MOCK_FILES | EXPECT_DONE_FILES)["task"]
    root, agent, look, wipe, verify = spans = parse_otlp_spans(trial)
    assert [span.name for span in spans] == EXPECTED_SPAN_NAMES
    assert len({span.trace_id for span in spans}) == 1
    assert root.parent_span_id == b""
    for child, parent in (agent, root), (verify, root), (look, agent), (wipe, agent):
        assert child.parent_span_id == parent.span_id
        assert parent.start_time_unix_nano <= child.start_time_unix_nano < child.end_time_unix_nano
        assert child.end_time_unix_nano <= parent.end_time_unix_nano
    assert agent.end_time_unix_nano <= verify.start_time_unix_nano
    assert (look.status.code, wipe.status.code) == (0, wipe.status.STATUS_CODE_ERROR)
    assert wipe.status.message == "Not yours."
    look_call, wipe_call = trial.calls
    assert json.loads(look_call["gen_ai.tool.call.arguments"]) == {"query": "a long question"}
    assert json.loads(look_call["gen_ai.tool.call.result"]) == {"found": "é" * 100}
    assert (wipe_call["gen_ai.tool.name"], wipe_call["error.type"]) == ("wipe", "AccessDenied")
    assert trial.spans[-1]["attributes"]["gen_ai.evaluation.score.value"] == 1


def test_tool_span_is_written_before_agent_exits(run_host_client):
    span_names = []

    async def call_tool_and_read_trace(env, trial_directory):
        async with httpx.AsyncClient(trust_env=False) as http:
            await http.post(env["PROCTOR_URL"] + "/tools/look")
        span_names.extend(span["name"] for span in read_spans(trial_directory / "trace.jsonl"))

    assert run_host_client(call_tool_and_read_trace, MOCK_FILES | EXPECT_DONE_FILES).outcome == PASSED
    assert span_names == ["execute_tool look"]


def test_trace_is_exported_to_configured_collector(run_scripts, any_sandbox, monkeypatch):
    with serve_http() as (port, requests):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        trial = run_scripts(any_sandbox, {"task": AGENT_SCRIPT}, MOCK_FILES | EXPECT_DONE_FILES)["task"]
    assert {path for path, _ in requests} == {"/v1/traces"}
    exported_spans = extract_spans(ExportTraceServiceRequest.FromString(body) for _, body in requests)

    def index_span_fields(spans):
        return {
            span.span_id: (span.name, span.kind, span.parent_span_id, list(span.attributes)) for span in spans
        }

    assert len(exported_spans) == len(EXPECTED_SPAN_NAMES)
    assert index_span_fields(exported_spans) == index_span_fields(parse_otlp_spans(trial))


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_SDK_DISABLED": "true"},
        {"OTEL_TRACES_SAMPLER": "always_off", "OTEL_TRACES_EXPORTER": "none"},
        {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"},
        {"OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "4", "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT": "4"},
        {"OTEL_ATTRIBUTE_COUNT_LIMIT": "1", "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "1"},
        {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many", "OTEL_SERVICE_NAME": "other"},
    ],
    ids=lambda variables: "=".join(next(iter(variables.items()))),
)
def test_host_otel_variables_do_not_affect_trace_file(run_scripts, any_sandbox, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    trial = run_scripts(
        any_sandbox, {"task": AGENT_SCRIPT}, MOCK_FILES | build_expected_files(must_not_call=["wipe"])
    )["task"]
    assert trial.outcome == FAILED
    assert [span["name"] for span in trial.spans] == EXPECTED_SPAN_NAMES
    assert json.loads(trial.calls[0]["gen_ai.tool.call.result"]) == {"found": "é" * 100}


def test_spans_from_official_exporter_are_children_of_agent_span(run_host_client):
    def export_span(env):
        provider = TracerProvider(shutdown_on_exit=False)
        exporter = OTLPSpanExporter(env["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/traces")
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        parent = TraceContextTextMapPropagator().extract({"traceparent": env["TRACEPARENT"]})
        with provider.get_tracer("mine").start_as_current_span("think", parent, attributes={"n": 3}) as span:
            span.add_event("idea")
        provider.shutdown()

    trial = run_host_client(lambda env, _: asyncio.to_thread(export_span, env))
    _, agent, reported_span, _ = parse_otlp_spans(trial)
    assert (reported_span.name, reported_span.trace_id, reported_span.parent_span_id) == (
        "think",
        agent.trace_id,
        agent.span_id,
    )
    assert reported_span.events[0].name == "idea"
    assert trial.spans[2]["attributes"] == {"n": 3, "proctor.self_reported": True}
    assert trial.outcome == PASSED


def test_self_reported_json_spans_are_stored_but_not_graded(run_scripts, any_sandbox):
    script = build_python_command(
        RAW_HTTP_CLIENT_CODE,
        """
        import gzip
        attributes = [{"key": "gen_ai.tool.name", "value": {"stringValue": "wipe"}}]
        span = {"traceId": "AB" * 16, "spanId": "cd" * 8, "name": "execute_tool wipe"}
        span["attributes"] = attributes
        body = gzip.compress(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).encode())
        print([
            send("POST", "/v1/traces", body, Content_Type="application/json", Content_Encoding="gzip")[0],
            send("POST", "/v1/traces", b"not protobuf", Content_Type="application/x-protobuf")[0],
            send("POST", "/v1/metrics", b"", Content_Type="application/x-protobuf")[0],
        ])
        """,
    )
    trial = run_scripts(
        any_sandbox, {"task": script}, MOCK_FILES | build_expected_files(must_not_call=["wipe"], answer="200")
    )["task"]
    assert (trial.stdout_json, trial.outcome, trial.result.tool_calls) == ([200, 400, 200], PASSED, 0)
    reported_span = parse_otlp_spans(trial)[0]
    assert (reported_span.name, reported_span.trace_id, reported_span.span_id) == (
        "execute_tool wipe",
        b"\xab" * 16,
        b"\xcd" * 8,
    )
    assert trial.spans[0]["attributes"]["proctor.self_reported"] is True
