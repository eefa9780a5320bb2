"""Operations on JSON values: equality, validation, diffs, and bounded formatting for messages."""

import json
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from json.encoder import encode_basestring
from typing import Any, Literal

KeyPath = tuple[str | int, ...]
"""The object keys and list indexes that lead to a nested value."""

_PREVIEW_ENCODER = json.JSONEncoder(ensure_ascii=False, default=repr)
_MAX_SMALL_VALUE_COUNT = 32
_MAX_SMALL_STRING_LENGTH = 1000


@dataclass(frozen=True)
class Change:
    """One difference between two JSON documents."""

    path: str
    """A JSON pointer. For a removed list item, it holds the item's index before the change."""
    op: Literal["add", "replace", "remove"]
    before: Any = None
    after: Any = None


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_json_equal(left: Any, right: Any) -> bool:
    """Compare by JSON equality: 1 equals 1.0, but neither true nor "1"."""
    if left is right:
        return True
    if left != right:
        return False
    if isinstance(left, dict):
        return all(is_json_equal(value, right[key]) for key, value in left.items())
    if isinstance(left, list):
        return all(map(is_json_equal, left, right))
    return isinstance(left, bool) == isinstance(right, bool)


def make_equality_key(value: Any) -> Hashable:
    """Return a hashable key that two values share if and only if `is_json_equal` holds for them."""
    if isinstance(value, dict):
        return frozenset((key, make_equality_key(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(make_equality_key, value))
    # Numbers are keyed by their repr, because it is easy to generate many numbers with colliding hashes.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return repr(value)


def validate_json(value: Any) -> Any:
    """Return `value`, or raise ValueError if it contains a YAML or Python value that JSON cannot encode."""
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise ValueError(f"the key {key!r} is not a string; put it in quotes")
            validate_json(item)
    elif isinstance(value, list):
        for item in value:
            validate_json(item)
    elif not _is_json_scalar(value):
        raise ValueError(
            f"{truncate_string(repr(value))} is not a JSON value; put it in quotes if it is a string"
        )
    return value


def _is_json_scalar(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, str | int | None)


def format_json_pointer(keys: Iterable[str | int]) -> str:
    pointer = ""
    for key in keys:
        pointer += "/" + str(key).replace("~", "~0").replace("/", "~1")
    return pointer


def parse_json_pointer(pointer: str) -> list[str]:
    keys = pointer.split("/")[1:]
    return [key.replace("~1", "/").replace("~0", "~") for key in keys] if "~" in pointer else keys


def compute_diff(before: Any, after: Any) -> list[Change]:
    """List the innermost differences from `before` to `after`. Subtrees that both share are not traversed."""
    return list(iter_changes(before, after, ()))


def iter_changes_below(
    before: Any, after: Any, changed_paths: list[list[str]], path: KeyPath = ()
) -> Iterator[Change]:
    """Like `iter_changes`, but faster in large objects. Every difference must be under `changed_paths`."""
    for key, *other_keys in islice(zip(*changed_paths, strict=False), len(path), None):
        if other_keys.count(key) < len(other_keys):
            break
        if not (isinstance(before, dict) and isinstance(after, dict) and key in before and key in after):
            break
        before, after, path = before[key], after[key], (*path, key)
    depth = len(path)
    if depth in map(len, changed_paths) or not (isinstance(before, dict) and isinstance(after, dict)):
        return iter_changes(before, after, path)
    paths_by_key: dict[str, list[list[str]]] = {}
    for keys in changed_paths:
        paths_by_key.setdefault(keys[depth], []).append(keys)
    return _iter_key_changes(before, after, paths_by_key, path)


def _iter_key_changes(
    before: dict[str, Any], after: dict[str, Any], paths_by_key: dict[str, list[list[str]]], path: KeyPath
) -> Iterator[Change]:
    for key in filter(paths_by_key.__contains__, before):
        if key in after:
            yield from iter_changes_below(before[key], after[key], paths_by_key[key], (*path, key))
        else:
            yield Change(format_json_pointer((*path, key)), "remove", before=before[key])
    if added_keys := {key for key in paths_by_key if key not in before}:
        for key in filter(added_keys.__contains__, after):
            yield Change(format_json_pointer((*path, key)), "add", after=after[key])


def iter_changes(before: Any, after: Any, path: KeyPath) -> Iterator[Change]:
    """Yield the differences from `before` to `after`, which are the two versions of the value at `path`."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key, old_value in before.items():
            if key not in after:
                yield Change(format_json_pointer((*path, key)), "remove", before=old_value)
            elif old_value is not after[key]:
                yield from iter_changes(old_value, after[key], (*path, key))
        for key, new_value in after.items():
            if key not in before:
                yield Change(format_json_pointer((*path, key)), "add", after=new_value)
    elif isinstance(before, list) and isinstance(after, list):
        start, old_end, new_end = _find_differing_range(before, after)
        for index in range(start, max(old_end, new_end)):
            if index >= new_end:
                yield Change(format_json_pointer((*path, index)), "remove", before=before[index])
            elif index >= old_end:
                yield Change(format_json_pointer((*path, index)), "add", after=after[index])
            elif before[index] is not after[index]:
                yield from iter_changes(before[index], after[index], (*path, index))
    elif not is_json_equal(before, after):
        yield Change(format_json_pointer(path), "replace", before, after)


def _find_differing_range(before: list[Any], after: list[Any]) -> tuple[int, int, int]:
    """Return (start, end in `before`, end in `after`) of the items between the common prefix and suffix.

    Skipping both makes a removed item one change, instead of one change for each item after it.
    """
    start = 0
    old_end, new_end = len(before), len(after)
    while start < min(old_end, new_end) and is_json_equal(before[start], after[start]):
        start += 1
    while start < min(old_end, new_end) and is_json_equal(before[old_end - 1], after[new_end - 1]):
        old_end -= 1
        new_end -= 1
    return start, old_end, new_end


def truncate_string(string: str, limit: int = 120) -> str:
    """Shorten `string` to at most `limit` characters, with a trailing ellipsis if it was longer."""
    return string if len(string) <= limit else string[: limit - 1] + "…"


def format_json_preview(value: Any, limit: int = 120) -> str:
    """Return the first `limit` characters of `value` as JSON, without encoding the rest of it."""
    if isinstance(value, str):
        preview = encode_basestring(value[:limit])
    elif _is_small(value):  # `encode` is several times faster than `iterencode`, but cannot stop early.
        preview = _PREVIEW_ENCODER.encode(value)[: limit + 1]
    else:
        preview = ""
        for chunk in _PREVIEW_ENCODER.iterencode(value):
            preview += chunk[: limit + 1]
            if len(preview) > limit:
                break
    if len(preview) <= limit and preview.isascii():
        return preview
    return truncate_string(preview.encode(errors="backslashreplace").decode(), limit)


def _is_small(value: Any) -> bool:
    values = [value]
    for item in values:
        if isinstance(item, str):
            if len(item) > _MAX_SMALL_STRING_LENGTH:
                return False
        elif isinstance(item, (dict, list, tuple)):
            if len(values) + len(item) > _MAX_SMALL_VALUE_COUNT:
                return False
            values += item.values() if isinstance(item, dict) else item
    return True


def format_key_path(keys: Iterable[str | int]) -> str:
    """Format `keys` in dot notation, such as `items[0].name`."""
    segments = (
        f"[{key}]" if isinstance(key, int) else "." + format_json_preview(key, 60).strip('"') for key in keys
    )
    return truncate_string("".join(segments).removeprefix("."), 200)


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a remedy for the unknown `name`: the closest of `valid_names`, or all if none is close."""
    sorted_names = sorted(valid_names)
    if close_matches := get_close_matches(name, sorted_names, n=1):
        return f"did you mean {close_matches[0]}?"
    return f"use one of {', '.join(sorted_names)}."


def is_template(string: str) -> bool:
    return "{{" in string or "{%" in string


def iter_strings(value: Any) -> Iterator[str]:
    """Yield every string nested in `value`, excluding object keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_strings(item)
