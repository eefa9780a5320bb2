"""Reports changed paths, and stops a process group within the system call that makes each change."""

import contextlib
import fcntl
import os
import signal
import struct

from .process import list_own_pids
from .users import libc

IN_MODIFY = 0x2
IN_ATTRIB = 0x4
IN_CLOSE_WRITE = 0x8
IN_OPEN = 0x20
IN_MOVE = 0xC0
IN_CREATE = 0x100
IN_DELETE = 0x200
IN_MOVE_SELF = 0x800
IN_ONLYDIR = 0x1000000
IN_ONESHOT = 0x80000000
EVENT_HEADER = struct.Struct("iIII")
"""The watch descriptor, mask, cookie and length of the name that follows."""
MAX_PAUSE_COUNT = 5000
"""After this many, the process group is no longer stopped, so that a busy service cannot starve it."""


class PausingInotify:
    """An inotify instance. If the machine has none left, `descriptor` is -1 and nothing is reported."""

    def __init__(self) -> None:
        self.descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._paths_by_watch: dict[int, str] = {}
        self.renamed_paths: set[str] = set()
        """The paths that were reported with IN_MOVE_SELF."""
        self.process_group: int | None = None
        self._remaining_pause_count = MAX_PAUSE_COUNT if self.descriptor >= 0 else 0

    def add_watch(self, watched_path: str, mask: int, reported_path: str) -> None:
        """Report the events in `mask` on `watched_path` as `reported_path`. This replaces an earlier mask."""
        watch = libc.inotify_add_watch(self.descriptor, os.fsencode(watched_path), mask)
        if watch >= 0:
            self._paths_by_watch[watch] = reported_path

    def attach_process_group(self, process_group: int) -> None:
        if self._remaining_pause_count:
            self.process_group = process_group
            fcntl.fcntl(self.descriptor, fcntl.F_SETOWN, -process_group)
            fcntl.fcntl(self.descriptor, fcntl.F_SETSIG, signal.SIGSTOP)
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)

    def can_pause_session(self) -> bool:
        """Return True if an event stops every process in the session of the attached process group."""
        for pid in list_own_pids() if self.process_group else ():
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) == self.process_group != os.getpgid(pid):
                    return False
        return self._remaining_pause_count > 0

    def signal_process_group(self, signal_number: int) -> None:
        if self.process_group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process_group, signal_number)

    def read_paths(self) -> list[str]:
        """Return the path of each queued event, which is `/` for an overflow of the queue."""
        try:
            data = os.read(self.descriptor, 1024**2)
        except OSError:
            return []
        if self._remaining_pause_count == 1:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_NONBLOCK)
            self.signal_process_group(signal.SIGCONT)
            self.process_group = None
        self._remaining_pause_count = max(0, self._remaining_pause_count - 1)
        paths = []
        offset = 0
        while offset < len(data):
            watch, mask, _, length = EVENT_HEADER.unpack_from(data, offset)
            offset += EVENT_HEADER.size + length
            name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
            path = self._paths_by_watch.get(watch, "/")
            if mask & IN_MOVE_SELF:
                self.renamed_paths.add(path)
            paths.append(os.path.join(path, name) if name else path)
        return paths
