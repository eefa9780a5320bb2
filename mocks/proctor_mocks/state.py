"""Copy-on-write edits to the mock tools' state."""

from typing import Any

from proctor_mocks.cpu_deadline import check_cpu_deadline
from proctor_mocks.filters import MISSING, apply_operator, get_item, is_null_or_missing, normalize_key
from proctor_mocks.values import Change, format_json_pointer, format_json_preview, is_number, iter_changes

StatePath = tuple[Any, ...]
"""The keys that lead to a value in the state. The first is always "state"."""


class StatePathNotFoundError(LookupError):
    """The target of an edit, or a container on the path to it, does not exist."""

    def __str__(self) -> str:
        return "the path does not exist in the state"


class TargetTypeError(ValueError):
    """The value at `path` has the wrong type for an edit."""

    def __init__(self, operation: str, path: StatePath, value: Any, required_type: str) -> None:
        super().__init__(
            f"{operation} requires the target to be {required_type}, got {format_json_preview(value)}"
        )
        self.path = path


def get_value_at_path(root: dict[str, Any], path: StatePath | None) -> Any:
    """Return the value at `path` in `root`, or MISSING if `path` is None or does not exist."""
    if not path:
        return MISSING
    value: Any = root
    for key in path:
        value = get_item(value, key)
    return value


class StateDraft:
    """The state that a call is producing. Only containers on the path to an edit are copied, once each."""

    def __init__(self, original_root: dict[str, Any]) -> None:
        """`original_root` is {"state": state}, so that replacing the whole state is an ordinary edit."""
        self.root = dict(original_root)
        self.changes: list[Change] = []
        self._copies_by_id: dict[int, Any] = {}
        self._pending_deletions: dict[StatePath, Any] = {}  # Maps a path to the container that holds it.

    def apply_edit(self, operation: str, path: StatePath | None, value: Any) -> None:
        """Apply `operation` with `value` at `path`, which is None for a target that could not be resolved.

        A "delete" takes effect only in `apply_deletions`.
        """
        check_cpu_deadline()
        if not path:
            raise StatePathNotFoundError
        parent = self._get_writable_container(path[:-1])
        key = path[-1]
        old_value = get_item(parent, key)
        if normalize_key(parent, key) != key or (old_value is MISSING and operation in ("merge", "delete")):
            raise StatePathNotFoundError
        if not is_null_or_missing(old_value):
            _validate_target_type(operation, path, old_value, value)

        if operation == "delete":
            self._pending_deletions[path] = parent
        elif operation == "merge":
            self._merge_fields(path, value)
        elif operation == "append" and isinstance(old_value, list):
            self.changes.append(Change(format_json_pointer((*path[1:], len(old_value))), "add", after=value))
            self._get_writable_container(path).append(value)
        else:
            new_value = _compute_replacement(operation, old_value, value)
            parent[key] = new_value
            if old_value is MISSING:
                self.changes.append(Change(format_json_pointer(path[1:]), "add", after=new_value))
            else:
                self.changes += iter_changes(old_value, new_value, path[1:])

    def apply_deletions(self) -> None:
        """Apply the pending deletions. Call this after all edits, because a deletion shifts list indexes."""
        removals = []
        for path in sorted(self._pending_deletions, reverse=True):  # The highest index is deleted first.
            old_value = self._pending_deletions[path].pop(path[-1])
            removals.append(Change(format_json_pointer(path[1:]), "remove", old_value))
        self.changes += reversed(removals)

    def _merge_fields(self, path: StatePath, fields: Any) -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"merge requires the value to be an object, got {type(fields).__name__}")
        for key, value in fields.items():
            self.apply_edit("set", (*path, key), value)

    def _get_writable_container(self, path: StatePath) -> Any:
        """Return the container at `path`, first copying each container on the path that is still shared."""
        container = self.root
        for key in path:
            child = get_item(container, key)
            if id(child) not in self._copies_by_id:
                if child is None:
                    child = {}
                if not isinstance(child, dict | list):
                    raise StatePathNotFoundError
                child = child.copy()
                container[key] = child
                self._copies_by_id[id(child)] = child
            container = child
        return container


def _compute_replacement(operation: str, old_value: Any, value: Any) -> Any:
    """Return the value that replaces `old_value` for "set", "add", or an "append" that creates a list."""
    if operation == "add":
        return apply_operator("+", 0 if is_null_or_missing(old_value) else old_value, value)
    return [value] if operation == "append" else value


def _validate_target_type(operation: str, path: StatePath, old_value: Any, value: Any) -> None:
    """Raise TargetTypeError if `operation` cannot apply `value` to `old_value`, which is not null."""
    if operation == "merge" and not isinstance(old_value, dict):
        raise TargetTypeError(operation, path, old_value, "an object")
    if operation == "append" and not isinstance(old_value, list):
        raise TargetTypeError(operation, path, old_value, "a list")
    if operation == "add" and is_number(value) and not is_number(old_value):
        raise TargetTypeError(operation, path, old_value, "a number")
