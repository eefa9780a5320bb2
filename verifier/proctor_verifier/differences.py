"""Lists the typed differences of a failed check, by which reports group failures."""

from collections.abc import Iterable
from typing import Any, Literal

from proctor_mocks.patterns import ABSENT, MAX_MISMATCHES, Pattern
from proctor_mocks.values import Change, format_json_pointer
from proctor_verifier.evidence import Call, Difference, truncate_middle
from proctor_verifier.expected import CallPattern

_KIND_BY_OPERATION: dict[str, Literal["missing", "wrong", "unexpected"]] = {
    "add": "unexpected",
    "replace": "wrong",
    "remove": "missing",
}


def list_value_differences(pattern: Pattern, value: Any, *, exact: bool = False) -> list[Difference]:
    """List where `value` does not match `pattern`."""
    return [
        Difference(
            "missing" if mismatch.actual is ABSENT else "wrong" if mismatch.is_listed else "unexpected",
            truncate_middle(format_json_pointer(mismatch.path)),
        )
        for mismatch in pattern.find_mismatches(value, exact=exact)
    ]


def list_call_differences(pattern: CallPattern, call: Call) -> list[Difference]:
    """List the edits that `call` needs to satisfy `pattern`: to its arguments, or else to its outcome."""
    differences = list_value_differences(pattern.args, call.args, exact=pattern.exact) if pattern.args else []
    if pattern.headers and not pattern.matches_headers(call.headers):
        differences.append(Difference("wrong", "headers"))
    if call.error and not differences:
        differences.append(Difference("call_failed", truncate_middle(call.error.type)))
    return differences


def list_state_differences(changes: list[Change]) -> list[Difference]:
    """List the first of `changes`, which lead from the expected state to the trial's."""
    return [
        Difference(_KIND_BY_OPERATION[change.op], truncate_middle(change.path))
        for change in changes[:MAX_MISMATCHES]
    ]


def list_extra_calls(calls: Iterable[Call]) -> list[Difference]:
    """List the first tools of `calls`, none of which the agent should have made."""
    tools = list(dict.fromkeys(call.tool for call in calls))
    return [Difference("unexpected", truncate_middle(tool)) for tool in tools[:MAX_MISMATCHES]]
