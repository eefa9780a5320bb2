"""How often the reward, and the judge alone, agree with the verdicts of reviewers."""

from collections.abc import Sequence
from dataclasses import dataclass

from proctor.results.reviews import TrialReviews
from proctor.results.schema import TrialResult
from proctor.results.statistics import Interval, compute_wilson_interval


@dataclass(frozen=True)
class Agreement:
    """The field names are those of `summary.json`."""

    trials: int
    agreed: int
    rate: float
    interval: Interval
    false_passes: int
    """The number of trials that passed, and that a reviewer failed."""
    false_failures: int


def compute_agreements(reviewed_trials: Sequence[TrialReviews]) -> dict[str, Agreement]:
    """Return the agreement of the `reward` and of the `judge`. One that no verdict tests is omitted."""
    graded_trials = [trial for trial in reviewed_trials if trial.verdict and trial.result.reward is not None]
    trials_by_grader = {
        "reward": graded_trials,
        "judge": [trial for trial in graded_trials if _is_decided_by_judge(trial.result)],
    }
    return {grader: _compute_agreement(trials) for grader, trials in trials_by_grader.items() if trials}


def _is_decided_by_judge(result: TrialResult) -> bool:
    """Return True if the judge was asked, and no other check failed the trial.

    A reviewer's verdict is about the whole trial, so in other trials it is not comparable with the judge's.
    """
    has_judgement = any(check.reasoning is not None for check in result.checks)
    has_other_failure = any(check.reasoning is None and not check.passed for check in result.checks)
    return has_judgement and (result.status == "passed" or not has_other_failure)


def _compute_agreement(trials: Sequence[TrialReviews]) -> Agreement:
    disputed_statuses = [trial.result.status for trial in trials if trial.is_disputed]
    agreed_count = len(trials) - len(disputed_statuses)
    return Agreement(
        trials=len(trials),
        agreed=agreed_count,
        rate=agreed_count / len(trials),
        interval=compute_wilson_interval(agreed_count, len(trials)),
        false_passes=disputed_statuses.count("passed"),
        false_failures=disputed_statuses.count("failed"),
    )
