"""Runs long commands in a terminal: signal handling, progress display and the final report."""

import asyncio
import contextlib
import gc
import signal
import sys
from collections import Counter
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from proctor.options import Options
from proctor.report.formatting import format_duration, format_status_counts
from proctor.report.terminal import MAX_ROWS, print_text, print_warning
from proctor.report.terminal.run import print_run
from proctor.results.schema import RunRecord, Status, TrialResult
from proctor.results.store import Run, resolve_run_directory
from proctor.runner.run import Observer
from proctor.utils.phrases import format_count

if TYPE_CHECKING:
    from rich.progress import Progress

INTERRUPTED_EXIT_CODE = 130

T = TypeVar("T")


class ProgressObserver(Observer):
    """Shows a progress bar if stderr is a terminal, and otherwise logs one line per trial."""

    def __init__(self, timeout_sec: float | None = None) -> None:
        self.run: Run | None = None
        """The stored run, once it has ended, even if it was interrupted."""
        self._timeout_sec = timeout_sec
        self._total_trial_count = 0
        self._has_multiple_agents = False
        self._status_counts: Counter[Status] = Counter()
        self._progress_bar: Progress | None = None

    def note(self, message: str) -> None:
        print_warning(message)

    def began(self, folder: Path, record: RunRecord, trials: int) -> None:
        self._total_trial_count = trials
        self._has_multiple_agents = len(record.agents) > 1
        message = f"Running {format_count(trials, 'trial')} (sandbox: {record.sandbox})"
        if self._timeout_sec:
            message += f", for {format_duration(self._timeout_sec * 1000)} at most"
        self.note(message)
        if sys.stderr.isatty():
            self._start_progress_bar()

    def finished(self, result: TrialResult) -> None:
        self._status_counts[result.status] += 1
        if self._progress_bar:
            description = format_status_counts(self._status_counts)
            self._progress_bar.update(self._progress_task_id, advance=1, description=description)
            return
        label = f"{result.suite}/{result.task}"
        if self._has_multiple_agents:
            label = f"{result.agent}: {label}"
        if result.attempt > 1:
            label += f" #{result.attempt}"
        self.note(f"[{self._status_counts.total()}/{self._total_trial_count}] {result.status} {label}")

    def ended(self, run: Run) -> None:
        self.run = run
        self.close()

    def close(self) -> None:
        if self._progress_bar:
            self._progress_bar.stop()
            self._progress_bar = None

    def _start_progress_bar(self) -> None:
        from rich import progress
        from rich.console import Console

        self._progress_bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            "{task.description}",
            console=Console(stderr=True),
            transient=True,
        )
        self._progress_task_id = self._progress_bar.add_task("", total=self._total_trial_count)
        self._progress_bar.start()


def run_until_signal(coroutine: Coroutine[Any, Any, T]) -> T | None:
    """Run `coroutine` in a new event loop. Return its result, or None if a signal cancelled it."""

    def cancel_task(task: asyncio.Task[Any]) -> None:
        if not task.cancelling():
            # A second SIGINT must not interrupt the cleanup, part of which runs after the loop has closed.
            task.get_loop().remove_signal_handler(signal.SIGINT)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            task.cancel()

    async def run_with_signal_handlers() -> T:
        task = asyncio.current_task()
        assert task
        for signal_number in signal.SIGINT, signal.SIGTERM:
            task.get_loop().add_signal_handler(signal_number, cancel_task, task)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it.
            task.get_loop().add_signal_handler(signal.SIGHUP, cancel_task, task)
        return await coroutine

    with contextlib.suppress(asyncio.CancelledError):
        return asyncio.run(run_with_signal_handlers())
    return None


def run_with_progress(start_run: Callable[[Observer], Coroutine[Any, Any, Run]], options: Options) -> int:
    """Call `start_run`, print the results even after an interrupt, and return the exit code."""
    with contextlib.closing(ProgressObserver(options.timeout_sec)) as observer:
        completed_run = run_until_signal(start_run(observer))
    if observer.run:
        print_run(observer.run)
    return completed_run.exit_code if completed_run else INTERRUPTED_EXIT_CODE


def regrade_and_report(run_name: str, paths: list[Path], options: Options) -> int:
    """Regrade the run `run_name` against `paths`, print the changes, and return the exit code."""
    from proctor.runner.regrade import regrade_async

    gc.set_threshold(2000, 10, 1000)  # The results are long-lived, so a full collection would free little.
    result = run_until_signal(regrade_async(resolve_run_directory(run_name), paths, options, print_warning))
    if result is None:
        return INTERRUPTED_EXIT_CODE
    print_run(result.run)
    transition_counts = Counter(f"{trial.earlier[-1].status} to {trial.status}" for trial in result.changed)
    changes = "; ".join(f"{count:,} from {transition}" for transition, count in transition_counts.items())
    print_text(f"\nRegraded {format_count(result.trials, 'trial')}; {changes or 'no verdict changed'}")
    for task_key, reason in list(result.left.items())[:MAX_ROWS]:
        print_text(f"{task_key} was not regraded: {reason}", 2)
    if len(result.left) > MAX_ROWS:
        print_text(f"and {len(result.left) - MAX_ROWS:,} more", 2)
    return result.exit_code
