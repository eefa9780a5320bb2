"""An MCP server built with the official SDK. Usage: sdk_mcp_server.py TRANSPORT PORT."""

import json
import os
import subprocess
import sys
from typing import Annotated

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from pydantic import Field

server = MCPServer("sums", instructions="Add with care.")


@server.tool(name="add")
def add_numbers(a: Annotated[int, Field(json_schema_extra={"x-mcp-header": "A"})], b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="screenshot")
def take_screenshot() -> Image:
    return Image(data=b"pixels", format="png")


@server.resource("notes://rules")
def read_rules() -> str:
    return "carry the one"


@server.prompt(name="greet")
def build_greeting(name: str) -> str:
    return f"Hello, {name}."


def serve_stateless_revision_only(port):
    """Refuse each request without `Mcp-Method`, as a server that has no handshake does."""
    import uvicorn
    from starlette.responses import Response

    app = server.streamable_http_app()

    async def handle_request(scope, receive, send):
        is_refused = scope["type"] == "http" and b"mcp-method" not in dict(scope["headers"])
        await (Response(status_code=400) if is_refused else app)(scope, receive, send)

    uvicorn.run(handle_request, port=port, log_level="error")


def serve_stateless_revision_over_stdio():
    """Relay to a stdio server that refuses the handshake, because its first request was a stateless one."""
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    request = {"jsonrpc": "2.0", "id": "first", "method": "server/discover", "params": {"_meta": meta}}
    with subprocess.Popen([sys.executable, __file__, "stdio"], stdin=subprocess.PIPE, bufsize=0) as child:
        child.stdin.write(json.dumps(request).encode() + b"\n")
        while data := os.read(0, 65536):
            child.stdin.write(data)


if sys.argv[1] == "stateless-stdio":
    serve_stateless_revision_over_stdio()
elif sys.argv[1] == "stdio":
    server.run()
elif sys.argv[1] == "stateless":
    serve_stateless_revision_only(int(sys.argv[2]))
else:
    server.run(sys.argv[1], port=int(sys.argv[2]))
