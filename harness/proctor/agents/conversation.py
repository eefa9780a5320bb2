"""One step of a trial as Python code on the host sees it: messages, tools and the results of calls."""

import json
from functools import cached_property
from typing import Any

from pydantic_core import from_json, to_json

from proctor.agents.base import AgentContext, AgentResult
from proctor.agents.dialogue import (
    UserDialogue,
    append_server_instructions,
    build_system_prompt,
    list_prompt_messages,
)
from proctor.agents.shell_tool import SHELL_TOOL_DEFINITION, choose_shell_name, needs_shell, run_shell_tool
from proctor.errors import ProctorError, UsageError
from proctor.gateway.outcomes import format_outcome
from proctor.gateway.quotas import MAX_REQUEST_BYTES, LimitExceededError
from proctor.gateway.strict_json import parse_strict_json
from proctor.guest.client.proctor import ToolError
from proctor.models.inline_reasoning import remove_inline_reasoning
from proctor_mocks.engine import CallOutcome
from proctor_mocks.tools import ToolErrorResponse
from proctor_verifier.evidence import MAX_COMMENTARY_CHARS, Call, truncate_middle

_VIA = "python"
_ENDED_OUTCOME = CallOutcome(error=ToolErrorResponse("Ended", "The trial has ended.", 410))


class ToolResult:
    """The outcome of a tool call. A tool's error is a value, and is not raised."""

    def __init__(self, outcome: CallOutcome, call: Call | None = None) -> None:
        self._outcome = outcome
        self._call = call
        self.text = format_outcome(outcome)
        """The result or the error, as the string to show to a model."""
        self.is_error = outcome.error is not None

    @cached_property
    def value(self) -> Any:
        """The result as a JSON value, or None after an error. It is a copy, which the caller may modify."""
        result = None if self.is_error else self._outcome.result
        return json.loads(self.text) if isinstance(result, dict | list) else result

    @property
    def error(self) -> ToolError | None:
        error = self._outcome.error
        return ToolError(error.type, error.message, error.status, error.retry_after) if error else None

    def set_commentary(self, commentary: str | None) -> None:
        """Record the text that the model wrote along with this call, for `judge_thread`."""
        text = _remove_reasoning(commentary, "commentary")
        if self._call:
            self._call.commentary = truncate_middle(text, MAX_COMMENTARY_CHARS)

    def __repr__(self) -> str:
        return f"ToolResult(text={self.text!r}, is_error={self.is_error})"


class Conversation:
    """Copies and limits what the caller passes to the gateway session, and copies what it gets back."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._session = context.gateway_session
        self._session.router.abandons_hangs = True
        self._dialogue = UserDialogue(self._session)
        self._is_closed = False
        self._shell_name = None
        if context.sandbox and needs_shell(context.task):
            self._shell_name = choose_shell_name({tool["name"] for tool in self._session.list_tools()})

    @property
    def is_done(self) -> bool:
        """Whether the step has ended, so that no further call is executed or recorded."""
        return self._is_closed or self._session.abort_error is not None

    def list_messages(self) -> list[dict[str, str]]:
        task = self._context.task
        system_prompt = append_server_instructions(build_system_prompt(task), self._session)
        system_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        return system_messages + list_prompt_messages(task)

    def list_tools(self) -> list[dict[str, Any]]:
        tools = self._session.list_tools()
        if self._shell_name:
            tools.append({"name": self._shell_name, **SHELL_TOOL_DEFINITION})
        return list(from_json(to_json(tools)))

    async def call_tool(self, name: object, arguments: object) -> ToolResult:
        """Execute a call. No value of `name` or `arguments` raises an exception."""
        if self.is_done:
            return ToolResult(_ENDED_OUTCOME)
        session = self._session
        tool_name = str(name)
        call_index = len(session.calls)
        try:
            copied_arguments = self._copy_arguments(arguments)
            if tool_name == self._shell_name:
                return await self._call_shell(tool_name, copied_arguments)
            outcome = await session.call_tool(tool_name, copied_arguments, _VIA)
        except LimitExceededError as error:
            outcome = session.reject_call(tool_name, str(error), _VIA)
        except ProctorError as error:
            session.abort_agent(error)
            outcome = _ENDED_OUTCOME
        result = ToolResult(outcome, session.calls[call_index] if call_index < len(session.calls) else None)
        session.quota.add_traffic(len(result.text))
        return result

    async def send_message(self, message: str) -> str | None:
        """Return the simulated user's reply to `message`, or None if `message` is the final answer."""
        message = _remove_reasoning(message, "message")
        return None if self.is_done else await self._dialogue.request_reply(message)

    def build_result(self, answer: str | None, failure: str | None = None) -> AgentResult:
        """Raise UsageError if `answer` or `failure` is neither a string nor None."""
        answer = _remove_reasoning(answer, "answer")
        if failure := _validate_text(failure, "failure"):
            return AgentResult(answer, failure)
        return AgentResult(self._dialogue.build_answer(answer))

    def close(self) -> None:
        self._is_closed = True

    def _copy_arguments(self, arguments: object) -> Any:
        """Return `arguments` as a new JSON value. Invalid JSON becomes a string, which no tool accepts."""
        data = _encode_arguments(arguments)
        if len(data) > MAX_REQUEST_BYTES:
            raise LimitExceededError(f"The arguments exceed {MAX_REQUEST_BYTES // 1024**2} MB.")
        self._session.quota.consume_traffic(len(data))
        try:
            return parse_strict_json(data)
        except ValueError:
            return data.decode(errors="replace")

    async def _call_shell(self, name: str, arguments: Any) -> ToolResult:
        call = self._session.start_builtin_call(name, arguments, _VIA)
        text, is_error = await run_shell_tool(self._context, arguments)
        if not self.is_done:
            self._session.end_builtin_call(call, text)
        error = ToolErrorResponse("CommandFailed", text) if is_error else None
        result = ToolResult(CallOutcome(text, error), call)
        result.text = text
        return result


def _encode_arguments(arguments: object) -> bytes:
    """Serialize `arguments`. A string is JSON already, as a model wrote it."""
    if isinstance(arguments, str):
        return arguments.encode(errors="replace").strip() or b"{}"
    if isinstance(arguments, bytes):
        return arguments.strip() or b"{}"
    try:
        return b"{}" if arguments is None else to_json(arguments, inf_nan_mode="constants")
    except ValueError as error:
        return f"<not JSON: {error}>".encode(errors="replace")


def _remove_reasoning(value: object, parameter: str) -> str:
    """Return the string `value` without its inline reasoning, as the built-in agent reads a model's reply."""
    return remove_inline_reasoning(_validate_text(value, parameter)).strip()


def _validate_text(value: object, parameter: str) -> str:
    """Return the string `value` without unpaired surrogates, or an empty string for None."""
    if not isinstance(value, str | None):
        raise UsageError(f"`{parameter}` must be a string, got {type(value).__name__}")
    return (value or "").encode(errors="replace").decode()
