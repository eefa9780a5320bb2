"""The host-side record of an agent's tool calls. Both the evidence and the spans are derived from it."""

import time
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, Literal

from opentelemetry.trace import Span
from pydantic_core import to_json

from proctor.gateway.quotas import TrialQuota
from proctor.tracing import TrialTrace, set_span_error
from proctor_mocks.http_messages import redact_headers
from proctor_mocks.values import make_equality_key
from proctor_verifier.evidence import MAX_COMMENTARY_CHARS, Call, truncate_middle

CallKind = Literal["tool", "builtin", "user", "user_tool"]

MAX_TOOL_NAME_LENGTH = 200


class CallRecorder:
    """Keeps a `Call` and a span for each tool call. The results that it stores count towards `quota`."""

    def __init__(self, trace: TrialTrace, parent_span: Span, quota: TrialQuota) -> None:
        self.calls: list[Call] = []
        self.parent_span = parent_span
        self._trace = trace
        self._quota = quota
        self._open_spans: dict[str, Span] = {}
        self._started_call_count = 0
        self._model_call_ids: dict[tuple[str, Any], list[str]] = {}
        """The IDs of the model's calls that have not yet ended at the gateway, by tool name and arguments."""
        self._pending_commentary = ""

    def add_commentary(self, text: str, reply_duration_sec: float) -> None:
        """Attach `text`, from a model reply that has just ended, to the first call since that reply began."""
        commentary = truncate_middle(text.strip(), MAX_COMMENTARY_CHARS)
        reply_start = time.time() - reply_duration_sec
        # An agent may start a call before the reply that contains it has ended.
        started_calls = list(takewhile(lambda call: call.start > reply_start, reversed(self.calls)))
        if started_calls and not started_calls[-1].commentary:
            started_calls[-1].commentary = commentary
        elif commentary:
            self._pending_commentary = commentary

    def add_model_call_id(self, tool_name: str, arguments: Any, call_id: str) -> None:
        """Give the model's `call_id` to the span of the next such call to end."""
        if call_id:
            self._model_call_ids.setdefault((tool_name, make_equality_key(arguments)), []).append(call_id)

    def start_call(
        self, tool_name: str, arguments: Any, via: str, kind: CallKind = "tool", model_call_id: str = ""
    ) -> Call:
        """Append a call to `calls` and start its span. `via` names the interface that the agent used."""
        self._started_call_count += 1
        tool_name = tool_name[:MAX_TOOL_NAME_LENGTH].encode(errors="replace").decode()
        call = Call(tool_name, arguments, time.time(), kind=kind, via=via)
        call.commentary, self._pending_commentary = self._pending_commentary, ""
        if self._trace.is_recording:
            span = self._start_span(call, model_call_id)
            call.span_id = f"{span.get_span_context().span_id:016x}"
        else:
            span = self.parent_span
            call.span_id = str(self._started_call_count)
        self._open_spans[call.span_id] = span
        self.calls.append(call)
        return call

    def import_call(self, recorded_call: Call) -> None:
        """Append `recorded_call`, which was made elsewhere, with its outcome and times unchanged."""
        call = self.start_call(recorded_call.tool, recorded_call.args, recorded_call.via, recorded_call.kind)
        for field_name in "start", "end", "result", "error", "refusal", "writes", "commentary":
            setattr(call, field_name, getattr(recorded_call, field_name))
        self.end_call(call, is_answered=call.end is not None)
        call.end = recorded_call.end

    def add_headers(self, call: Call, headers: Mapping[str, str]) -> None:
        """Record the request `headers` of `call`, which must not have ended, with credentials redacted."""
        call.headers = redact_headers(headers)
        self._set_json_attribute(self._open_spans[call.span_id], "proctor.tool.headers", call.headers)

    def add_diagnostic(self, call: Call, diagnostic: str) -> None:
        """Attach the mock engine's `diagnostic` to the span of `call`, which must not have ended."""
        self._open_spans[call.span_id].set_attribute("proctor.tool.note", diagnostic)

    def end_call(self, call: Call, *, is_answered: bool = True) -> None:
        """Write the outcome of `call` to its span and end the span. Does nothing if it has already ended."""
        span = self._open_spans.pop(call.span_id, None)
        if span is None:
            return
        # An agent may start a call before the reply that contains it has ended.
        if (
            self._model_call_ids
            and call.kind != "builtin"
            and (call_ids := self._model_call_ids.get((call.tool, make_equality_key(call.args))))
        ):
            span.set_attribute("gen_ai.tool.call.id", call_ids.pop(0))
        if is_answered:
            call.end = time.time()
        elif call.kind != "builtin":
            span.set_attribute("proctor.tool.unanswered", True)
        if call.error:
            set_span_error(span, call.error.type, call.error.message)
        elif call.kind != "builtin":
            self._set_json_attribute(span, "gen_ai.tool.call.result", call.result)
        if call.refusal:
            span.set_attribute("proctor.tool.refusal", call.refusal)
        if call.changes:
            self._set_json_attribute(span, "proctor.state.changes", call.changes)
        span.end()

    def end_builtin_call(self, call: Call, reported_result: Any) -> None:
        """End the span of `call` with `reported_result`, which comes from the agent and is not evidence."""
        span = self._open_spans.pop(call.span_id)
        span.set_attribute("gen_ai.tool.call.result", to_json(reported_result).decode())
        span.end()

    def discard_call(self, call: Call) -> None:
        """Remove `call` from `calls`, and drop its span without exporting it."""
        del self._open_spans[call.span_id]
        self._pending_commentary = call.commentary or self._pending_commentary
        self.calls[:] = [other_call for other_call in self.calls if other_call is not call]

    def end_pending_calls(self) -> None:
        """End the spans of the calls that the agent did not wait for."""
        for call in self.calls if self._open_spans else ():
            self.end_call(call, is_answered=False)
        self._model_call_ids.clear()
        self._pending_commentary = ""

    def _start_span(self, call: Call, model_call_id: str) -> Span:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": model_call_id or f"call-{self._started_call_count}",
            "gen_ai.tool.call.arguments": to_json(call.args).decode(),
            "proctor.tool.via": call.via,
            "proctor.tool.kind": call.kind,
        }
        return self._trace.start_span(f"execute_tool {call.tool}", self.parent_span, attributes)

    def _set_json_attribute(self, span: Span, name: str, value: Any) -> None:
        if not self._trace.is_recording:
            return
        serialized = to_json(value).decode()
        span.set_attribute(name, serialized)
        self._quota.add_traffic(len(serialized))
