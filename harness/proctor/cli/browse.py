"""The output of `proctor results` and `proctor compare`."""

import shlex
from pathlib import Path

from proctor.cli import reviewing
from proctor.errors import UsageError
from proctor.report.formatting import format_timestamp
from proctor.report.publish import EXPORT_FORMATS
from proctor.report.terminal import MAX_ROWS, print_table, print_text
from proctor.report.terminal.run import print_run, print_verdict
from proctor.report.terminal.run_list import print_run_list
from proctor.report.terminal.task import print_task
from proctor.results.outcomes import TaskOutcome
from proctor.results.progress import RunMonitor, RunSnapshot
from proctor.results.schema import BaselineEntry
from proctor.results.store import Run, find_run_directories, resolve_run_directory
from proctor.runner.selection import match_run_agents, match_run_tasks


def open_or_list_runs(name: str | None, runs_directory: Path, output_format: str, limit: int) -> Run | None:
    """Return the run that `name` refers to.

    If `name` is None, a suite id or a directory of runs, print up to `limit` runs and return None.
    Only the text format can list runs: for any other `output_format`, `name` defaults to `latest`.
    """
    if output_format != "text":
        return Run.open(resolve_run_directory(name or "latest", runs_directory))
    if name:
        try:
            return Run.open(resolve_run_directory(name, runs_directory))
        except UsageError:
            if Path(name, "run.json").exists():
                raise
    _list_runs(name, runs_directory, limit)
    return None


def _list_runs(name: str | None, runs_directory: Path, limit: int) -> None:
    """Print the runs below the directory `name`, or else the runs of suite `name` in `runs_directory`."""
    # A suite's id is often also its directory name, so a directory without runs is treated as a suite id.
    nested_directories = find_run_directories(Path(name)) if name else []
    if nested_directories:
        has_runs = print_run_list(nested_directories, None, limit)
    else:
        has_runs = print_run_list(find_run_directories(runs_directory), name, limit)
    if has_runs:
        return
    if name:
        raise UsageError(f"{name!r} is neither a run directory nor a run id or suite id in {runs_directory}")
    print_text(f"There are no runs in {runs_directory}; pass another directory with --runs.")


def print_stored_run(run: Run, output_format: str, *, verbose: bool) -> None:
    """Print `run` in `output_format`. With `verbose`, the text format has no row limit."""
    if output_format != "text":
        print(EXPORT_FORMATS[output_format].render(run), end="")
        return
    record = run.record
    agent_labels = [
        f"{agent.name} (model {agent.model})" if agent.model else agent.name for agent in record.agents
    ]
    print_text(f"Run {record.id}, started {format_timestamp(record.started_at)}")
    print_text(f"Agent {', '.join(agent_labels)}; sandbox {record.sandbox}; seed {record.seed}")
    for suite, version in record.versions.items():
        print_text(f"{suite} is at version {version}")
    max_rows = None if verbose else MAX_ROWS
    if record.is_in_progress:
        _print_progress(RunMonitor(run.folder).take_snapshot(), max_rows)
    else:
        print_run(run, max_rows)
    if run.reviewed_trials:
        print_text()
    reviewing.print_reviews(run, run.results + run.confirmations, max_rows)
    reviewing.print_agreement(run)


def _print_progress(snapshot: RunSnapshot, max_rows: int | None) -> None:
    """Print the running trials, the failures so far and the counts. The thresholds do not apply yet."""
    run = snapshot.run
    rows = [[trial.task_key, trial.agent, trial.attempt, "running", ""] for trial in snapshot.running_trials]
    rows += [
        [f"{trial.suite}/{trial.task}", trial.agent, str(trial.attempt), trial.status, "; ".join(trial.why)]
        for trial in run.results
        if trial.status != "passed"
    ]
    if rows:
        headers = ["Task", "Agent", "Attempt", "Status", "Reason"]
        print_table([headers, *rows[:max_rows]], text_column_count=len(headers))
    counts = ", ".join(f"{count:,} {status}" for status, count in snapshot.count_trials().items())
    print_text(f"\nThe run is in progress: {counts}")
    print_text(f"To follow it: proctor view {shlex.quote(str(run.folder))}")


def print_matching_tasks(
    run: Run, task_pattern: str, agent_pattern: str | None, attempt: int | None, *, verbose: bool
) -> None:
    """Print each outcome that matches `task_pattern` and, if it is set, `agent_pattern`."""
    agent_names = match_run_agents(run, agent_pattern)
    task_keys = set(match_run_tasks(run, task_pattern))
    for outcome in run.summary.outcomes:
        if outcome.agent in agent_names and outcome.task.key in task_keys:
            print_task(run, outcome, attempt, verbose=verbose)
            reviewing.print_reviews(run, outcome.trials + outcome.confirmations)


def print_comparison(run: Run, output_format: str) -> None:
    """Print the tasks that differ between `run` and its baseline, and then the verdict."""
    if output_format != "text":
        print_stored_run(run, output_format, verbose=False)
        return
    rows = []
    for agent in run.summary.agents:
        assert agent.comparison
        agent_label = agent.name if len(run.summary.agents) > 1 else ""
        outcomes_by_key = {outcome.task.key: outcome for outcome in agent.outcomes}
        for mark, task_keys in agent.comparison.tasks_by_mark.items():
            for task_key in task_keys:
                status_before = _format_status(agent.comparison.baseline_entries.get(task_key))
                status_after = _format_status(outcomes_by_key.get(task_key))
                rows.append([task_key, agent_label, status_before, status_after, mark])
    if rows:
        headers = ["Task", "Agent", "Before", "After", "Mark"]
        print_table([headers, *rows], text_column_count=len(headers))
    print_verdict(run, list_changed_tasks=False)


def _format_status(outcome: BaselineEntry | TaskOutcome | None) -> str:
    if outcome is None:
        return "-"
    if outcome.graded > 1:
        return f"{outcome.status}  {outcome.passes}/{outcome.graded}"
    return outcome.status
