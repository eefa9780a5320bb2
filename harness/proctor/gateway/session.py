"""The gateway's state for one trial, shared by all of the trial's steps."""

from typing import TYPE_CHECKING, Any

from opentelemetry.trace import Span

from proctor.errors import AgentViolationError, ProctorError
from proctor.gateway.abort_signal import AbortSignal
from proctor.gateway.builtin_calls import BuiltinCallTracker
from proctor.gateway.quotas import LimitExceededError, TrialQuota, check_call_limit
from proctor.gateway.recorder import CallRecorder
from proctor.gateway.router import ToolRouter
from proctor.gateway.user_tool import UserTool
from proctor.models.client import ModelClient
from proctor.models.pool import ProviderPool
from proctor.models.simulated_user import SimulatedUser
from proctor.options import Options
from proctor.tasks.model import Task
from proctor.tracing import TrialTrace
from proctor_mocks.engine import CallOutcome, MockEngine
from proctor_mocks.http_messages import HttpRequest
from proctor_mocks.tools import ToolErrorResponse
from proctor_verifier.evidence import Call

if TYPE_CHECKING:
    from proctor.gateway.mcp.features import ServerFeatures


class GatewaySession:
    """Connects a trial's quota, recorder, router and model client. Every tool call enters through it."""

    def __init__(
        self,
        task: Task,
        mock_engine: MockEngine,
        trace: TrialTrace,
        span: Span,
        model_client: ModelClient | None = None,
    ) -> None:
        self.task = task
        self.mock_engine = mock_engine
        self.trace = trace
        self._abort_signal = AbortSignal()
        self.abort_agent = self._abort_signal.abort_agent
        self.wait_until_done_or_aborted = self._abort_signal.wait_until_done_or_aborted
        self.model_client = model_client or ProviderPool(Options()).create_client(trace)
        self.simulated_user = SimulatedUser(task, self.model_client) if task.user else None
        self.server_features: ServerFeatures | None = None
        """Set while the task's MCP servers are connected."""
        self.quota = TrialQuota()
        self._recorder = CallRecorder(trace, span, self.quota)
        self.calls = self._recorder.calls
        """The tool calls recorded so far."""
        user_tool = None
        if self.simulated_user:
            user_tool = UserTool(self.simulated_user, self._recorder, self.abort_agent)
        self.router = ToolRouter(task.source, mock_engine, user_tool, self._recorder, self.abort_agent)
        self.router.user_tool_names = task.user_tools.keys()
        if self.simulated_user:
            self.simulated_user.call_tool = self.router.call_user_tool
        self._builtin_calls = BuiltinCallTracker(self._recorder, self.router.list_tools, self.abort_agent)
        self.model_client.span = span
        self.model_client.agent_reply_listeners.append(self._builtin_calls.record_exchange)

    @property
    def span(self) -> Span:
        """The parent span of subsequent tool calls."""
        return self._recorder.parent_span

    @span.setter
    def span(self, span: Span) -> None:
        self._recorder.parent_span = span

    @property
    def abort_error(self) -> ProctorError | None:
        """The error for which the agent has to be stopped."""
        return self._abort_signal.error

    async def open_conversation(self) -> None:
        """If `task` has no prompt, have the user's persona write it."""
        if self.simulated_user and not self.task.prompt:
            opening = await self.simulated_user.generate_opening()
            self.task = self.task.model_copy(update={"prompt": opening})

    def list_tools(self) -> list[dict[str, Any]]:
        """Return the name, description and parameters of each tool that the agent is offered."""
        return self.router.list_tools()

    async def call_tool(
        self, name: str, arguments: Any, via: str, request: HttpRequest | None = None
    ) -> CallOutcome:
        """Record and execute a call to the tool `name`. `via` names the interface that the agent used."""
        try:
            check_call_limit(len(self.calls))
        except LimitExceededError as error:
            return self.reject_call(name, str(error), via, 429)
        if not self.router.is_task_tool(name):
            self._builtin_calls.discard_duplicate(name, arguments)
        return await self.router.dispatch_call(name, arguments, via, request)

    def start_builtin_call(self, name: str, arguments: Any, via: str) -> Call:
        """Record a call that the caller executes itself. Raise LimitExceededError past MAX_TOOL_CALLS."""
        check_call_limit(len(self.calls))
        return self._recorder.start_call(name, arguments, via, "builtin")

    def end_builtin_call(self, call: Call, reported_result: str) -> None:
        self._recorder.end_builtin_call(call, reported_result)

    def import_call(self, call: Call) -> None:
        """Record `call`, which was made elsewhere, without executing it."""
        self._recorder.import_call(call)

    def reject_call(self, name: str, reason: str, via: str, status: int = 413) -> CallOutcome:
        """Record a call that exceeds a limit. After MAX_REJECTED_CALLS of them, abort the agent instead."""
        error = ToolErrorResponse("LimitExceeded", reason, status)
        self.quota.add_rejected_call()
        if self.quota.has_too_many_rejections:
            self.abort_agent(AgentViolationError(f"the agent exceeded a gateway limit. {reason}"))
        else:
            call = self._recorder.start_call(name, None, via)
            call.error = error
            call.refusal = "limit"
            self._recorder.end_call(call)
        return CallOutcome(error=error, status=status)

    def close(self) -> None:
        """Record that the agent has exited, and end the spans of the calls that it did not wait for."""
        self.model_client.record_agent_exit()
        self._builtin_calls.finish_step()
        self._recorder.end_pending_calls()
