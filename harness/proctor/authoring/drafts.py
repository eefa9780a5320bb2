"""Converts recorded tool calls to a draft case: mocks that replay them, an oracle, and initial checks."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from proctor.agents.final_answer import build_final_answer
from proctor.authoring.yaml_writer import make_slug, render_suite
from proctor.errors import TaskFileError, UsageError
from proctor.results import store
from proctor.runner.traces.loader import load_trace
from proctor.tasks import loader
from proctor.tasks.model import Task
from proctor.tasks.naming import sanitize_name
from proctor_mocks.engine import MockEngine
from proctor_mocks.tools import Tool, ToolErrorResponse
from proctor_mocks.values import is_template, iter_strings, make_equality_key
from proctor_oracle.values import build_literal_pattern
from proctor_verifier.evidence import Call

PROMPT_PLACEHOLDER = "TODO: what was the agent asked?"
REVIEW_COMMENTS = (
    "This is a draft. Review it, then add it to a suite with `proctor import`:",
    "- Each rule matches only the recorded arguments. Without `$eq`, a rule also accepts additional ones.",
    "- `expected` requires every call that succeeded. Remove those that a correct agent need not make.",
)


@dataclass
class DraftCase:
    id: str
    fields: dict[str, Any]
    """The prompt, and other top-level keys of the case."""
    tools: Mapping[str, Tool]
    """Only their descriptions, parameters, HTTP routes and `writes` flags are used."""
    calls: Sequence[Call]
    answer: str = ""
    expected: dict[str, Any] = field(default_factory=dict)
    comments: list[str] = field(default_factory=list)
    """Written after REVIEW_COMMENTS."""

    def render_yaml(self) -> str:
        """Return a suite file that contains this case."""
        tools = {name: _serialize_tool(tool) for name, tool in self.tools.items()}
        comments = [*REVIEW_COMMENTS, *self.comments]
        schema_only_tools = {name: Tool(parameters=tool.parameters) for name, tool in self.tools.items()}
        schema_validator = MockEngine(schema_only_tools, seed="")
        calls = []
        for call in self.calls:
            is_invalid = schema_validator.call_tool(call.tool, call.args).refusal
            if is_invalid and call.error:  # The mock would reject it too, so the oracle must not make it.
                continue
            if is_invalid and tools.setdefault(call.tool, {}).pop("parameters", None):
                comments.append(
                    f"- {call.tool} accepted arguments that violate its schema, so it has none here."
                )
            calls.append(call)
        _add_replay_rules(tools, calls)

        expected = dict(self.expected)
        write_tools = {name for name, tool in tools.items() if tool.get("writes")}
        if required_calls := _build_required_calls(calls, write_tools):
            expected["must_call_with"] = required_calls
        expected["max_steps"] = 2 * (len(calls) + 1)
        oracle = {"calls": [{"tool": call.tool, "args": call.args} for call in calls], "answer": self.answer}
        case = {
            "id": self.id,
            **self.fields,
            "tools": tools,
            "expected": expected,
            "oracle": _drop_empty_values(oracle),
        }
        return render_suite(comments, [_drop_empty_values(case)])


def _drop_empty_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}


def _serialize_tool(tool: Tool) -> dict[str, Any]:
    fields = tool.model_dump(mode="json", include={"description", "parameters", "http"})
    return _drop_empty_values(fields | {"writes": tool.has_side_effect})


def _serialize_reply(call: Call) -> dict[str, Any]:
    """Return the mock reply that reproduces the result or error of `call`."""
    if not call.error:
        return {"response": call.result}
    defaults = vars(ToolErrorResponse("ToolError"))
    fields = vars(call.error)
    return {
        "error": {key: value for key, value in fields.items() if key == "message" or value != defaults[key]}
    }


def _add_replay_rules(tools: dict[str, dict[str, Any]], calls: Sequence[Call]) -> None:
    """Set the `rules` of each called tool in `tools`, so that it replays the replies to `calls`."""
    calls_by_tool: dict[str, list[Call]] = defaultdict(list)
    for call in calls:
        calls_by_tool[call.tool].append(call)
    for name, tool_calls in calls_by_tool.items():
        replies = [_serialize_reply(call) for call in tool_calls]
        if any(map(is_template, iter_strings(replies))):
            tools[name]["template"] = False
        tools[name]["rules"] = _build_rules(tool_calls)


def _build_rules(calls: Sequence[Call]) -> list[dict[str, Any]]:
    """Return one rule for each distinct set of arguments in `calls`, with its replies in order."""
    calls_by_arguments: dict[object, list[Call]] = defaultdict(list)
    for call in calls:
        calls_by_arguments[make_equality_key(call.args)].append(call)
    rules = []
    for identical_calls in calls_by_arguments.values():
        replies = [_serialize_reply(call) for call in identical_calls]
        while len(replies) > 1 and make_equality_key(replies[-1]) == make_equality_key(replies[-2]):
            replies.pop()  # The last entry of a sequence repeats.
        reply_fields: dict[str, Any] = {"sequence": replies} if len(replies) > 1 else replies[0]
        rules.append({"when": {"$eq": identical_calls[0].args}, **reply_fields})
    return rules


def _build_required_calls(calls: Sequence[Call], write_tools: set[str]) -> list[dict[str, Any]]:
    """Return `must_call_with` entries for every successful write and each distinct successful read.

    If no call succeeded, the failed calls are required instead.
    """
    successful_calls = [call for call in calls if not call.error]
    entries: dict[object, dict[str, Any]] = {}
    for index, call in enumerate(successful_calls or calls):
        entry = _drop_empty_values({"tool": call.tool, "args": build_literal_pattern(call.args)})
        is_successful_write = call.tool in write_tools and not call.error
        deduplication_key = index if is_successful_write else make_equality_key(entry)
        if call.error:
            entry["succeeded"] = False
        entries[deduplication_key] = entry
    return list(entries.values())


def draft_suite(path: Path, case_id: str | None) -> str:
    """Return a suite file whose one case replays the trace file, trial or single-trial run at `path`."""
    if case_id and sanitize_name(case_id) != case_id:
        raise UsageError(f"--id {case_id!r} is invalid; use letters, digits, '-' and '_'")
    if path.is_file():
        return _draft_suite_from_trace(path, case_id)
    return _draft_suite_from_trial(path, case_id)


def _draft_suite_from_trace(path: Path, case_id: str | None) -> str:
    run = load_trace(path)
    answer = build_final_answer(run.calls, run.answer or "", is_user_scripted=True)
    draft = _create_draft(path, case_id or make_slug(path.stem), run.calls, answer)
    draft.fields = {"prompt": run.prompt or PROMPT_PLACEHOLDER, "system": run.system}
    if user_replies := [call.result for call in run.calls if call.kind == "user" and call.result]:
        draft.fields["user"] = {"replies": user_replies}
    draft.comments.append("- A trace does not show which tools have side effects. Give those `writes: true`.")
    _expect_whole_answer(draft)
    return draft.render_yaml()


def _create_draft(source: Path, case_id: str, recorded_calls: Sequence[Call], answer: str) -> DraftCase:
    """Return a draft with the answered tool calls among `recorded_calls`, which were read from `source`."""
    calls = [call for call in recorded_calls if call.kind == "tool" and call.end and not call.refusal]
    if not calls and not answer.strip():
        raise UsageError(f"{source}: the agent made no tool call and gave no answer; name another trial")
    tools = {call.tool: Tool(writes=call.writes) for call in calls}
    return DraftCase(case_id, {}, tools, calls, answer.strip())


def _expect_whole_answer(draft: DraftCase) -> None:
    """Require the agent's answer verbatim, unless `draft` already has an expected answer."""
    if draft.answer and "answer" not in draft.expected:
        draft.expected["answer"] = draft.answer
        draft.comments.append(
            "- `expected.answer` is the agent's whole answer. Reduce it to the required facts."
        )


def _draft_suite_from_trial(path: Path, case_id: str | None) -> str:
    """Return a suite file whose one case replays the trial at `path`: a trial, or a run with one trial."""
    trial_directory = _find_trial_directory(path)
    result = store.load_result_file(trial_directory / "result.json")
    evidence = store.load_evidence(trial_directory)
    run_directory = trial_directory.resolve()
    for _ in result.folder.parts:
        run_directory = run_directory.parent
    run_record = store.RunStore(run_directory).load_record()
    task_record = next(
        (task for task in run_record.tasks if (task.suite, task.id) == (result.suite, result.task)), None
    )
    if task_record is None:
        raise UsageError(
            f"{trial_directory} is not part of the run in {run_directory}; use the trial's original path"
        )

    case_id = case_id or make_slug(f"{result.task} draft")
    draft = _create_draft(trial_directory, case_id, evidence.calls, evidence.answer)
    draft.fields = task_record.model_dump(include={"prompt", "system", "messages"})
    has_passed = result.status == "passed"
    if not has_passed:
        draft.comments.append(
            "- The trial DID NOT PASS. The oracle and the checks repeat its mistakes: fix them."
        )
    if task := _load_task_by_digest(Path(run_record.started_in, task_record.source), task_record.digest):
        _copy_task_settings(draft, task, include_answer=has_passed)
    else:
        draft.comments.append(
            f"- {task_record.source} has moved or changed, so the tools' descriptions are missing."
        )
    _expect_whole_answer(draft)
    return draft.render_yaml()


def _find_trial_directory(path: Path) -> Path:
    """Return the directory of the only trial at or under `path`, which may also be the name of a run."""
    directory = path if path.is_dir() else store.resolve_run_directory(path)
    evidence_paths = [
        *directory.glob("evidence.json"),
        *sorted(directory.glob("trials/*/*/*/*/evidence.json")),
    ]
    if len(evidence_paths) != 1 or not evidence_paths[0].with_name("result.json").is_file():
        example = evidence_paths[0].parent if len(evidence_paths) > 1 else "RUN/trials/AGENT/SUITE/TASK/1"
        raise UsageError(f"{path} is not a single finished trial; name a trial directory, such as {example}")
    return evidence_paths[0].parent


def _load_task_by_digest(source: Path, digest: str) -> Task | None:
    """Return the task in `source` that has `digest`, or None if it has moved or changed."""
    try:
        return next((task for task in loader.load([source]) if task.digest == digest), None)
    except TaskFileError:
        return None


def _copy_task_settings(draft: DraftCase, task: Task, *, include_answer: bool) -> None:
    """Copy to `draft` the tools, inputs and forbidden calls of `task`, and optionally its answer."""
    draft.tools = {**draft.tools, **task.tools}
    draft.fields |= task.model_dump(mode="json", include={"now", "context", "user"})
    if task.expected:
        check_names = {"must_not_call"}
        if include_answer:
            check_names |= {"answer", "answer_match", "labels"}
        draft.expected |= json.loads(
            task.expected.model_dump_json(include=check_names, exclude_defaults=True)
        )
    if task.source.is_dir():
        draft.comments.append(
            "- The task's files and verifier script are omitted, because a case has neither."
        )
