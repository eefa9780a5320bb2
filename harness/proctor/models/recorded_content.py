"""What a recording stores of a call: the new parts of the request, and the reply without secrets."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from proctor.utils.redaction import Redactor, restore_secrets

OMISSION_MARKER = "[...]"
_SEGMENT_PATTERN = re.compile(r"[^\n]{1,200}\n?|\n")
_MIN_SEGMENTED_CHARS = 200
_NESTED_JSON_KEYS = ("arguments", "partial_json")
_SSE_DATA_PATTERN = re.compile(r"(?m)^(data: ?)([^\r\n]*)")

_KeyPath = tuple[str, ...]
_StringSlot = tuple[_KeyPath, Any, Any]
"""The keys that lead to a string, its parent container, and its key or index there."""


class RequestHistory:
    """The parts of a trial's requests so far. Omitting them keeps the size of its recordings linear."""

    def __init__(self) -> None:
        self._part_hashes: set[int] = set()

    def add_request(self, body: dict[str, Any]) -> dict[str, Any]:
        """Record `body`, and return it without the list items and lines that an earlier request had.

        A list with omissions becomes a mapping from each remaining item's index to that item.
        """
        new_hashes: set[int] = set()

        def is_new_part(path: _KeyPath, part: Any) -> bool:
            part_hash = hash((path, json.dumps(part)))
            new_hashes.add(part_hash)
            return part_hash not in self._part_hashes

        def omit_repeated_parts(path: _KeyPath, value: Any) -> Any:
            if isinstance(value, dict):
                return {key: omit_repeated_parts((*path, key), item) for key, item in value.items()}
            if isinstance(value, list):
                new_items = {
                    str(index): omit_repeated_parts(path, item)
                    for index, item in enumerate(value)
                    if is_new_part(path, item)
                }
                return new_items if len(new_items) < len(value) else list(new_items.values())
            if not isinstance(value, str) or len(value) < _MIN_SEGMENTED_CHARS:
                return value
            segments: list[str] = []
            for segment in _SEGMENT_PATTERN.findall(value):
                if is_new_part(path, segment):
                    segments.append(segment)
                elif segments[-1:] != [OMISSION_MARKER]:
                    segments.append(OMISSION_MARKER)
            return "".join(segments)

        new_parts: dict[str, Any] = omit_repeated_parts((), body)
        self._part_hashes |= new_hashes
        return new_parts


def redact_reply(reply: str, redactor: Redactor) -> str:
    """Redact the JSON or event stream `reply`, in which a secret may be split across deltas."""
    if not redactor.secrets:
        return reply
    return redactor.redact_value(
        _rewrite_strings(reply, lambda _, strings: redactor.redact_fragments(strings))
    )


def restore_reply(reply: str, secrets: Mapping[str, str]) -> str:
    """Return the redacted `reply` with the placeholders of `secrets` replaced by their values."""
    if not secrets:
        return reply
    escaped_secrets = {name: json.dumps(value)[1:-1] for name, value in secrets.items()}

    def restore_strings(path: _KeyPath, strings: list[str]) -> list[str]:
        is_json = any(key in name for key in _NESTED_JSON_KEYS for name in (path[0], path[-1]))
        return [restore_secrets(string, escaped_secrets if is_json else secrets) for string in strings]

    return _rewrite_strings(reply, restore_strings)


def _rewrite_strings(reply: str, rewrite: Callable[[_KeyPath, list[str]], list[str]]) -> str:
    """Apply `rewrite` to each group of strings in `reply` that have the same event type and key path."""
    parts = _SSE_DATA_PATTERN.split(reply)
    documents = {}
    for index in range(2, len(parts), 3) if len(parts) > 1 else [0]:
        with suppress(ValueError):
            documents[index] = json.loads(parts[index])
    slots_by_path: dict[_KeyPath, list[tuple[int, Any, Any]]] = {}
    for index, document in documents.items():
        event_type = str(document.get("type")) if isinstance(document, dict) else ""
        for path, parent, key in _iter_string_slots((event_type,), document):
            slots_by_path.setdefault(path, []).append((index, parent, key))
    changed_indexes = set()
    for path, slots in slots_by_path.items():
        new_strings = rewrite(path, [parent[key] for _, parent, key in slots])
        for (index, parent, key), new_string in zip(slots, new_strings, strict=True):
            if new_string != parent[key]:
                parent[key] = new_string
                changed_indexes.add(index)
    for index in changed_indexes:
        parts[index] = json.dumps(documents[index])
    return "".join(parts)


def _iter_string_slots(path: _KeyPath, container: Any) -> Iterator[_StringSlot]:
    if not isinstance(container, dict | list):
        return
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        item_path = (*path, key) if isinstance(key, str) else path
        if isinstance(item, str):
            yield item_path, container, key
        else:
            yield from _iter_string_slots(item_path, item)
