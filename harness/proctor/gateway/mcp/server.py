"""Serves tools over MCP's streamable HTTP transport, without sessions and with JSON responses only.

The official server takes a second to import, and drops a malformed call before it can be recorded.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp.web import BaseRequest, Response

from proctor.errors import TrialError
from proctor.gateway.http import build_json_response, read_request_body
from proctor.gateway.mcp.protocol import (
    HANDSHAKE_VERSIONS,
    IMPLEMENTATION_INFO,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    PARSE_ERROR,
    STATELESS_VERSION,
    VERSION_META_KEY,
)
from proctor.gateway.mcp.structured_content import build_structured_content
from proctor.gateway.outcomes import RelayedOutcome, format_outcome
from proctor.gateway.quotas import LimitExceededError
from proctor.gateway.session import GatewaySession
from proctor.gateway.strict_json import parse_strict_json
from proctor_mocks.engine import CallOutcome

NO_CACHE_FIELDS = {"ttlMs": 0, "cacheScope": "private"}
MAX_BATCH_SIZE = 1000
UNPARSED_TOOL_NAME = "(unread)"
"""The tool name recorded for a request that exceeded a limit before it was parsed."""


async def handle_http_request(request: BaseRequest, session: GatewaySession) -> Response:
    if request.method != "POST":
        return Response(status=405, headers={"Allow": "POST"})
    try:
        response, status = await handle_payload(await read_request_body(request, session.quota), session)
    except LimitExceededError as error:
        response, status = _reject_payload(error, session)
    return build_json_response(response, status) if response else Response(status=202)


def parse_payload(payload: bytes) -> Any:
    """Parse a message or a batch. Raise as `parse_strict_json` does, and also if the batch is too long."""
    parsed = parse_strict_json(payload)
    if isinstance(parsed, list) and len(parsed) > MAX_BATCH_SIZE:
        raise LimitExceededError(f"The batch has {len(parsed):,} messages; the limit is {MAX_BATCH_SIZE:,}.")
    return parsed


async def handle_payload(payload: bytes, session: GatewaySession) -> tuple[Any, int]:
    """Handle the message or batch in `payload`. Return the JSON-RPC response, if any, and its HTTP status."""
    try:
        parsed = parse_payload(payload)
    except LimitExceededError as error:
        return _reject_payload(error, session)
    except ValueError as error:
        return _build_rpc_error(None, PARSE_ERROR, f"The request is not JSON: {error}"), 400
    if isinstance(parsed, list):
        responses = await asyncio.gather(*(handle_message(message, session) for message in parsed))
        return [response for response in responses if response], 200
    return await handle_message(parsed, session), 200


async def handle_message(
    message: Any, session: GatewaySession, output_schemas: Mapping[str, Any] = {}
) -> dict[str, Any] | None:
    """Execute one JSON-RPC `message`. Return its response, or None if it is not a request.

    `output_schemas` has the schema that the client expects of a tool's result, by the tool's name.
    """
    if not isinstance(message, dict):
        return _build_rpc_error(None, INVALID_REQUEST, "A JSON-RPC message must be a JSON object.")
    params = message["params"] if isinstance(message.get("params"), dict) else {}
    result = await _execute_method(message.get("method"), params, session, output_schemas)
    if "id" not in message or "method" not in message:
        return None
    if result is None and session.server_features:
        response = await session.server_features.relay_request(str(message["method"]), params) or {}
        if "error" in response:
            return {"jsonrpc": "2.0", "id": message["id"], **response}
        if "result" in response:
            result = response["result"] | NO_CACHE_FIELDS
    if result is None:
        error_message = f"The method {message['method']!r:.200} is not supported."
        return _build_rpc_error(message["id"], METHOD_NOT_FOUND, error_message)
    if isinstance(params.get("_meta"), dict) and VERSION_META_KEY in params["_meta"]:
        result["resultType"] = "complete"
        result["_meta"] = {"io.modelcontextprotocol/serverInfo": IMPLEMENTATION_INFO}
    return {"jsonrpc": "2.0", "id": message["id"], "result": result}


async def _execute_method(
    method: Any, params: dict[str, Any], session: GatewaySession, output_schemas: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Return the result of `method`, or None if it is not supported."""
    match method:
        case "initialize":
            version = params.get("protocolVersion")
            if version not in HANDSHAKE_VERSIONS:
                version = HANDSHAKE_VERSIONS[-1]
            return {
                "protocolVersion": version,
                "serverInfo": IMPLEMENTATION_INFO,
                **_describe_features(session),
            }
        case "server/discover":
            versions = [STATELESS_VERSION, *HANDSHAKE_VERSIONS]
            return {"supportedVersions": versions, **_describe_features(session), **NO_CACHE_FIELDS}
        case "ping":
            return {}
        case "tools/list":
            tools = [
                {"name": tool["name"], "description": tool["description"], "inputSchema": tool["parameters"]}
                for tool in session.list_tools()
            ]
            return {"tools": tools, **NO_CACHE_FIELDS}
        case "tools/call":
            arguments = {} if params.get("arguments") is None else params["arguments"]
            name = str(params.get("name"))
            outcome = await session.call_tool(name, arguments, "mcp")
            result = _build_call_result(outcome)
            if name in output_schemas and not (outcome.error or isinstance(outcome, RelayedOutcome)):
                try:
                    result["structuredContent"] = build_structured_content(
                        outcome.result, output_schemas[name]
                    )
                except ValueError as error:
                    message = (
                        f"{session.task.source}: the response of the mock {name!r} does not match the "
                        f"outputSchema of the server's tool ({error}); correct the mock"
                    )
                    session.abort_agent(TrialError(message))
            return result
        case _:
            return None


def _describe_features(session: GatewaySession) -> dict[str, Any]:
    """Return the gateway's `capabilities` and `instructions`, which include those of the task's servers."""
    features = session.server_features
    capability_names = ["tools", *(features.capabilities if features else ())]
    description: dict[str, Any] = {"capabilities": {name: {} for name in capability_names}}
    if features and features.instructions:
        description["instructions"] = features.instructions
    return description


def _reject_payload(error: LimitExceededError, session: GatewaySession) -> tuple[Any, int]:
    session.reject_call(UNPARSED_TOOL_NAME, str(error), "mcp")
    return _build_rpc_error(None, INVALID_REQUEST, str(error)), 413


def _build_call_result(outcome: CallOutcome) -> dict[str, Any]:
    if isinstance(outcome, RelayedOutcome):
        return dict(outcome.mcp_result)
    result: dict[str, Any] = {
        "content": [{"type": "text", "text": format_outcome(outcome)}],
        "isError": bool(outcome.error),
    }
    if isinstance(outcome.result, dict):
        result["structuredContent"] = outcome.result
    return result


def _build_rpc_error(request_id: Any, code: int, message: str) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}
