"""The Ray actor that runs trials on one node, in a temporary directory that is deleted when it exits."""

import asyncio
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from proctor.errors import ProctorError, UsageError
from proctor.models.budget import Budget
from proctor.models.pool import ProviderPool
from proctor.options import Options
from proctor.results.schema import TrialResult
from proctor.runner.cluster.transfer import CHUNK_BYTES, PortablePickle, TarReceiver, iter_tar_chunks
from proctor.sandbox.backends import select_backend
from proctor.tracing import RunTracer
from proctor.trial.context import RunContext, Trial
from proctor.trial.lifecycle import run_trial
from proctor.utils.temp_directories import create_locked_directory

FORWARDED_VARIABLE_PREFIXES = ("OPENAI_", "ANTHROPIC_", "OTEL_", "PROCTOR_PULL")
OUTPUT_DIRECTORY = Path("out")

DriverRequest = tuple[int, str, tuple[Any, ...]]
"""A request from a worker to the driver: its id, operation and arguments."""


def remap_option_paths(options: Options, remap_path: Callable[[Path], Path]) -> Options:
    """Return `options` with `remap_path` applied to `prices`, `record` and `replay`.

    If both are set, `record` and `replay` map to the same directory.
    """
    original_recordings = options.record or options.replay
    recordings = remap_path(original_recordings) if original_recordings else None
    return replace(
        options,
        prices=remap_path(options.prices) if options.prices else None,
        record=recordings if options.record else None,
        replay=recordings if options.replay else None,
    )


class Worker:
    """Runs trials for the driver, which is the process that started the run.

    A Ray actor cannot call the driver, so the driver long-polls `poll_requests` and replies to each
    request through `complete_request`.
    """

    def __init__(self) -> None:
        self._exit_stack = AsyncExitStack()
        self._directory = self._exit_stack.enter_context(create_locked_directory("worker"))
        self._request_ids = itertools.count()
        self._request_queue: asyncio.Queue[DriverRequest] = asyncio.Queue()
        self._pending_responses: dict[int, asyncio.Future[ProctorError | None]] = {}
        self._uploads: dict[Path, TarReceiver] = {}
        self._downloads: dict[Path, Iterator[bytes]] = {}
        self._running_trials: set[asyncio.Task[TrialResult]] = set()

    async def start(
        self, driver_version: str, options: Options, env: Mapping[str, str], hidden_paths: Iterable[Path]
    ) -> tuple[str, int]:
        """Initialize the worker. Return its sandbox name and the number of trials it can run concurrently."""
        worker_version = version("proctor-evals")
        if worker_version != driver_version:
            raise UsageError(f"the node has Proctor {worker_version}; install Proctor {driver_version} on it")
        # The driver's API key must never be sent to a base URL from the node's own environment.
        for name in list(os.environ):
            if name.startswith(FORWARDED_VARIABLE_PREFIXES):
                del os.environ[name]
        os.environ.update(env)
        options = remap_option_paths(options, self._directory.joinpath)
        if options.replay:
            options.replay.mkdir(parents=True)
        provider_pool = await self._exit_stack.enter_async_context(ProviderPool(options))
        provider_pool.budget = _BudgetProxy(self, provider_pool.budget.has_limit)
        backend = select_backend(options, {*hidden_paths, self._directory, Path.home()}, self._log_message)
        if backend:
            self._exit_stack.push_async_callback(backend.close)
        tracer = RunTracer()
        self._exit_stack.push_async_callback(asyncio.to_thread, tracer.close)
        output_directory = self._directory / OUTPUT_DIRECTORY
        self._run_context = RunContext(options, output_directory, 0, backend, tracer, provider_pool)
        sandbox_name = backend.name if backend else "none"
        return sandbox_name, options.concurrency

    async def run_trial(
        self, pickled_agent: PortablePickle, pickled_task: PortablePickle, attempt: int, seed: int
    ) -> TrialResult:
        """Run one trial, and leave its directory for the driver to download."""
        agent = pickled_agent.load_object(self._directory)
        task = pickled_task.load_object(self._directory)
        trial = Trial(replace(self._run_context, seed=seed), agent, task, attempt)
        running_trial = asyncio.create_task(run_trial(trial))
        self._running_trials.add(running_trial)
        running_trial.add_done_callback(self._running_trials.discard)
        result = await running_trial
        await self.send_request("flush")  # The driver needs this trial's cost before it starts the next.
        # These files mark a trial as finished, so the driver writes them after it has all other files.
        for name in "result.json", "verifier/reward.txt":
            (trial.directory / name).unlink(missing_ok=True)
        return result

    async def upload_chunk(self, relative_path: Path, chunk: bytes, is_first: bool) -> None:
        """Receive the next `chunk` of the archive for `relative_path`."""
        if is_first:
            self._uploads[relative_path] = TarReceiver(self._directory / relative_path, "fully_trusted")
        is_last = await asyncio.to_thread(self._uploads[relative_path].add_chunk, chunk)
        if is_last:
            del self._uploads[relative_path]

    async def download_chunk(self, relative_path: Path) -> bytes:
        """Return the next chunk of the archive of `relative_path`. Delete that directory after the last."""
        path = self._directory / relative_path
        chunks = self._downloads.setdefault(relative_path, iter_tar_chunks(path))
        chunk = await asyncio.to_thread(next, chunks, b"")
        if len(chunk) < CHUNK_BYTES:
            del self._downloads[relative_path]
            await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)
        return chunk

    def send_request(self, operation: str, *arguments: object) -> asyncio.Future[ProctorError | None]:
        """Queue a call to `Node.on_<operation>`. The future resolves to the error that it raised, or None."""
        request_id = next(self._request_ids)
        response = asyncio.get_running_loop().create_future()
        self._pending_responses[request_id] = response
        self._request_queue.put_nowait((request_id, operation, arguments))
        return response

    def _log_message(self, message: str) -> None:
        self.send_request("log", message)

    async def poll_requests(self) -> list[DriverRequest]:
        """Wait for at least one request, and return all queued requests."""
        requests = [await self._request_queue.get()]
        while not self._request_queue.empty():
            requests.append(self._request_queue.get_nowait())
        return requests

    async def complete_request(self, request_id: int, error: ProctorError | None) -> None:
        response = self._pending_responses.pop(request_id)
        if not response.done():
            response.set_result(error)

    async def close(self) -> None:
        """Cancel the running trials, report their costs and release all resources."""
        for running_trial in self._running_trials:
            running_trial.cancel()
        await asyncio.gather(*self._running_trials, return_exceptions=True)
        await self.send_request("flush")
        await self._exit_stack.aclose()


class _BudgetProxy(Budget):
    """Forwards reservations and costs to the run's single budget, which is in the driver."""

    def __init__(self, worker: Worker, has_limit: bool) -> None:
        super().__init__(None, None)
        self._worker = worker
        self.has_limit = has_limit

    async def reserve_cost(self, max_cost_usd: float) -> None:
        if not (self.has_limit and max_cost_usd):
            return
        response = self._worker.send_request("reserve_cost", max_cost_usd)

        def release_reservation(_: object) -> None:
            if response.result() is None:
                self.commit_cost(max_cost_usd, 0.0)

        try:
            error = await asyncio.shield(response)
        except asyncio.CancelledError:
            response.add_done_callback(release_reservation)
            raise
        if error:
            raise error

    def commit_cost(self, reserved_usd: float, cost_usd: float) -> None:
        self._worker.send_request("commit_cost", reserved_usd, cost_usd)
