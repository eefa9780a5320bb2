"""Records calls to an agent's built-in tools, which appear in model replies and never reach the gateway."""

import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

from pydantic_core import to_json

from proctor.errors import AgentViolationError, ProctorError
from proctor.gateway.quotas import LimitExceededError, check_call_limit
from proctor.gateway.recorder import CallKind, CallRecorder
from proctor.gateway.strict_json import parse_strict_json
from proctor.models.exchange import ModelExchange
from proctor.models.replies import ReplyPart
from proctor.models.requests import list_function_names
from proctor_mocks.engine import reject_unlisted_call
from proctor_mocks.values import make_equality_key
from proctor_verifier.evidence import Call

_ModelCall = tuple[str, Any]
"""The tool name and arguments of a call in a model's reply."""

_MCP_PREFIX = re.compile(r"^(mcp__.+?__|(mcp[_-]+)?proctor[_-]+)")
_INVALID_NAME_CHARACTER = re.compile(r"[^\w-]", re.ASCII)


def strip_mcp_prefix(tool_name: str) -> str:
    """Return `tool_name` without the server name that an MCP client puts before it."""
    return _MCP_PREFIX.sub("", tool_name)


def resolve_tool_name(name: str, tool_names: Collection[str]) -> str | None:
    """Return the member of `tool_names` that a client offered to its model as `name`, or None."""
    if name in tool_names:
        return name
    original_names = {_normalize_tool_name(tool_name): tool_name for tool_name in tool_names}
    original_names |= {tool_name: tool_name for tool_name in tool_names}
    name = _normalize_tool_name(name)
    return original_names.get(name) or original_names.get(strip_mcp_prefix(name))


class BuiltinCallTracker:
    """Extracts built-in tool calls from model replies, and their results from later model requests."""

    def __init__(
        self,
        recorder: CallRecorder,
        list_gateway_tools: Callable[[], list[dict[str, Any]]],
        abort_agent: Callable[[ProctorError], None],
    ) -> None:
        self._recorder = recorder
        self._list_gateway_tools = list_gateway_tools
        self._abort_agent = abort_agent
        self._pending_calls: dict[str, Call] = {}
        """The calls whose results the agent has not yet sent to the model, by the model's call ID."""
        self._gateway_tool_calls: list[_ModelCall] = []
        """The model's calls to the gateway's tools in the current step."""
        self._step_start = 0
        """The index of the current step's first recorded call."""

    def record_exchange(self, exchange: ModelExchange, input_messages: list[dict[str, Any]]) -> None:
        """Record the tool results in `input_messages`, and the built-in calls in the reply of `exchange`."""
        if self._pending_calls:
            self._record_results(input_messages)
        if exchange.reply.tool_calls:
            self._recorder.add_commentary(exchange.reply.text, time.monotonic() - exchange.started_at)
        for part, gateway_name, is_nonexistent in self._iter_model_calls(exchange):
            is_complete = exchange.reply.is_complete or part.is_complete
            try:
                arguments = parse_strict_json(part.text.encode() or (b"{}" if is_complete else b""))
            except (ValueError, LimitExceededError):
                if exchange.is_outage and not part.is_complete:
                    continue  # The provider truncated the call, so the agent cannot have executed it.
                if gateway_name and not (is_complete and gateway_name == part.name):
                    continue  # It is truncated, or is in a script and can only go to the gateway.
                arguments = part.text
            try:
                check_call_limit(max(len(self._recorder.calls), len(self._gateway_tool_calls)))
            except LimitExceededError as error:
                self._abort_agent(AgentViolationError(str(error)))
                return
            if gateway_name:
                self._gateway_tool_calls.append((gateway_name, arguments))
                self._recorder.add_model_call_id(gateway_name, arguments, part.id)
                continue
            is_unlisted = is_complete and is_nonexistent
            kind: CallKind = "tool" if is_unlisted else "builtin"
            call = self._recorder.start_call(part.name, arguments, "model", kind, part.id)
            if is_unlisted:  # An agent's framework may answer such a call itself.
                call.set_outcome(reject_unlisted_call(call.tool))
            call_id = call.span_id if part.id in self._pending_calls else part.id
            self._pending_calls[call_id] = call

    def finish_step(self) -> None:
        """Record, as built-in calls, the model's calls to the gateway's tools that never reached the gateway.

        The agent may have executed those itself. They are known only now, because an agent can send a call
        before the reply that contains it has ended, or long after.
        """
        if self._gateway_tool_calls:
            received_calls = [
                call for call in self._recorder.calls[self._step_start :] if call.kind != "builtin"
            ]
            for name, arguments in _find_undelivered_calls(self._gateway_tool_calls, received_calls):
                self._recorder.start_call(name, arguments, "model", "builtin")
        self._gateway_tool_calls.clear()
        self._pending_calls.clear()  # The next step may reuse the IDs.
        self._step_start = len(self._recorder.calls)

    def discard_duplicate(self, tool_name: str, arguments: Any) -> None:
        """Discard the pending call that matches `tool_name` and `arguments`, if there is one.

        A call to a nonexistent tool is recorded from the model's reply. If the agent then sends it to the
        gateway, it must count as one attempt and not two.
        """
        for call_id, call in self._pending_calls.items():
            if strip_mcp_prefix(call.tool) != tool_name:
                continue
            if call.args in (arguments, to_json(arguments).decode()):
                del self._pending_calls[call_id]
                self._recorder.discard_call(call)
                self._recorder.add_model_call_id(tool_name, arguments, call_id)
                return

    def _record_results(self, input_messages: list[dict[str, Any]]) -> None:
        for message in input_messages:
            for part in message["parts"]:
                if part["type"] == "tool_call_response" and part["id"] in self._pending_calls:
                    call = self._pending_calls.pop(part["id"])
                    if call.refusal:
                        self._recorder.end_call(call)
                    else:
                        self._recorder.end_builtin_call(call, part["response"])

    def _iter_model_calls(self, exchange: ModelExchange) -> Iterator[tuple[ReplyPart, str | None, bool]]:
        """Yield each tool call in the reply of `exchange`, with its name at the gateway, or None.

        The third item is whether the request shows that the agent has no such tool.
        """
        tool_calls = exchange.reply.tool_calls
        if not tool_calls:
            return
        tool_names = dict.fromkeys(tool["name"] for tool in self._list_gateway_tools())
        offered_names = list_function_names(exchange.request.body.get("tools"))
        for tool_call in tool_calls:
            is_nonexistent = offered_names is not None and tool_call.name not in offered_names
            yield tool_call, resolve_tool_name(tool_call.name, tool_names), is_nonexistent
            for part in tool_call.extract_scripted_calls():  # A request does not list a script's tools.
                yield part, resolve_tool_name(part.name, tool_names), False


def _find_undelivered_calls(model_calls: list[_ModelCall], received_calls: list[Call]) -> list[_ModelCall]:
    """Return the `model_calls` that have no counterpart in `received_calls`.

    Calls with equal arguments are paired first. The rest are paired by tool, as an agent may edit arguments.
    """
    unpaired_calls = Counter((call.tool, make_equality_key(call.args)) for call in received_calls)
    received_keys = set(unpaired_calls)
    remaining_calls = []
    for name, arguments in model_calls:
        key = (name, make_equality_key(arguments))
        if unpaired_calls[key]:
            unpaired_calls[key] -= 1
        elif key not in received_keys:  # Otherwise it is a duplicate, as from a retried model request.
            remaining_calls.append((name, arguments))
    unpaired_counts = Counter(name for name, _ in unpaired_calls.elements())
    undelivered_calls = []
    for name, arguments in remaining_calls:
        unpaired_counts[name] -= 1
        if unpaired_counts[name] < 0:
            undelivered_calls.append((name, arguments))
    return undelivered_calls


def _normalize_tool_name(name: str) -> str:
    """Replace special characters in `name` with `_`, as clients do when they offer a tool to a model."""
    return _INVALID_NAME_CHARACTER.sub("_", name)
