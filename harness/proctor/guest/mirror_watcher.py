"""Updates a mirror while the tests run, and asks the host which paths it may update."""

import contextlib
import os
import signal

from . import wire
from .loop import EventLoop
from .mirror import Mirror
from .mirror_files import TEMPORARY_PREFIX

MAX_REPORTED_PATHS = 5000
MAX_PATHS_PER_REPLY = 50


class MirrorWatcher:
    """Applies each change to `mirror` while the tests are stopped, so they cannot look for it too early."""

    def __init__(self, loop: EventLoop, mirror: Mirror) -> None:
        self.mirror = mirror
        self._loop = loop
        self._pending_paths: dict[str, None] = {}
        self._decisions: dict[tuple[str, bool], bool] = {}
        """Whether the host accepts a path, when the agent has a symlink there and when it does not."""
        self._reported_paths: dict[str, bool] = {}
        self._remaining_report_count = MAX_REPORTED_PATHS
        self._waiting_stream_id: int | None = None
        if mirror.events.descriptor >= 0:
            loop.readers[mirror.events.descriptor] = self._handle_events

    def add_paths(self, paths: list[str]) -> None:
        """Mirror `paths`, which the host has accepted."""
        self._decisions |= {(path, False): True for path in paths}
        self.mirror.add_paths(paths)

    def apply_decision(self, stream_id: int, accepted_paths: list[str]) -> None:
        """Update `accepted_paths`, which are among the last reported. Report the next ones on `stream_id`."""
        self._decisions |= {key: key[0] in accepted_paths for key in self._reported_paths.items()}
        self._pending_paths = dict.fromkeys(accepted_paths) | self._pending_paths
        self._waiting_stream_id = stream_id
        self._handle_events()

    def _handle_events(self) -> None:
        """Handle the queued events, and let the tests continue unless the host has paths to decide on."""
        events = self.mirror.events
        self._read_events()
        while self._waiting_stream_id is not None:
            self._handle_pending_paths(self._waiting_stream_id)
            if not events.process_group:
                return
            if self._waiting_stream_id is None or self._read_events():
                continue
            events.signal_process_group(signal.SIGCONT)
            if not self._read_events():
                return
            events.signal_process_group(signal.SIGSTOP)  # SIGCONT may have cancelled the kernel's SIGSTOP.

    def _handle_pending_paths(self, stream_id: int) -> None:
        self._reported_paths = {}
        while self._pending_paths and len(self._reported_paths) < MAX_PATHS_PER_REPLY:
            path = next(iter(self._pending_paths))
            del self._pending_paths[path]
            is_symlink = self.mirror.is_agent_symlink(path)
            if self._decisions.get((path, is_symlink)):
                with contextlib.suppress(OSError):
                    self._pending_paths |= dict.fromkeys(self.mirror.update_path(path, is_symlink))
            elif (path, is_symlink) not in self._decisions and self._remaining_report_count:
                self._reported_paths[path] = is_symlink
                self._remaining_report_count -= 1
        if self._reported_paths:
            self._loop.send_frame(wire.REPLY, stream_id, {"paths": self._reported_paths})
            self._waiting_stream_id = None

    def _read_events(self) -> bool:
        """Add the path of each queued event to the pending paths. Return False if there was none."""
        paths = dict.fromkeys(self.mirror.events.read_paths())
        for path in paths:
            if path not in self.mirror.excluded_paths and TEMPORARY_PREFIX not in os.path.basename(path):
                self._pending_paths[self.mirror.contents.get_owner_path(path)] = None
        return bool(paths)
