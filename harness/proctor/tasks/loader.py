"""Finds the tasks under a list of paths, and loads each format into the `Task` model.

To add a format, write a loader that passes its tasks to `LoadContext.add_task`, and call it from
`_load_directory` or `_load_file`.
"""

import gc
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from proctor.errors import TaskFileError
from proctor.tasks.formats.context import LoadContext
from proctor.tasks.formats.directory import TaskDirectory, load_task_directory, read_front_matter
from proctor.tasks.formats.discovery import (
    SUITE_SUFFIXES,
    describe_incomplete_task,
    find_task_sources,
    is_suite_document,
)
from proctor.tasks.formats.keyword_cases import load_keyword_cases
from proctor.tasks.formats.suite import load_suite
from proctor.tasks.formats.supersimple import is_supersimple, load_supersimple
from proctor.tasks.model import Task
from proctor.tasks.parsing.document import ErrorCollector, read_document
from proctor.tasks.parsing.mapping import parse_mapping
from proctor.tasks.suite_thresholds import share_suite_thresholds

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

DEFAULT_MAPPING_SUITE_ID = "inline"


def to_path_list(paths: Paths) -> list[Path]:
    """Convert one path, or a sequence of paths, to a list of `Path`."""
    if isinstance(paths, str | os.PathLike):
        return [Path(paths)]
    return [Path(path) for path in paths]


def load(
    paths: Paths | Mapping[str, Any],
    *,
    allow_env: Collection[str] = (),
    allow_mount: Sequence[Path] = (),
    skills: bool | None = None,
    data_files: set[Path] | None = None,
) -> list[Task]:
    """Load the tasks in `paths`: suite files, task directories, or directories that contain either.

    A mapping is loaded as the content of a suite file.
    `allow_env`, `allow_mount` and `skills` are the `Options` fields of the same names. The paths of the data
    files that the tasks reference are added to `data_files`. Raise `TaskFileError` if a file is invalid or
    there are no tasks.
    """
    path_list = [] if isinstance(paths, Mapping) else to_path_list(paths)
    context = LoadContext(allow_env, allow_mount, skills)
    was_gc_enabled = gc.isenabled()
    # Loading allocates millions of long-lived objects, and garbage collection would double its duration.
    gc.disable()
    try:
        if isinstance(paths, Mapping):
            load_suite(parse_mapping({"id": DEFAULT_MAPPING_SUITE_ID, **paths}), context)
            context.errors.raise_if_any()
        else:
            _load_paths(path_list, context)
    finally:
        if was_gc_enabled:
            gc.enable()
    if not context.tasks:
        remedy = "pass a suite file, a directory with a task.md, or a directory that contains either"
        raise TaskFileError(f"{', '.join(map(str, path_list))}: found no tasks; {remedy}")
    if data_files is not None:
        data_files.update(context.data_files, context.response_files)
    return share_suite_thresholds(list(context.tasks.values()))


def _load_paths(paths: list[Path], context: LoadContext) -> None:
    """Load each source under `paths` once, then raise the errors of all of them together."""
    errors = ErrorCollector()
    errors_by_source: dict[str, ErrorCollector] = {}
    for path in paths:
        context.search_root = path if os.path.isdir(path) else None
        with errors:
            for source in find_task_sources(path):
                real_path = os.path.realpath(source)
                if real_path not in errors_by_source:
                    errors_by_source[real_path] = _load_source(source, context)
    referenced_paths = context.data_files.keys() | context.response_files
    for real_path, source_errors in errors_by_source.items():
        # A file that a task references is data, even if it resembles an invalid suite.
        if Path(real_path) not in referenced_paths or real_path in map(os.path.realpath, paths):
            with errors:
                source_errors.raise_if_any()
    errors.raise_if_any()


def _load_source(source: Path, context: LoadContext) -> ErrorCollector:
    """Load the task directory or file `source` into `context`, and return its errors."""
    context.errors = ErrorCollector()
    # A full collector raises in order to stop loading this source, and retains its messages.
    with suppress(TaskFileError), context.errors:
        if source.is_dir():
            _load_directory(source, context)
        else:
            _load_file(source, context, is_explicit=context.search_root is None)
    return context.errors


def _load_directory(path: Path, context: LoadContext) -> None:
    """Detect the format of the task directory `path`, and load it."""
    # Imported lazily, because defining the models of these formats takes 4% of a one-task run.
    from proctor.tasks.formats.benchflow import BENCHFLOW_KEYS, load_benchflow
    from proctor.tasks.formats.harbor import load_harbor

    has_task_toml = os.path.lexists(path / "task.toml")
    if os.path.lexists(path / "task.md"):
        front_matter, body = read_front_matter(TaskDirectory(path, context), "task.md")
        if isinstance(front_matter.value, dict) and BENCHFLOW_KEYS & set(front_matter.value):
            load_benchflow(path, front_matter, body, context)
        elif has_task_toml and not front_matter.value:
            load_harbor(path, context)
        else:
            load_task_directory(path, front_matter, body, context)
    elif has_task_toml:
        load_harbor(path, context)
    else:
        raise TaskFileError(f"{path}: {describe_incomplete_task(path)}")


def _load_file(path: Path, context: LoadContext, is_explicit: bool) -> None:
    """Detect the format of the file `path`, and load it.

    A file that is not a suite is an error if the user passed it (`is_explicit`), and is otherwise ignored.
    """
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        from proctor.tasks.formats.supereval import load_dataset

        load_dataset(path, context)
        return
    if suffix not in SUITE_SUFFIXES:
        raise TaskFileError(
            f"{path}: unsupported file type; pass a .yaml, .json or .jsonl file, or a task directory"
        )
    document = read_document(path)
    if not (is_explicit or is_suite_document(document)):
        return
    if document.value is None:
        raise document.build_error("the file is empty; a suite requires `cases:`")
    if isinstance(document.value, list):
        load_keyword_cases(document, context)
    elif is_supersimple(document.value):
        load_supersimple(document, context)
    else:
        load_suite(document, context)
