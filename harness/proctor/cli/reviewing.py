"""The implementation of `proctor review`, and the reviews in the output of `proctor results`."""

from collections.abc import Sequence
from typing import Literal

from proctor.errors import UsageError
from proctor.report.publish import rewrite_run_reports
from proctor.report.reviews import describe_reviews, format_reviews, format_verdict
from proctor.report.terminal import print_text, print_warning
from proctor.results.reviews import TrialReviews, append_reviews, build_review, load_review_log
from proctor.results.saved_trials import save_trial
from proctor.results.schema import TrialResult
from proctor.results.store import Run
from proctor.runner.selection import match_run_agents, match_run_tasks
from proctor.utils.phrases import format_count, format_name_list


def select_trials(
    run: Run, task_pattern: str | None, agent_pattern: str | None, attempt: int | None
) -> list[TrialResult]:
    """Return the finished trials of `run` that match. Only an `attempt` selects an extra attempt."""
    results = run.results
    if attempt is not None:
        results = [result for result in run.results + run.confirmations if result.attempt == attempt]
    if agent_pattern:
        agent_names = match_run_agents(run, agent_pattern)
        results = [result for result in results if result.agent in agent_names]
    if task_pattern:
        task_keys = set(match_run_tasks(run, task_pattern))
        results = [result for result in results if f"{result.suite}/{result.task}" in task_keys]
    return results


def review_trial(
    run: Run,
    results: Sequence[TrialResult],
    reviewer: str,
    verdict: Literal["pass", "fail", "none"] | None,
    note: str | None,
    *,
    saves_trial: bool,
) -> None:
    """Review the only one of `results`. A `verdict` or `note` of None keeps the reviewer's earlier value."""
    if not results:
        raise UsageError(f"no finished trial matches; `proctor results {run.folder} TASK` lists the attempts")
    if len(results) > 1:
        trial_list = format_name_list([_format_trial_name(result) for result in results], 4)
        raise UsageError(f"{len(results):,} trials match: {trial_list}; select one with --attempt or --agent")
    [result] = results
    if verdict is not None or note is not None:
        if earlier_review := run.review_log.get_reviews(result).find_review(reviewer):
            verdict = verdict or earlier_review.verdict
            note = earlier_review.note if note is None else note
        review = build_review(result, reviewer, None if verdict == "none" else verdict, note or "")
        append_reviews(run.folder, [review])
        rewrite_run_reports(run.folder, print_warning)
    trial = load_review_log(run.folder).get_reviews(result)
    _print_trial_reviews(trial)
    if saves_trial:
        print_text(f"Saved as a trial that must {trial.verdict}: {save_trial(run, trial)}")


def list_reviews(run: Run, results: Sequence[TrialResult]) -> None:
    """Print the reviews of `results`, and then the agreement in all of `run`."""
    if not print_reviews(run, results):
        print_text("No trial has a review. To add one: proctor review RUN TASK --verdict pass --note TEXT")
    print_agreement(run)


def print_reviews(run: Run, results: Sequence[TrialResult], max_trial_count: int | None = None) -> bool:
    """Print the reviews of up to `max_trial_count` of `results`. Return False if they have none."""
    trials = run.review_log.list_reviewed_trials(results)
    if trials:
        disputed_count = sum(trial.is_disputed for trial in trials)
        print_text(f"{format_count(len(trials), 'trial')} reviewed, {disputed_count:,} disputed")
    for trial in trials[:max_trial_count]:
        _print_trial_reviews(trial)
    if omitted_count := len(trials) - len(trials[:max_trial_count]):
        print_text(f"and {omitted_count:,} more; `proctor review` lists all")
    return bool(trials)


def print_agreement(run: Run) -> None:
    for sentence in describe_reviews(run):
        print_text(sentence)


def _print_trial_reviews(trial: TrialReviews) -> None:
    verdict = format_verdict(trial) or "none"
    heading = f"{_format_trial_name(trial.result)}  {trial.result.status}  verdict: {verdict}"
    print_text(heading, color_statuses=True)
    for review in format_reviews(trial):
        print_text(review.replace("\n", "\n  "), indent=2)


def _format_trial_name(result: TrialResult) -> str:
    return f"{result.suite}/{result.task} ({result.agent}, attempt {result.attempt})"
