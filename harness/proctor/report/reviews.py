"""Formats reviews and agreement for the terminal, Markdown and the page."""

from proctor.report.formatting import format_interval, format_percent
from proctor.results.agreement import compute_agreements
from proctor.results.reviews import REVIEWS_FILENAME, TrialReviews
from proctor.results.store import Run
from proctor.utils.phrases import format_count, format_name_list


def describe_reviews(run: Run) -> list[str]:
    """Return sentences on the agreement of the reward and the judge with reviewers, and on invalid lines."""
    sentences = [
        f"The {grader} agrees with reviewers on {agreement.agreed:,} of "
        f"{format_count(agreement.trials, 'trial')} "
        f"({format_percent(agreement.rate)}; 95% interval {format_interval(agreement.interval)}). "
        f"False passes: {agreement.false_passes:,}. False failures: {agreement.false_failures:,}."
        for grader, agreement in compute_agreements(run.reviewed_trials).items()
    ]
    if line_numbers := run.review_log.invalid_line_numbers:
        line_list = format_name_list([str(number) for number in line_numbers], 5)
        sentences.append(f"{REVIEWS_FILENAME} has invalid lines, which are ignored: {line_list}.")
    return sentences


def format_verdict(trial: TrialReviews) -> str:
    """Return the reviewers' verdict on `trial`, as in "pass (disputed)", or an empty string."""
    return f"{trial.verdict} (disputed)" if trial.is_disputed else trial.verdict or ""


def format_reviews(trial: TrialReviews) -> list[str]:
    """Return each review of `trial`, as in "ada: pass: The date is right."."""
    return [
        ": ".join(filter(None, [review.reviewer, review.verdict, review.note])) for review in trial.reviews
    ]


def serialize_reviews(trial: TrialReviews) -> dict[str, object]:
    """Return `trial` as JSON, for `summary.json` and the page."""
    return {
        **trial.result.model_dump(include={"agent", "suite", "task", "attempt", "status"}),
        "verdict": trial.verdict,
        "disputed": trial.is_disputed,
        "reviews": [
            review.model_dump(mode="json", include={"reviewer", "reviewed_at", "verdict", "note"})
            for review in trial.reviews
        ],
    }
