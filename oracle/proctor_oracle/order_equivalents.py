"""Runs that make two independent calls of the oracle in the other order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations, pairwise
from typing import Any

from proctor_oracle import relaxations
from proctor_oracle.case import PlannedCall
from proctor_oracle.equivalents import MAX_VARIED_CALLS, Equivalent, ReferenceRun
from proctor_oracle.findings import Level
from proctor_oracle.sources import Sources, is_identifier
from proctor_oracle.values import get_last_key, iter_leaves
from proctor_verifier.calls import CallChecker
from proctor_verifier.evidence import Evidence


def generate_reorderings(run: ReferenceRun) -> Iterator[Equivalent]:
    """Yield a run for each pair of writes, and for each pair of calls that `call_order` puts in sequence."""
    plans = run.plans
    for first, second in _list_pairs(run):
        if (
            plans[first] == plans[second]
            # A step or the user's turn between the calls may be what requests the second.
            or any(first < start <= second for start in run.step_starts)
            or any(call.kind != "tool" for call in run.evidence.calls[first : second + 1])
        ):
            continue
        for order in _list_orders(first, second):
            for evidence in run.iter_replay([*(plans[index] for index in order), *plans[second + 1 :]]):
                yield Equivalent(
                    f"making call {second + 1}, {plans[second]}, before call {first + 1}, {plans[first]},",
                    evidence,
                    partial(_classify_order, run, (first, second), order, evidence),
                    "order of writes" if {first, second} <= run.writes.keys() else "order of reads",
                    "accept either order, or state the order in the prompt",
                    [
                        relaxations.make_lists_unordered,
                        partial(relaxations.remove_from_order, plans[second]),
                        partial(relaxations.exempt_differences, run.spec.state, run.evidence, evidence),
                        relaxations.compare_state_with_oracle,
                    ],
                )


def _list_pairs(run: ReferenceRun) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    for group in run.spec.expected.all_groups:
        if group.call_order:
            check = CallChecker(run.evidence.calls, group.call_order).check_call_order(group.call_order)
            pairs += pairwise(check.calls if check.passed else ())
    pairs += sorted(combinations(run.writes, 2), key=lambda pair: pair[1] - pair[0])
    return [pair for pair in dict.fromkeys(pairs) if set(pair) <= run.calls.keys()][:MAX_VARIED_CALLS]


def _list_orders(first: int, second: int) -> list[tuple[int, ...]]:
    """List the permutations of the indexes up to `second` that delay `first`, or that advance `second`."""
    earlier, between = range(first), range(first + 1, second)
    return list(dict.fromkeys([(*earlier, *between, second, first), (*earlier, second, first, *between)]))


def _classify_order(
    run: ReferenceRun, pair: tuple[int, int], order: Sequence[int], evidence: Evidence
) -> Level | None:
    if _needs_later_result(run, order):
        return None
    calls, plans = run.evidence.calls, run.plans
    inversions = [(low, high) for high, low in combinations(order, 2) if low < high]
    if any(
        calls[index].result != evidence.calls[order.index(index)].result for index in {*pair} - {*run.writes}
    ):
        return None  # The read observes the write.
    has_oracle_state = run.has_oracle_state(evidence)
    if not has_oracle_state and not _differs_in_metadata_only(run, inversions, evidence):
        return None
    if run.instructions.allows_any_order():
        return "error" if has_oracle_state else "advice"
    first, second = (plans[index] for index in pair)
    is_same_tool = first.tool == second.tool
    if pair[0] not in run.writes:
        if is_same_tool and not _differ_only_in_identifiers(first, second):
            return None  # One read may lead to the other, as with pages or a refined search.
        if not is_same_tool and run.instructions.demands_call(first, [second]):
            return "note"
    elif pair[1] not in run.writes and run.instructions.demands_repetition():
        return "note"
    if any(run.instructions.demands_order(plans[low], plans[high]) for low, high in inversions):
        return "note"
    # Common sense can order two different tools, as with a backup and a deletion.
    has_one_tool = is_same_tool and all(
        plans[low].tool == plans[high].tool for low, high in inversions if {low, high} <= run.writes.keys()
    )
    is_certain = has_one_tool and has_oracle_state and not run.instructions.has_sequence_word()
    return "error" if is_certain else "advice"


def _needs_later_result(run: ReferenceRun, order: Sequence[int]) -> bool:
    """Return True if a call in `order` has an argument that only a call that it overtakes reveals.

    A write is not the source of a value that a lookup reveals in the initial state.
    """
    calls = run.evidence.calls
    sources = run.sources.copy()
    for position, index in enumerate(order):
        for overtaken in (calls[other] for other in order[position + 1 :] if other < index):
            result, arguments = Sources([overtaken.result]), Sources([overtaken.args])
            if any(
                result.has_value(value)
                and not (sources.has_value(value) or arguments.has_value(value))
                and not (overtaken.writes and run.tracer.is_text_visible(str(value)))
                for _, value in iter_leaves(calls[index].args)
            ):
                return True
        sources.add_value(calls[index].result)
    return False


def _differs_in_metadata_only(
    run: ReferenceRun, inversions: Sequence[tuple[int, int]], evidence: Evidence
) -> bool:
    """Return True if the final states differ only in fields such as a counter or the last changed record.

    That holds if the swapped writes have different targets, or if both states store the same data.
    """
    pairs = [
        (run.plans[low], run.plans[high]) for low, high in inversions if {low, high} <= run.writes.keys()
    ]
    if all(_get_target(first) != _get_target(second) for first, second in pairs):
        return True
    arguments = {
        value for pair in pairs for plan in pair for path, value in iter_leaves(plan.args)
        if not is_identifier(value, get_last_key(path))
    }  # fmt: skip
    oracle_values, values = (
        Counter(
            value
            for _, value in iter_leaves([change.after for change in changes])
            if value in arguments or isinstance(value, float)
        )
        for changes in (run.evidence.state_changes, evidence.state_changes)
    )
    return oracle_values == values


def _get_target(plan: PlannedCall) -> Any:
    """Return the first identifier in the arguments of `plan`, or None."""
    leaves = iter_leaves(plan.args)
    return next((value for path, value in leaves if is_identifier(value, get_last_key(path))), None)


def _differ_only_in_identifiers(first: PlannedCall, second: PlannedCall) -> bool:
    return first.args.keys() == second.args.keys() and all(
        value == second.args[name] or is_identifier(value, name) for name, value in first.args.items()
    )
