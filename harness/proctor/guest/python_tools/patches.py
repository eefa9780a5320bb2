"""Patches between versions of a JSON value that share their unchanged parts. They preserve key order.

A patch is `["value", VALUE]`, `["dict", KEYS or null, {KEY: PATCH}]`, `["items", [[INDEX, PATCH], ...]]` or
`["splice", START, END, ITEMS]`. None means no change.
"""

from __future__ import annotations

from itertools import compress, count, repeat
from operator import is_not
from typing import Any


def list_replaced_keys(old: Any, new: Any) -> list[Any]:
    """List the keys or indexes of `new` whose value is not the same object in `old`, of the same type."""
    if isinstance(new, list):
        return [*compress(count(), map(is_not, old, new)), *range(len(old), len(new))]
    return list(compress(new, map(is_not, map(old.get, new, repeat(old)), new.values())))


def build_patch(old: Any, new: Any) -> list[Any] | None:
    """Return the patch from `old` to `new`. Containers that both share are not traversed."""
    if old is new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        return _build_dict_patch(old, new)
    if isinstance(old, list) and isinstance(new, list):
        return _build_list_patch(old, new)
    return None if type(old) is type(new) and old == new else ["value", new]


def _build_dict_patch(old: dict[str, Any], new: dict[str, Any]) -> list[Any] | None:
    edits = {}
    for key in list_replaced_keys(old, new):
        if patch := build_patch(old[key], new[key]) if key in old else ["value", new[key]]:
            edits[key] = patch
    keys = list(new)
    if keys[: len(old)] != list(old):
        return ["dict", keys, edits]
    return ["dict", None, edits] if edits else None


def _build_list_patch(old: list[Any], new: list[Any]) -> list[Any] | None:
    if len(old) == len(new):
        indexes = list_replaced_keys(old, new)
        edits = [[index, patch] for index in indexes if (patch := build_patch(old[index], new[index]))]
        return ["items", edits] if edits else None
    start, old_end, new_end = 0, len(old), len(new)
    while start < min(old_end, new_end) and old[start] is new[start]:
        start += 1
    while start < min(old_end, new_end) and old[old_end - 1] is new[new_end - 1]:
        old_end -= 1
        new_end -= 1
    return ["splice", start, old_end, new[start:new_end]]


def apply_patch(old: Any, patch: list[Any] | None) -> Any:
    """Return `old` with `patch` applied. Only the modified containers are copied."""
    if patch is None:
        return old
    if patch[0] == "value":
        return patch[1]
    if patch[0] == "splice":
        return [*old[: patch[1]], *patch[3], *old[patch[2] :]]
    new = old.copy()
    if patch[0] == "items":
        for index, edit in patch[1]:
            new[index] = apply_patch(old[index], edit)
        return new
    for key, edit in patch[2].items():
        new[key] = apply_patch(old.get(key), edit)
    return new if patch[1] is None else {key: new[key] for key in patch[1]}
