"""Derives the progress of a run from its directory, so that the runner writes nothing to report it."""

import glob
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from proctor.results.schema import CONFIRMATIONS_DIRECTORY, TrialResult
from proctor.results.store import Run, RunStore, load_result_file

_TRIAL_PATTERNS = ("trials/*/*/*/[0-9]*", f"{CONFIRMATIONS_DIRECTORY}/trials/*/*/*/[0-9]*")


@dataclass(frozen=True)
class RunningTrial:
    agent: str
    task_key: str
    attempt: str
    started_at: datetime
    is_confirmation: bool


@dataclass(frozen=True)
class RunSnapshot:
    run: Run
    """While it is in progress, this excludes the ungraded results that --resume has yet to replace."""
    running_trials: list[RunningTrial]

    def count_trials(self) -> dict[str, int]:
        """Return the nonzero trial counts by status, `running` and `pending`, without extra attempts."""
        record = self.run.record
        counts: Counter[str] = Counter(result.status for result in self.run.results)
        counts["running"] = sum(not trial.is_confirmation for trial in self.running_trials)
        counts["pending"] = len(record.agents) * sum(task.attempts for task in record.tasks) - counts.total()
        return dict(+counts)


class RunMonitor:
    """Takes snapshots of the run in `run_directory`. While it is in progress, each result is parsed once."""

    def __init__(self, run_directory: Path) -> None:
        self._store = RunStore(run_directory)
        self._results_by_version: dict[tuple[str, int], TrialResult] = {}
        """Keyed by the trial directory and the modification time of its result."""

    def take_snapshot(self) -> RunSnapshot:
        directory = self._store.path
        record = self._store.load_current_record()
        if not record.is_in_progress:
            return RunSnapshot(Run.open(directory), [])
        # The command writes run.json before its first trial, so an older file is from before --resume.
        command_start_ns = (directory / "run.json").stat().st_mtime_ns
        results = []
        running_trials = []
        for pattern in _TRIAL_PATTERNS:
            for trial_path in glob.iglob(pattern, root_dir=directory, include_hidden=True):
                with suppress(FileNotFoundError):  # A retry deletes the trial's directory.
                    result, modified_ns = self._load_trial(trial_path)
                    is_current = modified_ns >= command_start_ns
                    if result and (is_current or result.reward is not None):
                        results.append(result)
                    elif is_current:
                        running_trials.append(_parse_running_trial(trial_path, modified_ns))
        running_trials.sort(key=lambda trial: trial.started_at)
        return RunSnapshot(Run.from_results(directory, record, results), running_trials)

    def _load_trial(self, trial_path: str) -> tuple[TrialResult | None, int]:
        """Return the trial's result and its modification time, or else None and that of its directory."""
        trial_directory = os.path.join(self._store.path, trial_path)
        try:
            modified_ns = os.stat(f"{trial_directory}/result.json").st_mtime_ns
        except FileNotFoundError:
            return None, os.stat(trial_directory).st_mtime_ns
        version = trial_path, modified_ns
        if version not in self._results_by_version:
            result = load_result_file(Path(trial_directory, "result.json"))
            result.is_confirmation = trial_path.startswith(CONFIRMATIONS_DIRECTORY)
            self._results_by_version[version] = result
        return self._results_by_version[version], modified_ns


def _parse_running_trial(trial_path: str, modified_ns: int) -> RunningTrial:
    root, *_, agent, suite, task, attempt = trial_path.split("/")
    started_at = datetime.fromtimestamp(modified_ns / 1e9, UTC)
    return RunningTrial(agent, f"{suite}/{task}", attempt, started_at, root == CONFIRMATIONS_DIRECTORY)
