"""Substitutes `${NAME}` in Harbor and BenchFlow tasks with the host variables that `--allow-env` allows."""

import os
import re
from collections.abc import Collection
from typing import Any

from proctor.tasks.model import FrozenModel, Task

_ENTIRE_VALUE_PATTERN = re.compile(r"\A\$\{([^}:]+)(?::-(.*))?\}\Z")
_EMBEDDED_PATTERN = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_PATTERN_BY_FIELD = {"env": _ENTIRE_VALUE_PATTERN, "headers": _EMBEDDED_PATTERN}


def substitute_host_variables(task: Task, allowed_names: Collection[str]) -> Task:
    """Return `task` with its variables substituted. A variable that is unavailable sets `refusal`."""
    substituted_task: Task = _substitute_recursively(task, allowed_names, [])
    return substituted_task


def describe_missing_variables(missing_names: Collection[str], allowed_names: Collection[str]) -> str:
    """Return the skip reason, with its remedy, for a task that requires the variables `missing_names`."""
    unique_names = dict.fromkeys(missing_names)
    flags = " ".join(f"--allow-env {name}" for name in unique_names if name not in allowed_names)
    remedy = f"pass {flags}" if flags else "set them before the run"
    return f"it reads host variables that are unset or not allowed ({', '.join(unique_names)}); {remedy}"


def _substitute_recursively(value: Any, allowed_names: Collection[str], missing_names: list[str]) -> Any:
    """Substitute the `env` and `headers` fields under `value`, and append failures to `missing_names`."""
    if isinstance(value, list):
        return [_substitute_recursively(item, allowed_names, missing_names) for item in value]
    if not isinstance(value, FrozenModel):
        return value
    is_skippable = hasattr(value, "refusal")
    if is_skippable:
        missing_names = []  # A variable that only the oracle requires skips only the oracle.

    def resolve_variable(match: re.Match[str]) -> str:
        name, default = match.groups()
        if name in allowed_names and name in os.environ:
            return os.environ[name]
        if default is None:
            missing_names.append(name)
        return default or ""

    updates: dict[str, Any] = {}
    for field_name, field_value in value:
        if pattern := _PATTERN_BY_FIELD.get(field_name):
            updates[field_name] = {
                key: pattern.sub(resolve_variable, item) for key, item in field_value.items()
            }
        else:
            updates[field_name] = _substitute_recursively(field_value, allowed_names, missing_names)
    if is_skippable and missing_names:
        skip_reasons = (updates["refusal"], describe_missing_variables(missing_names, allowed_names))
        updates["refusal"] = "; ".join(filter(None, skip_reasons))
    return value.model_copy(update=updates)
