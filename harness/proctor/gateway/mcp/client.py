"""Clients for a task's MCP servers, one for each transport."""

import asyncio
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aiohttp
from yarl import URL

from proctor.gateway.mcp.protocol import (
    HANDSHAKE_VERSIONS,
    IMPLEMENTATION_INFO,
    METHOD_NOT_FOUND,
    STATELESS_REQUEST_META,
    JsonObject,
    build_routing_headers,
)
from proctor.gateway.quotas import LimitExceededError
from proctor.gateway.strict_json import parse_strict_json
from proctor.guest import assemble
from proctor.models.json_values import as_dict, as_dict_list
from proctor.sandbox.base import Sandbox
from proctor.tasks.model import TaskServer
from proctor.utils.sse import SSE_CONTENT_TYPE, get_event_field, iter_events

MAX_PAGE_COUNT = 1000
MAX_MESSAGE_BYTES = 32 * 1024 * 1024
SERVER_ERRORS = (OSError, aiohttp.ClientError, ValueError)
"""The exceptions that a client raises if its server is unreachable or violates the protocol."""

# Connects stdin and stdout to the port in argv[1], and then executes the command in argv[2:].
_STDIO_REDIRECT_SCRIPT = (
    "import os, sys, _socket; s = _socket.socket(); s.connect(('127.0.0.1', int(sys.argv[1])));"
    "os.dup2(s.fileno(), 0); os.dup2(s.fileno(), 1); os.execvp(sys.argv[2], sys.argv[2:])"
)
_UNLIMITED_TIMEOUT_SEC = 1e9


class RequestRefusedError(ValueError):
    """The server responded with an error instead of a result."""


def parse_endpoint_event(event: bytes, base_url: URL) -> URL | None:
    """Return the URL for requests that an `endpoint` event of the SSE transport names, or None for others."""
    if get_event_field(event, b"event") != b"endpoint":
        return None
    return base_url.join(URL(get_event_field(event, b"data").decode()))


class McpClient(ABC):
    """Matches responses to requests. Each transport subclass passes its input to `_receive_message`."""

    def __init__(self, server: TaskServer) -> None:
        self.server = server
        self.instructions = ""
        self.capabilities: JsonObject = {}
        self._is_stateless = False
        self._input_schemas: dict[str, Any] = {}
        self._headers = dict(server.headers)
        self._request_ids = itertools.count(1)
        self._pending_requests: dict[int, asyncio.Future[JsonObject]] = {}
        self._reader_task: asyncio.Task[None] | None = None
        self._background_tasks: set[asyncio.Future[Any]] = set()

    @abstractmethod
    async def _connect_transport(self) -> None: ...

    @abstractmethod
    async def _send_message(self, message: JsonObject) -> None: ...

    async def open_session(self) -> list[JsonObject]:
        """Connect, negotiate the protocol revision, and return the server's tool definitions."""
        await self._connect_transport()
        try:
            description = await self._perform_handshake()
        except RequestRefusedError as handshake_error:  # The stateless revision has no handshake.
            self._is_stateless = True
            try:
                description = await self._request_result("server/discover")
            except RequestRefusedError:
                raise handshake_error from None
        self.instructions = str(description.get("instructions") or "")
        self.capabilities = as_dict(description.get("capabilities"))
        if "tools" not in self.capabilities:
            return []
        tools = [tool for tool in await self.list_items("tools/list", "tools") if "name" in tool]
        self._input_schemas = {str(tool["name"]): tool.get("inputSchema") for tool in tools}
        return tools

    async def list_items(self, method: str, field_name: str) -> list[JsonObject]:
        """Call the paginated `method`, and return the items in `field_name` of all its pages."""
        items: list[JsonObject] = []
        params: JsonObject = {}
        for _ in range(MAX_PAGE_COUNT):
            page = await self._request_result(method, **params)
            items += as_dict_list(page.get(field_name))
            if not page.get("nextCursor"):
                return items
            params["cursor"] = page["nextCursor"]
        raise ValueError(f"the result of {method} exceeds the limit of {MAX_PAGE_COUNT:,} pages")

    async def send_request(self, method: str, /, **params: Any) -> JsonObject:
        """Call `method` with `params`, and return the JSON-RPC response, with its `result` or `error`."""
        if self._is_stateless:
            params["_meta"] = STATELESS_REQUEST_META
        request_id = next(self._request_ids)
        response: asyncio.Future[JsonObject] = asyncio.get_running_loop().create_future()
        self._pending_requests[request_id] = response
        try:
            await self._send_message({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})
            if self._reader_task:
                await _wait_for_first(response, self._reader_task)
            if not response.done():
                raise ConnectionError(f"the connection closed without a response to {method}")
            return response.result()
        finally:
            del self._pending_requests[request_id]

    async def close(self) -> None:
        tasks = list(self._background_tasks)
        if self._reader_task:
            tasks.append(self._reader_task)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _perform_handshake(self) -> JsonObject:
        result = await self._request_result(
            "initialize",
            protocolVersion=HANDSHAKE_VERSIONS[-1],
            capabilities={},
            clientInfo=IMPLEMENTATION_INFO,
        )
        self._headers["MCP-Protocol-Version"] = str(result.get("protocolVersion"))
        await self._send_message({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return result

    async def _request_result(self, method: str, **params: Any) -> JsonObject:
        """Call `method` and return its result. Raises RequestRefusedError if the response has none."""
        response = await self.send_request(method, **params)
        result = response.get("result")
        if not isinstance(result, dict):
            raise RequestRefusedError(f"the response to {method} has no result: {json.dumps(response)[:300]}")
        return result

    def _receive_message(self, data: bytes) -> None:
        """Resolve the pending request that `data` responds to, or respond to the server's request in it."""
        try:
            message = parse_strict_json(data)
        except LimitExceededError as error:
            raise ValueError(error) from None
        except ValueError:
            return  # A keep-alive, or a log line that the server printed.
        if not isinstance(message, dict) or not isinstance(message.get("id"), int | str):
            return
        if "method" in message:
            self._respond_to_server(message)
            return
        response = self._pending_requests.get(message["id"])
        if response and not response.done():
            response.set_result(message)

    def _respond_to_server(self, request: JsonObject) -> None:
        response = {"jsonrpc": "2.0", "id": request["id"]}
        if request["method"] == "ping":
            response["result"] = {}
        else:
            response["error"] = {"code": METHOD_NOT_FOUND, "message": "This client only calls tools."}
        self._background_tasks.add(asyncio.ensure_future(self._send_message(response)))


class StreamableHttpClient(McpClient):
    """Posts each message, and reads its response from the HTTP response."""

    def __init__(self, server: TaskServer, http_session: aiohttp.ClientSession) -> None:
        super().__init__(server)
        self._http_session = http_session
        self._url = URL(server.url)

    async def _connect_transport(self) -> None:
        """Do nothing: each message has its own connection."""

    async def _send_message(self, message: JsonObject) -> None:
        headers = self._headers | {
            "Content-Type": "application/json",
            "Accept": f"application/json, {SSE_CONTENT_TYPE}",
        }
        if self._is_stateless and "params" in message:
            params = message["params"]
            input_schema = (
                self._input_schemas.get(str(params.get("name")))
                if message["method"] == "tools/call"
                else None
            )
            headers |= build_routing_headers(message["method"], params, input_schema)
        async with self._http_session.post(self._url, data=json.dumps(message), headers=headers) as response:
            if session_id := response.headers.get("Mcp-Session-Id"):
                self._headers["Mcp-Session-Id"] = session_id
            pending = self._pending_requests.get(message.get("id", 0)) if "method" in message else None
            if response.content_type == SSE_CONTENT_TYPE:
                async for event in iter_events(response.content.iter_any(), MAX_MESSAGE_BYTES):
                    self._receive_message(get_event_field(event, b"data"))
                    if not pending or pending.done():
                        break
            else:
                body = bytearray()
                while len(body) <= MAX_MESSAGE_BYTES and (chunk := await response.content.readany()):
                    body += chunk
                self._receive_message(bytes(body))
            if not response.ok and not (pending and pending.done()):
                raise RequestRefusedError(f"the server returned HTTP {response.status} {response.reason}")


class SseClient(StreamableHttpClient):
    """Posts each message, and reads all responses from one long-lived event stream."""

    async def _connect_transport(self) -> None:
        endpoint_received: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reader_task = asyncio.create_task(self._read_events(endpoint_received))
        await _wait_for_first(endpoint_received, self._reader_task)
        if not endpoint_received.done():
            self._reader_task.result()
            raise ConnectionError('the server sent no endpoint event; try transport "streamable-http"')

    async def _read_events(self, endpoint_received: asyncio.Future[None]) -> None:
        headers = self._headers | {"Accept": SSE_CONTENT_TYPE}
        async with self._http_session.get(self._url, headers=headers) as response:
            async for event in iter_events(response.content.iter_any(), MAX_MESSAGE_BYTES):
                if not endpoint_received.done() and (endpoint := parse_endpoint_event(event, response.url)):
                    self._url = endpoint
                    endpoint_received.set_result(None)
                else:
                    self._receive_message(get_event_field(event, b"data"))


class StdioClient(McpClient):
    """Runs the server in `sandbox` as `user`, with a connection to the host as its stdin and stdout."""

    def __init__(self, server: TaskServer, sandbox: Sandbox, user: str, env: Mapping[str, str]) -> None:
        super().__init__(server)
        self.server_log = bytearray()
        self._sandbox = sandbox
        self._user = user
        self._env = {**env, **server.env}

    async def _connect_transport(self) -> None:
        reader = asyncio.StreamReader(MAX_MESSAGE_BYTES)
        connected: asyncio.Future[asyncio.StreamWriter] = asyncio.get_running_loop().create_future()
        # Only the first connection is the server's. Data from any later one is discarded.
        protocols = iter(
            [asyncio.StreamReaderProtocol(reader, lambda _, writer: connected.set_result(writer))]
        )
        port = await self._sandbox.connection.open_listener(lambda: next(protocols, asyncio.Protocol()))
        argv = [
            *assemble.PYTHON_COMMAND,
            "-ISB",
            "-c",
            _STDIO_REDIRECT_SCRIPT,
            str(port),
            *self.server.command,
        ]
        server_process = asyncio.ensure_future(
            self._sandbox.run_command(
                argv,
                timeout=_UNLIMITED_TIMEOUT_SEC,
                stdout=self.server_log.extend,
                user=self._user,
                env=self._env,
                cwd=self.server.workdir,
            )
        )
        self._background_tasks.add(server_process)
        await _wait_for_first(connected, server_process)
        if not connected.done():
            raise ConnectionError(f"the command {self.server.command!r} exited before it connected")
        self._writer = connected.result()
        self._reader_task = asyncio.create_task(self._read_lines(reader, server_process))

    async def _read_lines(self, reader: asyncio.StreamReader, server_process: asyncio.Future[Any]) -> None:
        with suppress(ValueError):
            async for line in reader:
                self._receive_message(line)
        await asyncio.wait([server_process], timeout=1)  # Collects the end of `server_log`.

    async def _send_message(self, message: JsonObject) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")


async def _wait_for_first(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
