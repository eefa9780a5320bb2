"""Finds where a value occurs in a task's initial state, and which values are its alternatives."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from proctor_oracle.sources import Sources, split_name, tokenize_value
from proctor_oracle.values import ValuePath, get_at_path

MAX_INDEXED_VALUES = 500_000
MAX_VALUE_CHARS = 200
MAX_LOCATIONS = 100
"""How many occurrences of one value are examined."""
MAX_ALTERNATIVES = 2

_GENERIC_WORDS = frozenset({"id", "uuid", "number", "code", "key", "next"})

FieldName = frozenset[str]
"""The words of a name that are not generic, so that `order_id`, `orderNumber` and `orders` are equal."""


class _Location(NamedTuple):
    path: ValuePath
    is_key: bool
    """Whether the value is the last key of `path`, instead of the value at `path`."""


def parse_field_name(name: str | int) -> FieldName:
    return frozenset(split_name(str(name))) - _GENERIC_WORDS


class StateIndex:
    """The locations of the keys, strings and integers of `state`."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self._locations: dict[str | int, list[_Location]] = defaultdict(list)
        self._field_names: dict[str | int, set[FieldName]] = {}
        for value, location in islice(_iter_locations(state, ()), MAX_INDEXED_VALUES):
            if len(locations := self._locations[value]) < MAX_LOCATIONS:
                locations.append(location)

    @cached_property
    def _values_by_token(self) -> dict[str, list[str | int]]:
        """Each value under its most selective token: the longest, preferably with a digit."""
        values_by_token = defaultdict(list)
        for value in self._locations:
            if tokens := tokenize_value(value):
                values_by_token[max(tokens, key=lambda token: (not token.isalpha(), len(token)))].append(
                    value
                )
        return values_by_token

    def list_visible_values(self, sources: Sources) -> list[str | int]:
        """List the values of the state that occur in `sources`."""
        candidates = (value for token in sources.tokens for value in self._values_by_token.get(token, ()))
        return list(filter(sources.has_value, candidates))

    def get_field_names(self, value: str | int) -> set[FieldName]:
        """Return the names of the fields that hold `value`, and of the collections that it is an id in."""
        if value not in self._field_names:
            names = self._field_names[value] = set()
            for path, is_key in self._locations[value]:
                keys = [key for key in (path[:-1] if is_key else path) if isinstance(key, str)]
                name = parse_field_name(keys[-1] if keys else "")
                names.add(name)
                if not name:  # A field named `id`.
                    names.update(map(parse_field_name, keys[-3:-1]))
        return self._field_names[value]

    @cached_property
    def _strings_by_format(self) -> dict[str, list[str]]:
        strings_by_format = defaultdict(list)
        for value in self._locations:
            if isinstance(value, str):
                strings_by_format[_compute_string_format(value)].append(value)
        return strings_by_format

    def list_alternatives(self, value: str) -> list[str]:
        """List strings that a mock may accept for `value`: its siblings, then others in its format."""
        same_format = self._strings_by_format.get(_compute_string_format(value), [])[: MAX_ALTERNATIVES + 1]
        candidates = dict.fromkeys(chain(self.list_siblings(value), same_format))
        return [string for string in candidates if string != value][:MAX_ALTERNATIVES]

    def list_siblings(self, value: str) -> list[str]:
        """List another member of each collection that has `value`, from the smallest collection up.

        For a customer's card, the first is another card of that customer.
        """
        siblings = []
        for path, is_key in self._locations.get(value, ()):
            # `value` is a key of a map, an item of a list, or a field of a record in either.
            depth = len(path) - (1 if is_key or isinstance(path[-1], int) else 2)
            if depth < 1:
                continue
            collection = get_at_path(self.state, path[:depth])
            members = collection.values() if isinstance(collection, dict) and not is_key else collection
            if depth == len(path) - 2:
                members = (record.get(path[-1]) for record in members if isinstance(record, dict))
            for member in islice(members, MAX_LOCATIONS):
                if isinstance(member, str) and member != value:
                    siblings.append((len(collection), -depth, member))
                    break
        return list(dict.fromkeys(member for _, _, member in sorted(siblings)))


_cached_indexes: list[StateIndex] = []


def get_state_index(state: Any) -> StateIndex:
    """Return the index of `state`. The latest one is cached, because the cases of a suite share a state."""
    if not _cached_indexes or _cached_indexes[0].state is not state:
        _cached_indexes[:] = [StateIndex(state)]
    return _cached_indexes[0]


def _compute_string_format(string: str) -> str:
    """Collapse each run of lowercase letters, uppercase letters or digits: "ORD-17b" gives "A-0a"."""
    return re.sub(r"\d+", "0", re.sub("[A-Z]+", "A", re.sub("[a-z]+", "a", string[:80])))


def _iter_locations(value: Any, path: ValuePath) -> Iterator[tuple[str | int, _Location]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield key, _Location((*path, key), is_key=True)
            yield from _iter_locations(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _iter_locations(item, (*path, index))
    elif path and (type(value) is int or (isinstance(value, str) and len(value) <= MAX_VALUE_CHARS)):
        yield value, _Location(path, is_key=False)
