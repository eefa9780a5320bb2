"""Creates a task's mock engine, and replays its oracle on one for the checks that compare a trial with it."""

import asyncio
from dataclasses import replace

from proctor.errors import TrialError
from proctor.options import Options
from proctor.tasks.model import Task
from proctor_mocks.engine import MockEngine, MockError
from proctor_mocks.python_functions import FunctionExecutor
from proctor_verifier.evidence import Evidence, OracleRun
from proctor_verifier.replay import replay_oracle

_MAX_CACHED_RUNS = 1024
_runs_by_digest: dict[str, OracleRun] = {}


def get_task_executor(task: Task, options: Options) -> FunctionExecutor | None:
    """Return the executor for the Python tools of `task`, or None if it has none."""
    if not task.has_python_tools:
        return None
    from proctor.sandbox.python_tools import get_executor

    return get_executor(options)


def create_mock_engine(
    task: Task, executor: FunctionExecutor | None, seed: str, latency_scale: float = 0
) -> MockEngine:
    return MockEngine(
        task.all_tools, task.state, seed=seed, latency_scale=latency_scale, now=task.now, executor=executor
    )


async def load_python_tools(engine: MockEngine) -> None:
    """Start and load the Python tools of `engine`, so that the agent's time does not include that."""
    if engine.executor:
        functions = {tool.python.host_path: tool.python for tool in engine.tools.values() if tool.python}
        for function in functions.values():
            await asyncio.wrap_future(engine.executor.submit_call(function, engine.state, None, ""))


async def attach_oracle_run(
    task: Task, evidence: Evidence, executor: FunctionExecutor | None, *, has_exception: bool = False
) -> Evidence:
    """Return `evidence` with the oracle's run, if a check reads it. Raise TrialError if that run fails.

    If a Python tool raised an exception in the trial, the oracle is always replayed: if its calls also raise
    one, the task is defective.
    """
    is_compared = bool(task.expected and task.expected.needs_oracle_run)
    if not (is_compared or (has_exception and task.oracle)):
        return evidence
    run = _runs_by_digest.get(task.digest)
    if run is None:
        if executor:
            run = await asyncio.to_thread(_replay_oracle, task, executor)
        else:
            run = _replay_oracle(task, executor)
        if len(_runs_by_digest) >= _MAX_CACHED_RUNS:
            _runs_by_digest.clear()
        _runs_by_digest[task.digest] = run
    for number, call in enumerate(run.calls if is_compared else (), 1):
        if call.refusal and call.error:
            raise TrialError(f"{task.source}: the oracle's call {number} is rejected: {call.error.message}")
    return replace(evidence, oracle_run=run)


def _replay_oracle(task: Task, executor: FunctionExecutor | None) -> OracleRun:
    assert task.oracle
    try:
        return replay_oracle(
            create_mock_engine(task, executor, "oracle"),
            task.oracle.calls,
            task.user.calls if task.user else None,
        )
    except MockError as error:
        raise TrialError(f"{task.source}: {error}") from None
