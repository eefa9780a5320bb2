"""Transparent stdio and HTTP proxies between an MCP client and a real server, which record the tool calls."""

import asyncio
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial

import aiohttp
from aiohttp import web
from yarl import URL

from proctor.authoring.local_io import (
    MAX_MESSAGE_BYTES,
    READ_CHUNK_BYTES,
    iter_lines,
    read_stdin,
    write_output,
)
from proctor.authoring.mcp_recording import McpRecording
from proctor.errors import UsageError
from proctor.gateway.http import build_error_response
from proctor.gateway.loopback import listen_on_loopback
from proctor.gateway.mcp.relay import build_relayed_response, relay_event_stream
from proctor.report.terminal import print_warning
from proctor.utils.http_client import create_client_session
from proctor.utils.http_headers import HOP_BY_HOP_HEADERS, remove_headers
from proctor.utils.sse import get_event_field, is_event_stream

SERVER_EXIT_TIMEOUT_SEC = 5
CONNECT_TIMEOUT_SEC = 30

_EXCLUDED_REQUEST_HEADERS = HOP_BY_HOP_HEADERS | {"host", "accept-encoding"}
_EXCLUDED_RESPONSE_HEADERS = _EXCLUDED_REQUEST_HEADERS | {"content-encoding"}  # The client decompresses it.


async def record_over_stdio(recording: McpRecording, command: Sequence[str]) -> int:
    """Start the server `command`, relay stdin and stdout to it, and return its exit code."""
    pipe = asyncio.subprocess.PIPE
    try:
        server = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    except OSError as error:
        raise UsageError(
            f"cannot run {command[0]!r} ({error.strerror}); give the server's command after --"
        ) from None
    relay_tasks = [
        asyncio.create_task(_relay_stdin(server, recording)),
        asyncio.create_task(_relay_stdout(server, recording)),
    ]
    try:
        finished_tasks, _ = await asyncio.wait(relay_tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in finished_tasks:
            task.result()
        return server.returncode or 0
    finally:
        for task in relay_tasks:
            task.cancel()
        try:
            recording.close()
        finally:
            await _stop_process(server)


async def _relay_stdin(server: asyncio.subprocess.Process, recording: McpRecording) -> None:
    """Forward stdin to `server` until EOF, then allow it SERVER_EXIT_TIMEOUT_SEC to exit."""
    assert server.stdin
    with suppress(ConnectionError):
        async for line in iter_lines(read_stdin):
            recording.record_client_message(line)
            server.stdin.write(line + b"\n")
            await server.stdin.drain()
    server.stdin.close()
    await asyncio.sleep(SERVER_EXIT_TIMEOUT_SEC)


async def _relay_stdout(server: asyncio.subprocess.Process, recording: McpRecording) -> None:
    """Forward the output of `server` to stdout until it exits."""
    assert server.stdout
    async for line in iter_lines(partial(server.stdout.read, READ_CHUNK_BYTES)):
        recording.record_server_message(line)
        write_output(line + b"\n")
    await server.wait()


async def _stop_process(process: asyncio.subprocess.Process) -> None:
    for send_signal in process.terminate, process.kill:
        with suppress(ProcessLookupError, TimeoutError):
            send_signal()
            await asyncio.wait_for(process.wait(), SERVER_EXIT_TIMEOUT_SEC)


async def record_over_http(recording: McpRecording, url: str, port: int) -> None:
    """Proxy streamable HTTP from `port` to the server at `url`, until cancelled."""
    if not _is_http_url(url):
        # The value is not quoted, because it may contain credentials.
        raise UsageError("--url must be the server's full HTTP(S) URL, such as http://127.0.0.1:8000/mcp")
    async with (
        create_client_session(url, aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_SEC)) as client,
        listen_on_loopback(partial(_forward_request, client, url, recording), port) as proxy_url,
    ):
        try:
            print_warning("Recording. Configure the agent with this URL, and press Ctrl-C to stop.")
            print(f"MCP: {proxy_url}/mcp", flush=True)
            await asyncio.Event().wait()
        finally:
            recording.close()


def _is_http_url(url: str) -> bool:
    try:
        return URL(url).scheme in ("http", "https") and bool(URL(url).host) and url.isprintable()
    except ValueError:
        return False


async def _forward_request(
    client: aiohttp.ClientSession, url: str, recording: McpRecording, request: web.BaseRequest
) -> web.StreamResponse:
    """Send `request` to `url` with the MCP client's own headers, and stream the response back."""
    if request.path.rstrip("/") != "/mcp":
        return build_error_response("NotFound", f"No route for {request.path}. The only route is /mcp.", 404)
    body = await request.clone(client_max_size=MAX_MESSAGE_BYTES).read()
    client_key = request.headers.get("Mcp-Session-Id") or object()
    recording.record_client_message(body, client_key)
    headers = remove_headers(request.headers.items(), _EXCLUDED_REQUEST_HEADERS)
    response = web.StreamResponse()
    try:
        async with client.request(request.method, url, headers=headers, data=body or None) as upstream:
            response = build_relayed_response(
                upstream.status, upstream.headers.items(), _EXCLUDED_RESPONSE_HEADERS
            )
            await response.prepare(request)
            await _relay_response_body(upstream, response, recording, client_key)
    except (aiohttp.ClientError, ConnectionError, ValueError) as error:
        if not response.prepared:
            # Other exceptions quote the URL, which may contain credentials.
            reason = error.strerror if isinstance(error, OSError) else None
            message = f"cannot reach the server at --url: {reason or type(error).__name__}"
            print_warning(message)
            return build_error_response("BadGateway", message, 502)
    return response


async def _relay_response_body(
    upstream: aiohttp.ClientResponse,
    response: web.StreamResponse,
    recording: McpRecording,
    client_key: Hashable,
) -> None:
    if not is_event_stream(upstream.headers.get("content-type", "")):
        body = await upstream.read()
        recording.record_server_message(body, client_key)
        await response.write(body)
        return

    def record_event(event: bytes) -> None:
        recording.record_server_message(get_event_field(event, b"data"), client_key)

    await relay_event_stream(upstream.content.iter_any(), response, record_event, MAX_MESSAGE_BYTES)
