"""Chooses the trial with which another is compared, in its own run or in the baseline run."""

from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from proctor.errors import UsageError
from proctor.results.comparison import find_baseline_agent
from proctor.results.schema import TrialResult, get_trial_directory
from proctor.results.store import Run, load_result

_RECORD_HEAD_BYTES = 200


def rank_counterpart(trial: TrialResult, other: TrialResult) -> tuple[bool, bool, bool, int]:
    """Return a sort key that puts first the `other` trial that best explains the status of `trial`."""
    return other.reward is None, other.status == trial.status, other.agent != trial.agent, other.attempt


class BaselineTrialFinder:
    """Finds trials in the baseline run of `run`. It caches what it reads, so use one for each request."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # A report asks for the attempts of one task in succession.
        self._load_attempts = lru_cache(maxsize=1)(_load_attempts)

    def find_trial(self, trial: TrialResult) -> tuple[Path, TrialResult] | None:
        """Return the baseline run's directory and its trial of the same task, if that run is still stored.

        An attempt whose status differs from that of `trial` is preferred.
        """
        baseline = self._run.record.baseline
        agent = baseline and find_baseline_agent(baseline, trial.agent)
        if not (agent and self._directory):
            return None
        task_directory = self._directory / get_trial_directory(agent, trial.suite, trial.task, 1).parent
        with suppress(OSError, UsageError):
            if candidates := self._load_attempts(task_directory):
                return self._directory, min(candidates, key=lambda other: rank_counterpart(trial, other))
        return None

    @cached_property
    def _directory(self) -> Path | None:
        """The directory, beside the run or in `runs/`, whose `run.json` starts with the baseline's run id."""
        record = self._run.record
        assert record.baseline
        for parent_directory in (
            self._run.folder.absolute().parent,
            Path(record.started_in, "runs").absolute(),
        ):
            for record_path in parent_directory.glob("*/run.json"):
                with suppress(OSError), record_path.open("rb") as file:
                    if f'"{record.baseline.run}"'.encode() in file.read(_RECORD_HEAD_BYTES):
                        return record_path.parent
        return None


def _load_attempts(task_directory: Path) -> list[TrialResult]:
    return list(filter(None, map(load_result, task_directory.iterdir())))
