"""Serves a task's mock tools to local clients, without a sandbox or grading."""

import asyncio
import os
import secrets
from contextlib import closing
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic_core import to_json

from proctor.authoring.local_io import (
    iter_lines,
    read_stdin,
    write_output,
)
from proctor.gateway.http import build_error_response
from proctor.gateway.loopback import RequestHandler, listen_on_loopback
from proctor.gateway.mcp.server import handle_payload
from proctor.gateway.outcomes import format_outcome
from proctor.gateway.server import Gateway
from proctor.gateway.session import GatewaySession
from proctor.models.pool import ProviderPool
from proctor.options import Options
from proctor.report.terminal import print_warning
from proctor.tasks.model import Task
from proctor.tracing import RunTracer
from proctor.trial.mock_engines import create_mock_engine, get_task_executor, load_python_tools
from proctor_mocks.engine import CallOutcome
from proctor_mocks.http_messages import HttpRequest
from proctor_mocks.values import format_json_preview

SERVED_ROUTES = ("mcp", "tools", "api")
DRAIN_TIMEOUT_SEC = 5
"""How long pending requests may take after stdin reaches EOF."""


class _LoggingSession(GatewaySession):
    """Logs each tool call and its outcome to stderr."""

    async def call_tool(
        self, name: str, arguments: Any, via: str, request: HttpRequest | None = None
    ) -> CallOutcome:
        outcome = await super().call_tool(name, arguments, via, request)
        if outcome.error:
            summary = f"error {format_json_preview(format_outcome(outcome))}"
        else:
            summary = format_json_preview(outcome.result)
        if outcome.diagnostic:
            summary += f" ({outcome.diagnostic})"
        escaped_name = format_json_preview(name)[1:-1]
        print_warning(f"{escaped_name} {format_json_preview(arguments)} -> {summary}")
        return outcome


async def serve_tools(task: Task, port: int | None, options: Options) -> None:
    """Serve the tools of `task` over HTTP on `port` or, if it is None, over MCP on stdio until EOF."""
    run_seed = secrets.randbelow(10**9) if options.seed is None else options.seed
    engine = create_mock_engine(
        task, get_task_executor(task, options), f"{run_seed}/{task.key}/1", options.latency_scale
    )
    await load_python_tools(engine)
    async with ProviderPool(options) as providers:
        # Nothing is graded, so the judge model is not required.
        providers.validate_task_models([task.model_copy(update={"expected": None})])
        with closing(RunTracer()) as tracer, tracer.open_trial_trace(Path(os.devnull), task.key, {}) as trace:
            session = _LoggingSession(task, engine, trace, trace.root_span, providers.create_client())
            server_task = asyncio.create_task(
                _serve_stdio(session) if port is None else _serve_http(session, port)
            )
            try:
                await session.wait_until_done_or_aborted(server_task)
            finally:
                server_task.cancel()
                await asyncio.wait([server_task])
    if session.abort_error:
        raise session.abort_error
    server_task.result()


async def _serve_http(session: GatewaySession, port: int) -> None:
    gateway_handler: RequestHandler = Gateway(session).server.request_handler

    async def handle_request(request: web.BaseRequest) -> web.StreamResponse:
        if request.path.lstrip("/").partition("/")[0] in SERVED_ROUTES:
            return await gateway_handler(request)
        routes = ", ".join(f"/{route}" for route in SERVED_ROUTES)
        return build_error_response("NotFound", f"No route for {request.path}. The routes are {routes}.", 404)

    async with listen_on_loopback(handle_request, port) as url:
        tool_names = ", ".join(tool["name"] for tool in session.list_tools())
        print_warning(f"Serving the tools of {session.task.key}: {tool_names}. Press Ctrl-C to stop.")
        print(f"MCP: {url}/mcp\nPROCTOR_URL={url}", flush=True)
        await asyncio.Event().wait()


async def _serve_stdio(session: GatewaySession) -> None:
    async def handle_line(line: bytes) -> None:
        if response := (await handle_payload(line, session))[0]:
            write_output(to_json(response) + b"\n")

    pending_requests: set[asyncio.Task[None]] = set()
    async for line in iter_lines(read_stdin):
        if line.strip():
            request_task = asyncio.create_task(handle_line(line))
            pending_requests.add(request_task)
            request_task.add_done_callback(pending_requests.discard)
    if pending_requests:
        await asyncio.wait(pending_requests, timeout=DRAIN_TIMEOUT_SEC)
