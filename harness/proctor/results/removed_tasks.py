"""Distinguishes the baseline's tasks that were removed from those that a run's paths merely exclude."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from proctor.errors import TaskFileError
from proctor.results.schema import BaselineEntry, RunRecord, TaskRecord
from proctor.tasks.formats.discovery import find_task_sources
from proctor.tasks.loader import load


@dataclass(frozen=True)
class RunScope:
    """The tasks that a run loaded, and the paths that it loaded them from."""

    tasks: Sequence[TaskRecord]
    paths: Sequence[str]
    base_directory: str
    """The directory that `paths` and the tasks' sources are relative to."""

    @classmethod
    def from_record(cls, record: RunRecord, tasks: Sequence[TaskRecord] | None = None) -> "RunScope":
        """A run from another machine is resolved against the working directory."""
        base_directory = record.started_in if os.path.isdir(record.started_in) else "."
        return cls(tasks or record.tasks, record.paths, base_directory)

    def resolve_path(self, path: str) -> Path:
        return Path(os.path.abspath(os.path.join(self.base_directory, path)))


def make_source_relative(source: str, working_directory: str) -> str:
    return os.path.relpath(os.path.join(working_directory, source), working_directory)


def find_removed_tasks(entries: Mapping[str, BaselineEntry], scope: RunScope) -> list[str]:
    """Return the keys in `entries` whose task is not in `scope.tasks`, and does not exist elsewhere."""
    loaded_keys = {task.key for task in scope.tasks}
    missing_sources = {key: entry.source for key, entry in entries.items() if key not in loaded_keys}
    if not missing_sources:
        return []
    excluded_sources = _find_excluded_sources(set(filter(None, missing_sources.values())), entries, scope)
    sourceless_keys = {key for key, source in missing_sources.items() if source is None}
    excluded_keys = _find_nearby_tasks(sourceless_keys, scope) if sourceless_keys else set()
    return [
        key
        for key, source in missing_sources.items()
        if source not in excluded_sources and key not in excluded_keys
    ]


def _find_excluded_sources(
    sources: Iterable[str], entries: Mapping[str, BaselineEntry], scope: RunScope
) -> set[str]:
    """Return the `sources` that still exist, outside the paths of `scope`.

    The checkout or the working directory may differ from the baseline's. A source is therefore located
    relative to the tasks that both have.
    """
    source_pairs = {
        (entry.source, task.source)
        for task in scope.tasks
        if (entry := entries.get(task.key)) and entry.source
    }
    directory_pairs = {
        (scope.resolve_path(old_source).parent, scope.resolve_path(new_source).parent)
        for old_source, new_source in source_pairs
    } or {(scope.resolve_path("."), scope.resolve_path("."))}
    loaded_paths = set(map(scope.resolve_path, {*scope.paths, *(task.source for task in scope.tasks)}))
    loaded_sources = {old_source for old_source, _ in source_pairs}

    def is_excluded(source: str) -> bool:
        for old_directory, new_directory in directory_pairs:
            relative_path = os.path.relpath(scope.resolve_path(source), old_directory)
            path = Path(os.path.normpath(new_directory / relative_path))
            if (os.path.isfile(path) or _is_task_directory(path)) and loaded_paths.isdisjoint(
                [path, *path.parents]
            ):
                return True
        return False

    return {source for source in sources if source not in loaded_sources and is_excluded(source)}


def _find_nearby_tasks(task_keys: set[str], scope: RunScope) -> set[str]:
    """Return the `task_keys` that exist beside the run's paths. Older baselines do not store sources."""
    parent_directories_by_suite = defaultdict(set)
    for suite, source in {(task.suite, task.source) for task in scope.tasks}:
        parent_directories_by_suite[suite].add(scope.resolve_path(source).parent)
    existing_keys = set()
    other_suite_keys = set()
    for task_key in task_keys:
        suite, _, task_id = task_key.partition("/")
        if suite not in parent_directories_by_suite:
            other_suite_keys.add(task_key)
        elif any(_is_task_directory(directory / task_id) for directory in parent_directories_by_suite[suite]):
            existing_keys.add(task_key)
    if other_suite_keys:
        working_directory = scope.resolve_path(".")
        paths = {scope.resolve_path(path) for path in scope.paths}
        # The parent of the working directory is outside the project.
        for directory in {path.parent for path in paths if not working_directory.is_relative_to(path)}:
            existing_keys |= other_suite_keys & _load_task_keys(directory)
    return existing_keys


def _load_task_keys(directory: Path) -> set[str]:
    """Return the keys of the valid tasks under `directory`."""
    task_keys: set[str] = set()
    with suppress(OSError):
        for source in find_task_sources(directory):
            with suppress(TaskFileError):
                task_keys.update(task.key for task in load(source))
    return task_keys


def _is_task_directory(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in ("task.md", "task.toml"))
