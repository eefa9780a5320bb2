"""Tests whether an agent's per-trial success or mean reward is significantly below the baseline's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from proctor.results.comparison import (
    SIGNIFICANCE_LEVEL,
    Comparison,
    PairedSample,
    build_reward_samples,
    build_success_sample,
    compute_paired_p_value,
    format_p_value,
)
from proctor.results.outcomes import TaskOutcome
from proctor.results.statistics import compute_stratified_p_value

_SECONDARY_SIGNIFICANCE_LEVEL = 0.01
"""Shared by the tests that supplement the paired test, so that they add few false alarms."""


@dataclass(frozen=True)
class Drop:
    suite: str
    """The suite with the largest share of the drop."""
    detail: str


def find_significant_drop(
    outcomes: Sequence[TaskOutcome], comparison: Comparison, agent_count: int
) -> Drop | None:
    """Return the significant drop of `outcomes`, which are one agent's, if there is one.

    Extra attempts are excluded: only failures get them, so they would bias the tests.
    """
    pairs = [
        (entry, outcome)
        for outcome in outcomes
        if outcome.graded and (entry := comparison.baseline_entries.get(outcome.task.key)) and entry.graded
    ]
    samples_by_metric = {
        "per-trial success": [build_success_sample(*pair) for pair in pairs],
        "the mean reward": build_reward_samples(pairs),
    }
    for metric, all_samples in samples_by_metric.items():
        for samples, p_value in _iter_significant_tests(all_samples, comparison, agent_count):
            change_by_suite: dict[str, float] = defaultdict(float)
            for sample in samples:
                change_by_suite[sample.task.suite] += sample.after - sample.before
            before = fmean(sample.before for sample in samples)
            after = fmean(sample.after for sample in samples)
            detail = f"{metric} fell from {before:.1%} to {after:.1%}, {format_p_value(p_value)}"
            return Drop(min(change_by_suite, key=change_by_suite.__getitem__), detail)
    return None


def _iter_significant_tests(
    samples: list[PairedSample], comparison: Comparison, agent_count: int
) -> Iterator[tuple[list[PairedSample], float]]:
    """Yield each group of `samples` that fell significantly, with its two-sided p-value."""
    # `comparison.p` already has Holm's correction for the number of agents.
    paired_level = SIGNIFICANCE_LEVEL if comparison.significant else SIGNIFICANCE_LEVEL / agent_count
    unchanged_samples = [sample for sample in samples if comparison.marks.get(sample.task.key) != "changed"]
    for group in [samples] if len(unchanged_samples) == len(samples) else [unchanged_samples, samples]:
        if _has_fallen(group) and (p_value := compute_paired_p_value(group)) < paired_level:
            yield group, p_value

    # The paired test needs six tasks, and a gain in one suite can offset a loss in another.
    samples_by_suite = defaultdict(list)
    for sample in samples:
        samples_by_suite[sample.task.suite].append(sample)
    groups = [samples, *samples_by_suite.values()] if len(samples_by_suite) > 1 else [samples]
    for group in filter(_has_fallen, groups):
        p_value = 2 * compute_stratified_p_value([sample.counts for sample in group])
        if p_value < _SECONDARY_SIGNIFICANCE_LEVEL / (agent_count * len(groups)):
            yield group, p_value


def _has_fallen(samples: Sequence[PairedSample]) -> bool:
    return sum(sample.after - sample.before for sample in samples) < 0
