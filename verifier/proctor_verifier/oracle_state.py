"""`state_matches_oracle`: compares a trial's final state with the one that the oracle's calls produce."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from proctor_mocks.values import (
    Change,
    compute_diff,
    format_json_preview,
    make_equality_key,
    parse_json_pointer,
)
from proctor_verifier.differences import list_state_differences
from proctor_verifier.evidence import (
    MAX_REFERENCED_CALLS,
    MAX_SUMMARY_ITEMS,
    Call,
    Check,
    Evidence,
    OracleRun,
    summarize_items,
)
from proctor_verifier.generated_ids import (
    IdRewriter,
    RecordId,
    compute_signatures,
    find_generated_ids,
    get_child,
    get_id_kind,
)
from proctor_verifier.state import apply_changes, summarize_changes

_CHECK_NAME = "state_matches_oracle"


def check_oracle_state(evidence: Evidence, initial_state: Any, may_change: Sequence[str]) -> Check:
    """Check that the final state equals the oracle's, except at the JSON pointers in `may_change`."""
    oracle = evidence.oracle_run
    if oracle is None:
        raise ValueError("`state_matches_oracle` requires the oracle's calls")
    exempt_paths = [parse_json_pointer(path) for path in may_change]
    oracle_state = apply_changes(initial_state, oracle.state_changes)
    final_state = apply_changes(initial_state, evidence.state_changes)
    differences = compute_diff(oracle_state, final_state)
    if differences and exempt_paths:
        initial_state, oracle_state, final_state = (
            _remove_paths(state, exempt_paths) for state in (initial_state, oracle_state, final_state)
        )
        differences = compute_diff(oracle_state, final_state)
    if differences and evidence.state_changes and oracle.state_changes:
        final_state = _rename_generated_ids(initial_state, oracle, oracle_state, evidence.calls, final_state)
        for keys in _iter_unordered_lists(oracle.calls):
            final_state = _reorder_list(final_state, oracle_state, initial_state, keys)
        differences = compute_diff(oracle_state, final_state)
    if not differences:
        return Check(_CHECK_NAME, True, "the state ended as the oracle's does")
    descriptions = [_describe_difference(change) for change in differences[:MAX_SUMMARY_ITEMS]]
    write_indexes = [index for index, call in enumerate(evidence.calls) if call.changes]
    return Check(
        _CHECK_NAME,
        passed=False,
        detail=summarize_items(descriptions, len(differences)),
        calls=write_indexes[:MAX_REFERENCED_CALLS],
        expected=summarize_changes(oracle.state_changes),
        actual=summarize_changes(evidence.state_changes),
        differences=list_state_differences(differences),
    )


def find_compared_writes(evidence: Evidence) -> set[int]:
    """Return the indexes of the calls that affect only the state, and of the oracle's other writes."""
    assert evidence.oracle_run
    stateful_tools = {call.tool for call in (*evidence.calls, *evidence.oracle_run.calls) if call.changes}
    stateful_tools.update(evidence.oracle_run.stateful_tools)
    unmatched_counts = Counter(
        (call.tool, make_equality_key(call.args))
        for call in evidence.oracle_run.calls
        if call.writes and call.tool not in stateful_tools
    )
    indexes = set()
    for index, call in enumerate(evidence.calls):
        if call.tool in stateful_tools:
            indexes.add(index)
        elif (
            call.writes
            and not call.failed
            and unmatched_counts[key := (call.tool, make_equality_key(call.args))]
        ):
            unmatched_counts[key] -= 1
            indexes.add(index)
    return indexes


def _remove_paths(value: Any, paths: list[list[str]]) -> Any:
    """Return `value` without the entries at `paths`, in which "*" matches any key."""
    if not paths or not isinstance(value, dict | list):
        return value
    kept_entries = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        subpaths = [path[1:] for path in paths if path[0] in ("*", str(key))]
        if all(subpaths):
            kept_entries[key] = _remove_paths(item, subpaths)
    return kept_entries if isinstance(value, dict) else list(kept_entries.values())


def _rename_generated_ids(
    initial_state: Any, oracle: OracleRun, oracle_state: Any, calls: list[Call], final_state: Any
) -> Any:
    """Return `final_state` with each id that `calls` generated replaced by the oracle's for that record."""
    oracle_ids = find_generated_ids(initial_state, oracle.calls)
    trial_ids = find_generated_ids(initial_state, calls) if oracle_ids else []
    if not trial_ids:
        return final_state
    oracle_signatures = compute_signatures(oracle_ids, initial_state, oracle_state)
    trial_signatures = compute_signatures(trial_ids, initial_state, final_state)
    pairs: dict[RecordId, RecordId] = {}

    def pair_ids(get_trial_key: Callable[[RecordId], Any], get_oracle_key: Callable[[RecordId], Any]) -> None:
        paired_ids = set(pairs.values())
        candidates: dict[Hashable, deque[RecordId]] = defaultdict(deque)
        for oracle_id in oracle_ids:
            if oracle_id not in paired_ids:
                candidates[get_id_kind(oracle_id), get_oracle_key(oracle_id)].append(oracle_id)
        for trial_id in trial_ids:
            queue = candidates[get_id_kind(trial_id), get_trial_key(trial_id)]
            if queue and trial_id not in pairs:
                pairs[trial_id] = queue.popleft()

    pair_ids(trial_signatures.get, oracle_signatures.get)
    pair_ids(get_id_kind, get_id_kind)  # These records differ. Pairing them shows which field does.
    used_ids = set(pairs.values())

    def get_replacement(trial_id: RecordId) -> str:
        if trial_id in pairs:
            return pairs[trial_id].value
        return f"{trial_id.value} (extra)" if trial_id in used_ids else trial_id.value

    return _rewrite_changed_values(IdRewriter(trial_ids, get_replacement), initial_state, final_state, ())


def _rewrite_changed_values(rewriter: IdRewriter, before: Any, after: Any, keys: tuple[str, ...]) -> Any:
    if before is after:
        return after
    if isinstance(before, dict) and isinstance(after, dict):
        return {
            rewriter.rewrite_key(key, keys): _rewrite_changed_values(
                rewriter, before.get(key), item, (*keys, key)
            )
            for key, item in after.items()
        }
    return rewriter.rewrite_value(after, keys)


def _iter_unordered_lists(oracle_calls: list[Call]) -> Iterator[list[str]]:
    """Yield the path of each list to which several of `oracle_calls` added items."""
    call_indexes_by_path = defaultdict(set)
    for call_index, call in enumerate(oracle_calls):
        for change in call.changes:
            if change.op == "add":
                call_indexes_by_path[change.path.rpartition("/")[0]].add(call_index)
            if change.before is None and isinstance(change.after, list):
                call_indexes_by_path[change.path].add(call_index)
    for path in sorted(call_indexes_by_path, key=len, reverse=True):
        if len(call_indexes_by_path[path]) > 1:
            yield parse_json_pointer(path)


def _reorder_list(value: Any, oracle_value: Any, initial_value: Any, keys: list[str]) -> Any:
    """Return `value` with the oracle's list at `keys`, if only the order of the new items differs."""
    if not keys:
        if not (isinstance(value, list) and isinstance(oracle_value, list)):
            return value
        initial_items = set(map(make_equality_key, initial_value if isinstance(initial_value, list) else []))
        summary, oracle_summary = (_summarize_list(items, initial_items) for items in (value, oracle_value))
        return oracle_value if summary == oracle_summary else value
    child = get_child(value, keys[0])
    if child is None:
        return value
    copied_value = value.copy()
    copied_value[int(keys[0]) if isinstance(value, list) else keys[0]] = _reorder_list(
        child, get_child(oracle_value, keys[0]), get_child(initial_value, keys[0]), keys[1:]
    )
    return copied_value


def _summarize_list(items: list[Any], initial_items: set[Hashable]) -> object:
    """Return a value that keeps the positions of `initial_items`, and only the counts of the other items."""
    keys = list(map(make_equality_key, items))
    counts: dict[Hashable, int] = defaultdict(int)
    for key in keys:
        counts[key] += 1
    return [key if key in initial_items else None for key in keys], counts


def _describe_difference(change: Change) -> str:
    """Describe `change`, which leads from the oracle's state to the trial's."""
    location = format_json_preview(change.path)[1:-1] or "the state"
    if change.op == "remove":
        return f"{location} is missing, and the oracle has {format_json_preview(change.before)}"
    oracle_value = "nothing" if change.op == "add" else format_json_preview(change.before)
    return f"{location} is {format_json_preview(change.after)}, and the oracle has {oracle_value}"
