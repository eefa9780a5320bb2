"""Matching an expected call order against calls that may overlap in time."""

import math
from collections.abc import Iterator
from itertools import islice

from proctor_mocks.bipartite import find_maximum_matching
from proctor_verifier.evidence import Call

MAX_BACKTRACKING_STEPS = 1000
"""The search steps allowed, beyond those for each entry, before the order is considered unsatisfied."""
_STEPS_PER_ENTRY = 4


def find_longest_ordered_match(candidates: list[list[int]], calls: list[Call]) -> list[int]:
    """Assign a distinct call to each entry, so that no call ended before an earlier entry's call started.

    `candidates[entry]` lists the indexes in `calls` that satisfy the entry. Return the assigned indexes or,
    if there is no complete assignment, those of the entries before the one that fails.
    """
    return _OrderSearch(candidates, calls).find_longest_prefix()


class _OrderSearch:
    """A bounded depth-first search over prefixes: lists of the calls assigned to the first entries."""

    def __init__(self, candidates: list[list[int]], calls: list[Call]) -> None:
        # Each time is paired with the call's index, so that equal timestamps are ordered by arrival.
        self._starts = [(call.start, index) for index, call in enumerate(calls)]
        self._ends = [
            (math.inf if call.end is None else max(call.end, call.start), index)
            for index, call in enumerate(calls)
        ]
        self._candidates = [sorted(indexes, key=self._starts.__getitem__) for indexes in candidates]
        # For each entry, the calls that are a candidate for any later entry.
        self._later_candidates: list[set[int]] = [set() for _ in candidates]
        for entry in range(len(candidates) - 1, 0, -1):
            self._later_candidates[entry - 1] = self._later_candidates[entry].union(candidates[entry])
        self._remaining_steps = len(candidates) * _STEPS_PER_ENTRY + MAX_BACKTRACKING_STEPS

    def find_longest_prefix(self) -> list[int]:
        longest: list[int] = []
        stack = [self._iter_extensions([])]
        while stack and self._remaining_steps > 0 and len(longest) < len(self._candidates):
            prefix = next(stack[-1], None)
            if prefix is None:
                stack.pop()
                continue
            self._remaining_steps -= 1
            longest = max(longest, prefix, key=len)
            stack.append(self._iter_extensions(prefix))
        return longest

    def _iter_extensions(self, prefix: list[int]) -> Iterator[list[int]]:
        """Yield `prefix` extended by each call that is worth trying for the next entry."""
        extensions = [[*prefix, index] for index in self._list_undominated_calls(prefix)]
        if not extensions:
            return
        feasible_extensions: Iterator[list[int]] = iter(())
        if len(extensions) > 1 and self._is_feasible(prefix):
            feasible_extensions = filter(self._is_feasible, extensions)
        # If none is feasible, the first is still explored, to find the entry at which the order fails.
        yield next(feasible_extensions, extensions[0])
        yield from feasible_extensions

    def _list_undominated_calls(self, prefix: list[int]) -> list[int]:
        """List the available calls for the next entry, omitting those that cannot beat an earlier one."""
        entry = len(prefix)
        indexes: list[int] = []
        earliest_end = (math.inf, len(self._ends))
        for index in self._iter_available_calls(entry, prefix):
            if (
                self._starts[index] > earliest_end
            ):  # A listed call that has already ended is at least as good.
                break
            indexes.append(index)
            earliest_end = min(earliest_end, self._ends[index])
            if index not in self._later_candidates[entry]:  # So is a call that no later entry can use.
                break
        return indexes

    def _iter_available_calls(self, entry: int, prefix: list[int]) -> Iterator[int]:
        """Yield the candidates of `entry` that are not in `prefix` and did not end before its calls began."""
        latest_start = max((self._starts[index] for index in prefix), default=(-math.inf, 0))
        assigned = set(prefix)
        ends = self._ends
        return (
            index
            for index in self._candidates[entry]
            if ends[index] >= latest_start and index not in assigned
        )

    def _is_feasible(self, prefix: list[int]) -> bool:
        """Return whether each entry after `prefix` can be assigned a distinct call, ignoring their order."""
        self._remaining_steps -= 1
        if self._remaining_steps <= 0:
            return False
        remaining_entries = range(len(prefix), len(self._candidates))
        available = [
            list(islice(self._iter_available_calls(entry, prefix), len(remaining_entries)))
            for entry in remaining_entries
        ]
        return len(find_maximum_matching(available)) == len(remaining_entries)
