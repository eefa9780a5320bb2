"""Runs tasks concurrently and stores the results in one run directory.

`run_tasks` is the outline: `plan_run`, `open_run`, `execute_trials` and `finalize_run`.
"""

import asyncio
import shlex
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from proctor.agents.base import Agent
from proctor.agents.reference import NopAgent, OracleAgent
from proctor.agents.registry import resolve_agents
from proctor.models.simulated_user import remove_persona
from proctor.options import Options
from proctor.report.publish import write_run_reports
from proctor.results.baseline import update_baseline_file
from proctor.results.schema import RunRecord, TrialResult
from proctor.results.store import Run, load_result, save_result
from proctor.runner.active_run import ActiveRun, open_run, translate_write_errors
from proctor.runner.planning import plan_run
from proctor.runner.task_sources import TaskSources, resolve_tasks
from proctor.tasks.model import Task
from proctor.trial.context import Trial
from proctor.trial.lifecycle import create_initial_result
from proctor.utils.garbage_collection import raised_collection_threshold
from proctor.utils.phrases import format_count

T = TypeVar("T")


class Observer:
    """Receives a run's progress events. Each method does nothing unless it is overridden."""

    def note(self, message: str) -> None:
        """Called with a `message` about a slow or unexpected operation, such as an image build."""

    def began(self, folder: Path, record: RunRecord, trials: int) -> None:
        """Called before the first trial, with the run directory and the number of trials to run."""

    def finished(self, result: TrialResult) -> None:
        """Called after a trial's `result` is stored. Extra attempts are not reported."""

    def ended(self, run: Run) -> None:
        """Called after `run` is stored, whether it completed, timed out or was interrupted."""


def run(
    paths: TaskSources, options: Options, observer: Observer | None = None, *, write_files: bool = True
) -> Run:
    """Run the tasks in `paths` as `proctor run` does.

    `paths` is what `load` accepts, or the tasks that it returned. If `write_files` is False, the results are
    only in memory.
    """
    return run_coroutine(run_async(paths, options, observer, write_files=write_files))


async def run_async(
    paths: TaskSources, options: Options, observer: Observer | None = None, *, write_files: bool = True
) -> Run:
    """The asynchronous form of `run`. Cancellation keeps the finished trials and removes every sandbox."""
    agents = resolve_agents(options)
    if not isinstance(options.agent, str | None):
        options = replace(options, agent=agents[0].name)
    tasks, path_list = resolve_tasks(paths, options)
    return await run_tasks(tasks, agents, options, observer, paths=path_list, write_files=write_files)


async def run_tasks(
    tasks: Sequence[Task],
    agents: Sequence[Agent],
    options: Options,
    observer: Observer | None = None,
    *,
    paths: Sequence[Path] = (),
    publish: bool = True,
    write_files: bool = True,
) -> Run:
    """Run each of `agents` on the `tasks` that `options` selects.

    `paths` are the paths that `tasks` were loaded from. If `publish` is False, no report or export is
    written.
    """
    observer = observer or Observer()
    for warning in {agent.warning for agent in agents if agent.warning}:
        observer.note(warning)
    if not options.user_model and all(type(agent) in (OracleAgent, NopAgent) for agent in agents):
        tasks = [remove_persona(task) for task in tasks]
    plan = plan_run(tasks, agents, options, paths)
    async with open_run(plan, observer.note, write_files=write_files) as active_run:
        observer.began(active_run.store.path, active_run.record, len(active_run.pending_trials))
        try:
            await execute_trials(active_run, observer, plan.deadline)
            while active_run.queue_confirmation_attempts():
                attempt_count = format_count(len(active_run.pending_trials), "extra attempt")
                observer.note(f"Running {attempt_count} to confirm what did worse than the baseline")
                await execute_trials(active_run, observer, plan.deadline)
        finally:
            finished_run = finalize_run(active_run, observer, publish=publish and write_files)
    if options.update_baseline and options.baseline:
        if finished_run.exit_code and finished_run.record.baseline:
            command = shlex.join(["proctor", "baseline", str(finished_run.folder), str(options.baseline)])
            observer.note(
                f"The gate failed, so {options.baseline} is unchanged. To accept the run: {command}"
            )
        else:
            observer.note(update_baseline_file(Path(options.baseline), finished_run))
    return finished_run


async def execute_trials(active_run: ActiveRun, observer: Observer, deadline: float | None) -> None:
    """Run `active_run.pending_trials` concurrently until all finish or the loop time reaches `deadline`."""
    executor = active_run.executor
    queue = iter(list(active_run.pending_trials.items()))

    async def consume_queue() -> None:
        for index, trial in queue:
            result = await executor.run_trial(trial)
            active_run.add_result(result)
            del active_run.pending_trials[index]
            if not result.is_confirmation:
                observer.finished(result)
            # A trial may finish without suspending, which would starve the timeout and signal handlers.
            await asyncio.sleep(0)

    timeout = asyncio.timeout_at(deadline)
    try:
        with raised_collection_threshold:
            async with timeout, asyncio.TaskGroup() as consumers:
                for _ in range(min(len(active_run.pending_trials), executor.concurrency)):
                    consumers.create_task(consume_queue())
                if executor.backend:
                    # Importing aiohttp takes as long as starting a sandbox, so the two are overlapped.
                    await asyncio.to_thread(import_module, "proctor.gateway.server")
    except TimeoutError:
        pass
    finally:
        active_run.timed_out = timeout.expired()


def finalize_run(active_run: ActiveRun, observer: Observer, *, publish: bool) -> Run:
    """Store a result for each unfinished trial, save the record and, with `publish`, write the reports."""
    record = active_run.record
    if active_run.pending_trials:
        record.stopped = "timed out" if active_run.timed_out else "interrupted"
        reason = "the run reached its --timeout" if active_run.timed_out else "the run was interrupted"
        for trial in active_run.pending_trials.values():
            active_run.add_result(_save_unfinished_result(trial, reason))
    record.finished_at = datetime.now(UTC)
    finished_run = Run.from_results(active_run.store.path, record, active_run.results)
    try:
        if active_run.context.output_directory:
            with translate_write_errors(finished_run.folder):
                active_run.store.save_record(record)
        if publish:
            write_run_reports(finished_run, observer.note)
    finally:
        observer.ended(finished_run)
    return finished_run


def _save_unfinished_result(trial: Trial, reason: str) -> TrialResult:
    """Store and return the result of a `trial` that was cancelled, or never started, because of `reason`."""
    if not trial.has_directory:
        return create_initial_result(trial).model_copy(update={"status": "cancelled", "reason": reason})
    result = load_result(trial.directory)
    if result is None:
        result = create_initial_result(trial)
        result.status = "skipped"
        result.reason = f"{reason} before the trial began"
    elif result.status == "cancelled":
        result.reason = reason
    with suppress(OSError):  # --resume also reruns a trial that has no stored result.
        trial.directory.mkdir(parents=True, exist_ok=True)
        save_result(trial.directory, result)
    return result


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but use another thread if an event loop is already running, as in a notebook."""
    if not asyncio._get_running_loop():
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()
