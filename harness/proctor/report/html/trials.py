"""Builds the page data of one trial. Values are serialized to strings here, and long ones are truncated."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pydantic_core import to_json

from proctor.errors import UsageError
from proctor.report.alignment import compute_call_key
from proctor.report.counterparts import BaselineTrialFinder
from proctor.report.html.files import FileEmbedder
from proctor.report.rerun_command import build_rerun_command
from proctor.report.trial_files import TrialFiles
from proctor.results.schema import TaskRecord, TrialResult
from proctor.results.store import Run, load_evidence
from proctor.tracing import SELF_REPORTED_ATTRIBUTE, read_spans
from proctor_mocks.values import Change
from proctor_verifier.evidence import MAX_QUOTED_CHARS, Call, Evidence, truncate_middle

MAX_MESSAGE_CHARS = 200_000
"""The limit for the prompt, the answer and each message of the task."""
MAX_VALUE_CHARS = 20_000
MAX_STEPS_PER_KIND = 2_000
"""Applies separately to tool calls, model calls, connections and self-reported spans."""
MAX_STATE_CHANGES = 200
MAX_TRIAL_CHARS = 2_000_000
"""Once a trial's values total this length, each further value is truncated to MAX_QUOTED_CHARS."""
_MAX_STATE_CHANGES_OVER_LIMIT = 3
_OTLP_STATUS_ERROR = 2
_ENCLOSING_OPERATIONS = ("trial", "invoke_agent", "verify")
"""Their spans are not steps of the timeline."""
_STEP_KIND_BY_ROLE = {"judge": "judge", "user": "persona"}


def build_trial_data(
    run: Run,
    task: TaskRecord,
    files: TrialFiles,
    embedder: FileEmbedder,
    baseline_finder: BaselineTrialFinder,
) -> dict[str, Any]:
    """Return the page data of the trial with `files`. Unreadable files are listed in `load_errors`."""
    result = files.result
    load_errors: list[str] = []

    @contextmanager
    def record_load_error(filename: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if result.reward is not None:  # A trial that never ran has only its result file.
                load_errors.append(f"{filename} is missing")
        except (OSError, UsageError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            load_errors.append(f"{filename} cannot be read")

    evidence = Evidence([], "")
    with record_load_error("evidence.json"):
        evidence = files.evidence
    timeline = _TimelineBuilder(result.started_at.timestamp())
    state_changes = timeline.format_state_changes(evidence.state_changes)
    timeline.add_calls(evidence.calls, {index for check in result.checks for index in check.calls})
    with record_load_error("trace.jsonl"):
        has_builtin_calls = any(call.kind == "builtin" for call in evidence.calls)
        ignored_operations = _ENCLOSING_OPERATIONS + (() if has_builtin_calls else ("execute_tool",))
        timeline.add_spans(read_spans(files.directory / "trace.jsonl", ignored_operations))
    embedded_files = {}
    with record_load_error("artifacts/manifest.json"):
        embedded_files = embedder.embed_trial_files(
            str(files.relative_directory), files.manifest, task.expected_files
        )
    messages = [("system", task.system), *((message.role, message.content) for message in task.messages)]
    return {
        **result.model_dump(mode="json", exclude_none=True),
        "conversation": [
            [role, truncate_middle(content, MAX_MESSAGE_CHARS)] for role, content in messages if content
        ],
        "prompt": truncate_middle(task.prompt, MAX_MESSAGE_CHARS),
        "answer": truncate_middle(evidence.answer, MAX_MESSAGE_CHARS),
        "changes": state_changes,
        "steps": sorted(timeline.steps, key=lambda step: (step["start_ms"], step.get("call_index", -1))),
        "omitted_step_count": timeline.omitted_step_count,
        "files": embedded_files,
        "command": build_rerun_command(run.record, result.agent, task, result.attempt),
        "load_errors": load_errors,
        "baseline": _build_baseline_data(baseline_finder, result),
    }


def _build_baseline_data(finder: BaselineTrialFinder, result: TrialResult) -> dict[str, Any] | None:
    """Return what the side-by-side view shows of the baseline run's trial, unless both trials passed."""
    if not (baseline_trial := finder.find_trial(result)):
        return None
    directory, baseline_result = baseline_trial
    if result.status == baseline_result.status == "passed":
        return None
    try:
        evidence = load_evidence(directory / baseline_result.folder)
    except (OSError, UsageError):
        return None
    timeline = _TimelineBuilder(baseline_result.started_at.timestamp())
    timeline.add_calls(evidence.calls, set())
    return {
        **baseline_result.model_dump(mode="json", include={"agent", "attempt", "status", "reason", "checks"}),
        "answer": truncate_middle(evidence.answer, MAX_MESSAGE_CHARS),
        "steps": timeline.steps,
        "omitted_step_count": timeline.omitted_step_count,
    }


class _TimelineBuilder:
    """Collects timeline steps, with times in milliseconds since `trial_start_sec`, a Unix timestamp."""

    def __init__(self, trial_start_sec: float) -> None:
        self.steps: list[dict[str, Any]] = []
        self.omitted_step_count = 0
        self._trial_start_sec = trial_start_sec
        self._remaining_chars = MAX_TRIAL_CHARS
        self._messages_by_span_id: dict[str, list[Any]] = {}
        self._last_request_by_role: dict[str, list[Any]] = {}

    def add_calls(self, calls: Sequence[Call], checked_indexes: set[int]) -> None:
        """Add a step for each of `calls`, up to MAX_STEPS_PER_KIND.

        The calls at `checked_indexes` are always added, and first, so that their values are truncated last.
        """
        indexes = [index for index in sorted(checked_indexes) if index < len(calls)]
        indexes += [
            index for index in range(min(len(calls), MAX_STEPS_PER_KIND)) if index not in checked_indexes
        ]
        self.omitted_step_count += len(calls) - len(indexes)
        for index in indexes:
            call = calls[index]
            fields = [["Arguments", self._format_value(call.args)]]
            if call.headers:
                fields.append(["Headers", self._format_value(call.headers)])
            if call.result is not None or (call.succeeded and call.kind == "tool"):
                fields.append(["Result", self._format_value(call.result)])
            step = self._add_step(call.kind, call.tool, call.start, call.end, fields)
            step.update(call_index=index, span_id=call.span_id, via=call.via, refusal=call.refusal)
            step["call_key"] = compute_call_key(call)
            if call.error:
                step["error"] = self._format_value(f"{call.error.type}: {call.error.message}")
            if call.changes:
                step["changes"] = self.format_state_changes(call.changes)

    def add_spans(self, spans: Sequence[dict[str, Any]]) -> None:
        """Add a step for each model call, connection and self-reported span. Call this after `add_calls`."""
        spans_by_operation = defaultdict(list)
        for span in spans:
            is_self_reported = SELF_REPORTED_ATTRIBUTE in span["attributes"]
            operation = "self_reported" if is_self_reported else span["name"].split()[0]
            spans_by_operation[operation].append(span)
        self._add_builtin_results(spans_by_operation["execute_tool"])
        self._messages_by_span_id = _expand_input_messages(spans_by_operation["chat"])
        handlers = {
            "chat": self._add_model_call,
            "connect": self._add_connection,
            "self_reported": self._add_self_reported_span,
        }
        for operation, add_span in handlers.items():
            operation_spans = spans_by_operation[operation]
            self.omitted_step_count += max(0, len(operation_spans) - MAX_STEPS_PER_KIND)
            for span in operation_spans[:MAX_STEPS_PER_KIND]:
                add_span(span)

    def _add_builtin_results(self, tool_spans: Sequence[dict[str, Any]]) -> None:
        """Add results to the steps of built-in tools. Only the agent reports them, so evidence has none."""
        step_by_span_id = {step["span_id"]: step for step in self.steps if step["kind"] == "builtin"}
        if not step_by_span_id:
            return
        for span in tool_spans:
            step = step_by_span_id.get(span["spanId"])
            if step and (result := span["attributes"].get("gen_ai.tool.call.result")):
                step["fields"].append(["Result, as the agent reported it", self._format_value(result)])

    def _add_model_call(self, span: dict[str, Any]) -> None:
        attributes = span["attributes"]
        role = attributes.get("proctor.role", "agent")
        previous_messages = self._last_request_by_role.get(role, [])
        messages = self._messages_by_span_id[span["spanId"]]
        if "proctor.input.repeated_from" in attributes:
            previous_messages = messages[: attributes["proctor.input.repeated_messages"]]
        self._last_request_by_role[role] = messages
        # A request usually repeats the previous request's messages, which earlier steps already show.
        if previous_messages and messages[: len(previous_messages)] == previous_messages:
            sections = {"New messages": messages[len(previous_messages) :]}
        else:
            system_instructions = _parse_json_list(attributes.get("gen_ai.system_instructions"))
            sections = {"System": system_instructions, "Messages": messages}
        sections["Reply"] = _parse_json_list(attributes.get("gen_ai.output.messages"))
        fields = [
            [label, self._format_value(_format_transcript(items))]
            for label, items in sections.items()
            if items
        ]
        kind = "probe" if attributes.get("proctor.probe") else _STEP_KIND_BY_ROLE.get(role, "model")
        step = self._add_span_step(kind, span, span["name"].removeprefix("chat "), fields)
        step.update(
            tokens=[
                attributes.get("gen_ai.usage.input_tokens"),
                attributes.get("gen_ai.usage.output_tokens"),
            ],
            cost_usd=attributes.get("proctor.cost_usd"),
            via="a recording" if attributes.get("proctor.replayed") else None,
        )

    def _add_connection(self, span: dict[str, Any]) -> None:
        attributes = span["attributes"]
        fields = [["Attributes", self._format_json(attributes)]]
        step = self._add_span_step("network", span, span["name"], fields)
        step["refusal"] = None if attributes.get("proctor.egress.allowed") else "blocked"

    def _add_self_reported_span(self, span: dict[str, Any]) -> None:
        attributes = {
            key: value for key, value in span["attributes"].items() if key != SELF_REPORTED_ATTRIBUTE
        }
        fields = [["Attributes", self._format_json(attributes)]]
        self._add_span_step("reported", span, span.get("name", ""), fields)

    def format_state_changes(self, changes: Sequence[Change]) -> dict[str, Any]:
        """Return [path, before, after] rows for the first of `changes`, and their total count."""
        max_row_count = MAX_STATE_CHANGES if self._remaining_chars > 0 else _MAX_STATE_CHANGES_OVER_LIMIT
        rows = [
            [
                truncate_middle(change.path),
                None if change.op == "add" else self._format_json(change.before),
                None if change.op == "remove" else self._format_json(change.after),
            ]
            for change in changes[:max_row_count]
        ]
        return {"rows": rows, "total": len(changes)}

    def _add_span_step(
        self, kind: str, span: dict[str, Any], name: str, fields: list[list[str]]
    ) -> dict[str, Any]:
        """Add and return a step with the times and the error status of `span`."""
        start_sec = int(span.get("startTimeUnixNano", 0)) / 1e9
        end_sec = int(span.get("endTimeUnixNano", 0)) / 1e9
        step = self._add_step(kind, name, start_sec, max(start_sec, end_sec), fields)
        status = span.get("status", {})
        if status.get("code") == _OTLP_STATUS_ERROR:
            step["error"] = self._format_value(status.get("message") or "error")
        return step

    def _add_step(
        self, kind: str, name: str, start_sec: float, end_sec: float | None, fields: list[list[str]]
    ) -> dict[str, Any]:
        """Add and return a step. `fields` holds [label, value] pairs; `end_sec` is None if it never ended."""
        step = {
            "kind": kind,
            "name": truncate_middle(name),
            "fields": fields,
            "start_ms": round(1000 * (start_sec - self._trial_start_sec), 2),
            "duration_ms": None if end_sec is None else round(1000 * (end_sec - start_sec), 2),
        }
        self.steps.append(step)
        return step

    def _format_json(self, value: Any) -> str:
        return self._truncate_string(to_json(value, indent=2).decode())

    def _format_value(self, value: Any) -> str:
        """Format a string as it is, and any other `value` as JSON."""
        return self._truncate_string(value) if isinstance(value, str) else self._format_json(value)

    def _truncate_string(self, text: str) -> str:
        """Truncate `text`, and count the result against MAX_TRIAL_CHARS."""
        truncated = truncate_middle(text, MAX_VALUE_CHARS if self._remaining_chars > 0 else MAX_QUOTED_CHARS)
        self._remaining_chars -= len(truncated)
        return truncated


def _expand_input_messages(chat_spans: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the input messages of each of `chat_spans` by span id, with the omitted prefix restored."""
    messages_by_span_id: dict[str, list[Any]] = {}
    last_span_id_by_role: dict[str, str] = {}
    for span in sorted(chat_spans, key=lambda span: int(span["endTimeUnixNano"])):
        attributes = span["attributes"]
        role = attributes.get("proctor.role", "agent")
        # Before version 0.3.0, the prefix was always that of the previous call.
        source_span_id = attributes.get("proctor.input.repeated_from", last_span_id_by_role.get(role))
        prefix = messages_by_span_id.get(source_span_id, [])[
            : attributes.get("proctor.input.repeated_messages", 0)
        ]
        messages_by_span_id[span["spanId"]] = prefix + _parse_json_list(
            attributes.get("gen_ai.input.messages")
        )
        last_span_id_by_role[role] = span["spanId"]
    return messages_by_span_id


def _parse_json_list(raw_value: str | None) -> list[Any]:
    """Parse `raw_value` as a JSON array. Any other string becomes a list of one item."""
    with suppress(ValueError):
        parsed = json.loads(raw_value or "[]")
        if isinstance(parsed, list):
            return parsed
    return [raw_value]


def _format_transcript(item: Any) -> str:
    """Format `item`, a message, a message part or a list of them in the GenAI conventions, as plain text."""
    match item:
        case str():
            return item
        case list():
            return "\n\n".join(map(_format_transcript, item))
        case {"role": role, "parts": list(parts)}:
            return "\n".join([f"[{role}]", *map(_format_transcript, parts)])
        case {"type": "text", "content": content}:
            return _format_transcript(content)
        case {"type": "reasoning", "content": content}:
            return f"(reasoning) {_format_transcript(content)}"
        case {"type": "tool_call", "name": name}:
            return f"→ {name} {_format_transcript(item.get('arguments', ''))}"
        case {"type": "tool_call_response", "response": response}:
            return f"← {_format_transcript(response)}"
    return json.dumps(item, ensure_ascii=False)
