"""Measures how long a sandbox was ready to run while other load on the machine had the CPU.

That time does not count towards a command's timeout. Sleeping earns none, and neither does waiting
behind the sandbox's own processes, so a command that hangs or burns CPU still times out.
"""

from __future__ import annotations

import os
import time

SAMPLE_INTERVAL_SEC = 0.25
_TICKS_PER_SEC = os.sysconf("SC_CLK_TCK")


class StarvationMeter:
    """`cpu_share` is the fraction of one CPU that the sandbox may use."""

    def __init__(self, cpu_share: float) -> None:
        self.starved_sec = 0.0
        self._running_sec = 0.0
        self._cpu_share = cpu_share
        self._max_nice = 19 if os.getuid() == 0 else os.nice(0)
        self._start_time = self._sample_time = time.monotonic()
        self._cpu_sec, self._runnable_sec_by_thread = self._read_counters()

    def update(self, *, force: bool) -> bool:
        """Sample the counters and update `starved_sec`. Return False if no sample is due, nor forced."""
        now = time.monotonic()
        if not force and now - self._sample_time < SAMPLE_INTERVAL_SEC:
            return False
        cpu_sec, runnable_sec_by_thread = self._read_counters()
        runnable_sec = max(
            (
                total - self._runnable_sec_by_thread.get(thread, 0)
                for thread, total in runnable_sec_by_thread.items()
            ),
            default=0,
        )
        running_sec = max(0, cpu_sec - self._cpu_sec) / self._cpu_share
        self._running_sec += running_sec
        # Linux reports a wait only when it ends, so the waits of several threads can overlap.
        max_starved_sec = max(0, now - self._start_time - self._running_sec)
        self.starved_sec = min(self.starved_sec + max(0, runnable_sec - running_sec), max_starved_sec)
        self._sample_time, self._cpu_sec, self._runnable_sec_by_thread = now, cpu_sec, runnable_sec_by_thread
        return True

    def _read_counters(self) -> tuple[float, dict[int, float]]:
        """Return the CPU time of all processes, reaped ones included, and each thread's runnable time."""
        cpu_sec = 0.0
        runnable_sec_by_thread = {}
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                cpu_sec += sum(map(int, _read_fields(f"/proc/{pid}/stat")[11:15])) / _TICKS_PER_SEC
                for thread in map(int, os.listdir(f"/proc/{pid}/task")):
                    if thread != os.getpid() and self._has_initial_priority(thread):
                        nanoseconds = _read_fields(f"/proc/{pid}/task/{thread}/schedstat")[:2]
                        runnable_sec_by_thread[thread] = sum(map(int, nanoseconds)) / 1e9
            except OSError:
                continue  # The process has exited.
        return cpu_sec, runnable_sec_by_thread

    def _has_initial_priority(self, thread: int) -> bool:
        """A thread that lowered its own priority has chosen to wait."""
        is_idle = os.sched_getscheduler(thread) & ~os.SCHED_RESET_ON_FORK == os.SCHED_IDLE
        return not is_idle and os.getpriority(os.PRIO_PROCESS, thread) <= self._max_nice


def _read_fields(path: str) -> list[bytes]:
    """Return the fields of a file under /proc, after the command name if it has one."""
    with open(path, "rb") as file:
        return file.read().rpartition(b")")[2].split()
