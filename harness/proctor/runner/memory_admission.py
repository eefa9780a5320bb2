"""Delays a trial until the sandboxes' machine has memory for it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from proctor.errors import TrialError
from proctor.results.schema import TrialResult
from proctor.sandbox.base import Backend
from proctor.trial.context import Trial

TrialFunction = Callable[[Trial], Awaitable[TrialResult]]


def limit_by_memory(run_trial: TrialFunction, backend: Backend) -> TrialFunction:
    """Wrap `run_trial`, so that the memory limits of concurrent trials fit in the memory of `backend`."""
    pool = MemoryPool()

    async def run_admitted_trial(trial: Trial) -> TrialResult:
        if not trial.backend:
            return await run_trial(trial)
        with suppress(TrialError):  # The trial itself reports an engine that fails.
            pool.capacity_mb = pool.capacity_mb or await backend.get_memory_mb()
        async with pool.reserve_memory(trial.task.expected_memory_mb or trial.task.environment.memory_mb):
            return await run_trial(trial)

    return run_admitted_trial


class MemoryPool:
    """Grants reservations in order of arrival. One that exceeds `capacity_mb` is granted alone."""

    def __init__(self) -> None:
        self.capacity_mb = 0
        """0 while it is unknown, which does not limit reservations."""
        self._reserved_mb = 0
        self._queue_lock = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def reserve_memory(self, memory_mb: int) -> AsyncIterator[None]:
        async with self._queue_lock:
            while self._reserved_mb and 0 < self.capacity_mb < self._reserved_mb + memory_mb:
                self._released.clear()
                await self._released.wait()
            self._reserved_mb += memory_mb
        try:
            yield
        finally:
            self._reserved_mb -= memory_mb
            self._released.set()
