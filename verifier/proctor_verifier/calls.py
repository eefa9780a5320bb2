"""Checks on the recorded tool calls."""

from collections.abc import Iterator, Sequence

from proctor_mocks.bipartite import find_maximum_matching
from proctor_mocks.regexes import share_regex_time_limit
from proctor_mocks.values import format_json_preview
from proctor_verifier.call_index import CallIndex, can_satisfy_requirement, get_success
from proctor_verifier.differences import list_call_differences, list_extra_calls
from proctor_verifier.evidence import (
    MAX_QUOTED_CHARS,
    MAX_REFERENCED_CALLS,
    MAX_SUMMARY_ITEMS,
    Call,
    Check,
    Difference,
    summarize_items,
    truncate_middle,
)
from proctor_verifier.expected import CallCount, CallPattern, Expected
from proctor_verifier.order import find_longest_ordered_match
from proctor_verifier.repeated_writes import find_harmless_writes

MAX_NEAREST_CANDIDATES = 200
"""The maximum number of calls compared with a pattern to find the nearest one."""

CandidateTable = list[list[int]]
"""For each pattern in a list, the indexes of the calls that satisfy it."""


class CallChecker:
    """Evaluates the call checks of one trial. Calls are identified by their index in `calls`."""

    def __init__(self, calls: list[Call], patterns: Sequence[CallPattern]) -> None:
        """`patterns` are all call patterns of the task."""
        self._calls = calls
        self._index = CallIndex(calls, patterns)
        self._formatted_calls: dict[int, str] = {}
        self.tool_call_indexes = [index for index, call in enumerate(calls) if call.kind == "tool"]

    def check_required_calls(self, key: str, patterns: list[CallPattern]) -> Iterator[Check]:
        """Check that a distinct call satisfies each of `patterns`. `key` prefixes the checks' names."""
        candidates = [self._index.find_satisfying_calls(pattern, len(patterns)) for pattern in patterns]
        assignment = find_maximum_matching(candidates)
        for pattern_index, pattern in enumerate(patterns):
            if pattern_index in assignment:
                call_index = assignment[pattern_index]
                detail = f"met by {self._format_numbered_call(call_index)}"
                yield self._build_pattern_check(key, pattern, True, detail, [call_index])
            else:
                reason, indexes, differences = self._explain_missing_call(pattern, set(assignment.values()))
                detail = f"expected a call to {pattern}, but {reason}"
                check = self._build_pattern_check(key, pattern, False, detail, indexes)
                check.differences = differences
                yield check

    def check_forbidden_call(self, pattern: CallPattern) -> Check:
        """Check that no call matches `pattern`. A call that cannot be compared counts as a match."""
        matches = self._index.find_possible_matches(pattern)
        expected = f"no call to {pattern}"
        detail = expected
        if matches:
            detail = f"forbids {pattern}, but saw {self._summarize_calls(matches)}"
            if not self._index.filter_matches(pattern, matches[:1]):
                detail += " (a call that cannot be compared counts as a match)"
        check = self._build_pattern_check("must_not_call", pattern, not matches, detail, matches)
        check.expected = expected
        return check

    def check_call_count(self, pattern: CallCount) -> Check:
        """Check the bounds of `pattern`. A call that cannot be compared counts towards `max` only."""
        definite_matches = self._exclude_builtin_calls(self._index.find_matches(pattern))
        possible_matches = self._exclude_builtin_calls(self._index.find_possible_matches(pattern))
        exceeds_max = pattern.max is not None and len(possible_matches) > pattern.max
        matches = possible_matches if exceeds_max else definite_matches
        expected = _format_count_bounds(pattern)
        detail = f"expected {expected} of {pattern}, and saw {len(matches):,}"
        differences = [Difference("unexpected", pattern.tool)] if exceeds_max else []
        if len(matches) < pattern.min:
            differences = [Difference("not_called", pattern.tool)]
        if not matches and pattern.min:
            reason, *_ = self._explain_missing_call(pattern, set())
            detail += f": {reason}"
        return Check(
            f"call_counts: {pattern.tool}",
            passed=not exceeds_max and len(matches) >= pattern.min,
            detail=detail,
            calls=matches[:MAX_REFERENCED_CALLS],
            expected=expected,
            actual=str(len(matches)),
            differences=differences,
        )

    def check_call_order(self, patterns: list[CallPattern]) -> Check:
        """Check that distinct calls satisfy `patterns` in order."""
        candidates = [self._index.find_satisfying_calls(pattern) for pattern in patterns]
        matched = find_longest_ordered_match(candidates, self._calls)
        expected = truncate_middle(", then ".join(map(str, patterns)))
        actual = truncate_middle(", ".join(call.tool for call in self._calls if call.kind != "builtin"))
        if len(matched) == len(patterns):
            return Check("call_order", True, f"in order: {expected}", matched, expected, actual)

        failed_position = len(matched)
        unused_indexes = _exclude_indexes(candidates[failed_position], set(matched))
        pattern = patterns[failed_position]
        if unused_indexes and matched:
            related_indexes = unused_indexes[-1:]
            differences = [Difference("too_early", pattern.tool)]
            early_call = self._format_numbered_call(unused_indexes[-1])
            reason = f"{early_call} came before {self._format_numbered_call(matched[-1])}"
        else:
            reason, related_indexes, differences = self._explain_missing_call(pattern, set(matched))
        detail = f"expected {expected}, but at entry {failed_position + 1}, {reason}"
        indexes = matched + related_indexes
        return Check("call_order", False, detail, indexes, expected, actual, differences=differences)

    def check_no_rejections(self, name: str, refusal: str, description: str) -> Check:
        """Check that no call was rejected for the reason `refusal`. `description` names such calls."""
        rejected = [index for index in self.tool_call_indexes if self._calls[index].refusal == refusal]
        if not rejected:
            return Check(name, True, f"no {description}")
        detail = f"{description}: {self._summarize_calls(rejected)}"
        first_error = self._calls[rejected[0]].error
        if refusal == "limit" and first_error:
            detail += f". {first_error.message}"
        differences = list_extra_calls(self._calls[index] for index in rejected)
        return Check(name, False, detail, rejected[:MAX_REFERENCED_CALLS], differences=differences)

    def check_no_unexpected_writes(self, groups: Sequence[Expected], state_write_indexes: set[int]) -> Check:
        """Check that every write is needed by a call check of `groups`, or is among `state_write_indexes`."""
        writes = {
            index
            for index in self.tool_call_indexes
            if self._calls[index].writes and (self._calls[index].changes or not self._calls[index].failed)
        }
        all_writes = set(writes)
        writes -= state_write_indexes
        for count_pattern in (pattern for group in groups for pattern in group.call_counts):
            writes.difference_update(self._index.find_matches(count_pattern)[: count_pattern.max])
        unexpected = self._find_unexpected_writes(groups, writes, all_writes) if writes else []
        if not unexpected:
            return Check("no_unexpected_writes", True, "every write was expected", expected="no other write")
        return Check(
            "no_unexpected_writes",
            passed=False,
            detail=f"no check accounts for {self._summarize_calls(unexpected)}",
            calls=unexpected[:MAX_REFERENCED_CALLS],
            expected="no other write",
            actual=self._format_call(unexpected[0]),
            differences=list_extra_calls(self._calls[index] for index in unexpected),
        )

    def _find_unexpected_writes(
        self, groups: Sequence[Expected], writes: set[int], all_writes: set[int]
    ) -> list[int]:
        """Return those of `writes` that no required call of `groups` needs, and that are not harmless."""
        tables = [
            [self._index.find_satisfying_calls(pattern) for pattern in patterns]
            for group in groups
            for patterns in (group.must_call_with, group.must_call, group.call_order)
            if patterns
        ]
        redundant = _find_redundant_calls(writes, tables)
        if redundant:
            redundant -= find_harmless_writes(self._calls, all_writes, redundant, groups)
        return sorted(redundant)

    def _explain_missing_call(
        self, pattern: CallPattern, assigned_indexes: set[int]
    ) -> tuple[str, list[int], list[Difference]]:
        """Explain why no unassigned call satisfies `pattern`: a reason, related calls and the differences."""
        not_called = [Difference("not_called", pattern.tool)]
        tool_indexes = self._exclude_builtin_calls(self._index.list_tool_calls(pattern.tool))
        if not tool_indexes:
            if model_indexes := self._index.list_tool_calls(pattern.tool):
                reason = "the model called it and the call never reached the mock; send it to the gateway"
                return reason, model_indexes[:MAX_REFERENCED_CALLS], not_called
            other_tools = [
                format_json_preview(tool, 60) for tool in self._index.indexes_by_tool if tool != pattern.tool
            ]
            return (
                f"it was never called (other calls: {summarize_items(other_tools) or 'none'})",
                [],
                not_called,
            )
        unassigned_indexes = _exclude_indexes(tool_indexes, assigned_indexes)
        if not unassigned_indexes:
            reason = "each call to it is needed for another entry"
            return reason, tool_indexes[:MAX_REFERENCED_CALLS], not_called
        with share_regex_time_limit():
            mismatches = {
                index: _list_call_mismatches(pattern, self._calls[index])
                for index in unassigned_indexes[:MAX_NEAREST_CANDIDATES]
            }
        nearest = min(mismatches, key=lambda index: (len(mismatches[index]), self._calls[index].failed))
        reason = summarize_items(mismatches[nearest]) or "it is out of order"
        differences = list_call_differences(pattern, self._calls[nearest])
        return f"the nearest is {self._format_numbered_call(nearest)}: {reason}", [nearest], differences

    def _exclude_builtin_calls(self, indexes: list[int]) -> list[int]:
        return [index for index in indexes if self._calls[index].kind != "builtin"]

    def _build_pattern_check(
        self, key: str, pattern: CallPattern, passed: bool, detail: str, indexes: list[int]
    ) -> Check:
        actual = self._format_call(indexes[0]) if indexes else None
        name = f"{key}: {pattern.tool}"
        return Check(name, passed, detail, indexes[:MAX_REFERENCED_CALLS], str(pattern), actual)

    def _format_call(self, index: int) -> str:
        if index not in self._formatted_calls:
            call = self._calls[index]
            tool = format_json_preview(call.tool, 100)[1:-1]
            self._formatted_calls[index] = f"{tool} {format_json_preview(call.args, MAX_QUOTED_CHARS)}"
        return self._formatted_calls[index]

    def _format_numbered_call(self, index: int) -> str:
        return f"call {index + 1} ({self._format_call(index)})"

    def _summarize_calls(self, indexes: list[int]) -> str:
        descriptions = [self._format_numbered_call(index) for index in indexes[:MAX_SUMMARY_ITEMS]]
        return summarize_items(descriptions, len(indexes))


def _find_redundant_calls(removable_indexes: set[int], tables: list[CandidateTable]) -> set[int]:
    """Return those of `removable_indexes` without which each of `tables` has as many patterns satisfied."""
    # A pattern needs no more candidates than its table has patterns, so the rest are dropped for speed.
    assignments = [find_maximum_matching([row[: len(table)] for row in table]) for table in tables]
    redundant = removable_indexes.difference(*(assignment.values() for assignment in assignments))

    # Two tables may have chosen different calls where one call would satisfy both.
    assigned_indexes = sorted(removable_indexes - redundant, reverse=True)
    tables = [
        [_exclude_indexes(row, redundant)[: len(table) + len(assigned_indexes)] for row in table]
        for table in tables
    ]
    for index in assigned_indexes:
        reduced_tables = [[_exclude_indexes(row, {index}) for row in table] for table in tables]
        if all(
            len(find_maximum_matching(table)) == len(assignment)
            for table, assignment in zip(reduced_tables, assignments, strict=True)
        ):
            tables = reduced_tables
            redundant.add(index)
    return redundant


def _exclude_indexes(indexes: list[int], excluded: set[int]) -> list[int]:
    return [index for index in indexes if index not in excluded]


def _format_count_bounds(pattern: CallCount) -> str:
    if pattern.max is None:
        return f"at least {pattern.min}"
    if pattern.min == pattern.max:
        return f"exactly {pattern.min}"
    if pattern.min == 0:
        return f"at most {pattern.max}"
    return f"at least {pattern.min} and at most {pattern.max}"


def _list_call_mismatches(pattern: CallPattern, call: Call) -> list[str]:
    """List the reasons why the arguments or the outcome of `call` do not satisfy `pattern`."""
    mismatches = pattern.args.list_mismatches(call.args, exact=pattern.exact) if pattern.args else []
    if pattern.headers and not pattern.matches_headers(call.headers):
        names = map(str.lower, pattern.headers.raw)
        mismatches.append(
            f"its headers were {format_json_preview({name: call.headers.get(name) for name in names})}"
        )
    error = format_json_preview(f"{call.error.type}: {call.error.message}") if call.error else call.refusal
    success = get_success(call)
    if call.refusal:
        mismatches.append(f"it was rejected with {error}")
    elif not can_satisfy_requirement(pattern, call) or pattern.succeeded not in (None, success):
        if success is None:
            mismatches.append("it did not complete")
        else:
            mismatches.append("it succeeded" if success else f"it failed with {error}")
    return mismatches
