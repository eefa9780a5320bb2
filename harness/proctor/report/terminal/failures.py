"""Prints a run's failure groups, and the trials of one group."""

import shlex

from proctor.report.formatting import (
    SUSPECT_TASKS_LABEL,
    describe_failure_group,
    format_single_line,
)
from proctor.report.terminal import print_table, print_text
from proctor.results.causes import FailureGroup, get_failure_message
from proctor.results.store import Run
from proctor.utils.phrases import format_count, format_name_list


def print_failure_groups(run: Run, max_group_count: int | None) -> None:
    """Print the largest groups of failed trials, each with an example, and then the suspect tasks."""
    summary = run.summary
    groups = summary.failure_groups
    print_text("\nFailures by cause")
    for number, group in enumerate(groups[:max_group_count], 1):
        scope = describe_failure_group(group)
        if len(summary.agents) > 1:
            scope += ": " + ", ".join(
                f"{name} {count:,}" for name, count in group.trial_count_by_agent.items()
            )
        print_text(f"{number:>3}. {format_single_line(str(group.cause))} ({scope})")
        print_text(format_single_line(f"{group.task_keys[0]}: {group.example}"), indent=5)
    if omitted_count := len(groups) - len(groups[:max_group_count]):
        print_text(f"and {format_count(omitted_count, 'smaller group')}", indent=5)
    if summary.suspect_tasks:
        task_keys = format_name_list(summary.suspect_tasks, max_group_count)
        print_text(f"{SUSPECT_TASKS_LABEL}: {task_keys}")
    print_text(f"To list the trials of a cause: proctor failures {shlex.quote(str(run.folder))} NUMBER")


def print_group_trials(run: Run, group: FailureGroup, max_rows: int | None) -> None:
    print_text(f"{format_single_line(str(group.cause))} ({format_count(len(group.trials), 'trial')})")
    suspect_tasks = set(run.summary.suspect_tasks)
    rows = [["Task", "Agent", "Attempt", "Mark", "Message"]]
    for trial in group.trials[:max_rows]:
        task_key = f"{trial.suite}/{trial.task}"
        mark = "suspect" if task_key in suspect_tasks else ""
        rows.append([task_key, trial.agent, str(trial.attempt), mark, get_failure_message(trial)])
    print_table(rows, text_column_count=len(rows[0]))
    if omitted_count := len(group.trials) - len(rows) + 1:
        print_text(f"and {omitted_count:,} more; --verbose shows all")
