"""A run's statistics by agent and suite, computed as a pure function of its record and results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from proctor.results.causes import FailureGroup, find_suspect_tasks, group_failures
from proctor.results.comparison import Comparison, Mark, compare_outcomes
from proctor.results.drops import find_significant_drop
from proctor.results.flips import Flip, find_flip, get_confirmation_limit
from proctor.results.metrics import ConfusionMatrix, compute_confusion_matrix
from proctor.results.outcomes import Rates, TaskOutcome, compute_outcomes, compute_rates
from proctor.results.schema import GATE_VERSION, STATUSES, RunRecord, TrialResult
from proctor.results.thresholds import (
    ThresholdViolation,
    find_flip_violations,
    find_removal_violations,
    find_violations,
)

_RANK_BY_DIFFICULTY = {"easy": 0, "medium": 1, "hard": 2}


@dataclass(frozen=True)
class AgentSummary:
    name: str
    outcomes: list[TaskOutcome]
    rates: Rates
    by_suite: dict[str, Rates]
    by_tag: dict[str, Rates]
    by_difficulty: dict[str, Rates]
    breaches: list[ThresholdViolation]
    """The agent's threshold violations, in all suites."""
    comparison: Comparison | None
    """None if the run has no baseline."""
    flips: list[Flip]
    """The tasks that did worse than in the baseline, whether or not extra attempts cleared them."""
    tolerated_failures: set[str]
    """The keys of the failed tasks that do not fail the run, because of the baseline or an extra attempt."""

    @cached_property
    def confusion_matrices(self) -> dict[str, ConfusionMatrix]:
        """The matrix of each classification suite, by the suite's name."""
        groups = _group_outcomes(
            self.outcomes, lambda outcome: [outcome.task.suite] if outcome.task.label else []
        )
        return {
            suite: matrix
            for suite, outcomes in groups.items()
            if (matrix := compute_confusion_matrix([(outcome.task, outcome.trials) for outcome in outcomes]))
        }

    def get_mark(self, outcome: TaskOutcome) -> Mark | None:
        return self.comparison.marks.get(outcome.task.key) if self.comparison else None

    def describe_mark(self, outcome: TaskOutcome) -> str:
        """Return the mark of `outcome`, followed by the baseline's status if the task has changed."""
        mark = self.get_mark(outcome)
        if mark == "changed" and self.comparison:
            return f"changed, was {self.comparison.baseline_entries[outcome.task.key].status}"
        return mark or ""

    def sort_outcomes_by_severity(self) -> list[TaskOutcome]:
        """Return the outcomes with regressions first and passed tasks last."""

        def get_sort_key(outcome: TaskOutcome) -> tuple[bool, bool, int, bool]:
            mark = self.get_mark(outcome)
            return mark != "regressed", outcome.status == "passed", STATUSES.index(outcome.status), not mark

        return sorted(self.outcomes, key=get_sort_key)

    def iter_group_rates(self, max_groups: int | None) -> Iterator[tuple[str, str, Rates]]:
        """Yield the kind, name and rates of each suite, difficulty and tag.

        Of each kind, only the `max_groups` groups with the lowest pass rates are included.
        """
        groups_by_kind = {
            "suite": self.by_suite if len(self.by_suite) > 1 else {},
            "difficulty": self.by_difficulty,
            "tag": self.by_tag,
        }
        for kind, groups in groups_by_kind.items():
            names_by_pass_rate = sorted(groups, key=lambda name: groups[name].pass_rate_of_all or 0)
            included_names = set(names_by_pass_rate[:max_groups])
            for name, rates in groups.items():
                if name in included_names:
                    yield kind, name, rates


@dataclass(frozen=True)
class Summary:
    agents: list[AgentSummary]

    @property
    def outcomes(self) -> list[TaskOutcome]:
        return [outcome for agent in self.agents for outcome in agent.outcomes]

    @cached_property
    def failure_groups(self) -> list[FailureGroup]:
        """The failed and errored trials by cause, largest group first."""
        return group_failures(self.outcomes)

    @cached_property
    def suspect_tasks(self) -> list[str]:
        """The keys of the tasks that every agent fails in the same way."""
        return find_suspect_tasks([agent.outcomes for agent in self.agents])

    @property
    def breaches(self) -> list[ThresholdViolation]:
        return [violation for agent in self.agents for violation in agent.breaches]

    @property
    def exit_code(self) -> int:
        return max((violation.exit_code for violation in self.breaches), default=0)


def summarize_run(record: RunRecord, results: Iterable[TrialResult]) -> Summary:
    outcomes = compute_outcomes(record, results)
    comparisons = {}
    if record.baseline:
        comparisons = compare_outcomes(record.baseline, outcomes, partial=record.partial)
    outcomes_by_agent = _group_outcomes(outcomes, lambda outcome: [outcome.agent])
    return Summary(
        [
            _summarize_agent(name, agent_outcomes, record, comparisons.get(name))
            for name, agent_outcomes in outcomes_by_agent.items()
        ]
    )


def plan_confirmations(record: RunRecord, results: Iterable[TrialResult]) -> list[tuple[TaskOutcome, int]]:
    """Return the outcome and the attempt number of each extra attempt in the next round."""
    attempts = []
    for agent in summarize_run(record, results).agents:
        # A significant drop fails the run anyway. In a shard, it may be insignificant after the merge.
        if agent.comparison and (record.sharded_from or not agent.comparison.drop):
            max_count = get_confirmation_limit(agent.comparison)
            attempts += [
                (flip.outcome, attempt)
                for flip in agent.flips
                for attempt in flip.list_next_attempts(max_count)
            ]
    return attempts


def _summarize_agent(
    name: str,
    outcomes: list[TaskOutcome],
    record: RunRecord,
    comparison: Comparison | None,
) -> AgentSummary:
    rates_by_suite = {}
    violations: list[ThresholdViolation] = []
    for suite, suite_outcomes in _group_outcomes(outcomes, lambda outcome: [outcome.task.suite]).items():
        rates = compute_rates(suite_outcomes)
        rates_by_suite[suite] = rates
        violations += find_violations(
            record.thresholds[suite], suite_outcomes, rates, comparison, is_partial=record.partial
        )
    flips = []
    tolerated_failures = set()
    if comparison:
        flips = _find_flips(outcomes, record, comparison)
        comparison = replace(comparison, marks=_mark_flips(comparison.marks, flips))
        if record.gate_version >= GATE_VERSION:
            gated_outcomes = [
                outcome for outcome in outcomes if record.thresholds[outcome.task.suite].fail_on_regression
            ]
            if drop := find_significant_drop(gated_outcomes, comparison, len(record.agents)):
                comparison = replace(comparison, drop=drop.detail)
                violations.append(ThresholdViolation(name, drop.suite, "fail_on_regression", drop.detail))
            violations += find_removal_violations(name, comparison, record.thresholds)
        violations += find_flip_violations(flips, comparison)
        tolerated_failures = _find_tolerated_failures(outcomes, violations)
    outcomes_by_tag = _group_outcomes(outcomes, lambda outcome: set(outcome.task.tags))
    outcomes_by_difficulty = _group_outcomes(
        outcomes, lambda outcome: [outcome.task.difficulty] if outcome.task.difficulty else []
    )
    difficulties = sorted(
        outcomes_by_difficulty,
        key=lambda difficulty: (_RANK_BY_DIFFICULTY.get(difficulty, len(_RANK_BY_DIFFICULTY)), difficulty),
    )
    return AgentSummary(
        name=name,
        outcomes=outcomes,
        rates=compute_rates(outcomes),
        by_suite=rates_by_suite,
        by_tag={tag: compute_rates(outcomes_by_tag[tag]) for tag in sorted(outcomes_by_tag)},
        by_difficulty={
            difficulty: compute_rates(outcomes_by_difficulty[difficulty]) for difficulty in difficulties
        },
        breaches=violations,
        comparison=comparison,
        flips=flips,
        tolerated_failures=tolerated_failures,
    )


def _find_flips(outcomes: Sequence[TaskOutcome], record: RunRecord, comparison: Comparison) -> list[Flip]:
    flips = (
        find_flip(
            outcome, comparison.baseline_entries.get(outcome.task.key), record.thresholds[outcome.task.suite]
        )
        for outcome in outcomes
    )
    return [flip for flip in flips if flip and (record.gate_version >= GATE_VERSION or flip.kind == "status")]


def _mark_flips(marks: dict[str, Mark], flips: Sequence[Flip]) -> dict[str, Mark]:
    """Return `marks` with `flips` marked `regressed` or `flaky`, except for new and changed tasks."""
    updated_marks = dict(marks)
    for flip in flips:
        task_key = flip.outcome.task.key
        if flip.kind != "new" and marks.get(task_key) != "changed":
            updated_marks[task_key] = "flaky" if flip.is_cleared else "regressed"
    return updated_marks


def _find_tolerated_failures(
    outcomes: Sequence[TaskOutcome], violations: Sequence[ThresholdViolation]
) -> set[str]:
    """Return the keys of the failed tasks that contribute to none of `violations`, which have a baseline."""
    flipped_keys = {task_key for violation in violations for task_key in violation.tasks}
    suites_below_rate = {
        violation.suite
        for violation in violations
        if violation.threshold in ("pass_rate", "max_score_drop") and not violation.tasks
    }
    failed_tasks = [outcome.task for outcome in outcomes if outcome.status == "failed"]
    return {task.key for task in failed_tasks if task.suite not in suites_below_rate} - flipped_keys


def _group_outcomes(
    outcomes: Sequence[TaskOutcome], get_keys: Callable[[TaskOutcome], Iterable[str]]
) -> dict[str, list[TaskOutcome]]:
    """Add each of `outcomes` to the group of every key that `get_keys` returns for it."""
    groups = defaultdict(list)
    for outcome in outcomes:
        for key in get_keys(outcome):
            groups[key].append(outcome)
    return groups
