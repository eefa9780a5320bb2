"""Derives findings from the rewards of the oracle and the mutants."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from proctor_oracle.case import Mutant, TaskSpec
from proctor_oracle.findings import LEVELS, Finding, Level
from proctor_oracle.fixes import FixSuggester
from proctor_verifier.evidence import Check, Evidence, truncate_middle

GradedMutant = tuple[Mutant, float]
"""A mutant and its reward."""

MAX_LISTED_ITEMS = 6
MAX_REASON_CHARS = 600


def report_missing_oracle(spec: TaskSpec) -> Finding:
    is_judge_only = spec.deterministic_checks.is_empty() and not spec.has_verifier_script
    level: Level = "advice" if is_judge_only else "error"
    remedy = "add `oracle: {calls: [...], answer: ...}` to the case, or oracle/solve.sh to the task directory"
    return Finding("no-oracle", level, "the task has no oracle to show that it can be solved", remedy)


def report_oracle_failure(
    failure_count: int, attempt_count: int, reasons: Sequence[str], checks: Sequence[Check] = ()
) -> Finding:
    """Return the finding for an oracle whose first failed attempt had `reasons` and `checks`."""
    cause = ", ".join(check.name for check in checks if not check.passed)
    details = "".join(
        f"\n  {truncate_middle(reason, MAX_REASON_CHARS)}" for reason in reasons[:MAX_LISTED_ITEMS]
    )
    if failure_count == attempt_count:
        remedy = "fix the oracle or the check; the oracle runs with the agent's user, network and limits"
        return Finding(
            "oracle-fails", "error", f"the oracle's reward is below 1:{details}", remedy, cause=cause
        )
    problem = f"the oracle failed {failure_count} of {attempt_count} attempts:{details}"
    remedy = "make the checks deterministic, or make the oracle retry as an agent would"
    return Finding("oracle-flaky", "error", problem, remedy, cause=cause)


def report_missing_reward(mutant: Mutant, reason: str) -> Finding:
    """Return the finding for a verifier that failed with `reason` instead of grading `mutant`."""
    problem = (
        f"{mutant.description} gets an error instead of reward 0: {truncate_middle(reason, MAX_REASON_CHARS)}"
    )
    return Finding("no-zero", "error", problem, "make the verifier write a reward for any agent output")


def report_survivors(
    spec: TaskSpec, oracle_evidence: Evidence | None, graded_mutants: Iterable[GradedMutant]
) -> Iterator[Finding]:
    """Yield one finding per cause of surviving mutants, most severe first.

    Fixes are suggested only if `oracle_evidence` is given.
    """
    groups = _group_survivors(graded_mutants)
    suggester = FixSuggester(spec, oracle_evidence) if oracle_evidence and groups else None
    for group in groups:
        most_severe, _ = group[0]
        descriptions = (
            f"{mutant.description} earns {reward:g}"
            for mutant, reward in group
            if mutant.rule == most_severe.rule
        )
        lines = list(dict.fromkeys(descriptions))
        if len(lines) > MAX_LISTED_ITEMS:
            lines[MAX_LISTED_ITEMS:] = [f"and {len(lines) - MAX_LISTED_ITEMS} more"]
        fix = suggester.suggest_fix(most_severe) if suggester else ""
        cause = most_severe.subject or most_severe.cause
        yield Finding(
            most_severe.rule, most_severe.level, "\n".join(lines), most_severe.remedy, fix, cause=cause
        )


def _group_survivors(graded_mutants: Iterable[GradedMutant]) -> list[list[GradedMutant]]:
    """Group the surviving mutants by cause. The groups, and the members of each, are sorted by severity."""
    survivors_by_cause: dict[str, list[GradedMutant]] = defaultdict(list)
    for mutant, reward in graded_mutants:
        if not mutant.is_survivor(reward):
            continue
        if mutant.rule == "dump-passes" and reward < 1:
            # An agent that calls every tool always gets the partial credit for a required call.
            mutant = replace(mutant, level="advice")
        survivors_by_cause[mutant.cause].append((mutant, reward))
    groups = [sorted(group, key=_get_level_index) for group in survivors_by_cause.values()]
    return sorted(groups, key=lambda group: _get_level_index(group[0]))


def _get_level_index(graded_mutant: GradedMutant) -> int:
    return LEVELS.index(graded_mutant[0].level)
