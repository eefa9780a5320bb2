"""The official MCP SDK's client, calling the official SDK's server through the MCP proxy."""

import asyncio
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from mcp import Client, ClientSession, MCPError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from proctor.gateway.mcp.task_servers import connect_task_servers
from proctor.gateway.server import Gateway
from proctor.gateway.session import GatewaySession
from proctor.sandbox.connection import PortClosedError
from proctor.sandbox.service_proxy import ServiceProxy
from proctor.tasks.model import Task, TaskServer
from proctor.tracing import RunTracer
from proctor_mocks.engine import MockEngine
from proctor_mocks.tools import Tool


class LoopbackConnection:
    """A fake SupervisorConnection that connects to the loopback interface of this process."""

    async def open_connection(self, host, port, protocol):
        try:
            await asyncio.get_running_loop().create_connection(lambda: protocol, "127.0.0.1", port)
        except OSError:
            protocol.connection_lost(None)
            raise PortClosedError("Connection refused") from None


@contextmanager
def start_sdk_server(transport):
    """Run sdk_mcp_server.py with `transport`, and yield its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    command = [sys.executable, Path(__file__).parents[3] / "support/sdk_mcp_server.py", transport, str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield port
        finally:
            process.kill()


@pytest.fixture
def run_with_server(tmp_path):
    """`run_with_server(server, run_client, tools)` awaits `run_client(session, proxy_url, gateway_url)`."""

    async def listen(protocol_factory):
        listener = await asyncio.get_running_loop().create_server(protocol_factory, "127.0.0.1")
        return listener, f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"

    async def connect_and_run(task, run_client, trace):
        session = GatewaySession(task, MockEngine(task.tools, seed=""), trace, trace.root_span)
        service_proxy = ServiceProxy(LoopbackConnection(), "sums", ["localhost"])
        async with connect_task_servers(
            session, SimpleNamespace(service_proxies=[service_proxy]), user="", env={}
        ):
            (port_handler,) = service_proxy.port_handlers.values()
            proxy_listener, proxy_url = await listen(port_handler)
            gateway_listener, gateway_url = await listen(Gateway(session).server)
            await run_client(session, proxy_url, gateway_url)
            proxy_listener.close()
            gateway_listener.close()
        return session

    def run_with_server(server, run_client, tools=None):
        task = Task(
            id="t", suite="s", source=tmp_path, digest="", prompt="Add.", servers=[server], tools=tools or {}
        )
        with RunTracer().open_trial_trace(tmp_path / "trace.jsonl", "t", {}) as trace:
            return asyncio.run(connect_and_run(task, run_client, trace))

    return run_with_server


@pytest.mark.parametrize(
    ("transport", "path", "connect"),
    [("streamable-http", "mcp", streamable_http_client), ("sse", "sse", sse_client)],
)
def test_tool_calls_are_recorded_and_other_requests_are_forwarded(run_with_server, transport, path, connect):
    async def run_client(session, proxy_url, _):
        assert session.list_tools()[0]["description"] == "Add two numbers."
        async with (
            connect(f"{proxy_url}/{path}") as (read_stream, write_stream, *_),
            ClientSession(read_stream, write_stream) as client,
        ):
            await client.initialize()
            assert (await client.call_tool("add", {"a": 2, "b": 3})).structured_content == {"result": 5}
            assert (await client.call_tool("add", {"a": "two"})).is_error
            assert (await client.call_tool("screenshot")).content[0].mime_type == "image/png"
            assert (await client.read_resource("notes://rules")).contents[0].text == "carry the one"

    with start_sdk_server(transport) as port:
        server = TaskServer(name="sums", transport=transport, url=f"http://localhost:{port}/{path}")
        session = run_with_server(server, run_client)
    calls = [(call.tool, call.result, call.failed) for call in session.calls]
    assert calls == [("add", 5, False), ("add", None, True), ("screenshot", "[image]", False)]


def test_stateless_server_is_passed_on_whole_and_mocks_match_its_output_schema(run_with_server):
    async def call_gateway(_session, _proxy_url, gateway_url):
        for mode in "auto", "legacy":
            async with Client(f"{gateway_url}/mcp", mode=mode) as client:
                assert client.instructions == "Add with care."
                assert (await client.call_tool("add", {"a": 2, "b": 3})).structured_content == {"result": 5}
                (resource,) = (await client.list_resources()).resources
                assert (await client.read_resource(resource.uri)).contents[0].text == "carry the one"
                prompt = await client.get_prompt("greet", {"name": "Ann"})
                assert prompt.messages[0].content.text == "Hello, Ann."
                with pytest.raises(MCPError):
                    await client.read_resource("notes://né")

    async def call_mock(session, proxy_url, _gateway_url):
        async with Client(f"{proxy_url}/mcp") as client:
            assert (await client.call_tool("add", {"a": 2, "b": 3})).structured_content == {"result": 42}
            with pytest.raises(RuntimeError):
                await client.call_tool("add", {"a": 2, "b": 3})
        assert "does not match the outputSchema" in str(session.abort_error)

    with start_sdk_server("stateless") as port:
        server = TaskServer(name="sums", transport="streamable-http", url=f"http://localhost:{port}/mcp")
        run_with_server(server, call_gateway)
        mock = Tool.model_validate({"sequence": [{"response": 42}, {"response": "many"}]})
        run_with_server(server, call_mock, {"add": mock})
