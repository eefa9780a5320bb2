"""Runs a command for the supervisor, and forwards its output to the host."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` without its enums, which take 1 ms to build
import os
import time

from . import wire
from .starvation import StarvationMeter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .loop import EventLoop
    from .users import UserAccount

REPLAY_CALLS_ARGV = ["proctor:replay-calls"]
"""The argv that replays an oracle's tool calls in the forked child, to avoid starting an interpreter."""
MAX_PIPE_CAPACITY_BYTES = 1024**2


def signal_all_processes(signal_number: int) -> None:
    """Send a signal to every process in the sandbox except the supervisor."""
    if os.getpid() == 1:
        _send_signal(-1, signal_number)
        return
    signalled_pids: set[int] = set()  # The PID namespace belongs to another sandbox.
    while pids := list_own_pids() - signalled_pids:
        for pid in pids:
            _send_signal(pid, signal_number)
        signalled_pids |= pids


def list_own_pids() -> set[int]:
    """Return the other processes in this sandbox's cgroup. Two sandboxes may share a PID namespace."""
    own_cgroup = _read_cgroup(os.getpid())
    return {pid for pid in get_session_ids() if _read_cgroup(pid) == own_cgroup}


def _read_cgroup(pid: int) -> bytes | None:
    try:
        with open(f"/proc/{pid}/cgroup", "rb") as file:
            return file.read()
    except OSError:
        return None


def _send_signal(pid: int, signal_number: int) -> None:
    try:  # noqa: SIM105  # contextlib is slow to import
        os.kill(pid, signal_number)
    except ProcessLookupError:
        pass


def get_session_ids() -> dict[int, int]:
    """Map the pid of every other process to its session id."""
    session_ids = {}
    for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - {os.getpid()}:
        try:
            session_ids[pid] = os.getsid(pid)
        except OSError:
            continue
    return session_ids


class ChildProcess:
    """Starts `argv` as `user`, and sends its output and exit status to the host on `stream_id`."""

    def __init__(
        self,
        loop: EventLoop,
        stream_id: int,
        user: UserAccount,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        stdin: str,
        timeout: float,
        max_output_bytes: int,
        cpu_share: float,
    ) -> None:
        self._deadline = time.monotonic() + timeout
        self._starvation = StarvationMeter(cpu_share)
        self.timed_out = False
        self._loop = loop
        self._stream_id = stream_id
        self._max_output_bytes = max_output_bytes
        self._remaining_output_bytes = max_output_bytes
        self._has_exited = False
        self._exceeded_limit: str | None = None
        stdout_reader, stdout_writer = os.pipe()
        stderr_reader, stderr_writer = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            os.dup2(stdout_writer, 1)
            os.dup2(stderr_writer, 2)
            try:
                _exec_command(user, argv, env, cwd, stdin)
            except (OSError, ValueError) as error:
                os.write(2, f"cannot run {argv[0]}: {error}\n".encode(errors="replace"))
            finally:
                os._exit(127)
        os.close(stdout_writer)
        os.close(stderr_writer)
        self._frame_kinds_by_pipe = {stdout_reader: wire.DATA, stderr_reader: wire.STDERR}
        for pipe in self._frame_kinds_by_pipe:
            os.set_blocking(pipe, False)
            loop.readers[pipe] = lambda pipe=pipe: self._forward_output(pipe)  # type: ignore[misc]

    def _forward_output(self, pipe: int) -> None:
        """Drain `pipe`. Output that a background process writes after the command's exit is discarded."""
        try:
            data = os.read(pipe, MAX_PIPE_CAPACITY_BYTES)
        except BlockingIOError:
            return
        if not data:
            del self._loop.readers[pipe]
            del self._frame_kinds_by_pipe[pipe]
            os.close(pipe)
        elif not self._has_exited and self._remaining_output_bytes >= 0:
            kind = self._frame_kinds_by_pipe[pipe]
            self._loop.send_frame(kind, self._stream_id, data[: self._remaining_output_bytes])
            self._remaining_output_bytes -= len(data)
            if self._remaining_output_bytes < 0:
                self._exceeded_limit = f"{self._max_output_bytes // 1024**2} MB of output"
                self.kill_process_group()

    def enforce_timeout(self) -> None:
        """Kill the command if its timeout has passed, not counting the time spent starved of CPU."""
        is_overdue = time.monotonic() > self._deadline + self._starvation.starved_sec
        if self.timed_out or not self._starvation.update(force=is_overdue):
            return
        if time.monotonic() > self._deadline + self._starvation.starved_sec:
            self.timed_out = True
            self.kill_process_group()
        elif time.monotonic() > self._deadline:
            self._loop.send_frame(wire.ENTRY, self._stream_id, {"starved_sec": self._starvation.starved_sec})

    def kill_process_group(self) -> None:
        _send_signal(-self.pid, _signal.SIGKILL)
        _send_signal(self.pid, _signal.SIGKILL)  # It may not have called setsid() yet.

    def report_exit(self, wait_status: int, exceeded_limit: str | None) -> None:
        """Send the remaining output, then the reply. `exceeded_limit` is the sandbox's, if any."""
        for pipe in list(self._frame_kinds_by_pipe):
            self._forward_output(pipe)
        self._has_exited = True
        reply = {
            "code": os.waitstatus_to_exitcode(wait_status),
            "timed_out": self.timed_out,
            "exceeded_limit": self._exceeded_limit or exceeded_limit,
        }
        self._loop.send_frame(wire.REPLY, self._stream_id, reply)


def _exec_command(user: UserAccount, argv: list[str], env: dict[str, str], cwd: str, stdin: str) -> None:
    """Replace the forked child with `argv`, in a new session. `stdin` is the path of its input."""
    os.dup2(os.open(stdin, os.O_RDONLY), 0)
    os.setsid()
    for signal_number in _signal.SIGPIPE, _signal.SIGXFSZ:  # Python ignores these, and exec preserves that.
        _signal.signal(signal_number, _signal.SIG_DFL)
    if os.getuid() == 0:
        for descriptor in 1, 2:  # So that `user` can open /dev/stdout and /dev/stderr.
            os.fchown(descriptor, user.uid, user.gid)
        with open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")  # The OOM killer then selects this process before the supervisor.
        os.nice(19)  # Relative to this container only, so that a fork bomb cannot starve the supervisor.
    user.drop_privileges()
    os.chdir(cwd)
    if argv == REPLAY_CALLS_ARGV:
        os.closerange(3, 1024)  # The supervisor uses select(), so all its descriptors are below 1024.
        os.environ.update(env)
        from .tool import replay_oracle_calls

        replay_oracle_calls()
        os._exit(0)
    os.execvpe(argv[0], argv, {"HOME": user.home, "USER": user.name, **env})
