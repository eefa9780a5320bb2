"""The first phase of a run: validates the options, selects the tasks and builds the record."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from proctor.agents.base import Agent
from proctor.errors import UsageError
from proctor.options import Options, SandboxKind
from proctor.results.baseline import load_baseline, load_baseline_for_update
from proctor.results.recorded_options import format_flag, serialize_options
from proctor.results.removed_tasks import RunScope
from proctor.results.schema import GATE_VERSION, MAX_TRIALS, AgentRecord, Baseline, RunRecord, generate_run_id
from proctor.runner.selection import DISABLED_THRESHOLD_VALUES, apply_overrides, select_shard, select_tasks
from proctor.runner.task_records import TaskRecordBuilder
from proctor.tasks.host_rules import HostRule
from proctor.tasks.model import Task
from proctor.tasks.versions import find_matching_versions
from proctor.utils.digest import hash_value

_MAX_LATENCY_SCALE = 1e6
_MAX_TIMEOUT_SEC = 1e8


@dataclass(frozen=True)
class RunPlan:
    """What a run will execute. Building a plan writes nothing."""

    options: Options
    agents: Sequence[Agent]
    tasks: list[Task]
    """The selected tasks, with the overrides in `options` applied."""
    record: RunRecord
    record_builder: TaskRecordBuilder
    """Holds the expected files to copy into the run directory."""
    source_directories: set[Path]
    """The directories of all loaded tasks. Unselected tasks' answers must be hidden from the agent too."""
    deadline: float | None
    """The event loop time at which --timeout expires."""


def plan_run(
    loaded_tasks: Sequence[Task], agents: Sequence[Agent], options: Options, paths: Sequence[Path]
) -> RunPlan:
    """Return the plan for running `agents` on the `loaded_tasks` that `options` selects."""
    validate_option_values(options)
    _validate_option_combinations(options)
    deadline = asyncio.get_running_loop().time() + options.timeout_sec if options.timeout_sec else None

    attempts = 1 if options.attempt else options.attempts
    selected_tasks = apply_overrides(select_tasks(loaded_tasks, options), attempts, options.thresholds)
    tasks = select_shard(selected_tasks, options.shard)
    trial_count = len(agents) * sum(task.attempts for task in tasks)
    if trial_count > MAX_TRIALS:
        raise UsageError(
            f"{trial_count:,} trials exceed the per-run limit of {MAX_TRIALS:,}; "
            "reduce the tasks or --attempts, or use --shard"
        )

    record_builder = TaskRecordBuilder()
    record = RunRecord(
        id=generate_run_id(),
        started_at=datetime.now(UTC),
        seed=choose_seed(options),
        sandbox="none",
        options=serialize_options(options),
        agents=[AgentRecord.model_validate(agent, from_attributes=True) for agent in agents],
        thresholds={task.suite: task.thresholds for task in tasks},
        tasks=[record_builder.build_record(task) for task in tasks],
        paths=[str(path) for path in paths],
        started_in=str(Path.cwd()),
        partial=len(tasks) < len(loaded_tasks),
        versions=find_matching_versions(paths, loaded_tasks),
        sharded_from=_hash_shard_set(selected_tasks) if options.shard else None,
        gate_version=GATE_VERSION,
    )
    record.baseline = _load_run_baseline(options, record, loaded_tasks)
    source_directories = {task.source_directory for task in loaded_tasks}
    return RunPlan(options, agents, tasks, record, record_builder, source_directories, deadline)


def validate_option_values(options: Options) -> None:
    for name, value in vars(options).items():
        if value == "":  # Usually an unset shell variable.
            raise UsageError(f"{format_flag(name)} is empty; pass a value, or omit the option")
    for name in "attempts", "attempt", "jobs":
        value = getattr(options, name)
        if value is not None and value < 1:
            raise UsageError(f"--{name} must be 1 or more, got {value}")
    for entry in options.allow_host:
        try:
            HostRule.parse(entry)
        except ValueError as error:
            raise UsageError(f"--allow-host: {error}") from None
    sandbox_kinds = get_args(SandboxKind)
    if options.sandbox not in sandbox_kinds:
        raise UsageError(f"--sandbox must be one of {', '.join(sandbox_kinds)}, got {options.sandbox!r}")
    if not 0 <= options.latency_scale < _MAX_LATENCY_SCALE:
        raise UsageError(
            f"--latency-scale must be 0 or more and less than {_MAX_LATENCY_SCALE:,.0f}, "
            f"got {options.latency_scale}"
        )
    if options.timeout_sec is not None and not 0 < options.timeout_sec < _MAX_TIMEOUT_SEC:
        raise UsageError(
            f"--timeout must be more than 0 and less than {_MAX_TIMEOUT_SEC:,.0f} seconds, "
            f"got {options.timeout_sec}"
        )


def _validate_option_combinations(options: Options) -> None:
    if options.thresholds.get("max_score_drop") not in DISABLED_THRESHOLD_VALUES and not options.baseline:
        raise UsageError(
            f"--threshold max_score_drop={options.thresholds['max_score_drop']} requires --baseline, "
            "the run or file to compare with"
        )
    if options.resume and not options.out:
        raise UsageError("--resume requires --out, the directory of the run to resume")
    if options.attempt and options.attempts:
        raise UsageError(
            f"--attempt {options.attempt} runs one trial of each task, "
            f"and cannot be combined with --attempts {options.attempts}"
        )
    if options.update_baseline and not options.baseline:
        raise UsageError("--update-baseline requires --baseline, the file to update")


def choose_seed(options: Options) -> int:
    if options.seed is not None:
        return options.seed
    # Mock responses are part of a recorded model request, so recording and replay need a fixed seed.
    if options.record or options.replay:
        return 0
    return secrets.randbelow(10**9)


def _hash_shard_set(tasks: Sequence[Task]) -> str:
    """Return the digest that all shards of `tasks` share, which `merge` compares."""
    task_digests = {task.key: task.digest for task in tasks}
    thresholds_by_suite = {task.suite: task.thresholds for task in tasks}
    return hash_value([task_digests, thresholds_by_suite], dict)


def _load_run_baseline(options: Options, record: RunRecord, loaded_tasks: Sequence[Task]) -> Baseline | None:
    """Load --baseline. Return None if it is not set, or if --update-baseline will create it."""
    if not options.baseline:
        return None
    if options.update_baseline and not load_baseline_for_update(Path(options.baseline)):
        return None
    task_records = record.tasks
    if record.partial:
        # A separate builder, so that the expected files of unselected tasks are not copied.
        record_builder = TaskRecordBuilder()
        task_records = [record_builder.build_record(task) for task in loaded_tasks]
    return load_baseline(
        options.baseline, [agent.name for agent in record.agents], RunScope.from_record(record, task_records)
    )
