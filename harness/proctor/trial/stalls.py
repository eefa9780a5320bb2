"""Detects that Proctor's own process did not run during a trial, as after SIGSTOP or a VM migration."""

import asyncio
import time

from proctor.errors import SandboxError

TICK_INTERVAL_SEC = 0.25
MIN_GAP_SEC = 1
"""A shorter delay is normal on a busy machine."""
MIN_TOLERATED_STALL_SEC = 2
MAX_TOLERATED_STALL_SEC = 5
TOLERATED_TIMEOUT_FRACTION = 0.2


class _StallClock:
    """Totals the gaps in `loop` in which the process used no CPU, which no agent can cause.

    All trials on the loop share it, so that a trial that waits for a model costs no timer of its own.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.monitor_count = 0
        self._loop = loop
        self._stalled_sec = 0.0
        self._wall_time, self._cpu_time = time.monotonic(), time.process_time()
        self.timer = loop.call_later(TICK_INTERVAL_SEC, self._record_tick)

    def read_stalled_sec(self) -> float:
        if time.monotonic() - self._wall_time >= MIN_GAP_SEC:  # The tick is overdue.
            self._measure_gap()
        return self._stalled_sec

    def _record_tick(self) -> None:
        self._measure_gap()
        self.timer = self._loop.call_later(TICK_INTERVAL_SEC, self._record_tick)

    def _measure_gap(self) -> None:
        wall_time, cpu_time = time.monotonic(), time.process_time()
        gap_sec = (wall_time - self._wall_time) - (cpu_time - self._cpu_time)
        self._wall_time, self._cpu_time = wall_time, cpu_time
        if gap_sec >= MIN_GAP_SEC:
            self._stalled_sec += gap_sec


_clock_by_loop: dict[asyncio.AbstractEventLoop, _StallClock] = {}


class StallMonitor:
    """Measures the stalls of the running loop from its creation until `close`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        if self._loop not in _clock_by_loop:
            _clock_by_loop[self._loop] = _StallClock(self._loop)
        self._clock = _clock_by_loop[self._loop]
        self._clock.monitor_count += 1
        self._initial_stalled_sec = self._clock.read_stalled_sec()
        self._stalled_sec = 0.0

    def raise_if_stalled(self, timeout_sec: float) -> None:
        """Raise SandboxError if the stalls before `close` could have failed an agent with `timeout_sec`."""
        tolerated_sec = max(MIN_TOLERATED_STALL_SEC, TOLERATED_TIMEOUT_FRACTION * timeout_sec)
        if self._stalled_sec > min(tolerated_sec, MAX_TOLERATED_STALL_SEC):
            raise SandboxError(
                f"Proctor was suspended for {self._stalled_sec:.0f} s during the trial, which may have made "
                "the agent fail; use --resume"
            )

    def close(self) -> None:
        self._stalled_sec = self._clock.read_stalled_sec() - self._initial_stalled_sec
        self._clock.monitor_count -= 1
        if not self._clock.monitor_count:
            _clock_by_loop.pop(self._loop).timer.cancel()
