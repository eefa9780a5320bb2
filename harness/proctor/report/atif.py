"""Exports stored trials in Harbor's Agent Trajectory Interchange Format (ATIF), from the host's spans."""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from proctor.errors import UsageError
from proctor.results.schema import RunRecord, TaskRecord, TrialResult
from proctor.results.store import Run, RunStore, load_evidence, load_result
from proctor.tracing import SELF_REPORTED_ATTRIBUTE, read_spans
from proctor.utils.atomic_write import write_atomically
from proctor.utils.escaping import escape_json_for_terminal

ATIF_VERSION = "ATIF-v1.8"
TRAJECTORY_FILENAME = "trajectory.json"
_TRIAL_DIRECTORY_DEPTH = 5
"""The number of path components in trials/AGENT/SUITE/TASK/ATTEMPT."""

_JsonObject = dict[str, Any]


def render_trial_trajectory(trial_directory: Path) -> str:
    """Return the ATIF JSON of the trial in `trial_directory`, which must be inside its run directory."""
    result = load_result(trial_directory)
    assert result
    ancestors = trial_directory.resolve().parents
    if len(ancestors) >= _TRIAL_DIRECTORY_DEPTH:
        run_directory = ancestors[_TRIAL_DIRECTORY_DEPTH - 1]
    else:
        run_directory = trial_directory  # `load_record` reports that this is not a run directory.
    record = RunStore(run_directory).load_record()
    return _render_trajectory(trial_directory, record, {task.key: task for task in record.tasks}, result)


def write_trajectories(run: Run, output_directory: Path | None) -> list[Path]:
    """Write the trajectory of each trial of `run`, and return the file paths.

    Each file goes in its trial directory, or at the same relative path under `output_directory` if given.
    """
    task_by_key = {task.key: task for task in run.record.tasks}
    paths = []
    for result in run.results:
        path = (output_directory or run.folder) / result.folder / TRAJECTORY_FILENAME
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(
            path, _render_trajectory(run.folder / result.folder, run.record, task_by_key, result)
        )
        paths.append(path)
    return paths


def _render_trajectory(
    trial_directory: Path, record: RunRecord, task_by_key: Mapping[str, TaskRecord], result: TrialResult
) -> str:
    task_key = f"{result.suite}/{result.task}"
    task = task_by_key.get(task_key)
    agent = next((agent for agent in record.agents if agent.name == result.agent), None)
    if not agent or not task:
        raise UsageError(
            f"{trial_directory} (task {task_key}, agent {result.agent}) is not a trial of run {record.id}; "
            "move it back to its own run directory"
        )
    try:
        steps = list(_iter_steps(trial_directory, task))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UsageError(f"{trial_directory / 'trace.jsonl'} is corrupt; restore it from a backup") from None
    cached_tokens = sum(step["metrics"].get("cached_tokens", 0) for step in steps if _is_model_step(step))
    trajectory = {
        "schema_version": ATIF_VERSION,
        "session_id": record.id,
        "trajectory_id": "/".join(map(str, (record.id, *result.key))),
        "agent": _drop_null_fields(
            name=agent.name, version=agent.digest[:12] or "unknown", model_name=agent.model
        ),
        "steps": [{"step_id": step_id, **step} for step_id, step in enumerate(steps, 1)],
        "final_metrics": _drop_null_fields(
            total_prompt_tokens=_sum_metric(steps, "prompt_tokens"),
            total_completion_tokens=_sum_metric(steps, "completion_tokens"),
            total_cost_usd=_sum_metric(steps, "cost_usd"),
            total_cached_tokens=cached_tokens or None,
            total_steps=len(steps),
        ),
        "extra": result.model_dump(
            mode="json", include={"suite", "task", "attempt", "status", "reward", "reason"}
        ),
    }
    return escape_json_for_terminal(json.dumps(trajectory, indent=1)) + "\n"


def _is_model_step(step: _JsonObject) -> bool:
    return "metrics" in step


def _sum_metric(steps: list[_JsonObject], metric_name: str) -> float | None:
    """Sum `metric_name` over the model steps. Return None if there are none, or if any lacks the metric."""
    values = [step["metrics"].get(metric_name) for step in steps if _is_model_step(step)]
    return sum(values) if values and None not in values else None


def _iter_steps(trial_directory: Path, task: TaskRecord) -> Iterator[_JsonObject]:
    """Yield the task's initial messages, the traced steps, and the answer unless it is the last reply."""
    if task.system:
        yield {"source": "system", "message": task.system}
    for message in task.messages:
        source = "agent" if message.role == "assistant" else message.role
        yield {"source": source, "message": message.content, "is_copied_context": True}

    trace_path = trial_directory / "trace.jsonl"
    steps = _convert_spans(read_spans(trace_path), task.prompt) if trace_path.exists() else []
    if not steps:
        steps = [{"source": "user", "message": task.prompt}]
    yield from steps

    if (trial_directory / "evidence.json").exists():
        answer = load_evidence(trial_directory).answer.strip()
        is_last_reply = _is_model_step(steps[-1]) and steps[-1]["message"].strip() == answer
        if answer and not is_last_reply:
            yield {"source": "agent", "message": answer}


def _convert_spans(spans: list[_JsonObject], task_prompt: str) -> list[_JsonObject]:
    """Convert the prompts, agent model calls and tool calls among `spans` to ATIF steps."""
    steps: list[_JsonObject] = []
    for span in spans:
        attributes = span["attributes"]
        if attributes.get(SELF_REPORTED_ATTRIBUTE):
            continue
        timestamp = datetime.fromtimestamp(int(span["startTimeUnixNano"]) / 1e9, UTC).isoformat()
        match attributes.get("gen_ai.operation.name"):
            case "invoke_agent":
                prompt = attributes.get("proctor.step.prompt", task_prompt)
                steps.append({"timestamp": timestamp, "source": "user", "message": prompt})
            case "chat" if attributes.get("proctor.role") == "agent" and not attributes.get("proctor.probe"):
                if attributes.get("gen_ai.usage.input_tokens") or not attributes.get("error.type"):
                    steps.append(
                        {"timestamp": timestamp, "source": "agent", **_build_reply_fields(attributes)}
                    )
            case "execute_tool":
                # A tool call belongs to the last model reply. Without a model, each call is its own step.
                if not steps or not _is_model_step(steps[-1]):
                    steps.append({"timestamp": timestamp, "source": "agent", "message": ""})
                _add_tool_call(steps[-1], span)
    return steps


def _build_reply_fields(attributes: _JsonObject) -> _JsonObject:
    """Return the step fields for the chat span that has `attributes`."""
    choices = json.loads(attributes.get("gen_ai.output.messages", "[]"))
    parts = choices[0]["parts"] if choices else []

    def join_parts(part_type: str) -> str:
        return "\n".join(part["content"] for part in parts if part["type"] == part_type)

    return _drop_null_fields(
        model_name=attributes.get("gen_ai.response.model") or attributes.get("gen_ai.request.model"),
        message=join_parts("text"),
        reasoning_content=join_parts("reasoning") or None,
        llm_call_count=1,
        metrics=_drop_null_fields(
            prompt_tokens=attributes.get("gen_ai.usage.input_tokens"),
            completion_tokens=attributes.get("gen_ai.usage.output_tokens"),
            cached_tokens=attributes.get("gen_ai.usage.cache_read.input_tokens"),
            cost_usd=attributes.get("proctor.cost_usd"),
        ),
    )


def _add_tool_call(step: _JsonObject, span: _JsonObject) -> None:
    """Add the tool call in `span` to `step`, with an observation if the call has a result or an error."""
    attributes = span["attributes"]
    call_id = attributes["gen_ai.tool.call.id"]
    arguments = json.loads(attributes["gen_ai.tool.call.arguments"])
    call = {
        "tool_call_id": call_id,
        "function_name": attributes["gen_ai.tool.name"],
        "arguments": arguments if isinstance(arguments, dict) else {"input": arguments},
        "extra": {"kind": attributes["proctor.tool.kind"], "via": attributes["proctor.tool.via"]},
    }
    step.setdefault("tool_calls", []).append(call)
    if error_type := attributes.get("error.type"):
        result = {"content": span["status"]["message"], "extra": {"error": error_type}}
    elif result_json := attributes.get("gen_ai.tool.call.result"):
        result = {"content": json.loads(result_json) if result_json.startswith('"') else result_json}
    else:
        return
    step.setdefault("observation", {"results": []})["results"].append({"source_call_id": call_id, **result})


def _drop_null_fields(**fields: Any) -> _JsonObject:
    return {name: value for name, value in fields.items() if value is not None}
