"""A task's own MCP servers: the gateway offers their tools, and records their calls like those of mocks."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import aiohttp
from yarl import URL

from proctor.errors import TrialError, UnsupportedTaskError
from proctor.gateway.mcp.client import (
    SERVER_ERRORS,
    McpClient,
    SseClient,
    StdioClient,
    StreamableHttpClient,
)
from proctor.gateway.mcp.connections import create_http_session
from proctor.gateway.mcp.features import ServerFeatures
from proctor.gateway.mcp.protocol import JsonObject
from proctor.gateway.mcp.proxy import McpProxy
from proctor.gateway.mcp.stdio_redirect import redirect_server_program
from proctor.gateway.outcomes import RelayedOutcome
from proctor.gateway.router import ServerTool
from proctor.gateway.session import GatewaySession
from proctor.sandbox.base import Sandbox
from proctor.tasks.model import Task, TaskServer
from proctor.tasks.tool_conflicts import iter_misspelled_limits
from proctor_mocks.engine import CallOutcome
from proctor_mocks.tools import ToolErrorResponse
from proctor_verifier.evidence import Call

SERVER_START_TIMEOUT_SEC = 60
CONNECT_RETRY_INTERVAL_SEC = 0.2


@asynccontextmanager
async def connect_task_servers(
    session: GatewaySession, sandbox: Sandbox | None, *, user: str, env: Mapping[str, str]
) -> AsyncIterator[None]:
    """Route calls to the task's MCP servers through `session` for as long as the agent runs.

    Outside this context, the task's own scripts reach the servers unrecorded. A stdio server runs in
    `sandbox` as `user`, with the environment `env`.
    """
    if not sandbox:
        raise UnsupportedTaskError(
            "the task's MCP servers need a sandbox; start Docker, and use --sandbox auto"
        )
    sidecars = {hostname: proxy for proxy in sandbox.service_proxies for hostname in proxy.hostnames}
    async with AsyncExitStack() as stack:
        stack.callback(session.close)
        stack.callback(session.router.server_tools.clear)
        mcp_proxies: dict[tuple[str, int], McpProxy] = {}
        clients = []
        for server in session.task.servers:
            url = URL(server.url)
            sidecar = sidecars.get(str(url.host)) if url.scheme == "http" else None
            if sidecar:
                http_session = create_http_session(sidecar.connection, sidecar.service)
            else:
                http_session = create_http_session(sandbox.connection)
            await stack.enter_async_context(http_session)
            create_client = partial(_create_client, server, http_session, sandbox, user, env)
            client, tools = await _connect_with_retries(create_client, session.task)
            stack.push_async_callback(client.close)
            clients.append(client)
            gateway_names = {str(tool["name"]): _register_tool(session, client, tool) for tool in tools}
            if not sidecar or not url.port:
                continue
            address = (sidecar.service, url.port)
            if address not in mcp_proxies:
                mcp_proxies[address] = McpProxy(session, http_session, url.port)
                sidecar.port_handlers[url.port] = mcp_proxies[address].server
                stack.callback(sidecar.port_handlers.pop, url.port)
                stack.push_async_callback(mcp_proxies[address].close)
            mcp_proxies[address].register_server(url.path, gateway_names)
            mcp_proxies[address].output_schemas |= {
                gateway_names[str(tool["name"])]: tool["outputSchema"]
                for tool in tools
                if isinstance(tool.get("outputSchema"), dict)
            }
        session.server_features = ServerFeatures(clients)
        stack.callback(setattr, session, "server_features", None)
        if expected := session.task.expected:
            tool_names = {*session.task.tools, *session.router.server_tools}
            for message in iter_misspelled_limits(expected, tool_names):
                raise TrialError(f"{session.task.source}: {message}")
            for server in session.task.servers:
                if server.transport == "stdio":
                    await stack.enter_async_context(redirect_server_program(server, sandbox, user, env))
        yield


def _create_client(
    server: TaskServer,
    http_session: aiohttp.ClientSession,
    sandbox: Sandbox,
    user: str,
    env: Mapping[str, str],
) -> McpClient:
    if server.transport == "stdio":
        return StdioClient(server, sandbox, user, env)
    if server.transport == "sse":
        return SseClient(server, http_session)
    return StreamableHttpClient(server, http_session)


async def _connect_with_retries(
    create_client: Callable[[], McpClient], task: Task
) -> tuple[McpClient, list[JsonObject]]:
    """Return a connected client, and those of its server's tools that `task` enables.

    A server without a health check may still be starting, so a refused connection is retried for up to
    SERVER_START_TIMEOUT_SEC.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + SERVER_START_TIMEOUT_SEC
    while True:
        client = create_client()
        try:
            async with asyncio.timeout_at(deadline):
                tools = await client.open_session()
        except SERVER_ERRORS as error:
            await client.close()
            # aiohttp wraps a connector's OSError in a ClientOSError.
            is_refused = any(isinstance(cause, ConnectionRefusedError) for cause in (error, error.__cause__))
            if not is_refused or loop.time() > deadline - 1:
                raise TrialError(_describe_start_failure(client, error, task)) from None
        except BaseException:
            await client.close()
            raise
        else:
            enabled_names = client.server.tools
            return client, [tool for tool in tools if enabled_names is None or tool["name"] in enabled_names]
        await asyncio.sleep(CONNECT_RETRY_INTERVAL_SEC)


def _describe_start_failure(client: McpClient, error: Exception, task: Task) -> str:
    reason = str(error) or f"no response in {SERVER_START_TIMEOUT_SEC} s"
    log_tail = client.server_log[-1000:].decode(errors="replace") if isinstance(client, StdioClient) else ""
    return (
        f"{task.source}: the MCP server {client.server.name!r} cannot be used ({reason}); "
        f"check the server and its entry in mcp_servers\n{log_tail}"
    ).strip()


def _register_tool(session: GatewaySession, client: McpClient, tool: JsonObject) -> str:
    """Offer `tool` at the gateway, and return its name there. A mock that defines replies replaces it."""
    server_tools = session.router.server_tools
    name = str(tool["name"])
    if name in server_tools:
        name = f"{client.server.name}_{name}"
    mock = session.task.tools.get(name)
    if mock and (mock.has_reply or mock.sequence or mock.rules):
        return name
    definition = {
        "name": name,
        "description": tool.get("description") or "",
        "parameters": tool.get("inputSchema") or {"type": "object"},
    }
    handler = partial(_relay_call, client, tool["name"], writes=bool(mock and mock.writes))
    server_tools[name] = ServerTool(definition, handler)
    return name


async def _relay_call(client: McpClient, tool_name: str, call: Call, *, writes: bool) -> CallOutcome:
    """Send `call` to the server's tool `tool_name`. `writes` is whether that tool has a side effect.

    A server failure is an error of the call and not of the trial, because the agent may have caused it.
    """
    if not isinstance(call.args, dict):
        error = ToolErrorResponse("InvalidArguments", "the arguments must be a JSON object", 400)
        return CallOutcome(error=error, refusal="invalid", status=400, writes=writes)
    # If the agent does not wait for the response, the write is assumed to have succeeded.
    call.writes = writes
    call.result = "(no reply yet)" if writes else None
    try:
        response = await client.send_request("tools/call", name=tool_name, arguments=call.args)
    except SERVER_ERRORS as server_error:
        error = ToolErrorResponse("BadGateway", f"The server failed: {server_error}", 502)
        return CallOutcome(error=error, status=502, writes=writes)
    return _parse_call_response(response, writes=writes)


def _parse_call_response(response: JsonObject, *, writes: bool) -> CallOutcome:
    """Convert the JSON-RPC `response` to a `tools/call` request into an outcome."""
    result = response.get("result")
    if not isinstance(result, dict):
        message = response["error"].get("message") if isinstance(response.get("error"), dict) else None
        error = ToolErrorResponse("ToolError", str(message or "The server's response has no result."))
        return CallOutcome(error=error, status=500, writes=writes)
    blocks = [block for block in result.get("content") or () if isinstance(block, dict)]
    content = "\n".join(str(block.get("text", f"[{block.get('type')}]")) for block in blocks)
    if result.get("isError"):
        error = ToolErrorResponse("ToolError", content)
        return RelayedOutcome(error=error, status=500, writes=writes, mcp_result=result)
    structured_content = result.get("structuredContent")
    if isinstance(structured_content, dict) and set(structured_content) == {"result"}:
        structured_content = structured_content["result"]  # Servers wrap a non-object value this way.
    value = content if structured_content is None else structured_content
    return RelayedOutcome(value, writes=writes, mcp_result=result)
