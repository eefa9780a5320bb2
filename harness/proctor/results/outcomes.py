"""Aggregates trial results into task outcomes, and task outcomes into rates."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from proctor.results.metrics import MetricRate, compute_metric_rates
from proctor.results.schema import REWARD_DECIMALS, STATUSES, RunRecord, Status, TaskRecord, TrialResult
from proctor.results.statistics import (
    Interval,
    compute_mean_interval,
    compute_pass_all_k,
    compute_pass_at_k,
    compute_percentile,
    compute_wilson_interval,
)

_REPORTED_K_VALUES = (*range(1, 11), 16, 20, 32, 50, 64, 100)


@dataclass(frozen=True, slots=True)
class TaskOutcome:
    """The aggregated trials of one agent on one task."""

    agent: str
    task: TaskRecord
    status: Status
    passes: int
    graded: int
    """The number of trials that passed or failed."""
    trials: list[TrialResult]
    confirmations: list[TrialResult] = field(default_factory=list)
    """The extra attempts that test a flip. They affect neither `status` nor any rate."""
    resumed_errors: list[TrialResult] = field(default_factory=list)
    """The `error` results that --resume replaced."""

    @property
    def mean_reward(self) -> float | None:
        return _compute_mean([trial.reward for trial in self.trials if trial.reward is not None])

    @property
    def rounded_reward(self) -> float | None:
        """`mean_reward`, as a baseline stores it."""
        reward = self.mean_reward
        return None if reward is None else round(reward, REWARD_DECIMALS)

    @property
    def has_partial_credit(self) -> bool:
        return any(trial.reward not in (None, 0, 1) for trial in self.trials)

    @property
    def is_graded(self) -> bool:
        return self.status in ("passed", "failed")

    @property
    def why(self) -> list[str]:
        """The reasons that the task did not pass, from the first trial that has the task's status."""
        if self.status == "passed":
            return []
        return next((trial.why for trial in self.trials if trial.status == self.status), ["it did not run"])


@dataclass(frozen=True)
class PassAtK:
    k: int
    pass_at: float
    """pass@k: the probability that at least one of k trials passes."""
    pass_all: float
    """pass^k: the probability that all k trials pass."""
    tasks: int
    """The number of tasks with at least k graded trials. Both probabilities are means over these tasks."""


@dataclass(frozen=True)
class Rates:
    """The statistics of a group of tasks. A statistic is None if it has no data."""

    tasks: int
    graded: int
    counts: dict[Status, int]
    """The number of tasks with each of the five statuses."""
    pass_rate: float | None
    """The fraction of graded tasks that passed."""
    interval: Interval | None
    pass_rate_of_all: float | None
    trials: int
    at_k: list[PassAtK]
    pass_at_1_interval: Interval | None
    mean_reward: float | None
    cost_usd: float | None
    unpriced_trials: int
    """The number of trials that used tokens of a model with no known price."""
    input_tokens: int
    output_tokens: int
    latency_mean_ms: float | None
    latency_p50_ms: float | None
    latency_p95_ms: float | None
    checks_not_run: int
    """The number of optional checks that were skipped, in all trials, because no judge was configured."""
    resumed_errors: int
    """The number of `error` results that --resume replaced. Their usage is part of the cost and tokens."""
    metrics: dict[str, MetricRate] = field(default_factory=dict)


def compute_outcomes(record: RunRecord, results: Iterable[TrialResult]) -> list[TaskOutcome]:
    """Return an outcome for each agent and task, in the order of `record`."""
    results_by_key = _group_results(results)
    errors_by_key = _group_results(record.resumed_errors)
    outcomes = []
    for agent in record.agents:
        for task in record.tasks:
            key = agent.name, task.suite, task.id
            outcomes.append(
                _compute_outcome(agent.name, task, results_by_key[key], errors_by_key.get(key, []))
            )
    return outcomes


def _group_results(results: Iterable[TrialResult]) -> dict[tuple[str, str, str], list[TrialResult]]:
    results_by_key = defaultdict(list)
    for result in results:
        results_by_key[result.agent, result.suite, result.task].append(result)
    return results_by_key


def _compute_outcome(
    agent_name: str, task: TaskRecord, results: list[TrialResult], resumed_errors: list[TrialResult]
) -> TaskOutcome:
    """The task is `passed` or `failed` only if its ungraded trials could not have changed that."""
    results = sorted(results, key=lambda result: result.attempt)
    trials = [result for result in results if not result.is_confirmation]
    statuses = [trial.status for trial in trials]
    pass_count = statuses.count("passed")
    failure_count = statuses.count("failed")
    status: Status
    if pass_count >= task.required_passes:
        status = "passed"
    elif failure_count > task.attempts - task.required_passes:
        status = "failed"
    elif "error" in statuses:
        status = "error"
    elif "cancelled" in statuses:
        status = "cancelled"
    else:
        status = "skipped"
    confirmations = [result for result in results if result.is_confirmation]
    # A resumed run may stop before it reaches an error, which is then still the trial's result.
    execution_keys = {trial.execution_key for trial in trials} if resumed_errors else set()
    replaced_errors = [error for error in resumed_errors if error.execution_key not in execution_keys]
    graded_count = pass_count + failure_count
    return TaskOutcome(
        agent_name, task, status, pass_count, graded_count, trials, confirmations, replaced_errors
    )


def compute_rates(outcomes: Sequence[TaskOutcome]) -> Rates:
    status_counts = Counter(outcome.status for outcome in outcomes)
    passed_count = status_counts["passed"]
    graded_count = passed_count + status_counts["failed"]
    trials = [trial for outcome in outcomes for trial in outcome.trials]
    pass_fractions = [outcome.passes / outcome.graded for outcome in outcomes if outcome.graded]
    mean_rewards = [outcome.mean_reward for outcome in outcomes]
    resumed_errors = [error for outcome in outcomes for error in outcome.resumed_errors]
    executions = trials + resumed_errors
    costs_usd = [trial.cost_usd for trial in executions if trial.cost_usd is not None]
    latencies_ms = sorted(
        trial.latency_ms for trial in trials if trial.latency_ms is not None and trial.reward is not None
    )
    return Rates(
        tasks=len(outcomes),
        graded=graded_count,
        counts={status: status_counts[status] for status in STATUSES},
        pass_rate=passed_count / graded_count if graded_count else None,
        interval=compute_wilson_interval(passed_count, graded_count) if graded_count else None,
        pass_rate_of_all=passed_count / len(outcomes) if outcomes else None,
        trials=len(trials),
        at_k=_compute_pass_at_k_rows(outcomes),
        pass_at_1_interval=compute_mean_interval(pass_fractions) if pass_fractions else None,
        mean_reward=_compute_mean([reward for reward in mean_rewards if reward is not None]),
        cost_usd=round(math.fsum(costs_usd), 10) if costs_usd else None,
        unpriced_trials=sum(
            trial.cost_usd is None and trial.input_tokens + trial.output_tokens > 0 for trial in executions
        ),
        input_tokens=sum(trial.input_tokens for trial in executions),
        output_tokens=sum(trial.output_tokens for trial in executions),
        latency_mean_ms=_compute_mean(latencies_ms),
        latency_p50_ms=compute_percentile(latencies_ms, 50),
        latency_p95_ms=compute_percentile(latencies_ms, 95),
        checks_not_run=sum(len(trial.not_run) for trial in trials),
        resumed_errors=len(resumed_errors),
        metrics=compute_metric_rates((outcome.task, outcome.trials) for outcome in outcomes),
    )


def _compute_mean(values: Sequence[float]) -> float | None:
    return math.fsum(values) / len(values) if values else None


def _compute_pass_at_k_rows(outcomes: Sequence[TaskOutcome]) -> list[PassAtK]:
    """Return a row for the highest graded trial count, and for each of _REPORTED_K_VALUES below it."""
    # Tasks with equal counts have equal probabilities, so each distinct pair is evaluated once.
    task_counts = Counter((outcome.graded, outcome.passes) for outcome in outcomes if outcome.graded)
    if not task_counts:
        return []
    max_k = max(trial_count for trial_count, _ in task_counts)
    k_values = [k for k in _REPORTED_K_VALUES if k < max_k] + [max_k]
    rows = []
    for k in k_values:
        eligible_count = 0
        pass_at_terms = []
        pass_all_terms = []
        for (trial_count, pass_count), task_count in task_counts.items():
            if trial_count >= k:
                eligible_count += task_count
                pass_at_terms.append(compute_pass_at_k(k, trial_count, pass_count) * task_count)
                pass_all_terms.append(compute_pass_all_k(k, trial_count, pass_count) * task_count)
        pass_at = math.fsum(pass_at_terms) / eligible_count
        pass_all = math.fsum(pass_all_terms) / eligible_count
        rows.append(PassAtK(k, pass_at, pass_all, eligible_count))
    return rows
