"""What the episodes of a process share: an event loop, and the providers, budget and sandbox backend."""

import asyncio
import concurrent.futures.thread  # noqa: F401 - its exit handler must be registered first, to run last
import logging
import os
import threading
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from proctor.models.pool import ProviderPool
from proctor.options import Options
from proctor.results.schema import generate_run_id
from proctor.runner.planning import validate_option_values
from proctor.sandbox.backends import select_backend
from proctor.sandbox.base import Backend
from proctor.tasks.model import Task
from proctor.tracing import RunTracer
from proctor.trial.context import RunContext
from proctor.trial.verification.oracle_outcome import OracleCache

SHARED_OPTION_NAMES = (
    *("judge_model", "user_model", "judge_base_url", "user_base_url"),
    *("max_cost", "max_monthly_cost", "prices", "record", "replay", "out"),
    *("image", "sandbox", "allow_env", "allow_host", "allow_python"),
)
"""Episodes share their resources if these fields of their `Options` are equal."""

_get_shared_values = attrgetter(*SHARED_OPTION_NAMES)
_logger = logging.getLogger("proctor")


class EpisodeResources:
    """The resources for one set of options. Their coroutines run only on the background loop."""

    def __init__(self, options: Options) -> None:
        validate_option_values(options)
        self.options = options
        self.providers = ProviderPool(options)
        self._tracer = RunTracer()
        self._oracle_cache = OracleCache()
        self._backend: Backend | None = None
        self._lock = threading.Lock()

    def create_run_context(
        self, task: Task, seed: int, latency_scale: float, *, needs_sandbox: bool
    ) -> RunContext:
        """Return the context of an episode of `task`. Raise UsageError if the options cannot run it."""
        options = self.options
        if latency_scale:
            options = replace(options, latency_scale=latency_scale)
            validate_option_values(options)
        with self._lock:
            self.providers.validate_task_models([task])
            backend = self._get_backend(task) if needs_sandbox else None
        return RunContext(options, None, seed, backend, self._tracer, self.providers, self._oracle_cache)

    async def open_ledger(self) -> None:
        self.providers.open_unstored_ledger(generate_run_id())

    async def close(self) -> None:
        async with self.providers:
            if self._backend:
                await self._backend.close()
        self._tracer.close()

    def _get_backend(self, task: Task) -> Backend | None:
        self._backend = self._backend or select_backend(self.options, {Path.cwd(), Path.home()}, _logger.info)
        if self._backend:
            self._backend.hide_directory(task.source_directory)
        return self._backend


class ResourceRegistry:
    """Creates the background loop and each `EpisodeResources` on first use."""

    def __init__(self) -> None:
        self.discard_resources()

    def discard_resources(self) -> None:
        """Start empty, without closing anything. A forked process must not use its parent's resources."""
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._resources_by_key: dict[tuple[Any, ...], EpisodeResources] = {}
        self.trial_tasks: set[asyncio.Task[Any]] = set()
        """The running trials, which have sandboxes to remove."""

    def get_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="proctor-episodes", daemon=True).start()
            return self._loop

    def get_resources(self, options: Options) -> EpisodeResources:
        key = tuple([tuple(value) if type(value) is list else value for value in _get_shared_values(options)])
        with self._lock:
            if key not in self._resources_by_key:
                shared_options: dict[str, Any] = dict(zip(SHARED_OPTION_NAMES, key, strict=True))
                resources = EpisodeResources(Options(**shared_options, latency_scale=0))
                if options.max_monthly_cost is not None:  # A SQLite connection belongs to one thread.
                    asyncio.run_coroutine_threadsafe(resources.open_ledger(), self.get_loop()).result()
                self._resources_by_key[key] = resources
            return self._resources_by_key[key]

    def close_resources(self) -> None:
        """Cancel the running trials, and close every connection and backend."""
        with self._lock:
            resources, self._resources_by_key = list(self._resources_by_key.values()), {}
            loop = self._loop
        if loop:
            asyncio.run_coroutine_threadsafe(self._close_on_loop(resources), loop).result()

    async def _close_on_loop(self, all_resources: list[EpisodeResources]) -> None:
        for task in self.trial_tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*self.trial_tasks, return_exceptions=True)
        for resources in all_resources:
            await resources.close()


registry = ResourceRegistry()
os.register_at_fork(after_in_child=registry.discard_resources)
# Removing a sandbox uses thread pools, which have already stopped when `atexit` handlers run.
threading._register_atexit(registry.close_resources)  # type: ignore[attr-defined]
