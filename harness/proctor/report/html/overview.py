"""Builds the data that the page loads first: the run's rates, and one table row for each task."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from proctor.report.formatting import list_agent_notices, list_metric_tables
from proctor.results.causes import FailureGroup
from proctor.results.comparison import Comparison
from proctor.results.outcomes import TaskOutcome
from proctor.results.schema import TaskRecord, TrialResult
from proctor.results.store import Run
from proctor.utils.digest import hash_value

MAX_EXCERPT_CHARS = 240
"""The length of a description, prompt or failure reason that the task table shows and searches."""
MAX_REASONS_PER_TASK = 5


class IndexedTrial(NamedTuple):
    task: TaskRecord
    result: TrialResult


TrialIndex = dict[str, IndexedTrial]


def index_trials(run: Run) -> TrialIndex:
    """Return the trials of `run` by the trial id with which the page requests them."""
    return {
        _format_trial_id(agent_index, task_index, trial.attempt): IndexedTrial(outcome.task, trial)
        for agent_index, agent in enumerate(run.summary.agents)
        for task_index, outcome in enumerate(agent.outcomes)
        for trial in outcome.trials + outcome.confirmations
    }


def sort_passed_last(trials: TrialIndex) -> list[tuple[str, IndexedTrial]]:
    """Return the items of `trials` with the passed ones last, so that size limits affect those first."""
    return sorted(trials.items(), key=lambda item: item[1].result.status == "passed")


def _format_trial_id(agent_index: int, task_index: int, attempt: int) -> str:
    """Return a trial's id. `formatTrialId` in `page/trial.js` builds the same string."""
    return f"{agent_index}-{task_index}-{attempt}"


def build_run_data(run: Run, part_index_by_trial_id: Mapping[str, int]) -> dict[str, Any]:
    """Return the page data for `run`. `part_index_by_trial_id` is empty if a server provides the trials."""
    record = run.record
    return {
        "kind": "run",
        **record.model_dump(
            mode="json", include={"id", "started_at", "finished_at", "seed", "sandbox", "stopped", "partial"}
        ),
        "baseline": record.baseline.run if record.baseline else None,
        "exit_code": run.exit_code,
        "tasks": [_build_task_data(task) for task in record.tasks],
        "causes": _build_cause_data(run),
        "suspect_tasks": run.summary.suspect_tasks,
        "agents": [
            _build_agent_data(run, agent_index, part_index_by_trial_id)
            for agent_index in range(len(run.summary.agents))
        ],
    }


def _build_cause_data(run: Run) -> list[dict[str, Any]]:
    """Return the failure groups of `run`, each with the ids of its trials."""
    trial_id_by_key = {trial.result.key: trial_id for trial_id, trial in index_trials(run).items()}

    def build_group_data(group: FailureGroup) -> dict[str, Any]:
        return {
            "id": hash_value(list(group.cause), str)[:8],
            **group.cause._asdict(),
            "example": group.example[:MAX_EXCERPT_CHARS],
            "task_count": len(group.task_keys),
            "agent_counts": list(group.trial_count_by_agent.items()),
            "trials": [trial_id_by_key[trial.key] for trial in group.trials],
        }

    return list(map(build_group_data, run.summary.failure_groups))


def _build_task_data(task: TaskRecord) -> dict[str, Any]:
    return {
        "key": task.key,
        "suite": task.suite,
        "description": task.description[:MAX_EXCERPT_CHARS],
        "prompt": task.prompt[:MAX_EXCERPT_CHARS],
        "tags": task.tags,
        "difficulty": task.difficulty,
        "attempts": task.attempts,
        "required_passes": task.required_passes,
    }


def _build_agent_data(
    run: Run, agent_index: int, part_index_by_trial_id: Mapping[str, int]
) -> dict[str, Any]:
    agent = run.summary.agents[agent_index]

    def build_outcome_data(task_index: int, outcome: TaskOutcome) -> dict[str, Any]:
        trials = []
        for trial in outcome.trials + outcome.confirmations:
            part_index = part_index_by_trial_id.get(_format_trial_id(agent_index, task_index, trial.attempt))
            trials.append([trial.attempt, trial.status, part_index, trial.latency_ms, trial.cost_usd])
        reason = " · ".join(outcome.why[:MAX_REASONS_PER_TASK])[:MAX_EXCERPT_CHARS]
        data: dict[str, Any] = {"status": outcome.status, "mark": agent.get_mark(outcome), "reason": reason}
        data["trials"] = trials[: len(outcome.trials)]
        if outcome.confirmations:
            data["confirmations"] = trials[len(outcome.trials) :]
        return data

    groups_by_dimension = {"suite": agent.by_suite, "tag": agent.by_tag, "difficulty": agent.by_difficulty}
    return {
        "name": agent.name,
        "model": next(record.model for record in run.record.agents if record.name == agent.name),
        "rates": to_jsonable_python(agent.rates),
        "groups": {
            dimension: [
                [name, rates.tasks, rates.pass_rate, rates.interval] for name, rates in groups.items()
            ]
            for dimension, groups in groups_by_dimension.items()
        },
        "violations": [[violation.suite, violation.detail] for violation in agent.breaches],
        "metric_tables": list_metric_tables(agent),
        "notices": list_agent_notices(agent),
        "comparison": _build_comparison_data(agent.comparison) if agent.comparison else None,
        "tasks": [build_outcome_data(index, outcome) for index, outcome in enumerate(agent.outcomes)],
    }


def _build_comparison_data(comparison: Comparison) -> dict[str, Any]:
    return {
        "counts": comparison.mark_summary,
        "verdict": comparison.verdict,
        "removed_tasks": [task_key for task_key, mark in comparison.marks.items() if mark == "gone"],
    }
