"""The engine that executes one trial's mock tool calls and holds its state.

Agents receive the message of each ToolErrorResponse, so rewording one invalidates the model recordings that
contain it.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, partial
from hashlib import sha256
from random import Random
from string import punctuation
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote
from uuid import UUID

from proctor_mocks.arguments import cast_string_arguments, list_untyped_keys
from proctor_mocks.cpu_deadline import CpuDeadline, CpuDeadlineExceededError
from proctor_mocks.errors import EvaluationError
from proctor_mocks.http_messages import REQUEST_VARIABLES, HttpRequest
from proctor_mocks.python_functions import FunctionExecutor, FunctionResult
from proctor_mocks.regexes import share_regex_time_limit
from proctor_mocks.schemas import SchemaLimitError
from proctor_mocks.tools import (
    ReplyChain,
    Tool,
    ToolErrorResponse,
    get_inherited_field,
    is_templated,
    parse_error,
)
from proctor_mocks.values import (
    Change,
    compute_diff,
    format_json_preview,
    iter_changes_below,
    parse_json_pointer,
)

if TYPE_CHECKING:
    from proctor_mocks.scope import CallScope

MAX_HEADER_CHARS = 2_000
MAX_CALL_CPU_SEC = 2.0
MAX_TRIAL_CPU_SEC = 20.0


class MockError(Exception):
    """The task's mock is defective, so the trial cannot be graded."""


@dataclass(slots=True)
class CallOutcome:
    """The result of one tool call."""

    result: Any = None
    error: ToolErrorResponse | None = None
    refusal: Literal["unlisted", "invalid", "limit"] | None = None
    """The reason that the call was rejected, if it was."""
    delay_sec: float = 0.0
    """The time to wait before replying; infinite for a hang."""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    writes: bool = False
    """Whether the tool has a side effect, regardless of whether this call succeeded."""
    changes: list[Change] = field(default_factory=list)
    diagnostic: str = ""
    """Which template failed on the arguments. It is recorded in the trace and never sent to the agent."""
    body: bytes | None = None
    """The content of the reply's file, which `result` then describes."""


@dataclass(frozen=True)
class PendingCall:
    """A call that a Python function is executing. No other call may start until it is finished or dropped."""

    name: str
    future: Future[FunctionResult]


class MockEngine:
    """Executes the mock tool calls of one trial.

    No value is mutated in place, so trials can share the initial state and earlier results remain valid.
    """

    def __init__(
        self,
        tools: Mapping[str, Tool],
        state: Any = None,
        *,
        seed: str,
        latency_scale: float = 1.0,
        now: str | None = None,
        executor: FunctionExecutor | None = None,
    ) -> None:
        """`executor` is required if any of `tools` is a Python function."""
        self.executor = executor.open_session() if executor else None
        self.first_exception: str | None = None
        """The traceback of the first unexpected exception in a Python function."""
        self.tools = tools
        self.state = state
        self.has_random_faults = True
        self._initial_state = state
        self._tracked_state = state
        """The latest state that differs from the initial one only under `_changed_pointers`."""
        self._changed_pointers: set[str] = set()
        self._seed = seed
        self._latency_scale = latency_scale
        self._now = now
        self._remaining_cpu_sec = MAX_TRIAL_CPU_SEC
        self._call_counts: dict[str, int] = defaultdict(int)
        # Keyed by tool name and rule index, which is None for the tool's default reply.
        self._sequence_positions: dict[tuple[str, int | None], int] = defaultdict(int)

    def list_tools(self) -> list[dict[str, Any]]:
        """List the name, description and parameter schema of each tool."""
        return [
            {
                "name": name,
                "description": tool.description,
                "parameters": {"type": "object", "properties": {}} | (tool.parameters or {}),
            }
            for name, tool in self.tools.items()
        ]

    def list_state_changes(self) -> list[Change]:
        """List the innermost differences from the initial state to the current one."""
        if self.state is self._initial_state:
            return []
        pointers = self._changed_pointers if self.state is self._tracked_state else {""}
        return list(
            iter_changes_below(self._initial_state, self.state, list(map(parse_json_pointer, pointers)))
        )

    def call_tool(self, name: str, arguments: Any, request: HttpRequest | None = None) -> CallOutcome:
        """Execute one call atomically. Raise MockError if the mock is defective; return any other error."""
        outcome = self.start_call(name, arguments, request)
        return self.finish_call(outcome) if isinstance(outcome, PendingCall) else outcome

    def finish_call(self, call: PendingCall) -> CallOutcome:
        """Wait for the function of `call`, and commit its state unless it failed."""
        returned = call.future.result()
        tool = self.tools[call.name]
        exception, error = returned.exception, None
        try:
            error = None if returned.error is None else parse_error(returned.error)
        except ValueError:
            exception = f"it raised an invalid ToolError: {format_json_preview(returned.error)}"
        if exception:
            self.first_exception = self.first_exception or f"{tool.python}: {exception}"
            error = ToolErrorResponse("InternalError", "The tool failed on these arguments.")
        if returned.is_over_limit:
            return replace(self._reject_over_limit(tool), diagnostic=exception or "")
        outcome = self._build_outcome(call.name, (tool,), error)
        if error:  # A failed attempt at a write must not satisfy `must_call`, so it is one unless declared.
            is_write = outcome.writes or "writes" not in tool.model_fields_set
            return replace(outcome, writes=is_write, diagnostic=exception or "")
        changes = compute_diff(self.state, returned.state)
        self.state = returned.state
        return replace(
            outcome, result=returned.result, changes=changes, writes=outcome.writes or bool(changes)
        )

    def _reject_over_limit(self, tool: Tool) -> CallOutcome:
        self._remaining_cpu_sec = 0  # The trial has failed, so leave the CPU to other trials.
        error = ToolErrorResponse("LimitExceeded", "The trial's calls take too long to work out.", 429)
        return CallOutcome(error=error, refusal="limit", status=429, writes=tool.has_side_effect)

    def start_call(self, name: str, arguments: Any, request: HttpRequest | None) -> CallOutcome | PendingCall:
        """Like `call_tool`, but do not wait for a Python function."""
        tool = self.tools.get(name)
        if tool is None:
            return reject_unlisted_call(name)
        deadline = CpuDeadline(min(MAX_CALL_CPU_SEC, self._remaining_cpu_sec))
        try:
            with deadline, share_regex_time_limit():
                return self._execute_call(name, tool, arguments, request)
        except CpuDeadlineExceededError:
            return self._reject_over_limit(tool)
        finally:
            self._remaining_cpu_sec -= deadline.measure_used_sec()

    def _execute_call(
        self, name: str, tool: Tool, arguments: Any, request: HttpRequest | None
    ) -> CallOutcome | PendingCall:
        if violation := find_argument_violation(tool, arguments):
            return _reject_arguments(tool, violation)
        self._call_counts[name] += 1
        error_rate = tool.error_rate if self.has_random_faults else 0
        if error_rate and Random(self._derive_seed(name, "fault")).random() < error_rate:
            return self._build_outcome(name, (tool,), tool.random_error)
        scope = None

        def get_scope() -> "CallScope":
            """Create the scope on first use, because it imports Jinja and most replies do not need it."""
            nonlocal scope
            scope = scope or self._create_scope(name, tool, arguments, request)
            return scope

        try:
            return self._evaluate_reply(name, tool, arguments, get_scope)
        except EvaluationError as error:
            return self._handle_evaluation_error(name, tool, error, get_scope())

    def _handle_evaluation_error(
        self, name: str, tool: Tool, error: EvaluationError, scope: "CallScope"
    ) -> CallOutcome:
        """Return an error outcome if the agent may have caused `error`. Otherwise, raise MockError."""
        from proctor_mocks.attribution import DefectDetector

        detector = DefectDetector(scope, tool, self.tools, self._initial_state)
        if not self._is_agent_controlled(tool, error.variable_names) or detector.is_task_defect(error):
            raise MockError(f"The mock of {name} is defective: {error.reason}") from error
        if error.is_not_found:
            response = ToolErrorResponse("NotFound", "What the call refers to does not exist.", 404)
            outcome = self._build_outcome(name, (tool,), response)
        else:
            message = "the arguments could not be used; look for a missing field or a wrong type"
            outcome = _reject_arguments(tool, message)
        # The reason quotes the mock's source, so only the task's author may see it.
        return replace(outcome, diagnostic=error.reason)

    def _is_agent_controlled(self, tool: Tool, variable_names: set[str]) -> bool:
        """Return whether the agent could have influenced any of `variable_names` in a call to `tool`.

        This errs towards True, so that an agent cannot avoid a reward of 0 by making its trial ungradable.
        """
        if not variable_names.isdisjoint(("args", "call", *REQUEST_VARIABLES)):
            return True
        if "state" not in variable_names:
            return False
        # The agent controls the state if it has changed it, or could have with a different call first.
        return self.state is not self._initial_state or any(
            other.has_side_effect or other.python
            for other in self.tools.values()
            if other is not tool or tool.rules
        )

    def _evaluate_reply(
        self, name: str, tool: Tool, arguments: dict[str, Any], get_scope: Callable[[], "CallScope"]
    ) -> CallOutcome | PendingCall:
        """Select the reply for `arguments`, render it, and commit its state edits."""
        rule_index = _find_matching_rule(tool, arguments, get_scope)
        if tool.python and rule_index is None:
            assert self.executor
            seed = self._derive_seed(name, "python").decode()
            return PendingCall(name, self.executor.submit_call(tool.python, self.state, arguments, seed))
        chain = _select_reply_chain(tool, rule_index, self._sequence_positions[name, rule_index])
        reply = chain[0]
        if not reply.has_reply:
            error = ToolErrorResponse("NoRuleMatched", f"No rule of {name} matched these arguments.", 404)
            return self._build_outcome(name, chain, error)

        has_templates = is_templated(chain)
        changes = get_scope().apply_edits(reply, has_templates) if reply.has_edits else []
        result, message, headers = reply.content
        if has_templates:
            render_value = get_scope().render_value
            result = render_value(result)
            message, headers = message and render_value(message), headers and render_value(headers)
        rendered_error = None
        if reply.error:
            rendered_error = replace(reply.error, message=_to_string(message), body=result)
            result = None

        # Commit only here, after everything that can fail.
        if changes:
            is_tracked = self.state is self._tracked_state
            self.state = get_scope().state
            if is_tracked:
                self._tracked_state = self.state
                self._changed_pointers.update(change.path for change in changes)
        self._sequence_positions[name, rule_index] += 1
        if reply.hang:
            timeout_error = ToolErrorResponse("Timeout", "The tool did not answer.", 504)
            outcome = self._build_outcome(name, chain, timeout_error)
            return replace(outcome, delay_sec=math.inf, changes=changes)
        if reply.file:
            file = reply.file
            return self._build_outcome(
                name, chain, rendered_error, headers, result=file.summary, body=file.content, changes=changes
            )
        return self._build_outcome(name, chain, rendered_error, headers, result=result, changes=changes)

    def _create_scope(
        self, name: str, tool: Tool, arguments: dict[str, Any], request: HttpRequest | None
    ) -> "CallScope":
        variables = {
            "args": cast_string_arguments(arguments, list_untyped_keys(arguments), str),
            "state": self.state,
            "now": self._now,
            "call": self._call_counts[name],
        }
        definitions = tool.let
        if "headers" not in definitions:
            variables["headers"] = dict(request.headers) if request else {}
        if "base_url" not in definitions:
            default_url = f"https://{tool.http.host}" if tool.http and tool.http.host else ""
            variables["base_url"] = (request and request.base_url) or default_url
        return _import_scope_class()(definitions, variables, partial(self._generate_uuid, name))

    def _generate_uuid(self, name: str) -> str:
        return str(UUID(bytes=sha256(self._derive_seed(name, "uuid")).digest()[:16], version=4))

    def _derive_seed(self, name: str, purpose: str) -> bytes:
        """Return a seed for the current call to the tool `name`, independent of calls to other tools."""
        return ascii((self._seed, name, self._call_counts[name], purpose)).encode()

    def _build_outcome(
        self,
        name: str,
        chain: ReplyChain,
        error: ToolErrorResponse | None,
        headers: Mapping[str, Any] = {},
        *,
        result: Any = None,
        body: bytes | None = None,
        changes: Sequence[Change] = (),
    ) -> CallOutcome:
        """Return an outcome with the latency and status of `chain`."""
        latency_ms = get_inherited_field(chain, "latency_ms") or 0
        if isinstance(latency_ms, tuple):
            latency_ms = Random(self._derive_seed(name, "latency")).uniform(*latency_ms)
        encoded_headers = {}
        for key, value in headers.items():
            if encoded := _encode_header_value(value):
                encoded_headers[key] = encoded
        if error and error.retry_after is not None:
            encoded_headers["Retry-After"] = str(math.ceil(error.retry_after))
        return CallOutcome(
            error=error,
            delay_sec=latency_ms / 1000 * self._latency_scale,
            status=error.status if error else chain[0].status or 200,
            headers=encoded_headers,
            writes=self.tools[name].has_side_effect,
            result=result,
            body=body,
            changes=list(changes),
        )


@cache
def _import_scope_class() -> type["CallScope"]:
    from proctor_mocks.scope import CallScope

    return CallScope


def _find_matching_rule(
    tool: Tool, arguments: dict[str, Any], get_scope: Callable[[], "CallScope"]
) -> int | None:
    """Return the index of the first rule of `tool` that applies to `arguments`, or None."""
    for index, rule in enumerate(tool.rules):
        if rule.when is not None and not rule.when.matches(arguments):
            continue
        if rule.condition is None or get_scope().evaluate_condition(rule.condition):
            return index
    return None


def _select_reply_chain(tool: Tool, rule_index: int | None, sequence_position: int) -> ReplyChain:
    """Return the reply chain for a rule or the tool's default. A sequence repeats its last entry."""
    parents = (tool,) if rule_index is None else (tool.rules[rule_index], tool)
    sequence = parents[0].sequence
    if not sequence:
        return parents
    return (sequence[min(sequence_position, len(sequence) - 1)], *parents)


def _to_string(value: Any) -> str:
    """Return a string unchanged, None as "", and any other `value` as ASCII JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value)


def _encode_header_value(value: Any) -> str:
    """Truncate `value`, and percent-encode its control and non-ASCII characters."""
    return quote(_to_string(value)[:MAX_HEADER_CHARS], safe=punctuation + " ", errors="replace").strip()


def find_argument_violation(tool: Tool, arguments: Any) -> str | None:
    """Return the reason that `arguments` are invalid for `tool`, or None if they are valid."""
    if not isinstance(arguments, dict):
        return f"the arguments must be a JSON object, not {format_json_preview(arguments)}"
    if tool.arguments_schema is None:
        return None
    try:
        return tool.arguments_schema.find_violation(arguments)
    except SchemaLimitError as error:
        return str(error)


def reject_unlisted_call(name: str) -> CallOutcome:
    error = ToolErrorResponse("UnknownTool", f"There is no tool named {format_json_preview(name)}.", 404)
    return CallOutcome(error=error, refusal="unlisted", status=404)


def _reject_arguments(tool: Tool, message: str) -> CallOutcome:
    error = ToolErrorResponse("InvalidArguments", message, 400)
    return CallOutcome(error=error, refusal="invalid", status=400, writes=tool.has_side_effect)
