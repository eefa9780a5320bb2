"""The driver's proxy for the worker on one node."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from textwrap import shorten
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from proctor.errors import MachineError, ProctorError, SandboxError, TrialError
from proctor.models.budget import Budget
from proctor.options import Options
from proctor.results.schema import TrialResult
from proctor.runner.cluster.transfer import (
    PortablePickle,
    TarReceiver,
    get_worker_path,
    iter_tar_chunks,
    restore_original_paths,
)
from proctor.runner.cluster.worker import (
    FORWARDED_VARIABLE_PREFIXES,
    OUTPUT_DIRECTORY,
    Worker,
    remap_option_paths,
)
from proctor.sandbox.cache import AsyncCache
from proctor.trial.context import Trial

CLOSE_TIMEOUT_SEC = 60
# At Ray's default of 1,000, that many running trials would block the responses that they wait for.
_MAX_CONCURRENT_ACTOR_CALLS = 100_000


class Node:
    """Owns one `Worker` actor. Methods raise SandboxError if the worker is lost, TrialError if it fails."""

    def __init__(self, node_id: str, name: str, budget: Budget, log: Callable[[str], None]) -> None:
        self.name = name
        self.sandbox_name = ""
        """Empty until the worker has started."""
        self.slot_count = 0
        """The number of trials that the node may run concurrently."""
        self.is_lost = False
        self._budget = budget
        self._log = log
        # The actor reserves no CPU: trials mostly wait for I/O, and a reservation would block a second run.
        actor_class = ray.remote(Worker).options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            max_concurrency=_MAX_CONCURRENT_ACTOR_CALLS,
        )
        self._worker: Any = actor_class.remote()
        self._uploads = AsyncCache()
        self._reservations_usd: list[float] = []
        self._request_server = asyncio.create_task(self._serve_requests())

    @property
    def is_usable(self) -> bool:
        return self.slot_count > 0 and not self.is_lost

    async def start(self, options: Options, hidden_paths: Iterable[Path]) -> None:
        """Initialize the worker, and set `sandbox_name` and `slot_count`."""
        # Secrets are passed in a method call: Ray stores and logs an actor's own arguments and environment.
        env = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(FORWARDED_VARIABLE_PREFIXES) or name in options.allow_env
        }
        if options.prices:
            await self._upload_path(options.prices, get_worker_path(options.prices))
        worker_options = remap_option_paths(options, get_worker_path)
        absolute_hidden_paths = [path.absolute() for path in hidden_paths]
        self.sandbox_name, self.slot_count = await self._call_worker(
            "start", version("proctor-evals"), worker_options, env, absolute_hidden_paths
        )

    async def run_trial(self, trial: Trial, pickled_agent: PortablePickle) -> TrialResult:
        """Run `trial` on the worker, and download its directory except `result.json` and `reward.txt`."""
        pickled_task = PortablePickle.from_task(trial.task)
        for path in pickled_agent.paths | pickled_task.paths:
            await self._uploads.get_or_compute(path, partial(self._upload_path, path, get_worker_path(path)))
        options = trial.run_context.options
        worker_options = remap_option_paths(options, get_worker_path)
        if options.replay and worker_options.replay:
            await self._upload_path(options.replay / trial.name, worker_options.replay / trial.name)
        result: TrialResult = await self._call_worker(
            "run_trial", pickled_agent, pickled_task, trial.attempt, trial.run_context.seed
        )
        if result.reason:
            result.reason = restore_original_paths(result.reason)
        if result.machine_failed:
            result.reason = f"on {self.name}: {result.reason}"
        try:
            if options.record and worker_options.record:
                await self._download_path(worker_options.record / trial.name, options.record / trial.name)
            await self._download_path(OUTPUT_DIRECTORY / result.folder, trial.directory)
        except MachineError as error:  # Discard the verdict, but keep the token usage and cost.
            result.status = "error"
            result.reward = None
            result.reason = str(error)
            result.checks = []
            result.scores = {}
            result.machine_failed = True
        return result

    async def close(self) -> None:
        await self._uploads.cancel_pending()
        if self.sandbox_name and not self.is_lost:
            with suppress(TrialError, TimeoutError):
                await asyncio.wait_for(self._call_worker("close"), CLOSE_TIMEOUT_SEC)
        self._kill_worker()
        await asyncio.wait([self._request_server])

    async def _call_worker(self, method_name: str, *arguments: object) -> Any:
        """Call a method of the `Worker` actor, and translate Ray's errors."""
        try:
            return await getattr(self._worker, method_name).remote(*arguments)
        except RayTaskError as error:
            if isinstance(error.cause, OSError):
                raise MachineError(f"on {self.name}: {restore_original_paths(str(error.cause))}") from None
            raise TrialError(str(error.cause)) from None
        except RayError as error:
            self._kill_worker()
            last_line = str(error).strip().rpartition("\n")[2]
            cause = shorten(last_line, 100, placeholder="...")
            raise SandboxError(f"the worker on {self.name} was lost ({cause})") from None

    async def _upload_path(self, local_path: Path, worker_path: Path) -> None:
        chunks = iter_tar_chunks(local_path)
        is_first = True
        while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
            await self._call_worker("upload_chunk", worker_path, chunk, is_first)
            is_first = False

    async def _download_path(self, worker_path: Path, local_path: Path) -> None:
        receiver = TarReceiver(local_path, "data")
        is_complete = False
        while not is_complete:
            chunk = await self._call_worker("download_chunk", worker_path)
            is_complete = await asyncio.to_thread(receiver.add_chunk, chunk)

    def _kill_worker(self) -> None:
        if not self.is_lost:
            self.is_lost = True
            self._request_server.cancel()
            ray.kill(self._worker)  # An unreachable worker may still be running.

    async def _serve_requests(self) -> None:
        """Handle the worker's requests until it is lost or closed."""
        with suppress(ExceptionGroup, asyncio.CancelledError):
            async with asyncio.TaskGroup() as handlers:
                while True:
                    for request in await self._call_worker("poll_requests"):
                        handlers.create_task(self._handle_request(*request))
        self._kill_worker()
        # The cost of the model calls in flight is unknown, so each is charged at its reservation.
        for reserved_usd in self._reservations_usd:
            with suppress(TrialError):
                self._budget.commit_cost(reserved_usd, reserved_usd)

    async def _handle_request(self, request_id: int, operation: str, arguments: tuple[Any, ...]) -> None:
        try:
            await getattr(self, f"on_{operation}")(*arguments)
        except ProctorError as error:
            await self._call_worker("complete_request", request_id, error)
        else:
            await self._call_worker("complete_request", request_id, None)

    async def on_log(self, message: str) -> None:
        self._log(f"{self.name}: {restore_original_paths(message)}")

    async def on_reserve_cost(self, max_cost_usd: float) -> None:
        await self._budget.reserve_cost(max_cost_usd)
        self._reservations_usd.append(max_cost_usd)

    async def on_commit_cost(self, reserved_usd: float, cost_usd: float) -> None:
        if reserved_usd:
            self._reservations_usd.remove(reserved_usd)
        self._budget.commit_cost(reserved_usd, cost_usd)

    async def on_flush(self) -> None:
        """Do nothing. The response tells the worker that its earlier requests have been received."""
