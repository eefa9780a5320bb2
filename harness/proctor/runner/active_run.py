"""The second phase of a run: starts the shared resources, locks the run directory and lists the trials."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from proctor.errors import TrialError, UsageError
from proctor.models.budget import Budget
from proctor.models.pool import ProviderPool
from proctor.options import Options
from proctor.results.recorded_options import list_run_differences
from proctor.results.schema import CONFIRMATIONS_DIRECTORY, RunRecord, TrialResult
from proctor.results.store import RunStore
from proctor.results.summary import plan_confirmations
from proctor.runner.memory_admission import limit_by_memory
from proctor.runner.planning import RunPlan
from proctor.sandbox.backends import select_backend
from proctor.sandbox.base import Backend
from proctor.tracing import RunTracer
from proctor.trial.context import RunContext, Trial, uses_sandbox
from proctor.trial.lifecycle import run_trial

_MAX_LISTED_CHANGES = 10


@dataclass(frozen=True)
class TrialExecutor:
    """Runs trials, on this machine or on a Ray cluster."""

    run_trial: Callable[[Trial], Awaitable[TrialResult]]
    concurrency: int
    sandbox_name: str
    backend: Backend | None
    """The local sandbox backend. None on a cluster, or if no sandbox is in use."""


@dataclass
class ActiveRun:
    """The state of a run between `open_run` and `finalize_run`."""

    plan: RunPlan
    context: RunContext
    store: RunStore
    record: RunRecord
    executor: TrialExecutor
    pending_trials: dict[int, Trial]
    """The trials that have not finished, keyed by their index in the execution order."""
    results: list[TrialResult]
    """The results of the finished trials, including extra attempts and those that --resume keeps."""
    timed_out: bool = False
    is_confirming: bool = False
    """Whether `pending_trials` are extra attempts."""

    def add_result(self, result: TrialResult) -> None:
        """Add the `result` of one of `pending_trials`."""
        result.is_confirmation = self.is_confirming
        self.results.append(result)

    def queue_confirmation_attempts(self) -> bool:
        """Make the next round of extra attempts pending. Return False if none is needed or possible."""
        options = self.plan.options
        is_reproduction = options.attempt or (options.replay and not options.record)
        is_stopped = self.pending_trials or self.context.models.budget.exhausted_reason
        if not self.record.baseline or is_reproduction or is_stopped:
            return False
        run_directory = self.context.output_directory
        context = replace(
            self.context, output_directory=run_directory and run_directory / CONFIRMATIONS_DIRECTORY
        )
        agents_by_name = {agent.name: agent for agent in self.plan.agents}
        tasks_by_key = {task.key: task for task in self.plan.tasks}
        self.is_confirming = True
        for index, (outcome, attempt) in enumerate(plan_confirmations(self.record, self.results)):
            task = outcome.task
            task_context = context if task.seed is None else replace(context, seed=task.seed)
            agent = agents_by_name[outcome.agent]
            self.pending_trials[index] = Trial(task_context, agent, tasks_by_key[task.key], attempt)
        return bool(self.pending_trials)


@asynccontextmanager
async def open_run(
    plan: RunPlan, log: Callable[[str], None], *, write_files: bool = True
) -> AsyncIterator[ActiveRun]:
    """Acquire the resources that `plan` needs, write `run.json`, and release the resources on exit.

    The models and the sandbox are validated first, so that a usage error creates no run directory.
    """
    options = plan.options
    record = plan.record
    if not write_files and (
        options.resume or options.ray or (options.out and options.max_monthly_cost is None)
    ):
        option_name = next(name for name in ("resume", "ray", "out") if getattr(options, name))
        raise UsageError(f"`write_files=False` cannot be combined with `{option_name}`; remove one")
    run_store = RunStore((options.out or Path("runs", record.id)) if write_files else Path(os.devnull))
    async with AsyncExitStack() as stack:
        provider_pool = await stack.enter_async_context(ProviderPool(options))
        provider_pool.validate_task_models(plan.tasks)
        tracer = RunTracer()
        stack.push_async_callback(asyncio.to_thread, tracer.close)
        hidden_paths = {Path.cwd(), Path.home(), run_store.path, *plan.source_directories}
        executor = await stack.enter_async_context(
            _open_executor(plan, provider_pool.budget, hidden_paths, log)
        )
        record.sandbox = executor.sandbox_name

        stored_results: list[TrialResult] = []
        if write_files:
            stack.callback(run_store.close)
            record, stored_results = _open_run_directory(plan, run_store, provider_pool, log)
        else:
            provider_pool.open_unstored_ledger(record.id)

        output_directory = run_store.path if write_files else None
        context = RunContext(
            options,
            output_directory,
            record.seed,
            executor.backend,
            tracer,
            provider_pool,
            keeps_rollouts=not write_files,
        )
        graded_results = [result for result in stored_results if result.reward is not None]
        trials = _list_pending_trials(plan, record, context, graded_results)
        yield ActiveRun(plan, context, run_store, record, executor, dict(enumerate(trials)), graded_results)


def _open_run_directory(
    plan: RunPlan, run_store: RunStore, provider_pool: ProviderPool, log: Callable[[str], None]
) -> tuple[RunRecord, list[TrialResult]]:
    """Lock the directory, open its ledger and write `run.json`. Return the record and any stored results."""
    options, record = plan.options, plan.record
    stored_results = []
    if stored_record := run_store.acquire_directory(resume=options.resume):
        record = _build_resumed_record(stored_record, record, options)
        stored_results = _load_valid_results(run_store, log)
    executions = {result.execution_key: result for result in record.resumed_errors + stored_results}.values()
    record.resumed_errors = [
        result for result in executions if result.status == "error" and not result.is_confirmation
    ]
    spent_usd = sum(result.cost_usd or 0 for result in executions)
    provider_pool.open_ledger(run_store.path, record.id, spent_usd)
    with translate_write_errors(run_store.path):
        run_store.save_record(record)
        plan.record_builder.copy_expected_files(run_store.path)
    return record, stored_results


@contextmanager
def translate_write_errors(run_directory: Path) -> Iterator[None]:
    """Convert an OSError into a TrialError that names `run_directory`."""
    try:
        yield
    except OSError as error:
        raise TrialError(
            f"cannot write to {run_directory} ({error}); free disk space there, and use --resume"
        ) from None


@asynccontextmanager
async def _open_executor(
    plan: RunPlan, budget: Budget, hidden_paths: set[Path], log: Callable[[str], None]
) -> AsyncIterator[TrialExecutor]:
    """Connect to the Ray cluster if --ray is set, or else select a local sandbox backend."""
    options = plan.options
    if options.ray:
        from proctor.runner.cluster.scheduler import MAX_CONCURRENCY, connect_cluster  # Ray is optional.

        async with connect_cluster(options, budget, hidden_paths, log) as cluster:
            yield TrialExecutor(cluster.run_trial, MAX_CONCURRENCY, cluster.sandbox_name, None)
        return
    has_sandbox = any(uses_sandbox(agent, task, options) for agent in plan.agents for task in plan.tasks)
    backend = select_backend(options, hidden_paths, log) if has_sandbox else None
    try:
        execute_trial = limit_by_memory(run_trial, backend) if backend and not options.jobs else run_trial
        yield TrialExecutor(execute_trial, options.concurrency, backend.name if backend else "none", backend)
    finally:
        if backend:
            await backend.close()


def _build_resumed_record(stored_record: RunRecord, new_record: RunRecord, options: Options) -> RunRecord:
    """Return `new_record` with the identity of `stored_record`. Raise UsageError if they are incompatible."""
    stored_tasks = {(task.key, task.digest, task.attempts) for task in stored_record.tasks}
    new_tasks = {(task.key, task.digest, task.attempts) for task in new_record.tasks}
    changes = sorted({task_key for task_key, _, _ in stored_tasks ^ new_tasks})
    changes += list_run_differences(stored_record, new_record)
    if options.seed not in (None, stored_record.seed):
        changes.append("--seed")
    if changes:
        raise UsageError(
            f"cannot resume, because these inputs have changed: {', '.join(changes[:_MAX_LISTED_CHANGES])}; "
            "use another --out"
        )
    preserved_fields = {
        "id": stored_record.id,
        "started_at": stored_record.started_at,
        "seed": stored_record.seed,
        "tasks": stored_record.tasks,
        "regraded_at": stored_record.regraded_at,
        "resumed_errors": stored_record.resumed_errors,
        "baseline": new_record.baseline or stored_record.baseline,
    }
    return new_record.model_copy(update=preserved_fields)


def _load_valid_results(run_store: RunStore, log: Callable[[str], None]) -> list[TrialResult]:
    """Load the stored results, deleting each corrupt one so that its trial is rerun."""

    def delete_corrupt_result(path: Path) -> None:
        log(f"{path} is corrupt, so that trial runs again.")
        path.unlink()  # The run must be readable even if it stops before it reaches this trial.

    return run_store.load_results(delete_corrupt_result) + run_store.load_confirmations(delete_corrupt_result)


def _list_pending_trials(
    plan: RunPlan, record: RunRecord, context: RunContext, graded_results: list[TrialResult]
) -> list[Trial]:
    """Return a trial for each task, agent and attempt of `plan` that is not in `graded_results`."""
    # In a merged run, each task keeps the seed of its shard.
    context_by_task = {
        task.key: replace(context, seed=task.seed) for task in record.tasks if task.seed is not None
    }
    graded_keys = {result.key for result in graded_results}
    trials = []
    for task in plan.tasks:
        task_context = context_by_task.get(task.key, context)
        attempts = [plan.options.attempt] if plan.options.attempt else range(1, task.attempts + 1)
        for agent in plan.agents:
            for attempt in attempts:
                if (agent.name, task.suite, task.id, attempt) not in graded_keys:
                    trials.append(Trial(task_context, agent, task, attempt))
    return trials
