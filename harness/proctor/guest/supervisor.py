"""The first process of every sandbox. It serves the host's requests, and exits when the host disconnects.

No process in the sandbox can signal PID 1 or, since it is not dumpable, access its memory or descriptors.
The supervisor is PID 1 unless its sandbox shares the agent's PID namespace; see `peer`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import time

from . import files, links, wire
from .changes import ChangeTracker, describe_devices, wait_for_clock_tick
from .file_requests import FileRequests
from .limits import DISK_FILLED_BY_OTHERS, FILE_CLOCK_LAG_SEC, LimitMonitor
from .loop import EventLoop, ForwardedConnection
from .peer_requests import PeerRequests
from .priority import iter_by_priority
from .process import ChildProcess, get_session_ids, list_own_pids, signal_all_processes
from .transfer import DownloadSender, UploadReceiver
from .users import PR_SET_DUMPABLE, UserAccount, libc, set_process_option

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

LIMIT_CHECK_INTERVAL_SEC = 0.1
CONNECT_TIMEOUT_SEC = 5
SIGKILL_EXIT_CODES = (-9, 137)
"""Of a process that received SIGKILL, and of the shell that ran it."""


class Supervisor:
    """Dispatches each request named X to the method `do_X`, with the request's stream id and arguments.

    The method is the supervisor's own, or one of `FileRequests` or `PeerRequests`.
    Its return value is the reply. None means that no reply is sent yet.
    """

    def __init__(self) -> None:
        self._loop = EventLoop()
        self._decoder = wire.FrameDecoder()
        self._start_time = time.time() - FILE_CLOCK_LAG_SEC
        self._children: dict[int, ChildProcess] = {}
        self._limit_monitor: LimitMonitor | None = None
        self._exceeded_limit: str | None = None
        self._users: dict[str, UserAccount] = {}
        self._service_session_ids: set[int] = set()
        self._change_trackers: dict[str, ChangeTracker] = {}
        self._real_paths: dict[str, str] = {}
        self._devices: dict[str, tuple[int, int]] = {}
        self._upload = UploadReceiver(None, lenient=False)
        self._peer_requests = PeerRequests(self._loop)

    def serve_forever(self) -> None:
        self._signal_reader, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(signal_writer, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        self._loop.readers |= {0: self._read_host_frames, self._signal_reader: self._handle_signal}
        next_check_time = time.monotonic() + LIMIT_CHECK_INTERVAL_SEC
        while True:
            needs_checks = self._limit_monitor or self._children
            self._loop.dispatch_events(LIMIT_CHECK_INTERVAL_SEC if needs_checks else None)
            if time.monotonic() >= next_check_time:
                self._enforce_limits()
                next_check_time = time.monotonic() + LIMIT_CHECK_INTERVAL_SEC

    def _read_host_frames(self) -> None:
        data = os.read(0, 4 * wire.CHUNK_BYTES)
        if not data:
            os._exit(0)
        for kind, stream_id, payload in self._decoder.decode_frames(data):
            if stream_id in self._loop.connections:
                self._loop.connections[stream_id].handle_frame(kind, payload)
            elif kind == wire.REQUEST:
                self._handle_request(stream_id, wire.decode_json(payload))
            elif stream_id == wire.UPLOAD_STREAM_ID:
                self._upload.handle_frame(kind, payload)

    def _handle_request(self, stream_id: int, request: dict[str, Any]) -> None:
        try:
            handler = self._get_handler("do_" + request.pop("method"))
            reply = handler(stream_id, **request)
        except (OSError, LookupError) as error:
            reply = _build_error_reply(error)
        if reply is not None:
            self._loop.send_frame(wire.REPLY, stream_id, reply)

    def _get_handler(self, name: str) -> Any:
        owners = self, FileRequests(), self._peer_requests
        return next(getattr(owner, name) for owner in owners if hasattr(owner, name))

    def _handle_signal(self) -> None:
        os.read(self._signal_reader, 4096)
        self._reap_children(os.WNOHANG)

    def _reap_children(self, wait_flags: int) -> None:
        """Reap exited processes, and report the exit of each one that the host started."""
        try:
            while True:
                pid, wait_status = os.waitpid(-1, wait_flags)
                if not pid:
                    return
                if child := self._children.pop(pid, None):
                    self._loop.flush_connections()
                    if self._limit_monitor and not self._exceeded_limit:
                        exit_code = os.waitstatus_to_exitcode(wait_status)
                        was_killed = exit_code in SIGKILL_EXIT_CODES and not child.timed_out
                        self._exceeded_limit = self._limit_monitor.find_exceeded_limit(was_killed)
                    child.report_exit(wait_status, self._exceeded_limit)
        except ChildProcessError:
            pass

    def _enforce_limits(self) -> None:
        """Kill each command that is past its deadline, and all processes when a limit is first exceeded."""
        for child in self._children.values():
            child.enforce_timeout()
        if not self._limit_monitor or self._exceeded_limit:
            return
        self._exceeded_limit = self._limit_monitor.find_exceeded_limit()
        if self._exceeded_limit == DISK_FILLED_BY_OTHERS and not self._children:
            return  # With no command running, no reply would tell the host why a service was killed.
        if self._exceeded_limit:
            self._kill_all_processes()

    def _kill_all_processes(self) -> None:
        signal_all_processes(_signal.SIGKILL)
        self._reap_children(0)

    def _get_user(self, name: str) -> UserAccount:
        """Look up a user once, so that the agent cannot change the result by editing /etc/passwd."""
        if name not in self._users:
            self._users[name] = UserAccount(name)
        return self._users[name]

    def do_prepare_directories(
        self, _: int, owners: dict[str, str], recreate: dict[str, int], resolver_files: dict[str, str]
    ) -> Any:
        """Overwrite `resolver_files`, recreate the directories in `recreate`, and chown those in `owners`."""
        for path, content in resolver_files.items():  # Written in place, because they may be bind mounts.
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w") as file:
                file.write(content.replace("$HOSTNAME", _socket.gethostname()))
            os.chmod(path, 0o644)
        for path, mode in recreate.items():
            files.remove_tree(path)
            os.makedirs(path, mode)
        for path, user_name in owners.items():
            user = self._get_user(user_name)
            directory = user.home if path == "~" else os.path.realpath(path)
            if directory != "/":
                files.chown_tree(directory, user)
        return {}

    def do_begin_upload(self, _: int, owner: str | None, lenient: bool) -> None:
        """Prepare for ENTRY and DATA frames on UPLOAD_STREAM_ID."""
        self._upload = UploadReceiver(self._get_user(owner) if owner else None, lenient)

    def do_finish_upload(self, _: int) -> Any:
        self._upload.handle_frame(wire.CLOSE, b"")
        return _build_error_reply(self._upload.first_error) if self._upload.first_error else {}

    def do_start_monitoring(
        self, _: int, limits: dict[str, Any], tracked_roots: list[str], pinned_paths: list[str]
    ) -> Any:
        """Start enforcing `limits`, and record the sandbox's state before any untrusted code runs."""
        self._real_paths = {path: os.path.realpath(path) for path in tracked_roots + pinned_paths}
        real_paths = list(self._real_paths.values())
        self._change_trackers = {
            root: ChangeTracker(self._real_paths[root], self._start_time, real_paths)
            for root in tracked_roots
        }
        self._devices = describe_devices()
        self._service_session_ids = set(get_session_ids().values())
        self._limit_monitor = LimitMonitor(**limits)
        if not self._limit_monitor.has_cgroup:
            max_processes = self._limit_monitor.max_processes + 8
            resource.setrlimit(resource.RLIMIT_NPROC, (max_processes, max_processes))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        return {"start_time": wait_for_clock_tick() if tracked_roots else time.time()}

    def do_look_up_user(self, _: int, name: str) -> Any:
        return {"home": self._get_user(name).home}

    def do_read_change_time_boundary(self, _: int) -> Any:
        return {"time": wait_for_clock_tick()}

    def do_get_state(self, _: int) -> Any:
        self._reap_children(os.WNOHANG)
        has_intact_devices = self._devices.items() <= describe_devices().items()
        return {"has_processes": bool(list_own_pids()), "has_intact_devices": has_intact_devices}

    def do_run_command(self, stream_id: int, user: str, **command: Any) -> None:
        """Start a command. The reply is sent when it exits."""
        child = ChildProcess(self._loop, stream_id, self._get_user(user), **command)
        self._children[child.pid] = child
        self._peer_requests.attach_process_group(child.pid)

    def do_kill_processes(self, _: int, keep_services: bool) -> Any:
        """Kill every process or, with `keep_services`, those in sessions begun since monitoring started."""
        if keep_services and self._service_session_ids:
            signal_all_processes(_signal.SIGSTOP)
            for pid, session_id in get_session_ids().items():
                if session_id not in self._service_session_ids:
                    os.kill(pid, _signal.SIGKILL)
            signal_all_processes(_signal.SIGCONT)
        else:
            self._kill_all_processes()
        return {}

    def do_suspend_processes(self, _: int) -> Any:
        signal_all_processes(_signal.SIGSTOP)
        return {}

    def do_resume_processes(self, _: int) -> Any:
        signal_all_processes(_signal.SIGCONT)
        return {}

    def do_open_listener(self, stream_id: int, host: str, port: int) -> Any:
        return {"port": self._loop.open_listener(stream_id, host, port)}

    def do_close_connections(self, _: int) -> Any:
        self._loop.flush_connections()
        self._loop.close_sockets()
        monitor = None if self._exceeded_limit else self._limit_monitor
        return {
            "exceeded_limit": self._exceeded_limit,
            "exceeded_soft_limit": monitor and monitor.find_exceeded_soft_limit(),
        }

    def do_list_local_addresses(self, _: int) -> Any:
        from .routes import list_local_addresses

        return {"addresses": list_local_addresses()}

    def do_list_nameservers(self, _: int) -> Any:
        from .routes import list_nameservers

        return {"addresses": list_nameservers()}

    def do_block_destinations(self, _: int, **arguments: Any) -> Any:
        from .routes import block_destinations

        block_destinations(**arguments)
        return {}

    def do_ping(self, _: int) -> Any:
        return {}

    def do_open_connection(self, _: int, channel_id: int, host: str, port: int) -> Any:
        """Connect to `host` and `port`, and forward the connection on the stream `channel_id`."""
        socket = _socket.socket()
        socket.settimeout(CONNECT_TIMEOUT_SEC)
        socket.connect((host, port))
        ForwardedConnection(self._loop, channel_id, socket)
        return {}

    def do_query(self, stream_id: int, name: str, arguments: dict[str, Any]) -> Any:
        """Send the result of the method `query_<name>` as JSON in DATA frames, since it may be large."""
        document = wire.encode_json(self._get_handler(f"query_{name}")(**arguments))
        for offset in range(0, len(document), wire.CHUNK_BYTES):
            self._loop.send_frame(wire.DATA, stream_id, document[offset : offset + wire.CHUNK_BYTES])
        return {}

    def query_changes(self, since: float) -> Any:
        return self._change_trackers["/"].list_changes(since)

    def do_remove_unsafe_links(
        self, _: int, paths: list[str], hidden_paths: list[str], user: str | None
    ) -> Any:
        return {
            "paths": links.remove_unsafe_links(paths, hidden_paths, self._get_user(user) if user else None)
        }

    def do_download_files(
        self,
        stream_id: int,
        roots: list[str],
        changed_only: bool,
        max_entries: int,
        by_priority: bool,
        **options: Any,
    ) -> Any:
        """Send the entries under `roots`. The reply counts the entries beyond `max_entries`."""
        sender = DownloadSender(self._loop, stream_id, **options)
        seen_paths: set[str] = set()
        for root in roots:
            real_root = self._real_paths.get(root, root)

            def iter_entries(root: str = root, real_root: str = real_root) -> Iterable[dict[str, Any]]:
                return self._iter_download_entries(root, real_root, changed_only)

            for entry in iter_by_priority(iter_entries, max_entries) if by_priority else iter_entries():
                real_path = entry["path"]
                entry["path"] = root + real_path[len(real_root) :]
                if entry["path"] in seen_paths:
                    continue
                seen_paths.add(entry["path"])
                if len(seen_paths) <= max_entries:
                    sender.send_entry(entry, real_path)
        return {"omitted_count": max(0, len(seen_paths) - max_entries)}

    def _iter_download_entries(
        self, root: str, real_root: str, changed_only: bool
    ) -> Iterable[dict[str, Any]]:
        parent = os.path.dirname(real_root)
        if os.path.realpath(parent) != parent:
            return ()  # A symlink in the path could expose files that the agent may not read.
        if changed_only:
            tracker = self._change_trackers.get(root) or self._change_trackers["/"]
            return tracker.iter_changed_entries(real_root)
        return files.iter_entries(real_root)


def _build_error_reply(error: Exception) -> dict[str, Any]:
    """Describe a failed request. `errno` is Linux's error number, or None if `error` has none."""
    return {"error": str(error), "errno": getattr(error, "errno", None)}


def main() -> None:
    # Even root cannot change the resource limits of a process whose group ids differ from its own.
    # This call fails only where no process in the sandbox is root.
    libc.setresgid(0, 0, 65533)
    set_process_option(PR_SET_DUMPABLE, 0)
    os.umask(0o022)
    if os.getpid() != 1:
        from .peer import isolate_from_peer

        isolate_from_peer()
    Supervisor().serve_forever()
