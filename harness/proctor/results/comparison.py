"""Compares task outcomes with a baseline, and tests whether the difference is statistically significant."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal, get_args

from proctor.results.outcomes import TaskOutcome
from proctor.results.schema import (
    BASELINE_DIGEST_LENGTH,
    REWARD_DECIMALS,
    Baseline,
    BaselineEntry,
    TaskRecord,
)
from proctor.results.statistics import (
    Interval,
    PassCounts,
    apply_holm_correction,
    compute_sign_flip_p_value,
    compute_stratified_p_value,
    compute_t_interval,
)
from proctor.utils.phrases import format_count

SIGNIFICANCE_LEVEL = 0.05

Mark = Literal["regressed", "flaky", "fixed", "changed", "new", "gone"]
"""How a task differs from the baseline, in order of severity."""


@dataclass(frozen=True, slots=True)
class PairedSample:
    """One task's mean score in the baseline and in the run."""

    task: TaskRecord
    before: Fraction
    after: Fraction
    counts: tuple[PassCounts, PassCounts]
    """The same two scores as pass counts."""


def build_success_sample(entry: BaselineEntry, outcome: TaskOutcome) -> PairedSample:
    """Pair the fractions of passed trials. `entry` and `outcome` must each have a graded trial."""
    before, after = PassCounts(entry.passes, entry.graded), PassCounts(outcome.passes, outcome.graded)
    return PairedSample(outcome.task, Fraction(*before), Fraction(*after), (before, after))


def build_reward_samples(pairs: Sequence[tuple[BaselineEntry, TaskOutcome]]) -> list[PairedSample]:
    """Pair the mean rewards that are known. Without partial credit they equal success, so return none."""
    if not any(entry.has_partial_credit or outcome.has_partial_credit for entry, outcome in pairs):
        return []
    return [sample for pair in pairs if (sample := _build_reward_sample(*pair))]


def _build_reward_sample(entry: BaselineEntry, outcome: TaskOutcome) -> PairedSample | None:
    baseline_reward = 1 if entry.passes == entry.graded else entry.reward
    reward = outcome.rounded_reward
    if baseline_reward is None or reward is None:
        return None
    scale = 10**REWARD_DECIMALS
    before, after = (Fraction(round(value * scale), scale) for value in (baseline_reward, reward))
    # Rewards of only 0 and 1 have the highest variance, so a test on these counts is conservative.
    counts = (
        PassCounts(math.floor(before * entry.graded), entry.graded),
        PassCounts(math.ceil(after * outcome.graded), outcome.graded),
    )
    return PairedSample(outcome.task, before, after, counts)


def compute_paired_p_value(samples: Sequence[PairedSample]) -> float:
    """Return the two-sided p-value of the paired test on `samples`."""
    differences = [sample.after - sample.before for sample in samples]
    p_value = compute_sign_flip_p_value(differences)
    counts = [sample.counts for sample in samples]
    if all(before.graded == after.graded for before, after in counts):
        return p_value
    # With unequal trial counts, noise is not symmetric around 0, as the sign-flip test assumes.
    if sum(differences) > 0:
        counts = [(after, before) for before, after in counts]
    return min(1.0, max(p_value, 2 * compute_stratified_p_value(counts)))


def format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


@dataclass(frozen=True)
class Comparison:
    """The comparison of one agent with a baseline."""

    against: str | None
    """The name of the baseline's agent; see `find_baseline_agent`."""
    baseline_entries: Mapping[str, BaselineEntry]
    """Keyed by "suite/task"."""
    marks: dict[str, Mark]
    """Keyed by "suite/task". A task has no mark if its status is the same, or is ungraded in either run."""
    pairs: int
    """The sample size of the paired test: unchanged tasks that have a graded trial in both runs."""
    difference: float | None
    """The mean change in those tasks' fraction of passed trials."""
    interval: Interval | None
    p: float
    reward_difference: float | None = None
    """The mean change in those tasks' reward. None unless some trial has partial credit."""
    drop: str | None = None
    """Describes the significant drop that fails the gate, if there is one."""

    @property
    def significant(self) -> bool:
        return self.p < SIGNIFICANCE_LEVEL

    @property
    def tasks_by_mark(self) -> dict[Mark, list[str]]:
        """The task keys for each mark that occurs, most severe mark first."""
        keys_by_mark: dict[Mark, list[str]] = {mark: [] for mark in get_args(Mark)}
        for task_key, mark in self.marks.items():
            keys_by_mark[mark].append(task_key)
        return {mark: task_keys for mark, task_keys in keys_by_mark.items() if task_keys}

    @property
    def mark_summary(self) -> str:
        mark_counts = [f"{len(task_keys):,} {mark}" for mark, task_keys in self.tasks_by_mark.items()]
        return ", ".join(mark_counts) or "no task differs"

    @property
    def verdict(self) -> str:
        """The result of the paired test, as a sentence."""
        if self.against is None:
            return "The baseline has no agent of this name, so nothing was compared."
        if self.drop and not (self.significant and (self.difference or 0) < 0):
            return f"Worse, beyond noise: {self.drop}."
        if self.difference is None:
            return "No unchanged task was graded in both, so there is no paired test."
        interval_label = " (95%: {:+.1%} to {:+.1%})".format(*self.interval) if self.interval else ""
        pairs_label = format_count(self.pairs, "paired task")
        change_label = f"{self.difference:+.1%}{interval_label} on {pairs_label}, {format_p_value(self.p)}"
        if self.reward_difference:
            change_label += f"; the mean reward changed by {self.reward_difference:+.3g}"
        if self.significant:
            direction = "Better" if self.difference > 0 else "Worse"
            return f"{direction}, beyond noise: {change_label}."
        has_flips = not {"fixed", "regressed"}.isdisjoint(self.marks.values())
        if self.difference or self.interval or self.reward_difference or has_flips:
            return f"This may be noise: {change_label}."
        return f"No difference on {pairs_label}."


def build_baseline(run_id: str, outcomes: Iterable[TaskOutcome]) -> Baseline:
    """Convert the `outcomes` of the run `run_id` to a baseline."""
    entries_by_agent: dict[str, dict[str, BaselineEntry]] = defaultdict(dict)
    for outcome in outcomes:
        digest_prefix = outcome.task.digest[:BASELINE_DIGEST_LENGTH]
        entry = BaselineEntry(
            outcome.status, outcome.passes, outcome.graded, digest_prefix, outcome.rounded_reward
        )
        entries_by_agent[outcome.agent][outcome.task.key] = entry
    return Baseline(run=run_id, agents=entries_by_agent)


def find_baseline_agent(baseline: Baseline, agent_name: str) -> str | None:
    """Return `agent_name` if `baseline` has that agent, or else the name of its only agent, or else None."""
    if agent_name in baseline.agents:
        return agent_name
    return next(iter(baseline.agents)) if len(baseline.agents) == 1 else None


def compare_outcomes(
    baseline: Baseline, outcomes: Sequence[TaskOutcome], *, partial: bool = False
) -> dict[str, Comparison]:
    """Return a comparison for each agent name, with p-values corrected for the number of agents.

    A `partial` run excluded tasks deliberately, so no task is marked `gone`.
    """
    outcomes_by_agent = defaultdict(list)
    for outcome in outcomes:
        outcomes_by_agent[outcome.agent].append(outcome)
    comparisons = [
        _compare_agent(baseline, agent_outcomes, partial) for agent_outcomes in outcomes_by_agent.values()
    ]
    p_values = apply_holm_correction([comparison.p for comparison in comparisons])
    return {
        agent_name: replace(comparison, p=p_value)
        for agent_name, comparison, p_value in zip(outcomes_by_agent, comparisons, p_values, strict=True)
    }


def _compare_agent(baseline: Baseline, outcomes: list[TaskOutcome], partial: bool) -> Comparison:
    baseline_agent = find_baseline_agent(baseline, outcomes[0].agent)
    entries = baseline.agents[baseline_agent] if baseline_agent else {}
    marks: dict[str, Mark] = {}
    pairs = []
    for outcome in outcomes:
        task_key = outcome.task.key
        entry = entries.get(task_key)
        if entry is None:
            marks[task_key] = "new"
        elif not outcome.task.digest.startswith(entry.digest):
            marks[task_key] = "changed"
        else:
            if {entry.status, outcome.status} == {"passed", "failed"}:
                marks[task_key] = "fixed" if outcome.status == "passed" else "regressed"
            if entry.graded and outcome.graded:
                pairs.append((entry, outcome))
    if not partial:
        for task_key in sorted(entries.keys() - {outcome.task.key for outcome in outcomes}):
            marks[task_key] = "gone"
    samples = [build_success_sample(*pair) for pair in pairs]
    differences = [sample.after - sample.before for sample in samples]
    reward_differences = [sample.after - sample.before for sample in build_reward_samples(pairs)]
    return Comparison(
        against=baseline_agent,
        baseline_entries=entries,
        marks=marks,
        pairs=len(differences),
        difference=float(sum(differences) / len(differences)) if differences else None,
        interval=compute_t_interval([float(difference) for difference in differences], minimum=-1),
        p=compute_paired_p_value(samples),
        reward_difference=float(sum(reward_differences) / len(reward_differences))
        if reward_differences
        else None,
    )
