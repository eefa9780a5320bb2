"""Presents a Python mapping as a `Document`, whose errors name a key path instead of a line."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from proctor.errors import TaskFileError
from proctor.tasks.parsing.diagnostics import MAX_NESTING_DEPTH, NESTING_DEPTH_MESSAGE, KeyPath, PathKey
from proctor.tasks.parsing.document import Document
from proctor.utils.escaping import escape_control_characters
from proctor_mocks.values import format_key_path

MAPPING_PATH = Path("<mapping>")
"""The `source` of a task that was loaded from a mapping. It references files in the working directory."""


class _MappingDocument(Document):
    def __init__(self, value: Any, key_path: KeyPath = ()) -> None:
        literal = json.dumps(value) if isinstance(value, int | float) else None
        super().__init__(MAPPING_PATH, value, literal=literal)
        self._key_path = key_path

    def __getitem__(self, key: PathKey) -> Document:
        return _MappingDocument(self.value[key], (*self._key_path, key))

    def build_error(self, message: str) -> TaskFileError:
        return _build_error(self._key_path, message)


def parse_mapping(mapping: Mapping[str, Any]) -> Document:
    """Return a copy of `mapping`. Raise TaskFileError if it contains a value that is not JSON."""
    return _MappingDocument(_copy_json(mapping, ()))


def _copy_json(value: Any, key_path: KeyPath) -> Any:
    """Copy `value`, converting tuples to lists and, as a YAML file does, integer keys to strings."""
    if len(key_path) > MAX_NESTING_DEPTH:
        raise _build_error(key_path[:3], NESTING_DEPTH_MESSAGE)
    if isinstance(value, list | tuple):
        return [_copy_json(item, (*key_path, index)) for index, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return _copy_scalar(value, key_path)
    copied_items = {
        str(_copy_scalar(key, key_path)): _copy_json(item, (*key_path, str(key)))
        for key, item in value.items()
    }
    if len(copied_items) < len(value):
        [(duplicate_key, _)] = Counter(str(_copy_scalar(key, key_path)) for key in value).most_common(1)
        raise _build_error(
            key_path, f"two keys are equal as strings ({duplicate_key!r:.60}); remove one of the two"
        )
    return copied_items


def _copy_scalar(value: Any, key_path: KeyPath) -> Any:
    if type(value) is str and value.isascii():
        return value
    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError):
        remedy = "use a valid Unicode string, a finite number, a boolean, None, a list or a mapping"
        raise _build_error(key_path, f"this {type(value).__name__} is not a JSON value; {remedy}") from None


def _build_error(key_path: KeyPath, message: str) -> TaskFileError:
    location = f"{MAPPING_PATH} at {format_key_path(key_path)}" if key_path else MAPPING_PATH
    return TaskFileError(escape_control_characters(f"{location}: {message}"))
