"""Computes a task's `digest` and `setup_digest`. Baselines store them, so their values must not change."""

import json
from pathlib import Path

from pydantic import BaseModel

from proctor.tasks.model import FrozenModel, Task, Thresholds
from proctor.utils.digest import hash_tree, hash_value
from proctor_verifier.expected import Scoring

_UNHASHED_FIELDS = {
    *("id", "suite", "format", "source", "line", "digest", "setup_digest", "refusal"),
    *("description", "tags", "difficulty", "metadata", "baseline_vars"),
    *("has_soft_limits", "expected_memory_mb"),
}
_GRADING_FIELDS = {
    "expected",
    "verifier",
    "reward",
    "thresholds",
    "oracle",
    "artifacts",
    "attempts",
    "required_passes",
}
"""The fields that are part of `digest` but not of `setup_digest`."""
_HASHED_FIELD_DEFAULTS = {
    name: field.get_default(call_default_factory=True)
    for name, field in Task.model_fields.items()
    if name not in _UNHASHED_FIELDS
}


class TaskHasher:
    """Hashes tasks, and caches the hashes of the tools, state and directories that a suite's cases share."""

    def __init__(self) -> None:
        self._hashes_by_path: dict[Path, str] = {}
        # Each entry references its object, so that the object's id is not reused.
        self._hashes_by_object_id: dict[int, tuple[object, str]] = {}

    def compute_digests(self, task: Task) -> dict[str, str]:
        """Return the values of the `digest` and `setup_digest` fields of `task`."""
        # Default values are omitted, so that a field added in a later release changes no digest.
        fields = {
            name: value
            for name, default in _HASHED_FIELD_DEFAULTS.items()
            if (value := getattr(task, name)) is not default and value != default
        }
        fields["thresholds"] = task.thresholds
        if "state" in fields:
            fields["state"] = self._hash_cached(task.state)
        setup_fields = {name: value for name, value in fields.items() if name not in _GRADING_FIELDS}
        return {
            "digest": hash_value(fields, self._hash_cached),
            "setup_digest": hash_value(setup_fields, self._hash_cached),
        }

    def _hash_cached(self, value: object) -> str:
        """Hash a path's contents, a model or a task's state, at most once per path or object."""
        if isinstance(value, Path):
            if value not in self._hashes_by_path:
                self._hashes_by_path[value] = hash_tree(value) if value.exists() else ""
            return self._hashes_by_path[value]
        if id(value) not in self._hashes_by_object_id:
            value_hash = hash_value(_serialize_for_hash(value), self._hash_cached)
            self._hashes_by_object_id[id(value)] = value, value_hash
        return self._hashes_by_object_id[id(value)][1]


def _serialize_for_hash(value: object) -> object:
    if isinstance(value, Thresholds):
        return value.model_dump(include=set(Scoring.model_fields), exclude_defaults=True)
    if isinstance(value, FrozenModel):
        return value.model_dump(exclude_defaults=True)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_unset=True)
    return json.dumps(value)  # The key order of a state matters, because tools list its records in order.
