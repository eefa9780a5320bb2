"""Finds the tasks that did worse than in the baseline, and decides from extra attempts if that was noise."""

from dataclasses import dataclass
from typing import Literal

from proctor.results.comparison import Comparison
from proctor.results.outcomes import TaskOutcome
from proctor.results.schema import BaselineEntry
from proctor.results.statistics import PassCounts, compute_stratified_p_value
from proctor.tasks.model import Thresholds

MAX_CONFIRMATIONS = 7
"""The limit on extra attempts for one task. They run in rounds of 1, 2 and 4."""
MAX_NOISY_CONFIRMATIONS = 15
"""The limit if a task flipped from failed to passed, which suggests that the agent's results vary."""
_COLLAPSE_SIGNIFICANCE_LEVEL = 0.001
"""The level at which a lower pass count is a flip by itself. It is strict, because every task is tested."""
_CLEARING_SIGNIFICANCE_LEVEL = 0.01
"""The level at which a lower pass count keeps a flip from being cleared."""
_MIN_REWARD_DROP = 0.2

FlipKind = Literal["status", "new", "success", "reward"]
"""What is worse: a passing task fails, a new task fails, far fewer trials pass, or partial credit is lost."""


@dataclass(frozen=True)
class Flip:
    """A task that did worse than in the baseline. It fails the run unless its extra attempts clear it."""

    outcome: TaskOutcome
    kind: FlipKind
    is_cleared: bool

    @property
    def confirmation_count(self) -> int:
        """The number of extra attempts that were graded."""
        return sum(trial.reward is not None for trial in self.outcome.confirmations)

    def list_next_attempts(self, max_count: int) -> list[int]:
        """Return the attempt numbers of the next round. It is empty once `max_count` attempts have run."""
        if self.is_cleared:
            return []
        used_attempts = {trial.attempt for trial in self.outcome.confirmations}
        first_attempt = self.outcome.task.attempts + 1
        attempts = range(first_attempt, first_attempt + max_count)
        return [attempt for attempt in attempts if attempt not in used_attempts][: len(used_attempts) + 1]


def get_confirmation_limit(comparison: Comparison) -> int:
    """Return the number of extra attempts that each flip in `comparison` may get."""
    return MAX_NOISY_CONFIRMATIONS if "fixed" in comparison.marks.values() else MAX_CONFIRMATIONS


def find_flip(outcome: TaskOutcome, entry: BaselineEntry | None, thresholds: Thresholds) -> Flip | None:
    """Return the flip of `outcome` from the baseline's `entry`, if there is one that `thresholds` gates.

    Changed tasks are included. Otherwise an edit to a shared prompt or tool would hide every regression.
    """
    if not outcome.is_graded:
        return None
    has_failed = outcome.status == "failed"
    if entry is None or not entry.is_graded:
        if not has_failed or thresholds.pass_rate is not None:
            return None
        required_counts = PassCounts(outcome.task.required_passes, outcome.task.attempts)
        return Flip(outcome, "new", _has_recovered(outcome, required_counts))
    if not thresholds.fail_on_regression:
        return None
    baseline_counts = PassCounts(entry.passes, entry.graded)
    if has_failed and (entry.status == "passed" or entry.flaky):
        return Flip(outcome, "status", _has_recovered(outcome, baseline_counts))
    counts = PassCounts(outcome.passes, outcome.graded)
    if _has_collapsed(baseline_counts, counts, _COLLAPSE_SIGNIFICANCE_LEVEL):
        return Flip(outcome, "success", _has_recovered(outcome, baseline_counts))
    if has_failed and entry.reward and entry.has_partial_credit:
        max_reward = min(entry.reward / 2, entry.reward - _MIN_REWARD_DROP)
        if (outcome.mean_reward or 0) <= max_reward:
            rewards = [trial.reward or 0 for trial in outcome.confirmations]
            return Flip(outcome, "reward", any(reward > max_reward for reward in rewards))
    return None


def _has_recovered(outcome: TaskOutcome, reference_counts: PassCounts) -> bool:
    """Return True if an extra attempt passed, and all attempts together are near `reference_counts`."""
    statuses = [trial.status for trial in outcome.confirmations]
    pass_count = statuses.count("passed")
    counts = PassCounts(outcome.passes + pass_count, outcome.graded + pass_count + statuses.count("failed"))
    return pass_count > 0 and not _has_collapsed(reference_counts, counts, _CLEARING_SIGNIFICANCE_LEVEL)


def _has_collapsed(before: PassCounts, after: PassCounts, significance_level: float) -> bool:
    """Return True if the fraction of passed trials fell by half or more, with p < `significance_level`."""
    if not before.passes or 2 * after.passes * before.graded > before.passes * after.graded:
        return False
    return compute_stratified_p_value([(before, after)]) < significance_level
