"""`proctor grade`: applies tasks' checks to traces that were recorded elsewhere."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from proctor.errors import UsageError
from proctor.options import Options
from proctor.results.store import Run
from proctor.runner.run import Observer, run_coroutine, run_tasks
from proctor.runner.selection import apply_overrides, select_tasks
from proctor.runner.traces.agent import TraceAgent, remove_sandbox_requirements
from proctor.runner.traces.loader import TRACE_SUFFIXES
from proctor.tasks.loader import Paths, load, to_path_list
from proctor.tasks.model import Task
from proctor.utils.phrases import format_name_list

_UNRECORDED_THRESHOLDS = ("max_cost_usd", "max_p95_latency_ms")


def grade(
    paths: Paths, trace: str | Path, options: Options | None = None, observer: Observer | None = None
) -> Run:
    """Grade the trace file `trace`, or each file in that directory, against the tasks in `paths`."""
    return run_coroutine(grade_async(paths, Path(trace), options or Options(), observer))


async def grade_async(paths: Paths, trace: Path, options: Options, observer: Observer | None = None) -> Run:
    """The asynchronous form of `grade`."""
    path_list = to_path_list(paths)
    tasks = load(path_list)
    selected_tasks = select_tasks(tasks, options)
    _reject_unrecorded_thresholds(apply_overrides(selected_tasks, None, options.thresholds))
    if trace.is_dir():
        path_by_task = _match_trace_files(trace, tasks, selected_tasks)
    else:
        task = _select_single_task(trace, selected_tasks)
        path_by_task = {task.key: trace}
        options = replace(options, task=[task.key])
    agent = TraceAgent(trace, path_by_task, tasks)
    gradable_tasks = [remove_sandbox_requirements(task) for task in tasks]
    options = replace(options, sandbox="none", attempts=1)
    return await run_tasks(gradable_tasks, [agent], options, observer, paths=path_list)


def _reject_unrecorded_thresholds(tasks: Sequence[Task]) -> None:
    for task in tasks:
        for name in _UNRECORDED_THRESHOLDS:
            if getattr(task.thresholds, name) is not None:
                raise UsageError(
                    f"{task.source}: `{name}` cannot be applied to an imported trace; "
                    f"pass --threshold {name}=none"
                )


def _select_single_task(trace_path: Path, tasks: Sequence[Task]) -> Task:
    """Return the only one of `tasks`, or else the only one whose id is the stem of `trace_path`."""
    candidates = tasks if len(tasks) == 1 else [task for task in tasks if task.id == trace_path.stem]
    if len(candidates) != 1:
        task_keys = format_name_list([task.key for task in tasks], 5)
        raise UsageError(f"--trace {trace_path} could be of any of {task_keys}; select one with --task")
    return candidates[0]


def _match_trace_files(
    directory: Path, tasks: Sequence[Task], selected_tasks: Sequence[Task]
) -> Mapping[str, Path]:
    """Map the key of each of `selected_tasks` that has a trace in `directory` to that file."""
    task_ids = {task.id for task in tasks}
    selected_tasks_by_id = defaultdict(list)
    for task in selected_tasks:
        selected_tasks_by_id[task.id].append(task)
    path_by_task: dict[str, Path] = {}
    for path in sorted(directory.iterdir()):
        if path.suffix.lower() not in TRACE_SUFFIXES or path.name.startswith("."):
            continue
        if path.stem not in task_ids:
            raise UsageError(f"{path}: no task has the id {path.stem!r}; name the file after its task")
        if path.stem in selected_tasks_by_id:
            task = _select_single_task(path, selected_tasks_by_id[path.stem])
            if path_by_task.setdefault(task.key, path) != path:
                raise UsageError(
                    f"{path_by_task[task.key]} and {path} are both traces of {task.key}; remove one"
                )
    if not path_by_task:
        raise UsageError(f"--trace {directory} has no trace of a selected task; name each file TASK_ID.json")
    return path_by_task
