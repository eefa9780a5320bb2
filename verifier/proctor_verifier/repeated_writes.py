"""Identifies writes that repeat an expected write and have no further effect."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from proctor_mocks.values import make_equality_key
from proctor_verifier.evidence import Call
from proctor_verifier.expected import Expected
from proctor_verifier.state import is_exempt_change


def find_harmless_writes(
    calls: list[Call], write_indexes: set[int], redundant_indexes: set[int], groups: Sequence[Expected]
) -> set[int]:
    """Return those of `write_indexes` that are harmless although they may be in `redundant_indexes`.

    A call that changes the state and its identical repeats that change nothing count as one write, if the
    task checks the state or the first response was an error. With `nothing_else_changed`, the repeats may
    have other arguments. A tool that never changed the state may have effects that the state does not show.
    """
    is_state_exact = any(group.nothing_else_changed for group in groups)
    is_state_checked = any(group.state is not None for group in groups)
    repeats: dict[int, list[int]] = defaultdict(list)
    latest_effective_indexes: dict[Hashable, int] = {}
    for index in sorted(write_indexes):
        call = calls[index]
        key = call.tool if is_state_exact else (call.tool, make_equality_key(call.args))
        if not all(is_exempt_change(change, groups) for change in call.changes):
            latest_effective_indexes[key] = index
        if key in latest_effective_indexes:
            repeats[latest_effective_indexes[key]].append(index)
    harmless_indexes: set[int] = set()
    for first_index, group in repeats.items():
        first_call = calls[first_index]
        if not is_state_checked and not first_call.failed:
            continue
        if first_index not in redundant_indexes or any(
            index not in redundant_indexes and calls[index].args == first_call.args for index in group
        ):
            harmless_indexes.update(group)
    return harmless_indexes
