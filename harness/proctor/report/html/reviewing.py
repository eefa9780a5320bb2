"""The page data of a run's reviews, and the writes that the page can request."""

import threading
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from proctor.errors import ProctorError
from proctor.report.reviews import describe_reviews, serialize_reviews
from proctor.results.reviews import MAX_NOTE_CHARS, ReviewVerdict
from proctor.results.store import Run

PUBLISH_DELAY_SEC = 3.0


class ReviewRequest(BaseModel):
    """The body of a POST request."""

    model_config = ConfigDict(extra="forbid", strict=True)

    started_at: datetime
    """That of the trial on the page, which --resume may since have replaced."""
    verdict: ReviewVerdict | None
    note: str
    saves_trial: bool = False


def build_reviews_data(run: Run) -> dict[str, Any]:
    """Return the `reviews` member of the page data of `run`."""
    trials = [serialize_reviews(trial) for trial in run.reviewed_trials]
    return {"summary": describe_reviews(run), "trials": trials, "max_note_chars": MAX_NOTE_CHARS}


class DeferredPublisher:
    """Calls `publish` on a run directory after PUBLISH_DELAY_SEC without a review, because it is slow."""

    def __init__(self, publish: Callable[[Path], None], log: Callable[[str], None]) -> None:
        self._publish = publish
        self._log = log
        self._lock = threading.Lock()
        self._publish_lock = threading.Lock()
        self._pending_directories: set[Path] = set()
        self._timer: threading.Timer | None = None

    def schedule_run(self, run_directory: Path) -> None:
        with self._lock:
            self._pending_directories.add(run_directory)
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(PUBLISH_DELAY_SEC, self.publish_pending_runs)
            self._timer.daemon = True
            self._timer.start()

    def publish_pending_runs(self) -> None:
        """Publish the scheduled runs now. On return, no earlier call is still in progress."""
        with self._publish_lock:
            with self._lock:
                run_directories, self._pending_directories = self._pending_directories, set()
            for run_directory in run_directories:
                try:
                    self._publish(run_directory)
                except (ProctorError, OSError) as error:
                    self._log(f"Cannot update the exports of {run_directory}: {error}")
