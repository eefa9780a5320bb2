"""Trials that a reviewer saved into their task, for `proctor check` to grade again.

They are stored under `.proctor/`, which is not part of a task's digest and which no sandbox receives.
"""

import os
import posixpath
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from proctor.errors import UsageError
from proctor.options import Options
from proctor.results.reviews import ReviewVerdict, TrialReviews
from proctor.results.schema import RunRecord, Status, TaskRecord
from proctor.results.store import Run, load_evidence, save_evidence
from proctor.tasks import loader
from proctor.tasks.model import Task
from proctor.utils.atomic_write import write_atomically
from proctor.utils.digest import hash_value
from proctor.utils.stored_models import SCHEMA_VERSION, StoredModel, load_stored_model

SAVED_TRIAL_FILENAME = "trial.json"
MAX_SAVED_FILES = 500
MAX_SAVED_BYTES = 20 * 1024**2
_MAX_FILENAME_CHARS = 50
_SAVED_TRIALS_PATH = ".proctor/saved-trials"


class SavedTrial(StoredModel):
    """`trial.json`. Its directory also has the trial's `evidence.json`, and its output files in `files/`."""

    schema_version: int = SCHEMA_VERSION
    verdict: ReviewVerdict
    """The verdict that the task must give."""
    notes: list[str] = Field(default_factory=list)
    run: str
    seed: int
    attempt: int
    status: Status
    failed_checks: list[str]
    """With `status`, the result that the task gave when it had `digest`."""
    digest: str
    has_judge_model: bool = False
    """Whether the run had a judge, without which optional judge checks do not apply."""
    setup_digest: str
    checked_files: list[str]
    """The paths that the checks read. One that is not in the evidence did not exist."""
    files: dict[str, str] = Field(default_factory=dict)
    """Maps each output file's path in the sandbox to its name in `files/`."""


class _ManifestFile(StoredModel):
    source: str
    path: str


class _Manifest(StoredModel):
    files: list[_ManifestFile]


def get_saved_trials_directory(task: Task) -> Path:
    directory = task.source_directory / _SAVED_TRIALS_PATH
    return directory if task.line is None else directory / task.source.name / task.id


def list_saved_trials(task: Task) -> list[Path]:
    """Return the directory of each saved trial of `task`."""
    return sorted(path.parent for path in get_saved_trials_directory(task).glob(f"*/{SAVED_TRIAL_FILENAME}"))


def iter_orphaned_directories(tasks: Sequence[Task], options: Options) -> Iterator[tuple[Task, Path]]:
    """Yield each case directory of saved trials whose case or suite file no longer exists.

    Only the files of `tasks` and missing files beside them count. Each comes with the nearest of `tasks`.
    """
    case_by_source = {task.source: task for task in reversed(tasks) if task.line is not None}
    case_by_parent = {source.parent: task for source, task in case_by_source.items()}
    claimed_directories = {get_saved_trials_directory(task) for task in tasks}
    for parent, sibling_case in case_by_parent.items():
        root = parent / _SAVED_TRIALS_PATH
        directories = {path.parents[1] for path in root.glob(f"*/*/*/{SAVED_TRIAL_FILENAME}")}
        loaded_sources = set()
        for directory in sorted(directories - claimed_directories):
            source = parent / directory.parent.name
            if source in case_by_source and source not in loaded_sources:  # A filter may exclude the case.
                loaded_sources.add(source)
                all_cases = loader.load(
                    [source],
                    allow_env=options.allow_env,
                    allow_mount=options.allow_mount,
                    skills=options.skills,
                )
                claimed_directories.update(map(get_saved_trials_directory, all_cases))
            if directory not in claimed_directories and (source in case_by_source or not source.exists()):
                yield case_by_source.get(source, sibling_case), directory


def save_trial(run: Run, trial: TrialReviews) -> Path:
    """Save `trial` into its task with its reviewers' verdict, replacing an earlier copy. Return its path."""
    result = trial.result
    if not trial.verdict:
        raise UsageError("the trial has no reviewer's verdict; add `pass` or `fail` before saving it")
    if result.reward is None:
        raise UsageError(f"the trial was not graded ({result.status}), so it cannot be saved; run it again")
    task_record = next(task for task in run.record.tasks if task.key == f"{result.suite}/{result.task}")
    task = _load_current_task(run.record, task_record)
    if task.steps:
        raise UsageError(f"{task.key} has several steps, and a saved trial can replay only one")
    evidence = load_evidence(run.folder / result.folder)
    source_paths = dict(_iter_output_files(run.folder / result.folder))
    _validate_file_sizes(list(source_paths.values()))
    if task.verifier and task.verifier.sees in ("filesystem", "container") and not source_paths:
        raise UsageError(
            f"the verifier of {task.key} reads the agent's files, and the run stored none of them; "
            "list the outputs in the task's `artifacts`, and run it again"
        )
    saved_trial = SavedTrial(
        verdict=trial.verdict,
        notes=[review.note for review in trial.reviews if review.note],
        run=run.record.id,
        seed=run.record.seed if task_record.seed is None else task_record.seed,
        attempt=result.attempt,
        status=result.status,
        failed_checks=[check.name for check in result.checks if not check.passed],
        digest=task_record.digest,
        has_judge_model=bool(run.record.options.get("judge_model")),
        setup_digest=task_record.setup_digest,
        checked_files=task_record.checked_files,
        # The prefix keeps git and test runners from interpreting a name such as .gitignore or conftest.py.
        files={
            path: f"{index}-{posixpath.basename(path)[-_MAX_FILENAME_CHARS:]}"
            for index, path in enumerate(source_paths, 1)
        },
    )
    name = f"{result.started_at:%Y%m%d-%H%M%S}-{hash_value(result.execution_key, str)[:6]}"
    directory = get_saved_trials_directory(task) / name
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "files" if source_paths else directory).mkdir(parents=True)
    for path, source_path in source_paths.items():
        shutil.copyfile(source_path, directory / "files" / saved_trial.files[path])
    save_evidence(directory, evidence)
    write_atomically(directory / SAVED_TRIAL_FILENAME, saved_trial.model_dump_json(indent=1) + "\n")
    if _load_current_task(run.record, task_record).digest != task.digest:
        shutil.rmtree(directory)
        created_parents = [parent for parent in directory.parents if task.source_directory in parent.parents]
        for parent in created_parents:
            if not any(parent.iterdir()):
                parent.rmdir()
        raise UsageError(
            f"{task.key} uses all of {task.source_directory} as input, so saving would change its digest; "
            "move the task's input files to a subdirectory"
        )
    return directory


def read_saved_files(directory: Path, saved_trial: SavedTrial) -> dict[str, bytes]:
    """Return the content of each output file of the `saved_trial` in `directory`, by its sandbox path."""
    paths = {path: _resolve_file(directory, f"files/{name}") for path, name in saved_trial.files.items()}
    _validate_file_sizes(list(paths.values()))
    return {path: host_path.read_bytes() for path, host_path in paths.items()}


def _load_current_task(record: RunRecord, task_record: TaskRecord) -> Task:
    """Load the task of `task_record` from its source, with the loader options of the run."""
    options: dict[str, Any] = record.options
    source = Path(record.started_in, task_record.source)
    if not os.path.exists(source):  # The run is from another machine.
        source = Path(task_record.source)
    if not os.path.exists(source):
        raise UsageError(f"cannot find {source}; start the command in the directory that contains it")
    tasks = loader.load(
        [source],
        allow_env=options.get("allow_env", ()),
        allow_mount=[Path(record.started_in, path) for path in options.get("allow_mount", ())],
        skills=options.get("skills"),
    )
    for task in tasks:
        if task.id == task_record.id:
            return task
    raise UsageError(f"{source} no longer has the task {task_record.id}; restore it, or run the tasks again")


def _iter_output_files(trial_directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the sandbox path and the stored copy of each artifact of the trial. Logs are excluded."""
    for file in load_stored_model(_Manifest, trial_directory / "artifacts/manifest.json").files:
        if file.path.startswith("artifacts/") and "/__pycache__/" not in file.path:
            yield file.source, _resolve_file(trial_directory, file.path)


def _resolve_file(directory: Path, relative_path: str) -> Path:
    """Return the regular file at `relative_path`, which comes from a stored file and may be any path."""
    path = (directory / relative_path.replace("\0", "")).resolve()
    if not (path.is_relative_to(directory.resolve()) and path.is_file()):
        raise UsageError(f"{relative_path} is not a regular file in {directory}; restore it from a backup")
    return path


def _validate_file_sizes(paths: list[Path]) -> None:
    total_bytes = sum(path.stat().st_size for path in paths)
    if len(paths) > MAX_SAVED_FILES or total_bytes > MAX_SAVED_BYTES:
        raise UsageError(
            f"the trial has {len(paths):,} output files of {total_bytes:,} bytes, and the limit for a saved "
            f"trial is {MAX_SAVED_FILES} files and {MAX_SAVED_BYTES // 1024**2} MiB; "
            "list the outputs in the task's `artifacts`, and run it again"
        )
