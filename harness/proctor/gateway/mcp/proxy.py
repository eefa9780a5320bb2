"""A proxy at the address of a task's MCP server. Tool calls go to the gateway, and the rest to the server."""

import json
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from proctor.gateway.http import ActiveRequests, build_error_response, build_json_response, read_request_body
from proctor.gateway.mcp.client import MAX_MESSAGE_BYTES, SERVER_ERRORS, parse_endpoint_event
from proctor.gateway.mcp.relay import build_relayed_response, relay_event_stream
from proctor.gateway.mcp.server import UNPARSED_TOOL_NAME, handle_message, parse_payload
from proctor.gateway.quotas import LimitExceededError
from proctor.gateway.session import GatewaySession
from proctor.utils.http_headers import HOP_BY_HOP_HEADERS, remove_headers
from proctor.utils.sse import SSE_CONTENT_TYPE, format_message_event

# The request body is already decompressed, and the response must be readable.
_EXCLUDED_REQUEST_HEADERS = HOP_BY_HOP_HEADERS | {"content-encoding", "accept-encoding"}
# The start of an array or object in any Unicode encoding, with or without a byte order mark.
_JSON_PREFIX = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*[\[{]")


class McpProxy:
    """Intercepts the tool calls to `port` of one sidecar, which `http_session` connects to."""

    def __init__(self, session: GatewaySession, http_session: aiohttp.ClientSession, port: int) -> None:
        self.server = web.Server(
            self._handle_request, access_log=None, logger=logging.Logger("mcp_proxy", logging.CRITICAL)
        )
        self.output_schemas: dict[str, Any] = {}
        """As the sidecar lists them, by the tool's name at the gateway."""
        self._session = session
        self._http_session = http_session
        self._port = port
        self._gateway_names_by_path: dict[str, dict[str, str]] = {}
        self._stream_writers: dict[str, Callable[[bytes], Awaitable[None]]] = {}
        """For the SSE transport: the writer of each open stream, by the endpoint that its client posts to."""
        self._active_requests = ActiveRequests()

    def register_server(self, path: str, gateway_names: dict[str, str]) -> None:
        """Register the server at `path`. `gateway_names` maps its tool names to those at the gateway."""
        self._gateway_names_by_path[path.rstrip("/")] = gateway_names

    async def close(self) -> None:
        """Cancel the requests in progress, once those that have arrived are recorded."""
        await self._active_requests.close()
        for connection in self.server.connections:
            connection.force_close()

    def _get_gateway_names(self, request: web.BaseRequest) -> dict[str, str]:
        return self._gateway_names_by_path.get(request.path.rstrip("/"), {})

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._active_requests.run_handler(request, self._route_request(request))
        except SERVER_ERRORS as error:
            return build_error_response("BadGateway", f"The MCP server did not respond: {error}", 502)

    async def _route_request(self, request: web.BaseRequest) -> web.StreamResponse:
        """Execute the tool calls in `request`, or forward it if it has none.

        No tool call may reach the server unrecorded, so input that the server might parse differently from
        this proxy is rejected or serialized again.
        """
        try:
            body = await read_request_body(request, self._session.quota)
            if (request.charset or "utf-8").lower() not in ("utf-8", "utf8"):
                raise ValueError(f"the charset is {request.charset!r}, and only UTF-8 is accepted")
            if not _JSON_PREFIX.match(body):
                return await self._forward_request(request, body)
            payload = parse_payload(body)
        except LimitExceededError as error:
            self._session.reject_call(UNPARSED_TOOL_NAME, str(error), "mcp")
            return build_error_response("LimitExceeded", str(error), 413)
        except ValueError as error:
            return build_error_response("BadRequest", f"The request is not JSON: {error}", 400)
        is_batch = isinstance(payload, list)
        messages = [message for message in (payload if is_batch else [payload]) if isinstance(message, dict)]
        methods = [value for message in messages for key, value in message.items() if key.lower() == "method"]
        if "tools/call" in methods:
            return await self._execute_messages(request, messages, is_batch=is_batch)
        return await self._forward_request(request, json.dumps(payload).encode() if methods else body)

    async def _execute_messages(
        self, request: web.BaseRequest, messages: list[dict[str, Any]], *, is_batch: bool
    ) -> web.StreamResponse:
        """Execute `messages` at the gateway, and respond over the transport that the client uses."""
        gateway_names = self._get_gateway_names(request)
        responses = []
        for message in messages:
            params = message.get("params")
            if isinstance(params, dict) and isinstance(params.get("name"), str):
                params["name"] = gateway_names.get(params["name"], params["name"])
            if response := await handle_message(message, self._session, self.output_schemas):
                responses.append(response)
        if write_to_stream := self._stream_writers.get(request.rel_url.path_qs):
            for response in responses:
                await write_to_stream(format_message_event(json.dumps(response).encode()))
        elif responses:
            return build_json_response(responses if is_batch else responses[0])
        return web.Response(status=202)

    async def _forward_request(self, request: web.BaseRequest, body: bytes) -> web.StreamResponse:
        """Send `request` to the server with `body`, and stream the server's response back."""
        headers = remove_headers(request.headers.items(), _EXCLUDED_REQUEST_HEADERS)
        url = URL(f"http://server:{self._port}{request.rel_url.raw_path_qs}", encoded=True)

        def register_endpoint(event: bytes) -> None:
            if endpoint := parse_endpoint_event(event, url):
                self._stream_writers[endpoint.path_qs] = response.write
                self.register_server(endpoint.path, self._get_gateway_names(request))

        async with self._http_session.request(
            request.method, url, headers=headers, data=body or None, allow_redirects=False
        ) as upstream:
            response = build_relayed_response(upstream.status, upstream.headers.items())
            await response.prepare(request)
            chunks = upstream.content.iter_any()
            if upstream.content_type == SSE_CONTENT_TYPE:
                await relay_event_stream(chunks, response, register_endpoint, MAX_MESSAGE_BYTES)
            else:
                async for chunk in chunks:
                    await response.write(chunk)
        return response
