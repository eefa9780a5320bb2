"""A mutable mirror of an immutable JSON value that records which of its containers were modified.

Reading runs at the speed of `dict` and `list`, and a call costs time only for the containers that it changes.
"""

from __future__ import annotations

from contextlib import suppress
from copy import deepcopy
from itertools import repeat
from typing import Any

from .patches import build_patch

_DICT_MUTATORS = ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update")
_LIST_MUTATORS = (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__"),
    *("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"),
)


class _Tracked:
    source: Any = None
    """The value that this container equals, or None if it or a descendant has been modified."""
    cell: Any = None
    """A list of only the latest copy of this container. With it, copying need not visit the children."""
    parent_cell: Any = (None,)
    key: Any = None
    """The key or index in the parent."""
    snapshot: Any = None
    """The items before this container's own first modification."""
    modified_children: Any = ()

    def __reduce_ex__(self, protocol: object) -> Any:
        """Make `copy` and `pickle` produce plain containers."""
        return (dict, (dict(self),)) if isinstance(self, dict) else (list, (list(self),))  # type: ignore[call-overload]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self.copy(), memo)  # type: ignore[attr-defined]


class TrackedDict(_Tracked, dict):  # type: ignore[type-arg]
    pass


class TrackedList(_Tracked, list):  # type: ignore[type-arg]
    pass


_undo_log: list[tuple[Any, Any]] = []
"""Each container that is modified or has a modified descendant, with its former source."""


def _mark_modified(node: Any) -> None:
    if node.source is not None:
        _undo_log.append((node, node.source))
        node.source, node.modified_children = None, []
        if (parent := node.parent_cell[0]) is not None:
            _mark_modified(parent)
            parent.modified_children.append(node)


def _track_method(method: Any) -> Any:
    def call_method(self: Any, /, *arguments: Any, **keyword_arguments: Any) -> Any:
        if self.snapshot is None:
            self.snapshot = self.copy()
            _mark_modified(self)
        return method(self, *arguments, **keyword_arguments)

    return call_method


for _class, _names in (TrackedDict, _DICT_MUTATORS), (TrackedList, _LIST_MUTATORS):
    for _name in _names:
        if hasattr(_class, _name):
            setattr(_class, _name, _track_method(getattr(_class, _name)))


def revert_mirrors() -> None:
    """Undo all modifications, so that a container that one trial retains never shows another's changes."""
    while _undo_log:
        node, source = _undo_log.pop()
        if node.snapshot is not None:
            node.clear()
            (node.update if isinstance(node, dict) else node.extend)(node.snapshot)
        node.source, node.snapshot, node.modified_children = source, None, ()


def update_mirror(previous: Any, value: Any, patch: list[Any] | None) -> Any:
    """Return a mirror of `value`, which is the source of the mirror `previous` with `patch` applied."""
    if patch is None:
        return previous
    if patch[0] == "value":
        return _build_mirror(value)
    if patch[0] == "dict":
        keeps_keys = patch[1] is None
        mirror: Any = TrackedDict(previous if keeps_keys else {key: previous.get(key) for key in value})
        children = [
            (key, update_mirror(previous.get(key), value[key], edit)) for key, edit in patch[2].items()
        ]
    elif patch[0] == "items":
        mirror = TrackedList(previous)
        children = [(index, update_mirror(previous[index], value[index], edit)) for index, edit in patch[1]]
    else:
        _, start, end, items = patch
        mirror = TrackedList([*previous[:start], *map(_build_mirror, items), *previous[end:]])
        children = list(enumerate(mirror[start:], start))
    return _attach_children(mirror, value, previous.cell, children)


def _build_mirror(value: Any) -> Any:
    mirror: Any
    if type(value) is dict:
        mirror, items = TrackedDict(value), list(value.items())
    elif type(value) is list:
        mirror, items = TrackedList(value), list(enumerate(value))
    else:
        return value
    children = [(key, _build_mirror(item)) for key, item in items if type(item) in (dict, list)]
    return _attach_children(mirror, value, [None], children)


def _attach_children(mirror: Any, source: Any, cell: list[Any], children: list[tuple[Any, Any]]) -> Any:
    set_item: Any = dict.__setitem__ if isinstance(mirror, dict) else list.__setitem__
    mirror.source, mirror.cell, cell[0] = source, cell, mirror
    for key, child in children:
        set_item(mirror, key, child)
        if isinstance(child, _Tracked):
            child.parent_cell, child.key = cell, key
    return mirror


def build_mirror_patch(source: Any, node: Any) -> list[Any] | None:
    """Return the patch from `source` to the current content of its mirror `node`."""
    if not isinstance(node, _Tracked) or node.snapshot is not None:
        return build_patch(source, read_mirror(node))
    items: Any = node
    edits = []
    for child in node.modified_children:
        with suppress(LookupError):  # A container that a tool retained may have been replaced or removed.
            if items[child.key] is child and (patch := build_mirror_patch(source[child.key], child)):
                edits.append((child.key, patch))
    if not edits:
        return None
    return ["dict", None, dict(edits)] if isinstance(node, dict) else ["items", edits]


def read_mirror(node: Any) -> Any:
    """Return the current content of `node`. Each unmodified container is its original value."""
    if isinstance(node, _Tracked) and node.source is not None:
        return node.source
    if isinstance(node, dict):
        if not all(map(isinstance, node, repeat(str))):
            key = next(key for key in node if not isinstance(key, str))
            raise TypeError(f"the state has the key {key!r}; JSON keys must be strings")
        return {
            key: (type(item) is TrackedDict and item.source) or read_mirror(item)
            for key, item in node.items()
        }
    if isinstance(node, (list, tuple)):
        return [(type(item) is TrackedDict and item.source) or read_mirror(item) for item in node]
    return node
