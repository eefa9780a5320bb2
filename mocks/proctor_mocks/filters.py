"""The filters, tests and operators of the expression language.

Every function accepts arbitrary JSON from an agent and has a bounded run time. The parameter names of
the functions in FILTERS and TESTS are public, because templates can pass them by keyword.
"""

import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

from jinja2 import ChainableUndefined, Undefined

from proctor_mocks.cpu_deadline import check_cpu_deadline
from proctor_mocks.values import format_json_preview, is_json_equal, is_number


class Missing(ChainableUndefined):
    """The value of an absent key. It equals null, iterates as empty, and raises in arithmetic."""

    def __eq__(self, other: object) -> bool:
        return is_null_or_missing(other)

    __hash__ = ChainableUndefined.__hash__


MAX_NESTING_DEPTH = 100
_MAX_MAGNITUDE = 10**1000  # Well below Python's limit on converting an integer to a string.
_MAX_ID_DIGITS = 18
MISSING = Missing("a value is missing")
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}


def iter_with_deadline(items: Iterable[Any]) -> Iterator[Any]:
    """Yield `items`, checking the CPU deadline before each one."""
    for item in items:
        check_cpu_deadline()
        yield item


def is_null_or_missing(value: Any) -> bool:
    return value is None or isinstance(value, Undefined)


def to_json_value(value: Any, depth: int = 0) -> Any:
    """Convert the result of an expression to a JSON value. Raise ValueError if that is impossible."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and -_MAX_MAGNITUDE < value < _MAX_MAGNITUDE:
        return value
    if is_null_or_missing(value):
        return None
    check_cpu_deadline()
    if depth > MAX_NESTING_DEPTH:  # A record that embeds its previous version nests deeper with each call.
        raise ValueError(f"the value exceeds the maximum nesting depth of {MAX_NESTING_DEPTH}")
    if isinstance(value, dict):
        return {
            key if type(key) is str else to_string(key): (
                item if type(item) is str else to_json_value(item, depth + 1)
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | Iterator):
        return [to_json_value(item, depth + 1) for item in value]
    raise ValueError(f"a value of type {type(value).__name__} cannot be serialized as JSON")


def serialize_json(value: Any) -> str:
    return json.dumps(to_json_value(value), ensure_ascii=False)


def to_string(value: Any) -> str:
    """Return a string unchanged, null or a missing value as "", and any other `value` as JSON."""
    if isinstance(value, str):
        return value
    return "" if is_null_or_missing(value) else serialize_json(value)


def normalize_key(container: Any, key: Any) -> str | int | None:
    """Convert `key` to an object key or a non-negative index of `container`. Return None if it is invalid.

    An object key need not exist, but an index must be in range.
    """
    if isinstance(key, float) and key.is_integer():
        key = int(key)
    if isinstance(container, dict):
        return str(key) if type(key) in (str, int) else None
    if not isinstance(container, list | tuple | str) or type(key) is not int:
        return None
    return key % len(container) if -len(container) <= key < len(container) else None


def get_item(container: Any, key: Any) -> Any:
    """Return `container[key]`, or MISSING.

    Python attributes are never read, so `order.items` is the order's "items" field.
    """
    if type(container) is dict and type(key) is str:
        return container.get(key, MISSING)
    key = normalize_key(container, key)
    if key is None:
        return MISSING
    return container.get(key, MISSING) if isinstance(container, dict) else container[key]


def apply_operator(symbol: str, left: Any, right: Any) -> Any:
    """Apply the binary operator `symbol` to two numbers. `+` also concatenates two strings or two lists.

    Arithmetic is decimal, so that amounts of money add exactly. Other operands raise ValueError, so that
    "5" * 3 is not "555".
    """
    if symbol == "+" and type(left) is type(right) and isinstance(left, str | list):
        return left + right
    if not (is_number(left) and is_number(right)):
        operands = " and ".join(format_json_preview(to_json_value(operand)) for operand in (left, right))
        raise ValueError(f"the operator {symbol} requires numbers, got {operands}")
    if right == 0 and symbol in ("/", "//", "%"):
        raise ValueError(f"division by zero: the right operand of {symbol} is 0")
    is_integer_operation = isinstance(left, int) and isinstance(right, int) and symbol not in ("/", "**")
    if is_integer_operation:
        result = OPERATORS[symbol](left, right)
    else:
        result = OPERATORS[symbol](Decimal(str(left)), Decimal(str(right)))
    if not math.isfinite(result):
        raise ValueError(f"the result of the operator {symbol} exceeds the floating-point range")
    return result if is_integer_operation else float(result)


def iter_entries(records: Any) -> Iterable[tuple[Any, Any]]:
    """Return the (key, record) pairs of an object, or the (index, record) pairs of a list."""
    return records.items() if isinstance(records, dict) else enumerate(records or ())


def list_values(records: Any) -> list[Any]:
    return list(records.values() if isinstance(records, dict) else records or ())


def iter_matching_entries(records: Any, fields: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the (key, record) pairs of `records` whose record has every value in `fields`."""
    entries = iter(iter_entries(records))
    for field_name, expected in fields.items():
        entries = _filter_by_field(entries, field_name, expected)
    return entries


def _filter_by_field(
    entries: Iterable[tuple[Any, Any]], field_name: str, expected: Any
) -> Iterator[tuple[Any, Any]]:
    if isinstance(expected, Undefined):
        return
    for key, record in entries:
        # `==` rejects most records, and is much faster than `is_json_equal`.
        if (
            isinstance(record, dict)
            and record.get(field_name) == expected
            and is_json_equal(record.get(field_name), expected)
        ):
            yield key, record


def find_record(records: Any, /, **fields: Any) -> Any:
    """Return the first of `records` that has every value in `fields`, or MISSING."""
    return next((record for _, record in iter_matching_entries(records, fields)), MISSING)


def filter_records(records: Any, /, **fields: Any) -> list[Any]:
    """Return the `records` that have every value in `fields`.

    A null or missing value in `fields` is ignored, so that an optional argument can be passed directly.
    """
    present_fields = {name: value for name, value in fields.items() if not is_null_or_missing(value)}
    return [record for _, record in iter_matching_entries(records, present_fields)]


def search_records(records: Any, query: Any, *fields: str) -> list[Any]:
    """Return the `records` that contain every word of `query`, ignoring case, in `fields` or anywhere."""
    words = list(dict.fromkeys(to_string(query).casefold().split()))
    matches = []
    for record in list_values(records):
        if fields:
            content = " ".join(to_string(get_item(record, name)) for name in fields).casefold()
        else:
            content = to_string(record).casefold()
        if all(word in content for word in iter_with_deadline(words)):
            matches.append(record)
    return matches


def get_page(records: Any, number: Any, size: Any) -> list[Any]:
    """Return page `number` of `records`, with `size` records per page. `number` defaults to 1, the first."""
    if is_null_or_missing(number):
        number = 1
    for name, value in (("number", number), ("size", size)):
        if not (is_number(value) and value >= 1 and value == int(value)):
            preview = format_json_preview(None if is_null_or_missing(value) else value)
            raise ValueError(f"the page {name} must be an integer of at least 1, got {preview}")
    return list_values(records)[int((number - 1) * size) : int(number * size)]


def compute_next_id(records: Any, prefix: str = "", field: str = "id") -> str | int:
    """Return the highest ID with `prefix` plus one, so that the result does not depend on the call count.

    The IDs are an object's keys, or the `field` of each record in a list. Zero padding is preserved.
    """
    ids = records if isinstance(records, dict) else (record.get(field) for record in records or ())
    suffixes = [record_id[len(prefix) :] for record_id in map(str, ids) if record_id.startswith(prefix)]
    numbers = (suffix for suffix in suffixes if suffix.isdecimal() and len(suffix) <= _MAX_ID_DIGITS)
    highest = max(numbers, key=int, default="0")
    next_number = int(highest) + 1
    return f"{prefix}{next_number:0{len(highest)}}" if prefix else next_number


def sum_records(records: Any, attribute: str | None = None, times: str | None = None) -> Any:
    """Sum `records`, or their `attribute` field, each multiplied by its `times` field if that is given."""
    terms = [get_item(record, attribute) if attribute else record for record in list_values(records)]
    if times:
        terms = [
            apply_operator("*", term, get_item(record, times))
            for term, record in zip(terms, list_values(records), strict=True)
        ]
    total = 0
    for term in terms:
        total = apply_operator("+", total, term)
    return total


def apply_default(value: Any, other: Any = "", boolean: bool = False) -> Any:
    """Return `other` if `value` is null or missing, or if `boolean` is set and `value` is falsy."""
    return other if is_null_or_missing(value) or (boolean and not value) else value


FILTERS: dict[str, Callable[..., Any]] = {
    "containing": search_records,
    "default": apply_default,
    "find": find_record,
    "next_id": compute_next_id,
    "page": get_page,
    "string": to_string,
    "sum": sum_records,
    "tojson": serialize_json,
    "values": list_values,
    "where": filter_records,
}
# Jinja's built-in tests apply % to any operand. On a string that is formatting, and "%999999999d"
# allocates a gigabyte.
TESTS: dict[str, Callable[..., bool]] = {
    "divisibleby": lambda value, num: apply_operator("%", value, num) == 0,
    "even": lambda value: apply_operator("%", value, 2) == 0,
    "odd": lambda value: abs(apply_operator("%", value, 2)) == 1,
    "none": is_null_or_missing,
}
