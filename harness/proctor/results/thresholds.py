"""Checks a suite's results against its thresholds, which determine the run's exit code."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from proctor.results.comparison import Comparison
from proctor.results.flips import MAX_CONFIRMATIONS, Flip, FlipKind
from proctor.results.outcomes import Rates, TaskOutcome
from proctor.tasks.model import Thresholds
from proctor.utils.phrases import format_name_list

EXIT_CODE_FAILED = 1
EXIT_CODE_UNGRADED = 3
_MAX_LISTED_TASKS = 5
_PHRASE_BY_FLIP_KIND: dict[FlipKind, str] = {
    "status": "went from passed to failed",
    "new": "failed, and the baseline does not accept that",
    "success": "passed far fewer trials than in the baseline",
    "reward": "lost half or more of the baseline's reward",
}


@dataclass(frozen=True)
class ThresholdViolation:
    agent: str
    suite: str
    threshold: str
    detail: str
    tasks: tuple[str, ...] = ()
    """The keys of the tasks whose flips caused it, if any did."""

    @property
    def exit_code(self) -> int:
        return EXIT_CODE_UNGRADED if self.threshold == "max_error_rate" else EXIT_CODE_FAILED


def find_violations(
    thresholds: Thresholds,
    outcomes: Sequence[TaskOutcome],
    rates: Rates,
    comparison: Comparison | None,
    *,
    is_partial: bool = False,
) -> list[ThresholdViolation]:
    """Return the violations of `thresholds` by `outcomes`, which are those of one agent on one suite."""
    is_gated_by_metrics = bool(thresholds.metrics) and all(
        not thresholds.metrics.keys().isdisjoint(
            [*outcome.task.metrics, *(name for trial in outcome.trials for name in trial.scores)]
        )
        for outcome in outcomes
    )
    if thresholds.pass_rate is None and not comparison and not is_gated_by_metrics:
        thresholds = thresholds.model_copy(update={"pass_rate": 1.0})
    violations = list(_check_absolute_thresholds(thresholds, rates))
    violations += _check_metric_thresholds(thresholds, rates, is_partial)
    if comparison:
        violations += _check_score_drop(thresholds, outcomes, comparison)
    return [
        ThresholdViolation(outcomes[0].agent, outcomes[0].task.suite, threshold_name, detail)
        for threshold_name, detail in violations
    ]


def _check_absolute_thresholds(thresholds: Thresholds, rates: Rates) -> Iterator[tuple[str, str]]:
    """Yield the name and detail of each violated threshold that does not depend on a baseline."""
    ungraded_count = rates.tasks - rates.graded
    if not rates.graded or ungraded_count / rates.tasks > thresholds.max_error_rate:
        yield "max_error_rate", f"{ungraded_count:,} of {rates.tasks:,} tasks could not be graded"

    if thresholds.pass_rate and rates.pass_rate is not None and rates.pass_rate < thresholds.pass_rate:
        detail = f"{rates.counts['passed']:,} of {rates.graded:,} graded tasks passed"
        yield "pass_rate", f"{detail}; the minimum is {100 * thresholds.pass_rate:g}%"

    max_cost_usd = thresholds.max_cost_usd
    if max_cost_usd is not None:
        if (rates.cost_usd or 0) > max_cost_usd:
            yield "max_cost_usd", f"the cost is ${rates.cost_usd:g}; the maximum is ${max_cost_usd:g}"
        elif rates.unpriced_trials:
            yield "max_cost_usd", "the cost is unknown, because a model has no price; set one with --prices"

    max_latency_ms = thresholds.max_p95_latency_ms
    latency_ms = rates.latency_p95_ms or 0
    if max_latency_ms is not None and latency_ms > max_latency_ms:
        detail = f"the 95th percentile latency is {latency_ms:,g} ms; the maximum is {max_latency_ms:,g} ms"
        yield "max_p95_latency_ms", detail


def _check_metric_thresholds(
    thresholds: Thresholds, rates: Rates, is_partial: bool
) -> Iterator[tuple[str, str]]:
    """Yield the name and detail of each metric that is below its minimum, or that a whole suite lacks."""
    for name, minimum in thresholds.metrics.items():
        rate = rates.metrics.get(name)
        if rate and round(rate.mean, 9) < minimum:
            yield f"metrics.{name}", f"the mean of {name} is {rate.mean:.4g}; the minimum is {minimum:g}"
        elif not rate and rates.graded and minimum and not is_partial:
            yield f"metrics.{name}", f"no graded task has the metric {name}; check the name"


def _check_score_drop(
    thresholds: Thresholds, outcomes: Sequence[TaskOutcome], comparison: Comparison
) -> Iterator[tuple[str, str]]:
    """Yield the name and detail of `max_score_drop`, if it is violated. Changed tasks are included."""
    max_drop = thresholds.max_score_drop
    if max_drop is None:
        return
    drops = [
        (entry.status == "passed") - (outcome.status == "passed")
        for outcome in outcomes
        if outcome.is_graded
        and (entry := comparison.baseline_entries.get(outcome.task.key))
        and entry.is_graded
    ]
    score_drop = sum(drops) / len(drops) if drops else 0.0
    if score_drop > max_drop:
        is_significant = comparison.significant and (comparison.difference or 0) < 0
        detail = f"the pass rate dropped by {100 * score_drop:.4g} points; the maximum is {100 * max_drop:g}"
        yield "max_score_drop", detail + ("" if is_significant else " (this may be noise)")


def find_flip_violations(flips: Sequence[Flip], comparison: Comparison) -> Iterator[ThresholdViolation]:
    """Yield a violation for each group of uncleared `flips` with the same suite and description."""
    flips_by_group = defaultdict(list)
    for flip in flips:
        if flip.is_cleared:
            continue
        phrase = _PHRASE_BY_FLIP_KIND[flip.kind]
        if flip.kind != "new" and comparison.marks.get(flip.outcome.task.key) == "changed":
            phrase += ", after an edit to the task"
        if flip.confirmation_count >= MAX_CONFIRMATIONS:
            phrase += f" (confirmed by {flip.confirmation_count} extra attempts)"
        elif not comparison.drop:
            phrase += " (unconfirmed, so this may be noise)"
        threshold_name = "pass_rate" if flip.kind == "new" else "fail_on_regression"
        flips_by_group[flip.outcome.agent, flip.outcome.task.suite, threshold_name, phrase].append(flip)
    for (agent_name, suite, threshold_name, phrase), group in flips_by_group.items():
        tasks = [flip.outcome.task for flip in group]
        task_list = format_name_list([task.id for task in tasks], _MAX_LISTED_TASKS)
        task_keys = tuple(task.key for task in tasks)
        yield ThresholdViolation(agent_name, suite, threshold_name, f"{task_list} {phrase}", task_keys)


def find_removal_violations(
    agent_name: str, comparison: Comparison, thresholds_by_suite: Mapping[str, Thresholds]
) -> Iterator[ThresholdViolation]:
    """Yield a violation for each suite from which a task of the baseline is gone."""
    task_ids_by_suite = defaultdict(list)
    for task_key in comparison.tasks_by_mark.get("gone", []):
        suite, _, task_id = task_key.partition("/")
        task_ids_by_suite[suite].append(task_id)
    for suite, task_ids in task_ids_by_suite.items():
        # A suite that is gone has no thresholds, so those of the remaining suites apply.
        suites = [suite] if suite in thresholds_by_suite else thresholds_by_suite
        if any(thresholds_by_suite[name].fail_on_regression for name in suites):
            detail = f"the baseline has {format_name_list(task_ids, _MAX_LISTED_TASKS)}, and the run does not"
            yield ThresholdViolation(agent_name, suite, "fail_on_regression", detail)
