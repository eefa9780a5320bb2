"""Traversal, generation and mutation of JSON values."""

import re
from collections.abc import Iterator
from typing import Any

ValuePath = tuple[str | int, ...]
"""The keys and indexes that lead to a part of a value."""

MAX_SCHEMA_DEPTH = 8
MAX_GENERATED_ITEMS = 100
MAX_GENERATED_CHARS = 1000

_DIGIT_MUTATIONS = str.maketrans("0123456789", "1234567898")


def is_multiword_string(value: Any) -> bool:
    """Return True if `value` is a string of three or more words."""
    return isinstance(value, str) and len(value.split(maxsplit=2)) > 2


def split_words(text: str) -> list[str]:
    """Split `text` at whitespace, and strip the punctuation around each word."""
    return [word.strip(".,;:!?\"'`()") for word in text.split()]


def build_minimal_value(schema: Any, depth: int = 0) -> Any:
    """Return a minimal value for the JSON Schema `schema`.

    Strings are as short as the schema allows, because an empty query makes a search tool return every record.
    """
    if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH:
        return ""
    if "const" in schema:
        return schema["const"]
    if schema.get("enum"):
        return schema["enum"][0]
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return build_minimal_value(alternatives[0], depth + 1)
    type_name = schema.get("type", "string" if depth else "object")
    if isinstance(type_name, list):
        type_name = type_name[0]
    match type_name:
        case "object":
            properties = schema.get("properties", {})
            required_keys = schema.get("required", ())
            return {key: build_minimal_value(properties.get(key), depth + 1) for key in required_keys}
        case "array":
            item_count = min(schema.get("minItems", 0), MAX_GENERATED_ITEMS)
            return [build_minimal_value(schema.get("items"), depth + 1)] * item_count
        case "integer" | "number":
            return schema.get("minimum", 1)
        case "boolean":
            return False
        case "null":
            return None
    return "x" * min(schema.get("minLength", 0), MAX_GENERATED_CHARS)


def build_literal_pattern(value: Any) -> Any:
    """Return a pattern that matches `value`. Objects with keys that look like operators are put in `$eq`."""
    if isinstance(value, list):
        return [build_literal_pattern(item) for item in value]
    if not isinstance(value, dict):
        return value
    if any(key.startswith("$") for key in value):
        return {"$eq": value}
    return {key: build_literal_pattern(item) for key, item in value.items()}


def is_literal_pattern(pattern: Any) -> bool:
    """Return True if `pattern` uses no operator at any depth."""
    return bool(build_literal_pattern(pattern) == pattern)


def iter_leaves(value: Any, path: ValuePath = ()) -> Iterator[tuple[ValuePath, Any]]:
    """Yield the path and value of each scalar nested in `value`. A top-level scalar yields nothing."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from iter_leaves(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from iter_leaves(item, (*path, index))
    elif path:
        yield path, value


def get_at_path(value: Any, path: ValuePath) -> Any:
    for key in path:
        value = value[key]
    return value


def get_last_key(path: ValuePath) -> str:
    """Return the last item of `path` that is not an index, or "" if there is none."""
    return next((key for key in reversed(path) if isinstance(key, str)), "")


def replace_at_path(value: Any, path: ValuePath, replacement: Any) -> Any:
    """Return a copy of `value` with `replacement` at `path`."""
    if not path:
        return replacement
    copy = value.copy()
    copy[path[0]] = replace_at_path(value[path[0]], path[1:], replacement)
    return copy


def mutate_scalar(value: Any) -> Any:
    """Return a scalar that differs from `value`. An identifier keeps its format: its last digit changes."""
    if isinstance(value, bool) or value is None:
        return not value
    if not isinstance(value, str):
        return abs(value) * 2 + 7
    if is_multiword_string(value) or not re.search("[0-9]", value):
        return "another" if value == "other" else "other"
    return re.sub(r"[0-9](?=[^0-9]*$)", lambda digit: mutate_digits(digit[0]), value)


def mutate_leaves(value: Any) -> Any:
    """Return a copy of `value` in which every scalar differs."""
    if isinstance(value, dict):
        return {key: mutate_leaves(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mutate_leaves(item) for item in value]
    return mutate_scalar(value)


def mutate_digits(text: str) -> str:
    """Replace each digit in `text` with a different, nonzero digit."""
    return text.translate(_DIGIT_MUTATIONS)
