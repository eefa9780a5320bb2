"""A server on the official MCP SDK. It uses stdio or, with the argument `http`, a port that it prints."""

import socket
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel

server = MCPServer("notes", log_level="CRITICAL")
notes = []


class NoteList(BaseModel):
    notes: list[str]


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def list_notes() -> NoteList:
    """List the notes."""
    return NoteList(notes=notes)


@server.tool(annotations=ToolAnnotations(read_only_hint=False))
def add_note(text: str, where: dict | None = None) -> str:
    """Add a note."""
    if not text:
        raise ToolError("A note needs {{ text }}.")
    notes.append(text)
    return f"Added: {text}"


@server.tool()
def never_called() -> str:
    return ""


if sys.argv[1:]:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    app = server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1)).run([listener])
else:
    server.run()
