"""`proctor review`."""

from typing import Annotated, Literal

from typer import Argument, Option

from proctor.cli.parameters import declare_option
from proctor.cli.results import ReviewerOption, RunArgument
from proctor.errors import UsageError


def review(
    run: RunArgument,
    task: Annotated[str | None, Argument(help="A task's id, or SUITE/ID.")] = None,
    verdict: Annotated[
        Literal["pass", "fail", "none"] | None,
        Option("--verdict", help="The verdict that the trial deserves; `none` withdraws yours."),
    ] = None,
    note: Annotated[str | None, declare_option("Your note on the trial.", "TEXT")] = None,
    save: Annotated[
        bool, Option("--save", help="Save the trial into its task, so that `check` requires the verdict.")
    ] = False,
    attempt: Annotated[int | None, declare_option("The attempt, if there are several.", "N")] = None,
    agent: Annotated[str | None, declare_option("The agent, if there are several.", "NAME")] = None,
    reviewer: ReviewerOption = None,
) -> None:
    """Record a verdict and a note on a trial, or list a run's reviews."""
    import getpass

    from proctor.cli import reviewing
    from proctor.results.store import Run, resolve_run_directory

    is_write = verdict is not None or note is not None or save
    if is_write and not task:
        raise UsageError("--verdict, --note and --save require a TASK argument: proctor review RUN TASK")
    stored_run = Run.open(resolve_run_directory(run))
    results = reviewing.select_trials(stored_run, task, agent, attempt)
    if is_write:
        reviewer = getpass.getuser() if reviewer is None else reviewer
        reviewing.review_trial(stored_run, results, reviewer, verdict, note, saves_trial=save)
    else:
        reviewing.list_reviews(stored_run, results)
