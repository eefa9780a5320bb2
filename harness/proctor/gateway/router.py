"""Dispatches a tool call to a mock, to one of the task's MCP servers, or to the simulated user."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proctor.errors import ProctorError, TrialError, UnsupportedTaskError
from proctor.gateway.recorder import CallRecorder
from proctor.gateway.user_tool import UserTool
from proctor.models.simulated_user import ASK_USER_TOOL_DEFINITION, ASK_USER_TOOL_NAME
from proctor_mocks.engine import CallOutcome, MockEngine, MockError, PendingCall, reject_unlisted_call
from proctor_mocks.http_messages import HttpRequest
from proctor_mocks.tools import ToolErrorResponse
from proctor_verifier.evidence import Call


@dataclass(frozen=True)
class ServerTool:
    """A tool of one of the task's own MCP servers."""

    definition: dict[str, Any]
    handler: Callable[[Call], Awaitable[CallOutcome]]


class ToolRouter:
    """Lists a trial's tools, and executes each call with the implementation that its name selects."""

    def __init__(
        self,
        task_path: Path,
        mock_engine: MockEngine,
        user_tool: UserTool | None,
        recorder: CallRecorder,
        abort_agent: Callable[[ProctorError], None],
    ) -> None:
        self.server_tools: dict[str, ServerTool] = {}
        """By the name that the agent uses. These take precedence over mocks."""
        self.abandons_hangs = False
        """Whether a call that hangs returns a timeout error immediately, and stays unanswered."""
        self.user_tool_names: Collection[str] = ()
        """The mocks that only the simulated user can see and call."""
        self._task_path = task_path
        self._engine_lock = asyncio.Lock()
        self._mock_engine = mock_engine
        self._user_tool = user_tool
        self._recorder = recorder
        self._abort_agent = abort_agent

    def list_tools(self) -> list[dict[str, Any]]:
        """Return the name, description and parameters of each tool that the agent is offered."""
        tools = [
            tool
            for tool in self._mock_engine.list_tools()
            if tool["name"] not in self.server_tools and tool["name"] not in self.user_tool_names
        ]
        tools += [tool.definition for tool in self.server_tools.values()]
        if self._user_tool:
            tools.append(ASK_USER_TOOL_DEFINITION)
        return tools

    def is_task_tool(self, tool_name: str) -> bool:
        """Return whether `tool_name` is a mock or a tool of one of the task's MCP servers."""
        is_mock = tool_name in self._mock_engine.tools and tool_name not in self.user_tool_names
        return is_mock or tool_name in self.server_tools

    async def call_user_tool(self, tool_name: str, arguments: Any) -> CallOutcome:
        """Record and execute a call that the simulated user makes. It has no latency."""
        call = self._recorder.start_call(tool_name, arguments, "user", "user_tool")
        outcome = await self._execute_call(tool_name, call, None)
        self._record_outcome(call, outcome)
        self._recorder.end_call(call)
        return outcome

    async def dispatch_call(
        self, tool_name: str, arguments: Any, via: str, request: HttpRequest | None = None
    ) -> CallOutcome:
        """Record and execute a call, and return its outcome after the simulated latency."""
        if tool_name == ASK_USER_TOOL_NAME and self._user_tool:
            return await self._user_tool.ask_user(arguments, via)
        call = self._recorder.start_call(tool_name, arguments, via)
        if request and request.headers:
            self._recorder.add_headers(call, request.headers)
        outcome = await self._execute_call(tool_name, call, request)
        self._record_outcome(call, outcome)
        if outcome.delay_sec == math.inf:
            if self.abandons_hangs:
                return outcome
            await asyncio.Event().wait()  # Blocks until the handler is cancelled.
        elif outcome.delay_sec:
            await asyncio.sleep(outcome.delay_sec - (time.time() - call.start))
        self._recorder.end_call(call)
        return outcome

    def _record_outcome(self, call: Call, outcome: CallOutcome) -> None:
        call.set_outcome(outcome)
        if outcome.diagnostic:
            self._recorder.add_diagnostic(call, outcome.diagnostic)

    async def _call_with_python_tools(self, call: Call, request: HttpRequest | None) -> CallOutcome:
        """Execute `call` after the earlier ones. If it is cancelled, it changes nothing."""
        async with self._engine_lock:
            outcome = self._mock_engine.start_call(call.tool, call.args, request)
            if not isinstance(outcome, PendingCall):
                return outcome
            await asyncio.wrap_future(outcome.future)
            return self._mock_engine.finish_call(outcome)

    async def _execute_call(self, tool_name: str, call: Call, request: HttpRequest | None) -> CallOutcome:
        try:
            if server_tool := self.server_tools.get(tool_name):
                return await server_tool.handler(call)
            if (tool_name in self.user_tool_names) != (call.kind == "user_tool"):
                return reject_unlisted_call(tool_name)
            if self._mock_engine.executor:
                return await self._call_with_python_tools(call, request)
            return self._mock_engine.call_tool(call.tool, call.args, request)
        except (MockError, TrialError, UnsupportedTaskError) as error:
            self._abort_agent(
                TrialError(f"{self._task_path}: {error}") if isinstance(error, MockError) else error
            )
            response = ToolErrorResponse("InternalError", f"The tool {call.tool!r} failed internally.")
            return CallOutcome(error=response, status=500)
