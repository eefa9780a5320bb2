"""The means of named metrics, and the confusion matrices of classification suites."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

from proctor.results.schema import TaskRecord, TrialResult
from proctor.results.statistics import Interval, compute_mean_interval
from proctor_verifier.expected import BUILTIN_SCORE_NAMES
from proctor_verifier.labels import find_label_mismatch
from proctor_verifier.text import normalize_label

OTHER_LABEL = "(other)"

TaskTrials = tuple[TaskRecord, Sequence[TrialResult]]


@dataclass(frozen=True)
class MetricRate:
    mean: float
    """The mean over tasks of each task's mean over its graded trials."""
    interval: Interval | None
    """None if a value is outside the range from 0 to 1, as a count in a reward.json may be."""
    tasks: int


@dataclass(frozen=True)
class ConfusionMatrix:
    labels: list[str]
    """The expected labels."""
    counts: dict[str, dict[str, int]]
    """The nonzero trial counts by expected label, then by the answer's label or OTHER_LABEL."""


def compute_metric_rates(tasks: Iterable[TaskTrials]) -> dict[str, MetricRate]:
    """Return the rate of each metric. A graded trial that lacks a metric of its task scores 0 in it."""
    means_by_name = defaultdict(list)
    for task, trials in tasks:
        scores = [trial.scores for trial in trials if trial.reward is not None]
        names = {name for trial_scores in scores for name in trial_scores}.difference(BUILTIN_SCORE_NAMES)
        for name in names.union(task.metrics) if scores else ():
            means_by_name[name].append(fmean(trial_scores.get(name, 0) for trial_scores in scores))
    return {
        name: MetricRate(
            fmean(means),
            compute_mean_interval(means) if 0 <= min(means) <= max(means) <= 1 else None,
            len(means),
        )
        for name, means in sorted(means_by_name.items())
    }


def compute_confusion_matrix(tasks: Sequence[TaskTrials]) -> ConfusionMatrix | None:
    """Return the matrix of the graded trials of `tasks`, or None unless they expect two or more labels."""
    label_by_key = {normalize_label(task.label) or task.label: task.label for task, _ in tasks if task.label}
    if len(label_by_key) < 2:
        return None
    labels = sorted(label_by_key.values())

    @cache
    def find_stated_label(answer: str) -> str:
        normalized_answer = normalize_label(answer) or answer
        candidates = (label for key, label in label_by_key.items() if key in normalized_answer)
        matches = (label for label in candidates if not find_label_mismatch(answer, label, labels))
        return next(matches, OTHER_LABEL)

    counts: dict[str, Counter[str]] = {label: Counter() for label in labels}
    for task, trials in tasks:
        if not task.label:
            continue
        expected_label = label_by_key[normalize_label(task.label) or task.label]
        for trial in trials:
            if trial.reward is None:
                continue
            check = next((check for check in trial.checks if check.name == "answer"), None)
            if check and check.passed:
                stated_label = expected_label
            else:
                stated_label = find_stated_label(check.actual or "") if check else OTHER_LABEL
                if stated_label == expected_label:  # The task requires the label alone.
                    stated_label = OTHER_LABEL
            counts[expected_label][stated_label] += 1
    return ConfusionMatrix(labels, {label: dict(row) for label, row in counts.items()})
