"""The pattern language that mock rules and checks share.

A pattern compiles to a matcher with three results: True, False, and None (undecided) for a comparison that
cannot be evaluated.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, time, timedelta, timezone
from fractions import Fraction
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import core_schema

from proctor_mocks.arguments import UntypedString
from proctor_mocks.bipartite import find_maximum_matching
from proctor_mocks.regexes import search_regex, share_regex_time_limit, validate_regex, wrap_with_time_limit
from proctor_mocks.schemas import JsonSchema, SchemaLimitError
from proctor_mocks.values import (
    KeyPath,
    format_json_preview,
    format_key_path,
    is_json_equal,
    is_number,
    suggest_name,
    validate_json,
)

Matcher = Callable[[Any, bool], bool | None]
"""Takes a value and `exact`, which forbids object keys that the pattern does not list."""

ABSENT: Any = object()
"""The value passed to a matcher for an object key that does not exist."""
MAX_MISMATCHES = 10
_SCHEMA_BY_OPERAND_TYPE = {
    int: {"type": "number"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    list: {"type": "array"},
}
_EXTREME_TIME_ZONES = timezone(timedelta(hours=-12)), timezone(timedelta(hours=14))
_DEFAULT_ABSOLUTE_TOLERANCE = 1e-9
_DEFAULT_RELATIVE_TOLERANCE = 1e-6


class Mismatch(NamedTuple):
    path: KeyPath
    reason: str
    actual: Any
    """The value at `path`, or ABSENT."""
    is_listed: bool = True
    """False for an object key that an exact pattern does not list."""


class Pattern:
    """A compiled pattern, which can also be the type of a pydantic field."""

    def __init__(self, raw: Any) -> None:
        self.raw = validate_json(raw)
        self._root = _PatternNode(raw)
        self._matcher = self._root.matcher
        source = repr(raw)
        if "$regex" in source or "$schema" in source:
            self._matcher = wrap_with_time_limit(self._matcher)

    def matches(self, value: Any, *, exact: bool = False, if_undecided: bool = False) -> bool:
        """Return whether `value` matches. `exact` forbids object keys that the pattern does not list.

        Return `if_undecided` if the result depends on a comparison that cannot be evaluated.
        """
        result = self._matcher(value, exact)
        return if_undecided if result is None else result

    def list_mismatches(self, value: Any, *, exact: bool = False) -> list[str]:
        """List up to MAX_MISMATCHES reasons why `value` does not match. The list is empty if it matches."""
        mismatches = self.find_mismatches(value, exact=exact)
        return [f"{format_key_path(path)}: {reason}" if path else reason for path, reason, *_ in mismatches]

    def find_mismatches(self, value: Any, *, exact: bool = False) -> list[Mismatch]:
        with share_regex_time_limit():
            return list(islice(self._root.iter_mismatches(value, exact, ()), MAX_MISMATCHES))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and is_json_equal(self.raw, other.raw)

    def __repr__(self) -> str:
        return f"Pattern({self.raw!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.raw,)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(
            lambda raw: raw if isinstance(raw, cls) else cls(raw),
            core_schema.any_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(lambda pattern: pattern.raw),
        )


def is_operator_object(raw_pattern: Any) -> bool:
    """Return whether `raw_pattern` is an object of operators, such as {"$gt": 1}, and not one of fields."""
    return isinstance(raw_pattern, dict) and "$" in [key[:1] for key in raw_pattern]


class _PatternNode:
    """A subpattern: its matcher and, for an object or a list, its child nodes."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.fields: dict[str, _PatternNode] | None = None
        self.items: list[_PatternNode] | None = None
        self.matcher: Matcher
        if is_operator_object(raw):
            self.matcher = _compile_operators(raw)
        elif isinstance(raw, dict):
            self.fields = {key: _PatternNode(subpattern) for key, subpattern in raw.items()}
            self.matcher = _compile_object(self.fields)
        elif isinstance(raw, list):
            self.items = [_PatternNode(subpattern) for subpattern in raw]
            self.matcher = _add_untyped_conversion("$eq", raw, _compile_list(self.items))
        else:
            self.matcher = _add_untyped_conversion("$eq", raw, _compile_equality(raw))

    def iter_mismatches(self, value: Any, exact: bool, path: KeyPath) -> Iterator[Mismatch]:
        """Yield each mismatch within `value`, which is located at `path`."""
        if self.fields is not None and isinstance(value, dict):
            for key, field in self.fields.items():
                yield from field.iter_mismatches(value.get(key, ABSENT), exact, (*path, key))
            if exact:
                for key in value:
                    if key not in self.fields:
                        reason = f"not expected, got {format_json_preview(value[key])}"
                        yield Mismatch((*path, key), reason, value[key], is_listed=False)
        elif self.items is not None and isinstance(value, list):
            if len(value) != len(self.items):
                preview = format_json_preview(value)
                reason = f"expected a list of length {len(self.items)}, got length {len(value)}: {preview}"
                yield Mismatch(path, reason, value)
                return
            for index, item in enumerate(self.items):
                yield from item.iter_mismatches(value[index], exact, (*path, index))
        else:
            result = self.matcher(value, exact)
            if not result:
                yield Mismatch(path, self._describe_mismatch(value, is_undecided=result is None), value)

    def _describe_mismatch(self, value: Any, is_undecided: bool) -> str:
        actual = "no value" if value is ABSENT else format_json_preview(value)
        reason = f"expected {format_json_preview(self.raw)}, got {actual}"
        if is_undecided:
            return f"{reason}, which cannot be compared"
        if isinstance(self.raw, dict) and "$schema" in self.raw and value is not ABSENT:
            with suppress(SchemaLimitError):
                return JsonSchema(self.raw["$schema"]).find_violation(value) or reason
        return reason


def _combine_results(short_circuit_result: bool, results: Iterable[bool | None]) -> bool | None:
    """Reduce `results` in three-valued logic: AND if `short_circuit_result` is False, OR if it is True."""
    combined: bool | None = not short_circuit_result
    for result in results:
        if result is short_circuit_result:
            return short_circuit_result
        if result is None:
            combined = None
    return combined


_combine_with_and = partial(_combine_results, False)
_combine_with_or = partial(_combine_results, True)


def _compile_object(fields: dict[str, _PatternNode]) -> Matcher:
    field_matchers = [(key, field.matcher) for key, field in fields.items()]

    def match_object(value: Any, exact: bool) -> bool | None:
        if type(value) is UntypedString:
            value = value.convert_to_object()
        if not isinstance(value, dict) or (exact and not value.keys() <= fields.keys()):
            return False
        # `_combine_with_and` is inlined, because this loop dominates grading time.
        combined: bool | None = True
        for key, matcher in field_matchers:
            result = matcher(value.get(key, ABSENT), exact)
            if result is False:
                return False
            if result is None:
                combined = None
        return combined

    return match_object


def _compile_list(items: list[_PatternNode]) -> Matcher:
    matchers = [item.matcher for item in items]

    def match_list(value: Any, exact: bool) -> bool | None:
        if not isinstance(value, list) or len(value) != len(matchers):
            return False
        return _combine_with_and(matcher(item, exact) for matcher, item in zip(matchers, value, strict=True))

    return match_list


def _compile_equality(expected: Any) -> Matcher:
    # `==` rejects most values, and is much faster than `is_json_equal`.
    return lambda value, exact: value == expected and is_json_equal(value, expected)


def _compile_operators(operands: dict[str, Any]) -> Matcher:
    matchers = [_compile_operator(name, operand) for name, operand in operands.items()]
    if len(matchers) == 1:
        return matchers[0]
    return lambda value, exact: _combine_with_and(matcher(value, exact) for matcher in matchers)


def _compile_operator(name: str, operand: Any) -> Matcher:
    if name not in _OPERATOR_COMPILERS:
        if name.startswith("$"):
            reason = f"is not an operator; {suggest_name(name, _OPERATOR_COMPILERS)}"
        else:
            reason = "is a field in an object that has operators; use fields or operators, not both."
        raise ValueError(
            f"{format_json_preview(name)} {reason} For a literal key that starts with $, use $eq"
        )
    try:
        return _add_untyped_conversion(name, operand, _OPERATOR_COMPILERS[name](operand))
    except TypeError as error:
        raise ValueError(f"{name} requires {error}, got {format_json_preview(operand)}") from None


def _add_untyped_conversion(operator_name: str, operand: Any, matcher: Matcher) -> Matcher:
    """Wrap `matcher` so that it converts an `UntypedString` to the type that the operator compares."""
    if operator_name in ("$any_of", "$not") or isinstance(operand, str):
        return matcher
    if operator_name == "$schema":
        schema = operand
    else:
        compared_type = {"$contains": list, "$approx": float}.get(operator_name, type(operand))
        schema = _SCHEMA_BY_OPERAND_TYPE.get(compared_type)
    if not schema:
        return matcher

    def match_converted(value: Any, exact: bool) -> bool | None:
        if type(value) is UntypedString:
            value = value.convert_to_schema_type(schema)
        return matcher(value, exact)

    return match_converted


def _require_operand(is_valid: bool, requirement: str) -> None:
    """Raise TypeError unless `is_valid`. `_compile_operator` puts `requirement` in its error message."""
    if not is_valid:
        raise TypeError(requirement)


def _get_wrong_type_result(value: Any) -> bool | None:
    """Return the result for a `value` that an operator cannot compare: False if absent, else undecided."""
    return False if value is ABSENT else None


def _compile_any_of(alternatives: Any) -> Matcher:
    _require_operand(isinstance(alternatives, list) and bool(alternatives), "a list of one or more patterns")
    matchers = [_PatternNode(alternative).matcher for alternative in alternatives]
    return lambda value, exact: _combine_with_or(matcher(value, exact) for matcher in matchers)


def _compile_not(subpattern: Any) -> Matcher:
    matcher = _PatternNode(subpattern).matcher

    def match_negation(value: Any, exact: bool) -> bool | None:
        # The subpattern is never exact. Otherwise, adding any key to `value` would satisfy the negation.
        result = matcher(value, False)
        return None if result is None else not result

    return match_negation


def _compile_absent(should_be_absent: Any) -> Matcher:
    _require_operand(isinstance(should_be_absent, bool), "true or false")
    return lambda value, exact: (value is ABSENT) == should_be_absent


def _compile_regex(pattern: Any) -> Matcher:
    _require_operand(isinstance(pattern, str), "a string")
    validate_regex(pattern)

    def match_regex(value: Any, exact: bool) -> bool | None:
        return search_regex(pattern, value) if isinstance(value, str) else _get_wrong_type_result(value)

    return match_regex


def _compile_contains(subpattern: Any) -> Matcher:
    item_matcher = _PatternNode(subpattern).matcher

    def match_contains(value: Any, exact: bool) -> bool | None:
        if isinstance(value, list):
            return _combine_with_or(item_matcher(item, exact) for item in value)
        if isinstance(value, str) and isinstance(subpattern, str):
            return subpattern in value
        return _get_wrong_type_result(value)

    return match_contains


def _parse_timestamp(value: Any) -> datetime | time | None:
    """Parse `value` as an ISO 8601 date, date-time or time of day. Return None if it is none of them."""
    if isinstance(value, str):
        with suppress(ValueError):
            return time.fromisoformat(value) if value[2:3] == ":" else datetime.fromisoformat(value)
    return None


def _compile_comparison(compare: Callable[[Any, Any], bool], bound: Any) -> Matcher:
    def match_number(value: Any, exact: bool) -> bool | None:
        return compare(value, bound) if type(value) in (int, float) else _get_wrong_type_result(value)

    if is_number(bound):
        return match_number
    bound_timestamp: Any = _parse_timestamp(bound)
    _require_operand(bound_timestamp is not None, "a number, or an ISO 8601 date or time")

    def match_timestamp(value: Any, exact: bool) -> bool | None:
        timestamp: Any = _parse_timestamp(value)
        if type(timestamp) is not type(bound_timestamp):
            return _get_wrong_type_result(value)
        # If only one side has a time zone, the result is decided only if it is the same in every zone.
        west_result, east_result = (
            compare(_set_default_zone(timestamp, zone), _set_default_zone(bound_timestamp, zone))
            for zone in _EXTREME_TIME_ZONES
        )
        return west_result if west_result == east_result else None

    return match_timestamp


def _set_default_zone(timestamp: datetime | time, zone: timezone) -> datetime | time:
    return timestamp.replace(tzinfo=timestamp.tzinfo or zone)


def _compile_approx(operand: Any) -> Matcher:
    options = operand if isinstance(operand, dict) else {"value": operand}
    _require_operand(
        "value" in options and all(_is_valid_approx_option(key, value) for key, value in options.items()),
        "a number, or {value, abs, rel} with non-negative tolerances",
    )
    if "abs" not in options and "rel" not in options:
        options = options | {"abs": _DEFAULT_ABSOLUTE_TOLERANCE, "rel": _DEFAULT_RELATIVE_TOLERANCE}
    # Exact fractions of the decimal digits put 10.01 within 0.01 of 10, which floats would not.
    target = Fraction(str(options["value"]))
    absolute_tolerance = Fraction(str(options.get("abs", 0)))
    relative_tolerance = Fraction(str(options.get("rel", 0)))
    tolerance = max(absolute_tolerance, relative_tolerance * abs(target))
    lower_bound = _to_json_number(target - tolerance)
    upper_bound = _to_json_number(target + tolerance)

    def match_approx(value: Any, exact: bool) -> bool | None:
        return lower_bound <= value <= upper_bound if is_number(value) else _get_wrong_type_result(value)

    return match_approx


def _is_valid_approx_option(key: str, value: Any) -> bool:
    return is_number(value) and (key == "value" or (key in ("abs", "rel") and value >= 0))


def _to_json_number(fraction: Fraction) -> int | float:
    return fraction.numerator if fraction.denominator == 1 else float(fraction)


def _compile_unordered(subpatterns: Any) -> Matcher:
    _require_operand(isinstance(subpatterns, list), "a list of patterns")
    matchers = [_PatternNode(subpattern).matcher for subpattern in subpatterns]

    def match_unordered(value: Any, exact: bool) -> bool | None:
        if not isinstance(value, list) or len(value) != len(matchers):
            return False
        result_rows = [[matcher(item, exact) for item in value] for matcher in matchers]
        if _has_perfect_matching(result_rows, accepted_results=(True,)):
            return True
        return None if _has_perfect_matching(result_rows, accepted_results=(True, None)) else False

    return match_unordered


def _has_perfect_matching(
    result_rows: list[list[bool | None]], accepted_results: tuple[bool | None, ...]
) -> bool:
    """Return whether each row can be assigned a distinct column whose result is in `accepted_results`."""
    candidates = [
        [index for index, result in enumerate(row) if result in accepted_results] for row in result_rows
    ]
    return len(find_maximum_matching(candidates)) == len(result_rows)


def _compile_schema(raw_schema: Any) -> Matcher:
    _require_operand(
        not isinstance(raw_schema, str), "an inline JSON Schema, as in {$schema: {type: object}}"
    )
    schema = JsonSchema(raw_schema)

    def match_schema(value: Any, exact: bool) -> bool | None:
        try:
            return value is not ABSENT and schema.find_violation(value) is None
        except SchemaLimitError:
            return None

    return match_schema


_OPERATOR_COMPILERS: dict[str, Callable[[Any], Matcher]] = {
    "$eq": _compile_equality,
    "$any_of": _compile_any_of,
    "$not": _compile_not,
    "$absent": _compile_absent,
    "$regex": _compile_regex,
    "$contains": _compile_contains,
    "$gt": partial(_compile_comparison, operator.gt),
    "$gte": partial(_compile_comparison, operator.ge),
    "$lt": partial(_compile_comparison, operator.lt),
    "$lte": partial(_compile_comparison, operator.le),
    "$approx": _compile_approx,
    "$unordered": _compile_unordered,
    "$schema": _compile_schema,
}
