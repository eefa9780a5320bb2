"""Entry points of `check` and `lint`, from paths to reports."""

import gc
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from proctor.authoring.check.lint import lint_tasks
from proctor.authoring.check.report import TaskReport
from proctor.options import Options
from proctor.runner.selection import select_tasks
from proctor.tasks import loader


def lint_paths(
    paths: Sequence[Path], options: Options, ignored_rules: Collection[str] = (), include_notes: bool = False
) -> list[TaskReport]:
    """Lint all tasks in `paths`, and return the reports of those that `options` selects."""
    tasks = loader.load(paths, allow_env=options.allow_env, allow_mount=options.allow_mount)
    selected_keys = {task.key for task in select_tasks(tasks, options)}
    gc.freeze()  # Garbage collection passes over the loaded tasks would take longer than linting them.
    try:
        reports = lint_tasks(tasks, ignored_rules=ignored_rules, include_notes=include_notes)
        return [report for report in reports if report.task.key in selected_keys]
    finally:
        gc.unfreeze()


async def check_paths(
    paths: Sequence[Path], options: Options, ignored_rules: Collection[str] = (), include_notes: bool = False
) -> list[TaskReport]:
    """Lint and validate the tasks in `paths`. The runs are saved only if `options.out` is set."""
    # `lint` needs no gateway or sandbox.
    from proctor.authoring.check.saved_trials import check_saved_trials
    from proctor.authoring.check.validator import TaskValidator

    reports = lint_paths(paths, options, ignored_rules, include_notes)
    with tempfile.TemporaryDirectory(prefix="proctor-check-") as temp_directory:
        output_directory = options.out or Path(temp_directory)
        await TaskValidator(replace(options, task=()), output_directory).validate_tasks(reports)
        await check_saved_trials(reports, options, output_directory)
    return reports
