"""Receives the agent's own spans. They are stored in the trace, marked as self-reported, and never graded."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Any

from aiohttp.web import BaseRequest, Response

from proctor.gateway.http import build_error_response, read_request_body
from proctor.gateway.quotas import LimitExceededError, TrialQuota
from proctor.gateway.session import GatewaySession
from proctor.gateway.strict_json import parse_strict_json
from proctor.tracing import SELF_REPORTED_ATTRIBUTE, encode_attributes

QUOTA_BYTES_PER_ENTRY = 5000
"""Charged for each resource, scope and span: an empty span is two bytes on the wire, but far more stored."""

_ID_FIELDS = ("traceId", "spanId", "parentSpanId")


async def handle_export_request(request: BaseRequest, session: GatewaySession) -> Response:
    """Store an OTLP trace export. Metrics and logs are accepted and discarded, so exporters do not retry."""
    is_json = request.content_type == "application/json"
    try:
        body = await read_request_body(request, session.quota)
        if request.path == "/v1/traces":
            traces = _decode_traces(body, session.quota, is_json=is_json)
            _mark_self_reported(traces)
            session.trace.append_self_reported_spans(traces)
    except LimitExceededError as error:
        return build_error_response("LimitExceeded", str(error), 413)
    except ValueError as error:
        return build_error_response("InvalidTraces", str(error), 400)
    if is_json:
        return Response(body=b"{}", content_type="application/json")
    return Response(body=b"", content_type="application/x-protobuf")


def _decode_traces(body: bytes, quota: TrialQuota, *, is_json: bool) -> dict[str, Any]:
    """Validate `body`, charge its entries to `quota`, and return it in the OTLP JSON encoding."""
    from google.protobuf import json_format, message
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    try:
        if is_json:
            document = _convert_ids(parse_strict_json(body), _convert_hex_to_base64)
            traces = json_format.ParseDict(document, TracesData(), ignore_unknown_fields=True)
        else:
            traces = TracesData.FromString(body)
    except (message.DecodeError, json_format.ParseError, TypeError) as error:
        raise ValueError(f"The request body is not valid OTLP: {error}") from None
    scopes = [scope for resource in traces.resource_spans for scope in resource.scope_spans]
    entry_count = len(traces.resource_spans) + len(scopes) + sum(len(scope.spans) for scope in scopes)
    quota.consume_traffic(QUOTA_BYTES_PER_ENTRY * entry_count)
    document = json_format.MessageToDict(traces, use_integers_for_enums=True)
    return dict(_convert_ids(document, _convert_base64_to_hex))


def _mark_self_reported(traces: dict[str, Any]) -> None:
    """Mark each resource and span in `traces`, and remove attributes in the reserved `proctor.` namespace."""
    for resource in traces.get("resourceSpans", ()):
        spans = [span for scope in resource.get("scopeSpans", ()) for span in scope.get("spans", ())]
        for entry in (resource.setdefault("resource", {}), *spans):
            agent_attributes = [
                attribute
                for attribute in entry.get("attributes", ())
                if "key" in attribute and not attribute["key"].startswith("proctor.")
            ]
            entry["attributes"] = encode_attributes({SELF_REPORTED_ATTRIBUTE: True}) + agent_attributes


def _convert_ids(value: Any, convert_id: Callable[[str], str]) -> Any:
    """Apply `convert_id` to each ID in `value`: OTLP JSON uses hexadecimal, and protobuf JSON uses base64."""
    if isinstance(value, list):
        return [_convert_ids(item, convert_id) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: convert_id(item) if key in _ID_FIELDS else _convert_ids(item, convert_id)
        for key, item in value.items()
    }


def _convert_hex_to_base64(hex_id: str) -> str:
    return b64encode(bytes.fromhex(hex_id)).decode()


def _convert_base64_to_hex(base64_id: str) -> str:
    return b64decode(base64_id).hex()
