"""Finds the ids that tools generated during a run, and pairs those of two runs."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from proctor_mocks.values import Change, compute_diff, make_equality_key, parse_json_pointer
from proctor_verifier.evidence import Call

_REFINEMENT_ROUNDS = 3
"""How many references are followed to tell two similar records apart."""
_MAX_ID_CHARS = 100
_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_ID_VALUE = re.compile(r"(?!\d{4}-\d\d)#?(?=[\w-]*\d)[\w-]+", re.ASCII)
_ID_PREFIX = re.compile(r"#?([A-Za-z]+[-_])?")
_ID_FIELD = re.compile(r"(|.+?)(?:(?:^|[_-])(?i:id|number|code)|Id|ID)s?")
_NUMBERED_ID = re.compile(r"(.*?)(\d+)", re.ASCII)
_TOKEN = re.compile(r"#?[\w-]+", re.ASCII)


class RecordId(NamedTuple):
    collection: str
    """For a number, the name of the collection that it is unique in. Empty for any other id."""
    value: str


class IdRewriter:
    """Replaces each occurrence of one of `ids` in a JSON value with the result of `get_replacement`."""

    def __init__(self, ids: Sequence[RecordId], get_replacement: Callable[[RecordId], str]) -> None:
        self._ids = set(ids)
        self._collections = sorted({record_id.collection for record_id in ids} - {""})
        self._get_replacement = get_replacement

    def rewrite_value(self, value: Any, keys: Sequence[str]) -> Any:
        """Return a copy of `value`, which is at the path `keys` in the state."""
        if isinstance(value, dict):
            return {
                self.rewrite_key(key, keys): self.rewrite_value(item, (*keys, key))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.rewrite_value(item, (*keys, "0")) for item in value]
        if type(value) is int or (isinstance(value, str) and value.isdecimal()):
            replacement = self._replace_id(RecordId(self._find_collection(keys), str(value)))
            return int(replacement) if type(value) is int and replacement.isdecimal() else replacement
        if isinstance(value, str):
            return _TOKEN.sub(lambda match: self._replace_id(RecordId("", match[0])), value)
        return value

    def rewrite_key(self, key: str, parent_keys: Sequence[str]) -> str:
        return self._replace_id(_make_id(key, parent_keys))

    def _replace_id(self, record_id: RecordId) -> str:
        return self._get_replacement(record_id) if record_id in self._ids else record_id.value

    def _find_collection(self, keys: Sequence[str]) -> str:
        """Return the collection that a number at `keys` refers to, such as `orders` for `order_id`."""
        match = _ID_FIELD.fullmatch(_get_last_name(keys))
        if not match:
            return ""
        if not match[1]:
            return _get_last_name(keys[:-1])
        stem = match[1].lower().removesuffix("y")
        return next((name for name in self._collections if name.lower().startswith(stem)), "")


def find_generated_ids(initial_state: Any, calls: Sequence[Call]) -> list[RecordId]:
    """List the ids that `calls` added to the state and did not derive from their arguments, oldest first."""
    if not any(True for call in calls for _ in _iter_added_ids(call.changes)):
        return []  # Scanning a large initial state is slow.
    initial_ids = set(_iter_ids(initial_state, (), is_any_string=True))
    generated_ids: dict[RecordId, None] = {}
    for call in calls:
        if not call.changes:
            continue
        arguments = {scalar.casefold() for scalar in _iter_scalar_strings(call.args)}
        numbers = {number.lstrip("0") for scalar in arguments for number in re.findall(r"\d+", scalar)}
        for record_id in _iter_added_ids(call.changes):
            value = record_id.value
            if record_id in initial_ids or len(value) > _MAX_ID_CHARS or not _ID_VALUE.fullmatch(value):
                continue
            has_own_number = any(number.lstrip("0") not in numbers for number in re.findall(r"\d+", value))
            # The next number of a sequence may equal a quantity in the arguments by coincidence.
            predecessor = _get_predecessor(record_id)
            is_next = predecessor is None or predecessor in initial_ids or predecessor in generated_ids
            if has_own_number or (is_next and not _is_given_id(value, call.args)):
                generated_ids[record_id] = None
    return list(generated_ids)


def compute_signatures(ids: Sequence[RecordId], initial_state: Any, final_state: Any) -> dict[RecordId, int]:
    """Hash, for each of `ids`, the changes that mention it, in a way that no renaming of `ids` affects."""
    signatures = {record_id: hash(get_id_kind(record_id)) for record_id in ids}
    changes = compute_diff(initial_state, final_state)
    mentions: list[RecordId] = []

    def get_placeholder(record_id: RecordId) -> str:
        mentions.append(record_id)
        return f"<{signatures[record_id]}>"

    rewriter = IdRewriter(ids, get_placeholder)
    for _ in range(_REFINEMENT_ROUNDS):
        contexts = defaultdict(list)
        for change in changes:
            mentions.clear()
            keys = parse_json_pointer(change.path)
            path, container = [], final_state
            for depth, key in enumerate(keys):
                if not isinstance(container, list):  # An index depends on the order of the calls.
                    path.append(rewriter.rewrite_key(key, keys[:depth]))
                container = get_child(container, key)
            context = hash((*path, make_equality_key(rewriter.rewrite_value(change.after, keys))))
            for position, record_id in enumerate(mentions):
                contexts[record_id].append((context, position))
        signatures |= {record_id: hash(tuple(sorted(found))) for record_id, found in contexts.items()}
    return signatures


def get_id_kind(record_id: RecordId) -> tuple[str, str]:
    """Return what two ids must share to be interchangeable: the collection, and a prefix such as `ORD-`."""
    prefix = None if _UUID.fullmatch(record_id.value) else _ID_PREFIX.match(record_id.value)
    return record_id.collection, prefix[0] if prefix else ""


def get_child(value: Any, key: str) -> Any:
    """Return the entry of `value` for `key`, a segment of a JSON pointer, or None if it has none."""
    if isinstance(value, list):
        return value[int(key)] if key.isdecimal() and int(key) < len(value) else None
    return value.get(key) if isinstance(value, dict) else None


def _is_given_id(value: str, arguments: Any) -> bool:
    """Return whether `value` is one of `arguments`, other than a quantity."""
    if not isinstance(arguments, dict):
        return False
    return any(
        scalar.casefold() == value.casefold()
        for name, argument in arguments.items()
        if not re.search(r"(?i)amount|quantity|qty|count|price", name)
        for scalar in _iter_scalar_strings(argument)
    )


def _get_predecessor(record_id: RecordId) -> RecordId | None:
    """Return the id before `record_id` in a numbered sequence, or None if it is the first."""
    match = _NUMBERED_ID.fullmatch(record_id.value)
    if not match:
        return record_id
    number = int(match[2])
    width = len(match[2]) if match[2].startswith("0") else 0
    return None if number == 1 else record_id._replace(value=f"{match[1]}{number - 1:0{width}}")


def _iter_added_ids(changes: Sequence[Change]) -> Iterator[RecordId]:
    for change in changes:
        keys = parse_json_pointer(change.path)
        is_list_item = bool(keys) and keys[-1].isdecimal() and not _has_own_key(change.after, keys[-1])
        if change.op == "add" and isinstance(change.after, dict) and not is_list_item:
            yield _make_id(keys[-1], keys[:-1])
        for record_id in _iter_ids(change.after, keys, is_any_string=False):
            # A new value in an existing record's field refers to another record, unless it is random.
            if isinstance(change.after, dict | list) or _UUID.search(record_id.value):
                yield record_id


def _has_own_key(record: Any, key: str) -> bool:
    return isinstance(record, dict) and str(record.get("id")) == key


def _iter_ids(value: Any, keys: Sequence[str], *, is_any_string: bool) -> Iterator[RecordId]:
    """Yield the UUIDs and the records' own ids in `value`. `is_any_string` adds all strings and keys."""
    if isinstance(value, dict):
        for key, item in value.items():
            if is_any_string:
                yield _make_id(key, keys)
            yield from _iter_ids(item, (*keys, key), is_any_string=is_any_string)
    elif isinstance(value, list):
        for item in value:
            yield from _iter_ids(item, (*keys, "0"), is_any_string=is_any_string)
    elif type(value) is int or isinstance(value, str):
        string, field_name = str(value), keys[-1] if keys else ""
        if _is_own_id_field(field_name, _get_last_name(keys[:-1])):
            yield _make_id(string, keys[:-1])
        elif not string.isdecimal() and (is_any_string or _UUID.search(string)):
            yield RecordId("", string)


def _is_own_id_field(field_name: str, collection: str) -> bool:
    match = _ID_FIELD.fullmatch(field_name)
    return bool(match and collection.lower().startswith(match[1].lower().removesuffix("y")))


def _make_id(value: str, parent_keys: Sequence[str]) -> RecordId:
    return RecordId(_get_last_name(parent_keys) or "/" if value.isdecimal() else "", value)


def _get_last_name(keys: Sequence[str]) -> str:
    """Return the last of `keys` that is not a list index or a numeric key."""
    return next((key for key in reversed(keys) if not key.isdecimal()), "")


def _iter_scalar_strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_scalar_strings(item)
    else:
        yield str(value)
