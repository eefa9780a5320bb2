"""The forms in which the Python API accepts the tasks of a run."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from proctor.errors import UsageError
from proctor.options import Options
from proctor.tasks.loader import Paths, load, to_path_list
from proctor.tasks.model import Task

TaskSources = Paths | Mapping[str, Any] | Task | Sequence[Task]


def resolve_tasks(sources: TaskSources, options: Options) -> tuple[list[Task], list[Path]]:
    """Return the tasks in `sources`, and the paths that had to be loaded for them."""
    items: list[Any] = [sources] if isinstance(sources, str | os.PathLike | Mapping | Task) else list(sources)
    if items and all(isinstance(item, Task) for item in items):
        [(key, count)] = Counter(task.key.casefold() for task in items).most_common(1)
        if count > 1:
            raise UsageError(f"the task {key} is passed {count} times; use `attempts`, or distinct ids")
        return items, []
    if not (isinstance(sources, Mapping) or all(isinstance(item, str | os.PathLike) for item in items)):
        type_names = ", ".join(sorted({type(item).__name__ for item in items}))
        raise UsageError(
            "a list of tasks must contain only paths, or only tasks from `proctor.load`; "
            f"got items of type {type_names}"
        )
    paths = [] if isinstance(sources, Mapping) else to_path_list(items)
    source = sources if isinstance(sources, Mapping) else paths
    tasks = load(source, allow_env=options.allow_env, allow_mount=options.allow_mount, skills=options.skills)
    return tasks, paths
