"""Combines the thresholds of a suite whose tasks are in several files or directories."""

from collections import defaultdict

from proctor.errors import TaskFileError
from proctor.tasks.model import Task, Thresholds
from proctor_verifier.expected import Scoring

_SUITE_KEYS = Thresholds.model_fields.keys() - Scoring.model_fields.keys()
"""The thresholds that apply to a whole suite. They are not part of a digest."""


def share_suite_thresholds(tasks: list[Task]) -> list[Task]:
    """Return `tasks`, each with every threshold that a task of its suite sets. Raise if two values differ."""
    # The cases of one file share one Thresholds object, so each object is handled once.
    distinct_tasks = {(task.suite, id(task.thresholds)): task for task in tasks}
    defining_tasks: dict[str, dict[str, Task]] = defaultdict(dict)
    for task in distinct_tasks.values():
        for key in sorted(task.thresholds.model_fields_set & _SUITE_KEYS):
            first_task = defining_tasks[task.suite].setdefault(key, task)
            value, first_value = getattr(task.thresholds, key), getattr(first_task.thresholds, key)
            if value != first_value:
                raise TaskFileError(
                    f"{task.source}: the threshold `{key}` is {value}, "
                    f"but {first_value} in {first_task.source}; "
                    f"it applies to the whole suite {task.suite!r}, so set one value"
                )
    updated_thresholds = {}
    for identity, task in distinct_tasks.items():
        inherited_values = {
            key: getattr(defining_task.thresholds, key)
            for key, defining_task in defining_tasks[task.suite].items()
            if key not in task.thresholds.model_fields_set
        }
        if inherited_values:
            updated_thresholds[identity] = task.thresholds.model_copy(update=inherited_values)
    return [
        task.model_copy(update={"thresholds": thresholds})
        if (thresholds := updated_thresholds.get((task.suite, id(task.thresholds))))
        else task
        for task in tasks
    ]
