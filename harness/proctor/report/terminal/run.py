"""Prints a run's tasks, rates and verdict."""

import shlex
from collections.abc import Sequence

from proctor.report.formatting import (
    PARTIAL_RUN_NOTICE,
    RATE_HEADERS,
    describe_incomplete_run,
    format_duration,
    format_interval,
    format_pass_at_k_rows,
    format_rate_cells,
    format_single_line,
    format_status_counts,
    has_shared_cause,
    list_agent_notices,
    list_metric_tables,
)
from proctor.report.terminal import MAX_ROWS, print_table, print_text
from proctor.report.terminal.failures import print_failure_groups
from proctor.results.outcomes import TaskOutcome
from proctor.results.store import Run
from proctor.results.summary import AgentSummary
from proctor.utils.phrases import format_name_list

_MAX_GROUP_ROWS = 10
_MAX_REASON_ROWS = 10


def print_run(run: Run, max_rows: int | None = MAX_ROWS) -> None:
    """Print the tasks, rates and verdict of `run`. Lists are limited to `max_rows`, unless it is None."""
    agents = run.summary.agents
    for agent in agents:
        if len(agents) > 1:
            print_text(f"\n== {agent.name}")
        _print_outcomes(agent, max_rows)
    if has_shared_cause(run.summary):
        print_failure_groups(run, max_rows and _MAX_GROUP_ROWS)
    _print_rates(agents, _MAX_GROUP_ROWS if max_rows else None)
    _print_pass_at_k(agents)
    _print_metrics(agents)
    print_verdict(run, max_rows)
    print_text(f"Results: {run.folder}")


def _print_outcomes(agent: AgentSummary, max_rows: int | None) -> None:
    outcomes = agent.sort_outcomes_by_severity()[:max_rows]
    header = ["Task", "Status", "Baseline", "Passes", "Reward", "Calls", "Time"]
    print_table([header, *(_format_outcome_row(agent, outcome) for outcome in outcomes)], text_column_count=3)
    if omitted_count := len(agent.outcomes) - len(outcomes):
        print_text(f"and {omitted_count:,} more")
    _print_failure_reasons(outcomes, max_rows and _MAX_REASON_ROWS)


def _format_outcome_row(agent: AgentSummary, outcome: TaskOutcome) -> list[str]:
    """Return the table row of `outcome`. Reward, calls and time are means over its trials."""
    trials = outcome.trials
    rewards = [trial.reward for trial in trials if trial.reward is not None]
    divisor = len(trials) or 1
    return [
        outcome.task.key,
        outcome.status,
        agent.describe_mark(outcome),
        f"{outcome.passes}/{outcome.task.attempts}" if outcome.task.attempts > 1 else "",
        f"{sum(rewards) / len(rewards):.3g}" if rewards else "-",
        f"{round(sum(trial.tool_calls for trial in trials) / divisor, 1):g}",
        format_duration(sum(trial.duration_ms for trial in trials) / divisor),
    ]


def _print_failure_reasons(outcomes: Sequence[TaskOutcome], max_count: int | None) -> None:
    """Print the reasons of the `outcomes` that did not pass, grouping tasks with identical reasons."""
    task_keys_by_failure: dict[tuple[str, str], list[str]] = {}
    for outcome in outcomes:
        if outcome.status != "passed":
            reasons = "\n".join(reason.replace("\n", "\n  ") for reason in outcome.why)
            task_keys_by_failure.setdefault((outcome.status, reasons), []).append(outcome.task.key)
    for (status, reasons), task_keys in list(task_keys_by_failure.items())[:max_count]:
        print_text(f"\n{format_name_list(task_keys, 3)} {status}")
        print_text(reasons, indent=2)
    if max_count and len(task_keys_by_failure) > max_count:
        print_text("\nTo see the other reasons, pass the run to `proctor results --verbose`.")


def _print_rates(agents: Sequence[AgentSummary], max_group_count: int | None) -> None:
    rows = [["Agent", *RATE_HEADERS]]
    for agent in agents:
        rows.append([agent.name, *format_rate_cells(agent.rates)])
        for dimension, group_name, rates in agent.iter_group_rates(max_group_count):
            rows.append([f"- {dimension} {format_single_line(group_name, 40)}", *format_rate_cells(rates)])
    print_table(rows)


def _print_metrics(agents: Sequence[AgentSummary]) -> None:
    for agent in agents:
        for rows in list_metric_tables(agent):
            if len(agents) > 1:
                rows[0][0] = f"{agent.name}, {rows[0][0]}"
            print_table(rows)


def _print_pass_at_k(agents: Sequence[AgentSummary]) -> None:
    for agent in agents:
        if rows := format_pass_at_k_rows(agent.rates):
            if len(agents) > 1:
                rows[0][0] = f"{agent.name}, k"
            print_table(rows)
            print_text(f"The 95% interval of pass@1 is {format_interval(agent.rates.pass_at_1_interval)}.")


def print_verdict(run: Run, max_rows: int | None = MAX_ROWS, *, list_changed_tasks: bool = True) -> None:
    """Print each agent's baseline comparison, status counts and threshold violations."""
    record = run.record
    for agent in run.summary.agents:
        prefix = f"{agent.name}: " if len(run.summary.agents) > 1 else ""
        comparison = agent.comparison
        if comparison and record.baseline:
            baseline_id = format_single_line(record.baseline.run)
            print_text(f"\n{prefix}Against {baseline_id}: {comparison.mark_summary}. {comparison.verdict}")
            if list_changed_tasks:
                for mark, task_keys in comparison.tasks_by_mark.items():
                    print_text(f"{mark}: {format_name_list(task_keys, max_rows)}", indent=2)
        print_text(f"\n{prefix}{format_status_counts(agent.rates.counts)}")
        for violation in agent.breaches[:max_rows]:
            print_text(f"{violation.suite} violates {violation.threshold}: {violation.detail}", indent=2)
        for notice in list_agent_notices(agent):
            print_text(notice, indent=2)
    if any(
        violation.tasks or violation.threshold == "fail_on_regression" for violation in run.summary.breaches
    ):
        print_text(f"To accept these results: proctor baseline {shlex.quote(str(run.folder))} FILE")
    if record.partial:
        print_text(PARTIAL_RUN_NOTICE)
    if record.is_in_progress:
        print_text(f"The run is in progress. To follow it: proctor view {shlex.quote(str(run.folder))}")
    elif incomplete_state := describe_incomplete_run(record):
        print_text(
            f"The run {incomplete_state}. To resume it, repeat its command with: --resume --out {run.folder}"
        )
