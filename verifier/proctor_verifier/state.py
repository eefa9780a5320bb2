"""Checks on the mock tools' final state, and on which changes the expected state accounts for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from proctor_mocks.patterns import Pattern, is_operator_object
from proctor_mocks.regexes import share_regex_time_limit
from proctor_mocks.values import (
    Change,
    format_json_pointer,
    format_json_preview,
    iter_changes,
    parse_json_pointer,
)
from proctor_verifier.differences import list_state_differences, list_value_differences
from proctor_verifier.evidence import (
    MAX_REFERENCED_CALLS,
    MAX_SUMMARY_ITEMS,
    Call,
    Check,
    Evidence,
    summarize_items,
)
from proctor_verifier.expected import Expected

MAX_ANALYSIS_COST = 200
"""The budget for one pass over the changes. Once it is exhausted, the remaining changes are unexpected.

Re-evaluating an operator costs 1.
"""
_LIST_EDITS_PER_COST_UNIT = 10_000
_MAX_INDEX_DIGITS = 9
_INVERSE_OPERATIONS: dict[str, Any] = {"add": "remove", "remove": "add", "replace": "replace"}


class StateHistory:
    """What the checks of one trial derive from its state changes. Each part is computed on first use."""

    def __init__(self, evidence: Evidence, initial_state: Any) -> None:
        self.evidence = evidence
        self._initial_state = initial_state

    @cached_property
    def final_state(self) -> Any:
        return apply_changes(self._initial_state, self.evidence.state_changes)

    @cached_property
    def changes_by_call(self) -> dict[int, list[Change]]:
        """The changes of each call that made any, by call index."""
        return {
            index: list(_iter_call_changes(call))
            for index, call in enumerate(self.evidence.calls)
            if call.changes
        }

    @cached_property
    def list_edits(self) -> dict[str, list[tuple[int, str, int]]]:
        """Maps a list's JSON pointer to its insertions and removals: (call index, operation, item index)."""
        edits: dict[str, list[tuple[int, str, int]]] = defaultdict(list)
        for call_index, call in enumerate(self.evidence.calls):
            for change in _sort_in_application_order(call.changes):
                parent_pointer, _, key = change.path.rpartition("/")
                if change.op != "replace" and _is_list_index(key):
                    edits[parent_pointer].append((call_index, change.op, int(key)))
        return edits


class StateChecker:
    """Evaluates the state checks of one trial.

    A change is "expected" if the `state` pattern of one of `groups` constrains the value that it changes.
    """

    def __init__(self, groups: Sequence[Expected], history: StateHistory) -> None:
        self._groups = groups
        self._patterns = [group.state for group in groups if group.state is not None]
        self._history = history
        self._evidence = history.evidence
        self._final_state = history.final_state if self._patterns else None
        self._analysis_cost = 0.0

    def check_final_state(self, group: Expected) -> Check:
        pattern = group.state
        assert pattern
        mismatches = pattern.list_mismatches(self._final_state)
        return Check(
            "state",
            passed=not mismatches,
            detail=summarize_items(mismatches) or "the state ended as expected",
            expected=group.state_preview,
            actual=summarize_changes(self._evidence.state_changes),
            differences=list_value_differences(pattern, self._final_state) if mismatches else [],
        )

    def check_nothing_else_changed(self) -> Check:
        """Check that every net change to the state is expected or is listed in `may_change`."""
        calls = self._evidence.calls
        self._analysis_cost = 0
        unexpected_changes = [
            change
            for net_change in self._evidence.state_changes
            for change in _split_creation(net_change, keep_multi_item_lists=False)
            if not self._is_allowed_change(change, len(calls))
        ]
        if not unexpected_changes:
            return Check("nothing_else_changed", True, "nothing else changed")
        self._analysis_cost = 0
        offending_indexes = [
            call_index
            for call_index, changes in self._history.changes_by_call.items()
            if not all(self._is_allowed_change(change, call_index) for change in changes)
        ]
        # After a removal from a list, the net changes also include the items that shifted. The changes of
        # each call are exact, so they take precedence.
        if self._history.changes_by_call and not offending_indexes:
            return Check("nothing_else_changed", True, "nothing else changed")
        summary = summarize_changes(unexpected_changes)
        return Check(
            "nothing_else_changed",
            passed=False,
            detail=summary,
            calls=offending_indexes[:MAX_REFERENCED_CALLS],
            expected="no other change",
            actual=summary,
            differences=list_state_differences(unexpected_changes),
        )

    def find_expected_writes(self) -> set[int]:
        """Return the indexes of the calls that made at least one expected change."""
        self._analysis_cost = 0
        return {
            call_index
            for call_index, changes in self._history.changes_by_call.items()
            if any(self._is_expected_change(change, call_index) for change in changes)
        }

    def _is_allowed_change(self, change: Change, call_index: int) -> bool:
        return is_exempt_change(change, self._groups) or self._is_expected_change(change, call_index)

    def _is_expected_change(self, change: Change, call_index: int) -> bool:
        return any(self._is_constrained(pattern.raw, change, call_index) for pattern in self._patterns)

    def _is_constrained(self, subpattern: Any, change: Change, call_index: int) -> bool:
        """Return whether `subpattern` constrains `change`, made by the call at `call_index`."""
        if self._analysis_cost >= MAX_ANALYSIS_COST:
            return False
        keys = parse_json_pointer(change.path)
        for depth, key in enumerate(keys):
            resizes_container = change.op != "replace" and depth == len(keys) - 1
            if is_operator_object(subpattern):
                if "$eq" in subpattern or ("$unordered" in subpattern and resizes_container):
                    return True
                final_keys, containers = self._resolve_final_path(keys, call_index)
                relative_pointer = format_json_pointer(final_keys[depth:])
                return self._affects_match(subpattern, containers[depth], relative_pointer, change)
            if isinstance(subpattern, dict):
                if key not in subpattern:
                    return False
                subpattern = subpattern[key]
            elif isinstance(subpattern, list) and not resizes_container and _is_list_index(key):
                final_keys, _ = self._resolve_final_path(keys, call_index)
                final_index = int(final_keys[depth])
                if final_index >= len(subpattern):
                    return True
                subpattern = subpattern[final_index]
            else:
                return True
        return True

    def _affects_match(self, operators: Any, final_value: Any, pointer: str, change: Change) -> bool:
        """Return whether `final_value` matches `operators`, and would not if `change` were reverted.

        `pointer` is the location of `change` within `final_value`.
        """
        self._analysis_cost += 1
        alternatives = [Change(pointer, _INVERSE_OPERATIONS[change.op], after=change.before)]
        if change.op == "replace":
            # Reapplying it distinguishes a wrong value that was later corrected from an irrelevant one.
            alternatives.append(Change(pointer, "replace", after=change.after))
        pattern = Pattern(operators)
        try:
            with share_regex_time_limit():
                return pattern.matches(final_value) and any(
                    not pattern.matches(apply_changes(final_value, [alternative]))
                    for alternative in alternatives
                )
        except ValueError:  # A later call removed the value that `change` modified.
            return False

    def _resolve_final_path(self, keys: list[str], call_index: int) -> tuple[list[str], list[Any]]:
        """Translate `keys`, a path as of the call at `call_index`, to the final state's list indexes.

        Return the translated keys, and the container in the final state that each key indexes.
        """
        final_keys = list(keys)
        containers = []
        value = self._final_state
        for depth, key in enumerate(keys):
            containers.append(value)
            if isinstance(value, list) and _is_list_index(key):
                index = self._compute_final_index(format_json_pointer(keys[:depth]), int(key), call_index)
                final_keys[depth] = str(index)
                value = value[index] if index < len(value) else None
            else:
                value = value.get(key) if isinstance(value, dict) else None
        return final_keys, containers

    def _compute_final_index(self, list_pointer: str, index: int, call_index: int) -> int:
        """Shift `index` by the insertions and removals in its list after the call at `call_index`."""
        edits = self._history.list_edits.get(list_pointer, ())
        # Without this charge, the total time would be quadratic in the number of calls.
        self._analysis_cost += len(edits) / _LIST_EDITS_PER_COST_UNIT
        for edit_call_index, operation, edit_index in edits:
            if edit_call_index <= call_index:
                continue
            if operation == "add" and edit_index <= index:
                index += 1
            elif operation == "remove" and edit_index < index:
                index -= 1
        return index


def is_exempt_change(change: Change, groups: Sequence[Expected]) -> bool:
    """Return whether `change` is under one of the paths in the `may_change` of `groups`."""
    prefixes = [parse_json_pointer(path) for group in groups for path in group.may_change]
    if not prefixes:
        return False
    keys = parse_json_pointer(change.path)
    return any(_has_path_prefix(keys, prefix) for prefix in prefixes)


def apply_changes(document: Any, changes: list[Change]) -> Any:
    """Return `document` with `changes` from `compute_diff` applied. Only modified containers are copied.

    Raise ValueError if a change does not apply to `document`.
    """
    root = {"": document}
    copies_by_id: dict[int, Any] = {}
    for change in _sort_in_application_order(changes):
        parent: Any = root
        key: Any = ""
        try:
            for segment in parse_json_pointer(change.path):
                if id(parent[key]) not in copies_by_id:
                    parent[key] = parent[key].copy()
                    copies_by_id[id(parent[key])] = parent[key]
                parent = parent[key]
                key = int(segment) if isinstance(parent, list) else segment
            if change.op == "remove":
                del parent[key]
            elif change.op == "add" and isinstance(parent, list):
                parent.insert(key, change.after)
            else:
                parent[key] = change.after
        except (AttributeError, LookupError, TypeError, ValueError):
            raise ValueError(
                f"the recorded change to {format_json_preview(change.path)} "
                "cannot be applied to the task's initial state"
            ) from None
    return root[""]


def _sort_in_application_order(changes: list[Change]) -> list[Change]:
    """Return `changes` with the removals last and reversed, because their indexes predate every removal."""
    removals = [change for change in changes if change.op == "remove"]
    return [change for change in changes if change.op != "remove"] + removals[::-1] if removals else changes


def _iter_call_changes(call: Call) -> Iterator[Change]:
    for change in call.changes:
        yield from _split_creation(change, keep_multi_item_lists=True)


def _split_creation(change: Change, keep_multi_item_lists: bool) -> Iterator[Change]:
    """Yield `change` or, if it creates a list or the root object, the additions to an empty one.

    With `keep_multi_item_lists`, the creation of a list with several items remains one change.
    """
    is_root = not change.path
    is_creation = change.before is None and bool(change.after)
    if is_creation and is_root and type(change.after) is dict:
        for addition in iter_changes({}, change.after, ()):
            yield from _split_creation(addition, keep_multi_item_lists)
    elif is_creation and not is_root and type(change.after) is list:
        if keep_multi_item_lists and len(change.after) > 1:
            yield change
        else:
            yield from iter_changes([], change.after, tuple(parse_json_pointer(change.path)))
    else:
        yield change


def _is_list_index(key: str) -> bool:
    return key.isdecimal() and len(key) <= _MAX_INDEX_DIGITS


def _has_path_prefix(keys: list[str], prefix: list[str]) -> bool:
    """Return whether `keys` starts with `prefix`, in which "*" matches any key."""
    return len(prefix) <= len(keys) and all(
        prefix_key in ("*", key) for prefix_key, key in zip(prefix, keys, strict=False)
    )


def summarize_changes(changes: list[Change]) -> str:
    descriptions = [_describe_change(change) for change in changes[:MAX_SUMMARY_ITEMS]]
    return summarize_items(descriptions, len(changes)) or "no change"


def _describe_change(change: Change) -> str:
    location = format_json_preview(change.path)[1:-1] or "the state"
    if change.op == "remove":
        return f"{location} was removed"
    new_value = format_json_preview(change.after)
    if change.op == "add":
        return f"{location} was added as {new_value}"
    return f"{location} went from {format_json_preview(change.before)} to {new_value}"
