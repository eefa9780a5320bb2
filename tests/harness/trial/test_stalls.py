"""Trials share one stall clock, and each is charged only the stalls within its own duration."""

import asyncio
from types import SimpleNamespace

import pytest

from proctor.errors import SandboxError
from proctor.trial import stalls


@pytest.mark.parametrize(("cpu_sec", "is_stall"), [(0, True), (30, False)])
def test_gap_counts_only_for_open_monitors_and_only_without_cpu_use(monkeypatch, cpu_sec, is_stall):
    clock = SimpleNamespace(monotonic=lambda: 0, process_time=lambda: 0)
    monkeypatch.setattr(stalls, "time", clock)

    async def run_monitors():
        earlier, spanning = stalls.StallMonitor(), stalls.StallMonitor()
        earlier.close()
        clock.monotonic, clock.process_time = lambda: 30, lambda: cpu_sec
        later = stalls.StallMonitor()
        spanning.close()
        later.close()
        return earlier, spanning, later

    earlier, spanning, later = asyncio.run(run_monitors())
    earlier.raise_if_stalled(10)
    later.raise_if_stalled(10)
    if is_stall:
        with pytest.raises(SandboxError, match="suspended for 30 s"):
            spanning.raise_if_stalled(10)
    else:
        spanning.raise_if_stalled(10)
