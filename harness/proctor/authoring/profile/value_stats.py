"""Statistics of the values in one column, or at one JSON path."""

from collections import Counter
from collections.abc import Iterable
from datetime import date, time
from typing import Any

from proctor_mocks.values import format_json_preview

MAX_DISTINCT_VALUES = 10_000
MAX_LISTED_VALUES = 5

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    list: "list",
    dict: "object",
}
_SIZE_RANGE_NAMES = {"list": "items", "object": "keys", "text": "length"}


class ValueStats:
    def __init__(self) -> None:
        self._type_counts: Counter[str] = Counter()
        self._ranges: dict[str, tuple[Any, Any]] = {}
        self._value_counts: Counter[tuple[bool, Any]] = Counter()
        """Keyed by (is boolean, value), because True == 1."""
        self._function_counts: Counter[str] = Counter()

    def add_value(self, value: Any) -> None:
        type_name = _TYPE_NAMES.get(type(value)) or _classify_non_json_value(value)
        self._type_counts[type_name] += 1
        if type_name in ("null", "other"):
            return
        if type_name in _SIZE_RANGE_NAMES:
            self._extend_range(_SIZE_RANGE_NAMES[type_name], len(value))
        elif type_name in ("integer", "number"):
            self._extend_range("range", value)
        elif type_name in ("date", "time"):
            value = str(value)
            self._extend_range(f"{type_name}s", value)
        if type_name not in ("list", "object") and len(self._value_counts) <= MAX_DISTINCT_VALUES:
            self._value_counts[type_name == "boolean", value] += 1

    def add_formula(self, function_names: Iterable[str]) -> None:
        self._type_counts["formula"] += 1
        self._function_counts.update(function_names)

    def _extend_range(self, name: str, value: Any) -> None:
        minimum, maximum = self._ranges.get(name, (value, value))
        self._ranges[name] = min(minimum, value), max(maximum, value)

    def to_summary(self) -> dict[str, Any]:
        """Return the non-empty statistics. The values are listed if there are few, and they repeat."""
        distinct_count = len(self._value_counts)
        has_repeats = distinct_count == 1 or distinct_count < self._value_counts.total()
        listed_values = {}
        if distinct_count <= MAX_LISTED_VALUES and has_repeats:
            listed_values = {
                format_json_preview(value, 30): count
                for (_, value), count in self._value_counts.most_common()
            }
        summary = {
            "types": dict(self._type_counts),
            **self._ranges,
            "distinct": distinct_count
            if distinct_count <= MAX_DISTINCT_VALUES
            else f"over {MAX_DISTINCT_VALUES:,}",
            "values": listed_values,
            "functions": dict(self._function_counts),
        }
        return {key: value for key, value in summary.items() if value}


def _classify_non_json_value(value: Any) -> str:
    if isinstance(value, time):
        return "time"
    return "date" if isinstance(value, date) else "other"
