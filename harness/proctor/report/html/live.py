"""Adds the running and pending trials of a run in progress to its page data."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from proctor.results.progress import RunSnapshot


def add_progress(page_data: dict[str, Any], snapshot: RunSnapshot) -> None:
    """Set `progress` in `page_data`, and mark each undecided task that has unfinished trials."""
    run = snapshot.run
    running_tasks = {(trial.agent, trial.task_key) for trial in snapshot.running_trials}
    for agent, agent_data in zip(run.summary.agents, page_data["agents"], strict=True):
        for outcome, outcome_data in zip(agent.outcomes, agent_data["tasks"], strict=True):
            if len(outcome.trials) < outcome.task.attempts and not outcome.is_graded:
                is_running = (agent.name, outcome.task.key) in running_tasks
                outcome_data.update(status="running" if is_running else "pending", reason="", mark=None)
        agent_data["rates"]["counts"] = {"passed": 0} | Counter(
            task["status"] for task in agent_data["tasks"]
        )
        # These would count the unfinished tasks as ungraded.
        agent_data["rates"]["pass_rate_of_all"] = None
        agent_data.update(violations=[], comparison=None)
    now = datetime.now(UTC)
    page_data["progress"] = {
        "counts": snapshot.count_trials(),
        "running": [
            [trial.agent, trial.task_key, trial.attempt, 1000 * (now - trial.started_at).total_seconds()]
            for trial in snapshot.running_trials
        ],
    }
