"""Serves an echo tool with OpenEnv's own server: `openenv_echo.py mcp|plain LISTENER_DESCRIPTOR`."""

import socket
import sys
from typing import Any

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Observation, State

MAX_SESSIONS = 64


class StatelessMixin:
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, **_: Any) -> Observation:
        return Observation()


class McpEchoEnvironment(StatelessMixin, MCPEnvironment):
    """A tool as OpenEnv's documentation defines one."""

    def __init__(self) -> None:
        server = FastMCP("echo")

        @server.tool
        def echo(message: str) -> str:
            return message

        super().__init__(server)

    def _step_impl(self, action: Any, **_: Any) -> Observation:
        raise ValueError(f"`action` must be a tool call, got {action!r}")


class PlainEchoEnvironment(StatelessMixin, Environment):
    """The server's upper bound: no MCP, no validation of the arguments, and no worker thread."""

    def step(self, action: CallToolAction, **_: Any) -> CallToolObservation:
        return CallToolObservation(tool_name="echo", result={"data": action.arguments["message"]})

    async def step_async(self, action: CallToolAction, **_: Any) -> CallToolObservation:
        return self.step(action)


environment_class = {"mcp": McpEchoEnvironment, "plain": PlainEchoEnvironment}[sys.argv[1]]
application = create_fastapi_app(environment_class, CallToolAction, CallToolObservation, MAX_SESSIONS)
server = uvicorn.Server(uvicorn.Config(application, log_level="warning"))
server.run([socket.socket(fileno=int(sys.argv[2]))])
