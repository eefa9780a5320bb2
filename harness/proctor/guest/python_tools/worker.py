"""The process that executes Python tools. It reads one JSON request, and writes one reply, per line.

The host owns the state. Each request has a patch to the state for this call, and the reply has the call's own
patch, which this process then forgets. A call that fails therefore changes nothing.
"""

from __future__ import annotations

import importlib
import json
import os
import random
import signal
import socket
import sys
import traceback
import uuid
from pathlib import Path
from typing import Any

from .namespaces import ModuleNamespaces
from .patches import apply_patch
from .tracking import build_mirror_patch, revert_mirrors, update_mirror

MAX_CALL_CPU_SEC = 5
_MAX_TRACEBACK_CHARS = 2000


class CpuLimitExceededError(BaseException):
    """It is not an Exception, so that a tool's `except Exception` does not catch it."""


def _raise_cpu_limit(*_: object) -> None:
    raise CpuLimitExceededError(f"the call used more than {MAX_CALL_CPU_SEC} s of CPU time")


class Worker:
    def __init__(self) -> None:
        self._tool_error_type = importlib.import_module("proctor").ToolError
        self._namespaces = ModuleNamespaces(Path.cwd())
        self._state: Any = None
        self._mirror: Any = None

    def handle_request(self, request: dict[str, Any]) -> str:
        revert_mirrors()
        for session in request["released_sessions"]:
            self._namespaces.release_session(session)
        self._state = apply_patch(self._state, request["patch"])
        self._mirror = update_mirror(self._mirror, self._state, request["patch"])
        try:
            module = self._namespaces.import_module(request["session"], request["module"])
            function = getattr(module, request["function"])
        except BaseException:
            return json.dumps({"load_error": _format_traceback()})
        if request["arguments"] is None:
            return "{}"
        random.seed(request["seed"])
        try:
            signal.setitimer(signal.ITIMER_PROF, MAX_CALL_CPU_SEC)
            try:
                result = function(self._mirror, **request["arguments"])
                reply = {"result": result, "patch": build_mirror_patch(self._state, self._mirror)}
                return json.dumps(reply, allow_nan=False)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except self._tool_error_type as error:
            return json.dumps({"error": _serialize_tool_error(error)}, default=str)
        except BaseException as error:
            is_over_limit = isinstance(error, CpuLimitExceededError)
            return json.dumps({"exception": _format_traceback(), "is_over_limit": is_over_limit})


def _serialize_tool_error(error: Any) -> Any:
    """Return `error` in one of the forms of a reply's `error` key."""
    fields = {name: getattr(error, name) for name in ("type", "message", "status", "retry_after")}
    fields = {name: value for name, value in fields.items() if value}
    return fields if len(fields) > 1 else error.type


def _format_traceback() -> str:
    """Format the current exception, with only the frames that are in the task's files."""
    error_type, error, trace = sys.exc_info()
    frames = [frame for frame in traceback.extract_tb(trace) if frame.filename.startswith(sys.path[0])]
    lines = [*traceback.format_list(frames), *traceback.format_exception_only(error_type, error)]
    return "".join(lines).replace(sys.path[0] + "/", "").strip()[-_MAX_TRACEBACK_CHARS:]


def _seed_generators_from_random() -> None:
    """Make `uuid.uuid4()` and `random.Random()` draw from the global generator, which each call seeds."""
    seed_generator = random.Random.seed

    def seed_from_random(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed_generator(self, random.getrandbits(128) if a is None else a, version)

    random.Random.seed = seed_from_random  # type: ignore[method-assign]
    uuid.uuid4 = lambda: uuid.UUID(int=random.getrandbits(128), version=4)


def main() -> None:
    """Serve the modules in the working directory, on the loopback port in argv[1] or else on stdio."""
    if len(sys.argv) > 1:
        connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        input_fd = output_fd = connection.fileno()
    else:
        input_fd, output_fd = os.dup(0), os.dup(1)
    null_fd = os.open(os.devnull, os.O_RDWR)
    for standard_fd in 0, 1, 2:
        os.dup2(null_fd, standard_fd)
    sys.path[:1] = [os.getcwd(), os.path.join(os.path.dirname(os.path.dirname(__file__)), "client")]
    # The C implementation of heapq modifies a list without calling its methods, so it would not be tracked.
    sys.modules.pop("heapq", None)
    sys.modules["_heapq"] = None  # type: ignore[assignment]
    _seed_generators_from_random()
    signal.signal(signal.SIGPROF, _raise_cpu_limit)
    worker = Worker()
    with open(input_fd, "rb") as requests, open(output_fd, "wb", closefd=False) as replies:
        for line in requests:
            replies.write(worker.handle_request(json.loads(line)).encode() + b"\n")
            replies.flush()
