"""`proctor failures`, `search` and `diff`, which help to review the trials of a stored run."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from proctor.cli.parameters import declare_option
from proctor.cli.results import RunArgument
from proctor.errors import UsageError

if TYPE_CHECKING:
    from proctor.results.schema import TrialResult
    from proctor.results.store import Run

VerboseOption = Annotated[bool, Option("--verbose", "-v", help="Do not truncate the output.")]


def failures(
    run: RunArgument = "latest",
    cause: Annotated[int | None, Argument(help="The number of a cause, to list its trials.", min=1)] = None,
    verbose: VerboseOption = False,
) -> None:
    """Group a run's failed trials by cause, largest group first."""
    from proctor.report.terminal import MAX_ROWS, print_text
    from proctor.report.terminal.failures import print_failure_groups, print_group_trials

    stored_run = _open_run(run)
    groups = stored_run.summary.failure_groups
    max_rows = None if verbose else MAX_ROWS
    if not groups:
        print_text("No trial failed.")
    elif cause is None:
        print_failure_groups(stored_run, max_rows)
    elif cause <= len(groups):
        print_group_trials(stored_run, groups[cause - 1], max_rows)
    else:
        raise UsageError(f"there is no cause {cause}; pass a number from 1 to {len(groups)}")


def search(
    run: RunArgument,
    terms: Annotated[
        list[str], Argument(help="The words or phrases that a trial must contain, in any case.")
    ],
    agent: Annotated[str | None, declare_option("Search only this agent's trials.", "NAME")] = None,
    status: Annotated[
        Literal["passed", "failed", "error"] | None, Option(help="Search only the trials with this status.")
    ] = None,
    verbose: VerboseOption = False,
) -> None:
    """Find trials by their answers, arguments, results, file names and failure messages."""
    from proctor.report.terminal import MAX_ROWS
    from proctor.report.terminal.search import print_search_results

    if not all(terms):
        raise UsageError("a search term is empty; pass a word or a phrase")
    stored_run = _open_run(run)
    trials = [trial for trial in _list_trials(stored_run, agent) if status in (None, trial.status)]
    trials.sort(key=lambda trial: trial.status == "passed")
    print_search_results(stored_run, terms, trials, None if verbose else MAX_ROWS)


def diff(
    run: RunArgument,
    task: Annotated[str, Argument(help="A task's id, or SUITE/ID.")],
    agent: Annotated[str | None, declare_option("The left trial's agent.", "NAME")] = None,
    attempt: Annotated[int | None, declare_option("The left trial's attempt.", "N")] = None,
    with_agent: Annotated[str | None, declare_option("The right trial's agent.", "NAME")] = None,
    with_attempt: Annotated[int | None, declare_option("The right trial's attempt.", "N")] = None,
    with_run: Annotated[str | None, declare_option("The right trial's run, or `baseline`.", "RUN")] = None,
    verbose: VerboseOption = False,
) -> None:
    """Show two trials of a task side by side, aligned at the first call that differs.

    By default, the left trial is one that did not pass, and the right trial is one with another status.
    """
    from proctor.report.counterparts import BaselineTrialFinder, rank_counterpart
    from proctor.report.terminal.diff import ComparedTrial, print_side_by_side

    left_run = _open_run(run)
    left_trials = _select_trials(left_run, task, agent, attempt)
    left = ComparedTrial(left_run.folder, min(left_trials, key=lambda trial: trial.status == "passed"))
    baseline_trial = BaselineTrialFinder(left_run).find_trial(left.result)
    right_run = left_run
    if with_run == "baseline":
        if not baseline_trial:
            raise UsageError(f"no stored baseline run has task {task}; pass a run directory to --with-run")
        with_run = str(baseline_trial[0])
    if with_run:
        right_run = _open_run(with_run)
    task_key = f"{left.result.suite}/{left.result.task}"
    candidates = [
        ComparedTrial(right_run.folder, trial)
        for trial in _select_trials(right_run, task_key, with_agent, with_attempt)
        if trial is not left.result
    ]
    if baseline_trial and not (with_run or with_agent or with_attempt):
        candidates.append(ComparedTrial(*baseline_trial))
    if not candidates:
        raise UsageError(f"task {task_key} has no other trial in this run; pass --with-run RUN")
    right = min(candidates, key=lambda candidate: rank_counterpart(left.result, candidate.result)[:3])
    print_side_by_side(left, right, verbose=verbose)


def _open_run(reference: str) -> "Run":
    from proctor.results.store import Run, resolve_run_directory

    return Run.open(resolve_run_directory(reference))


def _list_trials(run: "Run", agent_pattern: str | None) -> list["TrialResult"]:
    from proctor.runner.selection import match_run_agents

    agent_names = match_run_agents(run, agent_pattern, "the agent")
    return [trial for trial in run.results + run.confirmations if trial.agent in agent_names]


def _select_trials(run: "Run", task_name: str, agent: str | None, attempt: int | None) -> list["TrialResult"]:
    """Return the trials of the one task that `task_name` matches. Raise UsageError if there are none."""
    from proctor.runner.selection import match_run_tasks
    from proctor.utils.phrases import format_name_list

    task_keys = match_run_tasks(run, task_name)
    if len(task_keys) > 1:
        key_list = format_name_list(task_keys, 5)
        raise UsageError(f"{task_name!r} matches several tasks; pass one of {key_list}")
    trials = [
        trial
        for trial in _list_trials(run, agent)
        if f"{trial.suite}/{trial.task}" == task_keys[0] and attempt in (None, trial.attempt)
    ]
    if not trials:
        missing = "trial" if attempt is None else f"attempt {attempt}"
        raise UsageError(f"task {task_keys[0]} has no {missing} in run {run.record.id}")
    return trials
