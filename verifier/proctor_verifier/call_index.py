"""Queries for the recorded calls that match a `CallPattern`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from proctor_mocks.arguments import UntypedString
from proctor_mocks.patterns import is_operator_object
from proctor_mocks.regexes import prefilter_values, share_regex_time_limit
from proctor_verifier.evidence import Call
from proctor_verifier.expected import CallPattern

MIN_CALLS_FOR_PREFILTER = 50
"""The number of calls to one tool from which filtering them by one argument before matching is faster."""
_MCP_TOOL_NAME = re.compile(r"mcp__.+?__(.+)")
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?")

ArgumentPath = tuple[str, ...]
"""The keys that lead to a nested argument."""


class CallIndex:
    """A trial's calls, indexed by tool and argument. Queries return ascending indexes into `calls`."""

    def __init__(self, calls: list[Call], patterns: Sequence[CallPattern]) -> None:
        """`patterns` are all patterns to be queried, so that their regexes can be searched together."""
        self.calls = calls
        self.indexes_by_tool: dict[str, list[int]] = defaultdict(list)
        for index, call in enumerate(calls):
            self.indexes_by_tool[call.tool].append(index)
            if call.kind == "builtin" and (match := _MCP_TOOL_NAME.fullmatch(call.tool)):
                self.indexes_by_tool[match[1]].append(index)
        self._patterns = patterns
        self._successful_indexes = {
            index for index, call in enumerate(calls) if call.kind == "tool" and call.succeeded
        }
        self._argument_values_cache: dict[tuple[str, ArgumentPath | None], dict[int, object]] = {}
        self._regex_candidates_cache: dict[tuple[str, ArgumentPath], dict[str, list[int]]] = {}
        self._satisfying_cache: dict[tuple[int, int | None], list[int]] = {}

    def list_tool_calls(self, tool: str) -> list[int]:
        return self.indexes_by_tool.get(tool, [])

    def find_matches(self, pattern: CallPattern) -> list[int]:
        """Return the calls that definitely match `pattern`."""
        return self.filter_matches(pattern, self._prefilter_calls(pattern))

    def find_satisfying_calls(self, pattern: CallPattern, limit: int | None = None) -> list[int]:
        """Return the first `limit` calls, or all, that match `pattern` and count as a required call."""
        cache_key = (id(pattern), limit)
        if cache_key not in self._satisfying_cache:
            eligible = (
                index
                for index in self._prefilter_calls(pattern)
                if index in self._successful_indexes or can_satisfy_requirement(pattern, self.calls[index])
            )
            self._satisfying_cache[cache_key] = self.filter_matches(pattern, eligible, limit=limit)
        return self._satisfying_cache[cache_key]

    def find_possible_matches(self, pattern: CallPattern) -> list[int]:
        """Return the calls that match `pattern` or may: their arguments or outcome cannot be compared."""
        tool_indexes = self.list_tool_calls(pattern.tool)
        matches = set(self.filter_matches(pattern, self._prefilter_calls(pattern), if_undecided=True))
        matches.update(self._find_rest_scalar_matches(pattern))
        if pattern.succeeded is not None:
            unknown_outcomes = [index for index in tool_indexes if get_success(self.calls[index]) is None]
            any_outcome_pattern = pattern.model_copy(update={"succeeded": None})
            matches.update(self.filter_matches(any_outcome_pattern, unknown_outcomes, if_undecided=True))
        for index in self._get_argument_values(pattern.tool, None):
            call = self.calls[index]
            has_outcome = pattern.succeeded is None or get_success(call) in (None, pattern.succeeded)
            if has_outcome and pattern.matches_headers(call.headers, if_undecided=True):
                matches.add(index)
        return sorted(matches)

    def filter_matches(
        self,
        pattern: CallPattern,
        indexes: Iterable[int],
        *,
        if_undecided: bool = False,
        limit: int | None = None,
    ) -> list[int]:
        """Return the first `limit` of `indexes`, or all, whose outcome and arguments match `pattern`."""
        calls = self.calls
        if pattern.succeeded is not None:
            indexes = (index for index in indexes if get_success(calls[index]) == pattern.succeeded)
        if pattern.headers is not None:
            indexes = (
                index for index in indexes if pattern.matches_headers(calls[index].headers, if_undecided)
            )
        if pattern.args is not None:
            matches = pattern.args.matches
            exact = pattern.exact
            indexes = (
                index
                for index in indexes
                if matches(calls[index].args, exact=exact, if_undecided=if_undecided)
            )
        with share_regex_time_limit():
            return list(islice(indexes, limit))

    def _find_rest_scalar_matches(self, pattern: CallPattern) -> list[int]:
        """Return the REST calls that match `pattern` once strings such as "42" are parsed as scalars.

        Regardless of its declared type, 42 in a URL may mean the string or the number.
        """
        if pattern.args is None:
            return []
        matches = []
        with share_regex_time_limit():
            for index in self.list_tool_calls(pattern.tool):
                call = self.calls[index]
                if (
                    call.via == "rest"
                    and isinstance(call.args, dict)
                    and pattern.succeeded in (None, get_success(call))
                    and pattern.matches_headers(call.headers, if_undecided=True)
                    and pattern.args.matches(_parse_scalar_strings(call.args), exact=pattern.exact)
                ):
                    matches.append(index)
        return matches

    def _prefilter_calls(self, pattern: CallPattern) -> list[int]:
        """Return a superset of the matches, using one literal or regex. This is much faster than matching."""
        tool_indexes = self.list_tool_calls(pattern.tool)
        if len(tool_indexes) < MIN_CALLS_FOR_PREFILTER:
            return tool_indexes
        fields = list(_iter_indexable_fields(pattern.args.raw)) if pattern.args else []
        for path, expected in fields:
            if not isinstance(expected, dict):
                return [
                    index
                    for index, value in self._get_argument_values(pattern.tool, path).items()
                    if value == expected or type(value) is UntypedString
                ]
        if fields:
            path, operators = fields[0]
            return self._get_regex_candidates(pattern.tool, path).get(operators["$regex"], tool_indexes)
        return tool_indexes

    def _get_regex_candidates(self, tool: str, path: ArgumentPath) -> dict[str, list[int]]:
        if (tool, path) not in self._regex_candidates_cache:
            self._regex_candidates_cache[tool, path] = self._compute_regex_candidates(tool, path)
        return self._regex_candidates_cache[tool, path]

    def _get_argument_values(self, tool: str, path: ArgumentPath | None) -> dict[int, object]:
        if (tool, path) not in self._argument_values_cache:
            self._argument_values_cache[tool, path] = self._collect_argument_values(tool, path)
        return self._argument_values_cache[tool, path]

    def _compute_regex_candidates(self, tool: str, path: ArgumentPath) -> dict[str, list[int]]:
        """Map each regex for the argument `path` of `tool` to the calls that it may match."""
        regexes = {
            expected["$regex"]
            for pattern in self._patterns
            if pattern.tool == tool and pattern.args
            for field_path, expected in _iter_indexable_fields(pattern.args.raw)
            if field_path == path and isinstance(expected, dict)
        }
        return prefilter_values(regexes, self._get_argument_values(tool, path))

    def _collect_argument_values(self, tool: str, path: ArgumentPath | None) -> dict[int, object]:
        """Map each call to `tool` that has an argument at `path` to its value.

        If `path` is None, map each call whose arguments are not an object to those arguments.
        """
        values = {index: self.calls[index].args for index in self.list_tool_calls(tool)}
        if path is None:
            return {index: value for index, value in values.items() if not isinstance(value, dict)}
        for depth, key in enumerate(path):
            if depth:
                values |= {
                    index: value.convert_to_object()
                    for index, value in values.items()
                    if type(value) is UntypedString
                }
            values = {
                index: value[key]
                for index, value in values.items()
                if isinstance(value, dict) and key in value
            }
        return values


def get_success(call: Call) -> bool | None:
    """Return whether `call` succeeded, or None if no outcome was observed."""
    if call.kind == "builtin" or not (call.failed or call.succeeded):
        return None
    return call.succeeded


def can_satisfy_requirement(pattern: CallPattern, call: Call) -> bool:
    """Return whether the kind and outcome of `call` let it count towards the required `pattern`.

    A write must have succeeded or changed the state, unless `pattern` requires a failure.
    """
    if call.refusal or call.kind == "builtin":
        return False
    return call.succeeded or bool(call.changes) or not call.writes or pattern.succeeded is False


def _iter_indexable_fields(raw_pattern: Any, path: ArgumentPath = ()) -> Iterator[tuple[ArgumentPath, Any]]:
    """Yield (path, subpattern) for each field of `raw_pattern` that is a scalar literal or has a `$regex`."""
    is_literal = isinstance(raw_pattern, str | int | float)
    if path and (is_literal or (isinstance(raw_pattern, dict) and "$regex" in raw_pattern)):
        yield path, raw_pattern
    elif isinstance(raw_pattern, dict) and not is_operator_object(raw_pattern):
        for key, subpattern in raw_pattern.items():
            yield from _iter_indexable_fields(subpattern, (*path, key))


def _parse_scalar_strings(value: Any) -> Any:
    """Return `value` with each string in it that spells a JSON number or boolean converted to that."""
    if isinstance(value, dict):
        return {key: _parse_scalar_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_parse_scalar_strings, value))
    return json.loads(value) if isinstance(value, str) and _JSON_SCALAR.fullmatch(value) else value
