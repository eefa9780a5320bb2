"""Builds the `TaskRecord` entries of `run.json`."""

import os
import shutil
from pathlib import Path

from proctor.results.schema import TaskRecord
from proctor.tasks.model import Task, Verifier
from proctor.utils.digest import hash_tree, hash_value


class TaskRecordBuilder:
    """Builds task records, hashing each file or directory that tasks share only once."""

    def __init__(self) -> None:
        self._digest_by_verifier_directory: dict[Path, str] = {}
        self._destination_by_expected_file: dict[Path, str] = {}

    def build_record(self, task: Task) -> TaskRecord:
        return TaskRecord(
            suite=task.suite,
            id=task.id,
            digest=task.digest,
            source=str(task.source),
            format=task.format,
            prompt=task.prompt,
            system=task.system,
            messages=task.messages,
            description=task.description,
            tags=task.tags,
            difficulty=task.difficulty,
            attempts=task.attempts,
            required_passes=task.required_passes or task.attempts,
            setup_digest=task.setup_digest,
            script_digest=self._hash_verifier(task.verifier) if task.verifier else None,
            checked_files=task.expected.list_file_paths() if task.expected else [],
            metrics=list(task.expected.metrics) if task.expected else [],
            label=task.expected.label if task.expected else None,
            vars_digest=hash_value(task.baseline_vars) if task.baseline_vars else None,
            expected_files={
                artifact.source: self._register_expected_file(artifact.expected)
                for artifact in task.artifacts or ()
                if artifact.expected and artifact.expected.is_file()
            },
        )

    def copy_expected_files(self, run_directory: Path) -> None:
        """Copy the expected artifact files of every record built so far into `run_directory`."""
        for source, relative_path in self._destination_by_expected_file.items():
            destination = run_directory / relative_path
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, destination)

    def _hash_verifier(self, verifier: Verifier) -> str:
        """Hash the files and settings of `verifier`, except `expected.yaml`, which regrading may change."""
        directory = verifier.folder
        if directory not in self._digest_by_verifier_directory:
            names = set(os.listdir(directory)) - {"expected.yaml", "__pycache__"}
            digests = {name: hash_tree(directory / name) for name in names if (directory / name).exists()}
            self._digest_by_verifier_directory[directory] = hash_value(digests)
        settings = verifier.model_dump(exclude_defaults=True, exclude={"folder", "env", "environment"})
        return hash_value([self._digest_by_verifier_directory[directory], settings], hash_tree)

    def _register_expected_file(self, path: Path) -> str:
        """Register `path` for `copy_expected_files`. Return its destination in the run directory."""
        if path not in self._destination_by_expected_file:
            self._destination_by_expected_file[path] = f"expected/{hash_tree(path)[:16]}/{path.name}"
        return self._destination_by_expected_file[path]
