"""A cooperative CPU time limit for one tool call.

All trials share the host, and the arguments that determine a call's cost come from the agent.
"""

import time
from contextvars import ContextVar

_active_deadline: "ContextVar[CpuDeadline | None]" = ContextVar("active_deadline", default=None)


class CpuDeadlineExceededError(Exception):
    """The current thread's CPU time has reached the active deadline."""


class CpuDeadline:
    """Gives a `with` block `limit_sec` CPU seconds, which `check_cpu_deadline` enforces."""

    def __init__(self, limit_sec: float) -> None:
        self._limit_sec = limit_sec
        self._earliest_expiry_time = time.monotonic() + limit_sec
        self._start_cpu_time = time.thread_time()

    def __enter__(self) -> None:
        self.raise_if_expired()
        self._token = _active_deadline.set(self)

    def __exit__(self, *_: object) -> None:
        _active_deadline.reset(self._token)

    def measure_used_sec(self) -> float:
        return time.thread_time() - self._start_cpu_time

    def raise_if_expired(self) -> None:
        # A thread's CPU time cannot exceed the wall time, whose clock is 20 times cheaper to read.
        if time.monotonic() >= self._earliest_expiry_time and self.measure_used_sec() >= self._limit_sec:
            raise CpuDeadlineExceededError


def check_cpu_deadline() -> None:
    """Raise CpuDeadlineExceededError if the deadline has passed.

    Call this in every loop whose iteration count an agent can control.
    """
    if deadline := _active_deadline.get():
        deadline.raise_if_expired()
