"""`reviews.jsonl`: the verdicts and notes of reviewers, in an append-only log that changes no result."""

import fcntl
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, Field, ValidationError

from proctor.errors import UsageError
from proctor.results.schema import TrialResult
from proctor.utils.stored_models import SCHEMA_VERSION, StoredModel

REVIEWS_FILENAME = "reviews.jsonl"
MAX_NOTE_CHARS = 10_000
MAX_REVIEWER_CHARS = 100
MAX_LOG_BYTES = 64 * 1024**2

ReviewVerdict = Literal["pass", "fail"]
STATUS_BY_VERDICT = {"pass": "passed", "fail": "failed"}


class Review(StoredModel):
    """One line of the log. It replaces its reviewer's earlier review of the same execution."""

    schema_version: int = Field(SCHEMA_VERSION, le=SCHEMA_VERSION)
    agent: str
    suite: str
    task: str
    attempt: int
    started_at: datetime
    """That of the trial. A review does not apply to another execution, which --resume may start."""
    reviewer: str = Field(min_length=1, max_length=MAX_REVIEWER_CHARS)
    reviewed_at: AwareDatetime
    verdict: ReviewVerdict | None = None
    note: str = Field("", max_length=MAX_NOTE_CHARS)

    @property
    def execution_key(self) -> tuple[object, ...]:
        return (self.agent, self.suite, self.task, self.attempt), self.started_at


@dataclass(frozen=True)
class TrialReviews:
    """The current review of each of a trial's reviewers, oldest first."""

    result: TrialResult
    reviews: list[Review]

    @property
    def verdict(self) -> ReviewVerdict | None:
        """The most recent verdict."""
        return next((review.verdict for review in reversed(self.reviews) if review.verdict), None)

    @property
    def is_disputed(self) -> bool:
        """Whether the trial was graded, and `verdict` contradicts its status."""
        if self.verdict is None or self.result.reward is None:
            return False
        return STATUS_BY_VERDICT[self.verdict] != self.result.status

    def find_review(self, reviewer: str) -> Review | None:
        return next((review for review in self.reviews if review.reviewer == reviewer), None)


@dataclass(frozen=True)
class ReviewLog:
    reviews_by_execution: dict[tuple[object, ...], dict[str, Review]] = field(default_factory=dict)
    """The inner key is the reviewer."""
    invalid_line_numbers: list[int] = field(default_factory=list)

    def get_reviews(self, result: TrialResult) -> TrialReviews:
        return TrialReviews(result, list(self.reviews_by_execution.get(result.execution_key, {}).values()))

    def list_reviewed_trials(self, results: Iterable[TrialResult]) -> list[TrialReviews]:
        """Return those of `results` that have a review, with the disputed ones first."""
        trials = [trial for trial in map(self.get_reviews, results) if trial.reviews]
        return sorted(trials, key=lambda trial: not trial.is_disputed)


def load_review_log(run_directory: Path) -> ReviewLog:
    """Load the reviews in `run_directory`. An invalid line, as a full disk can leave, affects no other."""
    log = ReviewLog()
    path = run_directory / REVIEWS_FILENAME
    if not path.is_file():
        return log
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        content = file.read(MAX_LOG_BYTES)
    for line_number, line in enumerate(content.split(b"\n"), 1):
        if not line.strip():
            continue
        try:
            review = Review.model_validate_json(line)
        except ValidationError:
            log.invalid_line_numbers.append(line_number)
            continue
        reviews_by_reviewer = log.reviews_by_execution.setdefault(review.execution_key, {})
        reviews_by_reviewer.pop(review.reviewer, None)
        if review.verdict or review.note:
            reviews_by_reviewer[review.reviewer] = review
    return log


def build_review(result: TrialResult, reviewer: str, verdict: ReviewVerdict | None, note: str) -> Review:
    """Return a review of `result`. With no `verdict` and an empty `note`, it withdraws the earlier one."""
    try:
        return Review(
            **result.model_dump(include={"agent", "suite", "task", "attempt", "started_at"}),
            reviewer=reviewer.strip(),
            reviewed_at=datetime.now(UTC),
            verdict=verdict,
            note=note.strip(),
        )
    except ValidationError as error:
        first_error = error.errors()[0]
        raise UsageError(f"the review's {first_error['loc'][0]} is invalid: {first_error['msg']}") from None


def append_reviews(run_directory: Path, reviews: Iterable[Review]) -> None:
    """Add `reviews` to the log. It is safe to call from concurrent threads and processes."""
    path = run_directory / REVIEWS_FILENAME
    content = "".join(f"{review.model_dump_json()}\n" for review in reviews).encode()
    if not content:
        return
    # A run directory from another machine can have a symlink to any file.
    if path.is_symlink():
        raise UsageError(f"{path} is a symbolic link; replace it with a regular file")
    with path.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        if size + len(content) >= MAX_LOG_BYTES:
            raise UsageError(f"{path} would exceed {MAX_LOG_BYTES // 1024**2} MiB; delete outdated lines")
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            content = b"\n" + content
        file.write(content)


def copy_reviews(source_directory: Path, run_directory: Path) -> None:
    """Add the current reviews of the run in `source_directory` to those in `run_directory`."""
    executions = load_review_log(source_directory).reviews_by_execution.values()
    append_reviews(run_directory, (review for reviews in executions for review in reviews.values()))
