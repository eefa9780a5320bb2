"""Runs that retry a call after a transient fault."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import comb

from proctor_oracle import relaxations
from proctor_oracle.case import PlannedCall
from proctor_oracle.equivalents import MAX_VARIED_CALLS, Equivalent, ReferenceRun
from proctor_oracle.findings import Level
from proctor_oracle.lookups import is_transient_error
from proctor_verifier.evidence import Call, Evidence

MAX_RETRIES = 5
FAULT_COUNT_QUANTILE = 0.95
"""The checks must allow the number of random faults that this fraction of trials does not exceed."""


def generate_retries(
    run: ReferenceRun, plans: Sequence[PlannedCall], evidence: Evidence, start_index: int
) -> Iterator[Equivalent]:
    """Yield retries of the calls of `plans` from `start_index` on. `evidence` is their replay, and passes."""
    for index, call in list(enumerate(evidence.calls))[start_index : start_index + MAX_VARIED_CALLS]:
        if call.kind != "tool" or call.refusal:
            continue
        if run.spec.tools[call.tool].error_rate:
            yield from _generate_random_faults(run, evidence, index)
        if is_transient_error(call.error) and plans[index] not in plans[index + 1 :]:
            yield from _generate_abandoned_retry(run, plans, evidence, index)


def _generate_random_faults(run: ReferenceRun, evidence: Evidence, index: int) -> Iterator[Equivalent]:
    calls, call = evidence.calls, evidence.calls[index]
    tool = run.spec.tools[call.tool]
    fault = Call(call.tool, call.args, index - 0.4, index - 0.2, headers=call.headers)
    fault.error, fault.writes = tool.random_error, tool.has_side_effect
    call_count = sum(other.tool == call.tool for other in calls)
    for fault_count in sorted({1, _compute_fault_count(tool.error_rate, call_count)}):
        faults = "a fault" if fault_count == 1 else f"{fault_count} faults"
        yield _build_equivalent(
            run,
            f"retrying call {index + 1}, {call.tool}, after {faults} from its error_rate",
            replace(evidence, calls=[*calls[:index], *[fault] * fault_count, *calls[index:]]),
            call.tool,
            fault_count,
            "error" if fault_count == 1 else "advice",
        )


def _compute_fault_count(error_rate: float, success_count: int) -> int:
    """Return the FAULT_COUNT_QUANTILE of the faults before `success_count` successes, at least 1."""
    probability = 0.0
    for count in range(MAX_RETRIES):
        probability += (
            comb(count + success_count - 1, count) * error_rate**count * (1 - error_rate) ** success_count
        )
        if probability >= FAULT_COUNT_QUANTILE:
            return max(count, 1)
    return MAX_RETRIES


def _generate_abandoned_retry(
    run: ReferenceRun, plans: Sequence[PlannedCall], original: Evidence, index: int
) -> Iterator[Equivalent]:
    """Retry the call at `index` until it succeeds. A write that took effect must not take effect again."""
    for retry_count in range(1, MAX_RETRIES + 1):
        evidence = run.replay_calls([*plans[:index], *[plans[index]] * retry_count, *plans[index:]])
        if not evidence or (original.calls[index].changes and not run.has_oracle_state(evidence)):
            return
        retry = evidence.calls[index + retry_count]
        if retry.succeeded or (original.calls[index].changes and not is_transient_error(retry.error)):
            description = f"retrying call {index + 1}, {retry.tool}, after its transient error"
            # The task may test whether the agent uses a fallback, so this is never an error.
            yield _build_equivalent(run, description, evidence, retry.tool, retry_count, "advice")
            return


def _build_equivalent(
    run: ReferenceRun, description: str, evidence: Evidence, tool_name: str, retry_count: int, level: Level
) -> Equivalent:
    return Equivalent(
        description,
        evidence,
        lambda: "note" if run.instructions.forbids_retries(tool_name, len(evidence.calls)) else level,
        f"retry of {tool_name}",
        "count only successful calls, or allow more calls",
        [
            relaxations.count_successful_calls,
            partial(relaxations.raise_call_limits, tool_name, retry_count + 1),
            partial(relaxations.allow_failed_calls, tool_name),
        ],
    )
