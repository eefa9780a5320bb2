"""Selects a run's tasks by filter and shard, and applies the command-line overrides to them."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from pydantic import ValidationError

from proctor.errors import UsageError
from proctor.options import Options
from proctor.results.store import Run, resolve_run_directory
from proctor.tasks.model import Task, Thresholds

DISABLED_THRESHOLD_VALUES = (None, "none", "null")
_DISABLED_VALUE_BY_THRESHOLD = {"pass_rate": 0, "max_error_rate": 1, "fail_on_regression": False}
"""The value that disables each threshold for which None does not."""
_NAME_GETTER_BY_FILTER: dict[str, Callable[[Task], Collection[str]]] = {
    "task": lambda task: (task.id, task.key),
    "tag": lambda task: task.tags,
    "difficulty": lambda task: [task.difficulty] if task.difficulty else [],
}


def select_tasks(tasks: Sequence[Task], options: Options) -> list[Task]:
    """Return the `tasks` that match every filter in `options`. A filter matches if any of its values does."""
    selected_tasks = list(tasks)
    for filter_name, get_names in _NAME_GETTER_BY_FILTER.items():
        patterns = getattr(options, filter_name)
        if not patterns:
            continue
        all_names = {name for task in tasks for name in get_names(task)}
        matched_names: set[str] = set()
        for pattern in patterns:
            matched_names.update(match_names(f"--{filter_name}", pattern, all_names))
        selected_tasks = [task for task in selected_tasks if not matched_names.isdisjoint(get_names(task))]
    if not selected_tasks:
        filters = [
            f"--{name} {pattern!r}"
            for name in _NAME_GETTER_BY_FILTER
            for pattern in getattr(options, name) or ()
        ]
        raise UsageError(f"no task matches all of the filters {' '.join(filters):.300}; remove one")
    if options.rerun_failed:
        return _select_failed_tasks(selected_tasks, Run.open(resolve_run_directory(options.rerun_failed)))
    return selected_tasks


def _select_failed_tasks(tasks: Sequence[Task], previous_run: Run) -> list[Task]:
    """Return the `tasks` whose outcome in `previous_run` is anything but `passed`."""
    outcomes = previous_run.summary.outcomes
    failed_keys = {outcome.task.key for outcome in outcomes if outcome.status != "passed"}
    failed_tasks = [task for task in tasks if task.key in failed_keys]
    if not failed_tasks:
        raise UsageError(
            f"--rerun-failed selects nothing: none of the selected tasks failed in {previous_run.folder}"
        )
    return failed_tasks


def match_names(option_label: str, pattern: str, names: Collection[str]) -> list[str]:
    """Return `[pattern]` if it is one of `names`, or else the `names` that it matches as a glob.

    If nothing matches, raise a UsageError that starts with `option_label`.
    """
    if pattern in names:
        return [pattern]
    if matched_names := fnmatch.filter(names, pattern):
        return matched_names
    suggestions = difflib.get_close_matches(pattern, names, n=3) or sorted(names)[:8]
    hint = f"try {', '.join(map(repr, suggestions))}" if suggestions else "no task sets this field"
    raise UsageError(f"{option_label} {pattern!r} selects nothing; {hint}")


def match_run_agents(run: Run, pattern: str | None, option_label: str = "--agent") -> list[str]:
    """Return the names of the agents of `run` that `pattern` selects, or all of them if it is unset."""
    names = [agent.name for agent in run.record.agents]
    return match_names(option_label, pattern, names) if pattern else names


def match_run_tasks(run: Run, pattern: str) -> list[str]:
    """Return the keys of the tasks of `run` whose id or key `pattern` selects."""
    tasks = run.record.tasks
    names = set(match_names("the task", pattern, {name for task in tasks for name in (task.id, task.key)}))
    return [task.key for task in tasks if names & {task.id, task.key}]


def parse_shard(shard: str) -> tuple[int, int]:
    """Parse `shard`, written I/N, into its 1-based index and the shard count."""
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"--shard {shard}: expected I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])


def select_shard(tasks: list[Task], shard: str | None) -> list[Task]:
    """Return the `tasks` in `shard`. Assignment is round-robin by sorted key, so load order is irrelevant."""
    if shard is None:
        return tasks
    shard_index, shard_count = parse_shard(shard)
    if shard_count > len(tasks):
        raise UsageError(f"--shard {shard}: there are only {len(tasks)} tasks; use fewer shards")
    shard_keys = set(sorted(task.key for task in tasks)[shard_index - 1 :: shard_count])
    return [task for task in tasks if task.key in shard_keys]


def apply_overrides(
    tasks: Sequence[Task], attempts: int | None, threshold_overrides: Mapping[str, object]
) -> list[Task]:
    """Return `tasks` with `attempts`, if set, and `threshold_overrides` applied."""
    # The tasks of a suite share one Thresholds object, so each is validated once.
    thresholds_by_object_id: dict[int, Thresholds] = {}
    updated_tasks = []
    for task in tasks:
        updated_fields: dict[str, object] = {}
        if attempts:
            updated_fields["attempts"] = attempts
            updated_fields["required_passes"] = scale_required_passes(task, attempts)
        if threshold_overrides:
            object_id = id(task.thresholds)
            if object_id not in thresholds_by_object_id:
                thresholds_by_object_id[object_id] = override_thresholds(task.thresholds, threshold_overrides)
            updated_fields["thresholds"] = thresholds_by_object_id[object_id]
        updated_tasks.append(task.model_copy(update=updated_fields) if updated_fields else task)
    return updated_tasks


def scale_required_passes(task: Task, attempts: int) -> int:
    """Scale `task.required_passes` from `task.attempts` to `attempts`, rounding up."""
    required_passes = task.required_passes or task.attempts
    return (required_passes * attempts + task.attempts - 1) // task.attempts


def override_thresholds(thresholds: Thresholds, overrides: Mapping[str, object]) -> Thresholds:
    """Return `thresholds` with `overrides` applied. Raise UsageError for an unknown key or invalid value."""
    values = {
        key: _DISABLED_VALUE_BY_THRESHOLD.get(key) if value in DISABLED_THRESHOLD_VALUES else value
        for key, value in overrides.items()
    }
    metrics = {
        key.removeprefix("metrics."): values.pop(key) for key in overrides if key.startswith("metrics.")
    }
    if metrics:
        values["metrics"] = {
            name: value for name, value in (thresholds.metrics | metrics).items() if value is not None
        }
    try:
        return Thresholds.model_validate(dict(thresholds) | values)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = str(first_error["loc"][0])
        fields = Thresholds.model_fields
        if key not in fields:
            raise UsageError(f"unknown --threshold {key}; expected one of {', '.join(fields)}") from None
        detail = first_error["msg"].replace("Input", "the value")
        description = fields[key].description or ""
        if key not in overrides:
            key = f"{key}.{first_error['loc'][1]}"
        raise UsageError(f"--threshold {key}={overrides[key]}: {detail}. {description}") from None
