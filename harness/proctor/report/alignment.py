"""Aligns the calls of two trials.

A report on disk compares any two of a task's trials, so `alignCalls` in `html/page/compare.js` must compute
the same pairs in the browser. A test compares the two on random input.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from proctor.utils.digest import hash_value
from proctor_verifier.evidence import Call

MAX_EDIT_DISTANCE = 2_000
"""Trials that differ by more insertions and deletions are paired in order."""


class CallPair(NamedTuple):
    """The indexes of two aligned calls. One is None if only one trial has the call."""

    left: int | None
    right: int | None
    is_same: bool


def compute_call_key(call: Call) -> str:
    """Return a key that equal calls share. Messages to the user are free text, so all of them are equal."""
    return hash_value([call.tool, None if call.kind == "user" else call.args])[:12]


class _MatchRun(NamedTuple):
    """A node in a linked list of runs of equal keys, each with its start index on both sides."""

    left_start: int
    right_start: int
    length: int
    previous: "_MatchRun | None"


def align_calls(left_calls: Sequence[Call], right_calls: Sequence[Call]) -> Iterator[CallPair]:
    """Pair a longest common subsequence of the calls. The calls between are paired in order."""
    left_keys, right_keys = ([*map(compute_call_key, calls)] for calls in (left_calls, right_calls))
    runs = [_MatchRun(len(left_keys), len(right_keys), 0, _find_matching_runs(left_keys, right_keys))]
    while previous := runs[-1].previous:
        runs.append(previous)
    left_index = right_index = 0
    for left_start, right_start, length, _ in reversed(runs):
        for left, right in zip_longest(range(left_index, left_start), range(right_index, right_start)):
            is_same = left is not None and right is not None and left_keys[left] == right_keys[right]
            yield CallPair(left, right, is_same)
        for offset in range(length):
            yield CallPair(left_start + offset, right_start + offset, True)
        left_index, right_index = left_start + length, right_start + length


def _find_matching_runs(left_keys: list[str], right_keys: list[str]) -> _MatchRun | None:
    """Return the last run of a longest common subsequence, by Myers' algorithm."""
    # A diagonal is the left index minus the right index. Each has the furthest left index, and its last run.
    furthest: dict[int, tuple[int, _MatchRun | None]] = {}
    for distance in range(MAX_EDIT_DISTANCE + 1):
        for diagonal in range(-distance, distance + 1, 2):
            deletion, insertion = (
                furthest.get(diagonal - 1, (-1, None)),
                furthest.get(diagonal + 1, (-1, None)),
            )
            start, run = insertion if deletion[0] < insertion[0] else (deletion[0] + 1, deletion[1])
            end, max_end = start, min(len(left_keys), len(right_keys) + diagonal)
            while end < max_end and left_keys[end] == right_keys[end - diagonal]:
                end += 1
            if end > start:
                run = _MatchRun(start, start - diagonal, end - start, run)
            if end >= len(left_keys) and end - diagonal >= len(right_keys):
                return run
            furthest[diagonal] = end, run
    return None
