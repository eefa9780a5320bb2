"""Builds the error messages for an invalid file: the location, the problem and the remedy."""

import difflib
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from proctor.errors import TaskFileError

PathKey = str | int
"""A mapping key or a list index."""
KeyPath = tuple[PathKey, ...]
"""The keys that lead from the root of a document to one of its values."""

MAX_DOCUMENT_BYTES = 128 << 20
"""The maximum size of a file, and of a YAML document after its aliases are expanded."""
MAX_NESTING_DEPTH = 100
NESTING_DEPTH_MESSAGE = f"values are nested more than {MAX_NESTING_DEPTH} levels deep; flatten them"

_MAX_VALUE_LENGTH = 60
_EXPECTED_TYPE_BY_ERROR_TYPE = {
    "string_type": "a string",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "model_attributes_type": "a mapping",
    "int_type": "an integer",
    "int_parsing": "an integer",
    "int_from_float": "an integer",
    "float_type": "a number",
    "float_parsing": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}


def build_file_error(path: Path, line: int, message: str) -> TaskFileError:
    """Return an error of the form `path:line: message`.

    Non-printable characters are escaped, because `message` may quote the file and is printed to a terminal.
    """
    located_message = f"{path}:{line}: {message}"
    return TaskFileError(
        "".join(char if char.isprintable() else repr(char)[1:-1] for char in located_message)
    )


def format_duplicate_key(key: PathKey, first_line: int) -> str:
    return f"duplicate key {key!r}, first defined on line {first_line}; remove one of the two"


def filter_existing_keys(value: Any, keys: Iterable[PathKey]) -> KeyPath:
    """Descend into `value` by `keys`, skipping each key that does not exist, and return the keys used.

    A pydantic error location contains the names of union members as well as real keys.
    """
    existing_keys = []
    for key in keys:
        if _has_key(value, key):
            existing_keys.append(key)
            value = value[key]
    return tuple(existing_keys)


def _has_key(value: Any, key: PathKey) -> bool:
    if isinstance(value, dict):
        return key in value
    return type(value) is list and key in range(len(value))


def suggest_alternative(name: str, valid_names: Collection[str]) -> str:
    """Return the remedy for a `name` that is not in `valid_names`: the closest match, or all of them."""
    closest_name = _find_closest_name(name, valid_names)
    if closest_name is not None:
        return f"did you mean {closest_name!r}?"
    return f"use one of: {', '.join(valid_names)}" if valid_names else "remove it"


def _find_closest_name(name: str, valid_names: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), valid_names, n=1)), None)


def describe_validation_errors(
    model: type[BaseModel], value: Any, errors: Sequence[ErrorDetails]
) -> Iterator[tuple[KeyPath, str]]:
    """Yield a key path and a message for each distinct error from validating `value` against `model`."""
    errors_by_path = defaultdict(list)
    for error in errors:
        errors_by_path[filter_existing_keys(value, error["loc"])].append(error)
    ancestor_paths = {key_path[:length] for key_path in errors_by_path for length in range(len(key_path))}
    # A misspelled required key is reported as unknown, and not a second time as missing.
    misspelled_paths: set[KeyPath] = set()
    unknown_key_remedies = {}
    for key_path, path_errors in errors_by_path.items():
        if key_path and path_errors[0]["type"] == "extra_forbidden":
            parent_path, unknown_key = key_path[:-1], str(key_path[-1])
            valid_keys = list_valid_keys(model, parent_path)
            unknown_key_remedies[key_path] = suggest_alternative(unknown_key, valid_keys)
            if intended_key := _find_closest_name(unknown_key, valid_keys):
                misspelled_paths.add((*parent_path, intended_key))

    for key_path, path_errors in errors_by_path.items():
        if key_path in unknown_key_remedies:
            remedy = unknown_key_remedies[key_path]
            yield key_path, f"{_format_prefix(key_path[:-1])}unknown key {key_path[-1]!r}; {remedy}"
            continue
        prefix = _format_prefix(key_path)
        # Every member of a union reports an error. A member whose type matched has the most specific one.
        specific_errors = [
            error for error in path_errors if error["type"] not in _EXPECTED_TYPE_BY_ERROR_TYPE
        ]
        for error in specific_errors:
            if error["type"] != "missing":
                yield key_path, prefix + _describe_error(error)
            elif (*key_path, error["loc"][-1]) not in misspelled_paths:
                yield key_path, f"{prefix}the key {error['loc'][-1]!r} is missing; add it"
        if not specific_errors and key_path not in ancestor_paths:
            yield key_path, prefix + _describe_type_errors(path_errors)


def _describe_error(error: ErrorDetails) -> str:
    if error["type"] in ("value_error", "assertion_error"):
        return error["msg"].partition(", ")[2]
    return f"found {_format_value(error['input'])}; {error['msg'].replace('Input should', 'it should')}"


def _describe_type_errors(errors: Sequence[ErrorDetails]) -> str:
    """Describe `errors`, which are type mismatches of one value, as a list of the expected types."""
    expected_types = dict.fromkeys(_EXPECTED_TYPE_BY_ERROR_TYPE[error["type"]] for error in errors)
    return f"found {_format_value(errors[0]['input'])}; write {' or '.join(expected_types)} here"


def _format_value(value: Any) -> str:
    """Return `value` as JSON, truncated to `_MAX_VALUE_LENGTH` characters."""
    serialized = json.dumps(value, ensure_ascii=False, default=repr)
    if len(serialized) <= _MAX_VALUE_LENGTH:
        return serialized
    return f"{serialized[: _MAX_VALUE_LENGTH - 3]}..."


def _format_prefix(key_path: KeyPath) -> str:
    """Return a message prefix such as `cases[0].id: `, or an empty string for the root."""
    dotted_path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in key_path)
    return f"{dotted_path.removeprefix('.')}: " if dotted_path else ""


def list_valid_keys(annotation: Any, key_path: KeyPath) -> list[str]:
    """Return the keys that a value of type `annotation` accepts at `key_path`."""
    origin, type_arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return [key for member in type_arguments for key in list_valid_keys(member, key_path)]
    if origin:
        if not key_path:
            return []
        return [key for item_type in type_arguments for key in list_valid_keys(item_type, key_path[1:])]
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return []
    field_types = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    if not key_path:
        return list(field_types)
    return list_valid_keys(field_types.get(str(key_path[0])), key_path[1:])
