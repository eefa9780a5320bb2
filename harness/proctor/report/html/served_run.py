"""One run in `proctor view`: its current page data, and the reviews that the page submits."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from proctor.errors import ProctorError, UsageError
from proctor.report.html.live import add_progress
from proctor.report.html.overview import build_run_data, index_trials
from proctor.report.html.reviewing import ReviewRequest, build_reviews_data
from proctor.results.progress import RunMonitor
from proctor.results.reviews import append_reviews, build_review
from proctor.results.saved_trials import save_trial


class ServedRun:
    """`run` and `trials` are the state of `run_directory` at the last call of `reload`."""

    def __init__(self, run_directory: Path) -> None:
        self._monitor = RunMonitor(run_directory)
        self.reload_run()

    def reload_run(self) -> None:
        self._snapshot = self._monitor.take_snapshot()
        self.run = self._snapshot.run
        self.trials = index_trials(self.run)

    def build_page_data(self, reviewer: str) -> dict[str, Any]:
        snapshot = self._snapshot
        page_data = build_run_data(snapshot.run, {})
        page_data.update(served=True, reviewer=reviewer, reviews=build_reviews_data(snapshot.run))
        if snapshot.run.record.is_in_progress:
            add_progress(page_data, snapshot)
        return page_data

    def submit_review(self, trial_id: str, request: ReviewRequest, reviewer: str) -> dict[str, Any]:
        """Store the review in `request`. Return the run's reviews, and the outcome of saving the trial."""
        trial = self.trials.get(trial_id)
        if not trial or trial.result.started_at != request.started_at:
            raise UsageError("the trial has run again since this page was loaded; reload the page")
        run = replace(self.run)  # The copy has not cached the review log.
        append_reviews(run.folder, [build_review(trial.result, reviewer, request.verdict, request.note)])
        response: dict[str, Any] = {"reviews": build_reviews_data(run)}
        if request.saves_trial:
            try:
                response["saved_path"] = str(save_trial(run, run.review_log.get_reviews(trial.result)))
            except (ProctorError, OSError) as error:
                response["save_error"] = str(error)
        return response
