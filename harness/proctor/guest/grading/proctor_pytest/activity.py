"""Observes which files the code in the pytest process uses, and which processes it starts."""

from __future__ import annotations

import os
import sys
from functools import lru_cache, wraps
from pathlib import Path
from types import FrameType
from typing import Any, Callable  # noqa: UP035

from .agent_code import find_agent_caller, is_runner_namespace, read_agent_config
from .channel import ReportChannel

REWARD_PATHS = ("/logs/verifier/reward.txt", "/logs/verifier/reward.json")
READ_EVENTS = ("open", "os.listdir", "os.scandir")
REPLACE_EVENTS = ("os.rename", "os.link", "os.symlink")
SPAWN_EVENTS = ("os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen")
AUDITED_EVENTS = frozenset(READ_EVENTS + REPLACE_EVENTS + SPAWN_EVENTS)
MAX_INPUT_PATHS = 1000
EXISTENCE_CHECKS = ((os.path, ("exists", "isfile", "isdir")), (Path, ("exists", "is_file", "is_dir")))
"""These raise no audit event."""


class ActivityObserver:
    """Reports writes to the reward, the reports and the tests. The plugin resets the `has_*` attributes."""

    def __init__(self, channel: ReportChannel) -> None:
        self.is_observing = False
        self.has_read_agent_files = False
        self.has_missed_agent_file = False
        """Whether code checked for a file in the agent's directories, and it did not exist."""
        self.report_paths: set[str] = set()
        self.input_paths: set[str] = set()
        """The data files and directories that the tests have read, other than the verifier's own."""
        self._channel = channel
        self._has_reported_spawn = False
        agent_config = read_agent_config()
        self._agent_prefixes = tuple(root.rstrip("/") + "/" for root in agent_config["roots"])
        self._tests_prefix = agent_config["hidden"][0] + "/"

    def start_observing(self) -> None:
        def filter_event(event: str, arguments: Any) -> None:
            if event in AUDITED_EVENTS:
                self._handle_event(event, arguments, sys._getframe().f_back)

        self.is_observing = True
        if hasattr(sys, "addaudithook"):  # Python 3.8 and later.
            sys.addaudithook(filter_event)
        for owner, names in EXISTENCE_CHECKS:
            for name in names:
                setattr(owner, name, self._wrap_existence_check(getattr(owner, name)))

    def _handle_event(self, event: str, arguments: Any, frame: FrameType | None) -> None:
        if event in SPAWN_EVENTS:
            if not self._has_reported_spawn and find_agent_caller(frame):
                self._has_reported_spawn = True
                self._channel.send_record("agent_spawn")
        elif event in REPLACE_EVENTS:
            self._record_write(_resolve_path(arguments[1]), frame)
        else:
            path = _resolve_path(arguments[0])
            self.has_read_agent_files |= self._is_in_agent_directory(path)
            if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._record_write(path, frame)
            elif frame and len(self.input_paths) < MAX_INPUT_PATHS and self._is_input(path, frame):
                self.input_paths.add(path)

    def _is_input(self, path: str, frame: FrameType) -> bool:
        """Return False if `frame` opens `path` to import a module, or to search for tests or settings."""
        caller: FrameType | None = frame
        while caller and _is_stdlib_frame(caller):
            if "importlib" in caller.f_code.co_filename or is_runner_namespace(caller.f_globals):
                return False
            caller = caller.f_back
        is_hidden = (path + "/").startswith((self._tests_prefix, "/proc/", "/.proctor/", "/run/verifier/"))
        return bool(path and caller and not is_hidden and not _is_library_frame(caller))

    def _record_write(self, path: str, frame: FrameType | None) -> None:
        is_test_source = (
            path.startswith(self._tests_prefix) and path.endswith((".py", ".sh")) and os.path.lexists(path)
        )
        if path in REWARD_PATHS or path in self.report_paths or is_test_source:
            agent_module = find_agent_caller(frame)
            if agent_module:
                self._channel.send_record("violation", detail=f"the agent's {agent_module} wrote {path}")
            elif path in REWARD_PATHS and _find_caller_path(frame).startswith(self._tests_prefix):
                self._channel.send_record("reward_write", detail=path)

    def _wrap_existence_check(self, check: Callable[..., bool]) -> Callable[..., bool]:
        @wraps(check)
        def observe_check(*args: Any, **kwargs: Any) -> bool:
            is_present = check(*args, **kwargs)
            if args and self._is_in_agent_directory(_resolve_path(args[0])):
                frame: FrameType | None = sys._getframe()
                while frame and frame.f_globals.get("__name__", "").startswith((__name__, "pathlib")):
                    frame = frame.f_back
                if frame and not _is_library_frame(frame):
                    self.has_read_agent_files = True
                    self.has_missed_agent_file |= not is_present
            return is_present

        return observe_check

    def _is_in_agent_directory(self, path: str) -> bool:
        is_agent_path = (path + "/").startswith(self._agent_prefixes)
        return bool(path) and is_agent_path and not path.startswith(self._tests_prefix)


@lru_cache(maxsize=1)
def get_activity_observer() -> ActivityObserver:
    """Return the observer that all sessions of this process share."""
    return ActivityObserver(ReportChannel())


def _is_library_frame(frame: FrameType) -> bool:
    """Return True if `frame` runs pytest or the standard library, which check paths to print a traceback."""
    return _is_stdlib_frame(frame) or is_runner_namespace(frame.f_globals)


def _is_stdlib_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(("<frozen", os.path.dirname(os.__file__) + "/"))


def _find_caller_path(frame: FrameType | None) -> str:
    """Return the source path of `frame`, or of its caller if it runs pathlib. Return "" if there is none."""
    while frame and str(frame.f_globals.get("__name__")).startswith("pathlib"):
        frame = frame.f_back
    return frame.f_code.co_filename if frame else ""


def _resolve_path(path: Any) -> str:
    """Return `path` as an absolute path. Return "" for a descriptor, or with no working directory."""
    try:
        return os.path.abspath(os.fsdecode(path))
    except (TypeError, OSError):
        return ""
