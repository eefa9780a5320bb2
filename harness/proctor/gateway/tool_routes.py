"""Tool calls over plain HTTP: `/tools` selects a tool by name, and `/api` by the tool's REST route."""

from aiohttp.web import BaseRequest, Response

from proctor.gateway.http import build_json_response, build_tool_error_response, read_request_body
from proctor.gateway.quotas import LimitExceededError
from proctor.gateway.request_decoder import DecodedRequest, decode_request
from proctor.gateway.session import GatewaySession
from proctor_mocks.arguments import build_arguments
from proctor_mocks.engine import CallOutcome
from proctor_mocks.http_messages import HttpRequest
from proctor_mocks.routing import resolve_route


async def handle_tool_request(request: BaseRequest, session: GatewaySession) -> Response:
    """List the tools at `/tools`, or call the tool at `/tools/NAME`."""
    tool_name = request.path.removeprefix("/tools").strip("/")
    if not tool_name:
        return build_json_response({"tools": session.list_tools()})
    via = request.headers.get("Proctor-Via", "")
    if via not in ("python", "shell"):
        via = "http"
    try:
        # Every HTTP method counts as a call, so that no attempt at a forbidden tool goes unrecorded.
        fields, body = await _read_request(request, session)
        arguments = {} if body is None else body
        if fields and isinstance(arguments, dict):
            schema = next(
                (tool["parameters"] for tool in session.list_tools() if tool["name"] == tool_name), None
            )
            arguments = build_arguments(schema, {}, fields, body)
        outcome = await session.call_tool(tool_name, arguments, via)
    except LimitExceededError as error:
        outcome = session.reject_call(tool_name, str(error), via)
    if outcome.error:
        return build_tool_error_response(outcome)
    return build_json_response({"result": outcome.result})


async def handle_rest_request(request: BaseRequest, session: GatewaySession) -> Response:
    """Call the tool whose REST route matches `request`. Without a match, the tool name is `METHOD PATH`.

    A request over TLS is for a mocked host. Any other is for `/api`, which serves the routes of all hosts.
    """
    headers = _collect_headers(request)
    path, host = request.rel_url.raw_path, None
    if request.secure:
        host = headers.get("host", "").lower().partition(":")[0].removesuffix(".")
        base_url = f"https://{host}"
    else:
        path = path.removeprefix("/api")
        base_url = f"http://{headers.get('host', '')}/api"
    tool_name = f"{request.method} {path}"
    try:
        fields, body = await _read_request(request, session)
        if matched_route := resolve_route(
            session.mock_engine.tools, request.method, path, fields, body, host
        ):
            tool_name, arguments = matched_route
        else:
            arguments = build_arguments(None, {}, fields, body)
        outcome = await session.call_tool(tool_name, arguments, "rest", HttpRequest(headers, base_url))
    except LimitExceededError as error:
        outcome = session.reject_call(tool_name, str(error), "rest")
    return _build_rest_response(outcome)


def _collect_headers(request: BaseRequest) -> dict[str, str]:
    """Return the headers of `request` by lower-case name. Repeated headers are joined with commas."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in request.raw_headers:
        name, value = raw_name.decode(errors="replace").lower(), raw_value.decode(errors="replace").strip()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def _build_rest_response(outcome: CallOutcome) -> Response:
    if outcome.error and outcome.error.body is None:
        return build_tool_error_response(outcome)
    if outcome.body is not None:
        response = Response(body=outcome.body, status=outcome.status, headers=outcome.headers)
        response.headers.setdefault("Content-Type", outcome.result["content_type"])
        return response
    value = outcome.error.body if outcome.error else outcome.result
    response = build_json_response(value, outcome.status, outcome.headers)
    if isinstance(value, str) and "json" not in response.content_type:
        response.body = value.encode(errors="replace")
    return response


async def _read_request(request: BaseRequest, session: GatewaySession) -> DecodedRequest:
    body = await read_request_body(request, session.quota)
    return decode_request(request.rel_url.raw_query_string, request.headers.get("Content-Type", ""), body)
