"""Observes the end of the pytest process from a parent process, in which the agent's code never runs."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec

from .activity import REWARD_PATHS
from .channel import CHANNEL_PATH, ReportChannel

PR_SET_PDEATHSIG = 1
FORWARDED_SIGNALS = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGABRT, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2),
}
ORPHAN_EXIT_TIMEOUT_SEC = 0.5
"""A helper process, such as multiprocessing's resource tracker, exits just after its parent."""


def can_monitor_exit() -> bool:
    """Return True if this process is the `pytest` command, whose exit status is that of its session."""
    program = sys.argv[0]
    is_command = os.path.basename(program).startswith(("pytest", "py.test")) and not program.endswith(".py")
    is_pytest = is_command or program.endswith(("/pytest/__main__.py", "-packages/pytest.py"))
    return is_pytest and threading.active_count() == 1 and find_spec("_ctypes") is not None


def fork_exit_monitor(channel: ReportChannel, *, checks_orphans: bool) -> None:
    """Fork, and return in the child. The parent reports the child's exit, then exits in the same way."""
    import ctypes

    initial_pids = _list_pids()
    initial_reward_state = _stat_reward_files()
    awaited_signals = {*FORWARDED_SIGNALS, signal.SIGCHLD}
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited_signals)
    original_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, no status would be kept.
    child_pid = os.fork()
    if child_pid == 0:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        signal.signal(signal.SIGCHLD, original_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
        return

    wait_status = _wait_for_child(child_pid, awaited_signals)
    signal_number = os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else 0
    exit_code = 128 + signal_number if signal_number else os.WEXITSTATUS(wait_status)
    has_orphans = checks_orphans and not _wait_for_orphans(initial_pids)
    reward_state = _stat_reward_files()
    changed_paths = [
        path for path in REWARD_PATHS if reward_state.get(path) != initial_reward_state.get(path)
    ]
    channel.send_record("exit", status=exit_code, has_orphans=has_orphans, changed_reward_paths=changed_paths)
    if signal_number:
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(signal_number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal_number})
        os.kill(os.getpid(), signal_number)
    os._exit(exit_code)


def _wait_for_child(child_pid: int, awaited_signals: set[signal.Signals]) -> int:
    """Forward signals to `child_pid` until it exits. Return its wait status."""
    while True:
        signal_number = signal.sigwait(awaited_signals)
        if signal_number != signal.SIGCHLD:
            os.kill(child_pid, signal_number)
        exited_pid, wait_status = os.waitpid(child_pid, os.WNOHANG)
        if exited_pid:
            return wait_status


def _wait_for_orphans(initial_pids: set[str]) -> bool:
    """Wait until no orphan runs, other than `initial_pids`. Return False on a timeout."""
    deadline = time.monotonic() + ORPHAN_EXIT_TIMEOUT_SEC
    # The supervisor started the channel's process, and adopts orphans. In a shared namespace it is not PID 1.
    supervisor_pid = _read_parent_pid(CHANNEL_PATH.split("/")[2])
    while supervisor_pid and supervisor_pid in map(_read_parent_pid, _list_pids() - initial_pids):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _read_parent_pid(pid: str) -> int | None:
    """Return the parent of the process `pid`, or None if that process has exited."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, parent_pid = file.read().rpartition(b")")[2].split()[:2]
    except (OSError, ValueError):
        return None
    return None if state == b"Z" else int(parent_pid)


def _list_pids() -> set[str]:
    return set(filter(str.isdigit, os.listdir("/proc")))


def _stat_reward_files() -> dict[str, tuple[int, int, int]]:
    states = {}
    for path in REWARD_PATHS:
        with suppress(OSError):
            status = os.lstat(path)
            states[path] = (status.st_ino, status.st_ctime_ns, status.st_size)
    return states
