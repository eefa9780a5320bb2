"""Executes Python tools in worker processes, each in a sandbox of its own that has no network.

The workers belong to a background event loop, so that both coroutines and blocking code can call them.
"""

import asyncio
import concurrent.futures.thread  # noqa: F401 - its exit handler must be registered first, to run last
import itertools
import json
import logging
import os
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from proctor import guest
from proctor.errors import SandboxError, TrialError, UnsupportedTaskError
from proctor.guest.python_tools.patches import apply_patch, build_patch
from proctor.options import Options
from proctor.sandbox.backends import select_backend
from proctor.sandbox.base import Backend, extend_search_paths
from proctor.sandbox.bundle import read_host_files
from proctor.sandbox.requirements import create_packages_layer
from proctor.tasks.model import AGENT_USER, Environment, PhaseSettings
from proctor_mocks.python_functions import FunctionResult, PythonFunction

CALL_TIMEOUT_SEC = 60
IDLE_TIMEOUT_SEC = 60
MAX_IDLE_WORKERS = 8
MAX_REPLY_BYTES = 32 * 1024 * 1024
_UNLIMITED_TIMEOUT_SEC = 1e9
_WORKER_SCRIPT = "import sys; sys.path[:0] = [{root!r}]; from guest.python_tools.worker import main; main()"
_WORKER_ENV = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}

_logger = logging.getLogger("proctor")

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


_session_ids = itertools.count()


@dataclass
class _CallLog:
    """The calls of one session to one worker. Replaying them restores its module globals after a restart."""

    session_id: int = field(default_factory=_session_ids.__next__)
    requests: list[dict[str, Any]] = field(default_factory=list)
    """Each has the patch from the state of the request before it."""
    state: Any = None
    """The state of the last request."""
    process_number: int = 0
    """The process that has executed `requests`."""


class _Worker:
    """The process for one file of tools. All trials share it, one call at a time."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.streams: Streams | None = None
        self.resources = AsyncExitStack()
        self.state: Any = None
        """The state that the process currently has a copy of."""
        self.last_change: tuple[Any, Any, Any] = (None, None, None)
        """The states before and after the last call, and the patch between them."""
        self.last_call_time = 0.0
        self.process_number = 0
        self.released_sessions: deque[int] = deque()

    async def execute_request(self, request: dict[str, Any], state: Any, log: _CallLog) -> dict[str, Any]:
        """Return the reply to `request`, executed on `state` after the calls in `log`, and log it."""
        if log.process_number != self.process_number:
            log.process_number, logged_state = self.process_number, None
            for logged_request in log.requests:
                logged_state = apply_patch(logged_state, logged_request["patch"])
                patch = build_patch(self.state, logged_state)
                reply = await self._send_request(logged_request | {"patch": patch}, logged_state)
                if self.streams is None:
                    return reply
        old_state, new_state, patch = self.last_change
        if old_state is not self.state or new_state is not state:
            patch = build_patch(self.state, state)
        logged_patch = patch if log.state is self.state else build_patch(log.state, state)
        request = request | {"session": log.session_id}
        reply = await self._send_request(request | {"patch": patch}, state)
        if self.streams and not reply.get("is_over_limit"):
            log.requests.append(request | {"patch": logged_patch})
            log.state = state
        return reply

    async def _send_request(self, request: dict[str, Any], state: Any) -> dict[str, Any]:
        """Return the reply to `request`, whose patch produces `state`. Stop the process if it gives none."""
        assert self.streams
        reader, writer = self.streams
        released_sessions = [self.released_sessions.popleft() for _ in range(len(self.released_sessions))]
        writer.write(json.dumps(request | {"released_sessions": released_sessions}).encode() + b"\n")
        self.state = state
        try:
            async with asyncio.timeout(CALL_TIMEOUT_SEC):
                return dict(json.loads(await reader.readline()))
        except TimeoutError:
            reply = {"exception": f"it did not return within {CALL_TIMEOUT_SEC} s", "is_over_limit": True}
        except (ValueError, OSError, RecursionError):
            reply = {"exception": f"its process exited, or its reply exceeds {MAX_REPLY_BYTES >> 20} MB"}
        await self.stop_process()  # This raises SandboxError if the container engine is at fault.
        return reply

    async def stop_process(self) -> None:
        self.streams = self.state = None
        self.process_number += 1
        await self.resources.aclose()


class PythonToolSession:
    """The calls of one trial, which have their own instances of the task's modules."""

    def __init__(self, pool: "WorkerPool") -> None:
        self._pool = pool
        self._logs: dict[_Worker, _CallLog] = {}

    def open_session(self) -> "PythonToolSession":
        return PythonToolSession(self._pool)

    def submit_call(
        self, function: PythonFunction, state: Any, arguments: dict[str, Any] | None, seed: str
    ) -> Future[FunctionResult]:
        """The future raises TrialError if `function` cannot be loaded."""

        async def execute_call() -> FunctionResult:
            # A cancelled call still reads its reply, which the next call would otherwise receive.
            return await asyncio.shield(self._pool.execute_call(self, function, state, arguments, seed))

        return asyncio.run_coroutine_threadsafe(execute_call(), self._pool.loop)

    def get_log(self, worker: _Worker) -> _CallLog:
        if worker not in self._logs:
            self._logs[worker] = _CallLog()
            weakref.finalize(self, worker.released_sessions.append, self._logs[worker].session_id)
        return self._logs[worker]


class WorkerPool:
    """Starts a worker for each file on first use, and stops it when it is idle or Proctor exits."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._allowed_paths = {os.path.realpath(path) for path in options.allow_python}
        self._backend: Backend | None = None
        self._workers: dict[frozenset[tuple[str, str]], _Worker] = {}
        self.loop = asyncio.new_event_loop()
        self._idle_monitor = self.loop.create_task(self._stop_idle_workers())
        threading.Thread(target=self.loop.run_forever, name="proctor-python-tools", daemon=True).start()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._stop_all_workers(), self.loop).result()

    async def execute_call(
        self,
        session: PythonToolSession,
        function: PythonFunction,
        state: Any,
        arguments: dict[str, Any] | None,
        seed: str,
    ) -> FunctionResult:
        is_on_host = function.host_path in self._allowed_paths
        key = frozenset([*function.sources.items(), ("", str(is_on_host))])
        worker = self._workers.get(key) or self._workers.setdefault(key, _Worker())
        module = PurePosixPath(function.file).stem
        request = {"module": module, "function": function.name, "arguments": arguments, "seed": seed}
        async with worker.lock:
            if worker.streams is None or worker.streams[0].at_eof():
                with suppress(TrialError):
                    await worker.stop_process()
                worker.streams = await worker.resources.enter_async_context(
                    self._start_process(function, is_on_host=is_on_host)
                )
            reply = await worker.execute_request(request, state, session.get_log(worker))
            worker.last_call_time = self.loop.time()
            patch = reply.pop("patch", None)
            new_state = apply_patch(state, patch)
            worker.last_change = state, new_state, patch
        if load_error := reply.get("load_error") or (arguments is None and reply.get("exception")):
            raise TrialError(f"the tool {function} cannot be loaded; fix it.\n{load_error}")
        return FunctionResult(new_state, **reply)

    @asynccontextmanager
    async def _start_process(self, function: PythonFunction, *, is_on_host: bool) -> AsyncIterator[Streams]:
        with tempfile.TemporaryDirectory(prefix="proctor-tools-") as directory_name:
            directory = Path(directory_name).resolve()
            _write_sources(function.sources, directory)
            if is_on_host:
                process = _start_on_host(directory)
            else:
                requirements = directory / f"{PurePosixPath(function.file).stem}.requirements.txt"
                process = _start_in_sandbox(self._get_backend(function), directory, requirements)
            async with process as streams:
                yield streams

    def _get_backend(self, function: PythonFunction) -> Backend:
        self._backend = self._backend or select_backend(
            self._options, {Path.cwd(), Path.home()}, _logger.info
        )
        if not self._backend:
            raise UnsupportedTaskError(
                "the task's Python tools need a sandbox; start Docker or install bubblewrap, and use "
                f"--sandbox auto, or run them on this machine with --allow-python {function.host_path}"
            )
        return self._backend

    async def _stop_idle_workers(self) -> None:
        while True:
            await asyncio.sleep(1)
            workers = [worker for worker in self._workers.values() if worker.streams]
            workers.sort(key=lambda worker: -worker.last_call_time)
            for rank, worker in enumerate(workers):
                is_expired = self.loop.time() - worker.last_call_time > IDLE_TIMEOUT_SEC
                if (is_expired or rank >= MAX_IDLE_WORKERS) and not worker.lock.locked():
                    async with worker.lock:
                        with suppress(TrialError):
                            await worker.stop_process()

    async def _stop_all_workers(self) -> None:
        self._idle_monitor.cancel()
        stops = [worker.stop_process() for worker in self._workers.values()]
        await asyncio.gather(self._idle_monitor, *stops, return_exceptions=True)
        if self._backend:
            await self._backend.close()


def _write_sources(sources: Mapping[str, str], directory: Path) -> None:
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source, encoding="utf-8")


@asynccontextmanager
async def _start_on_host(directory: Path) -> AsyncIterator[Streams]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", _WORKER_SCRIPT.format(root=str(Path(guest.__file__).parents[1]))),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=directory,
        env={**_WORKER_ENV, "PATH": os.environ.get("PATH", "")},
        limit=MAX_REPLY_BYTES,
        start_new_session=True,
    )
    assert process.stdout and process.stdin
    try:
        yield process.stdout, process.stdin
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@asynccontextmanager
async def _start_in_sandbox(backend: Backend, directory: Path, requirements: Path) -> AsyncIterator[Streams]:
    environment = Environment()
    layers = (create_packages_layer("tools", requirements),) if requirements.exists() else ()
    image = await backend.prepare_image(environment, AGENT_USER, layers)
    async with backend.start_sandbox(image, environment, PhaseSettings()) as sandbox:
        await sandbox.upload_files(read_host_files(directory, "/tools"), AGENT_USER)
        await sandbox.start_monitoring(environment)
        reader = asyncio.StreamReader(MAX_REPLY_BYTES)
        connected: asyncio.Future[asyncio.StreamWriter] = asyncio.get_running_loop().create_future()
        protocols = iter(
            [asyncio.StreamReaderProtocol(reader, lambda _, writer: connected.set_result(writer))]
        )
        port = await sandbox.connection.open_listener(lambda: next(protocols, asyncio.Protocol()))
        argv = ["python3", "-c", _WORKER_SCRIPT.format(root="/.proctor"), str(port)]
        env = extend_search_paths(image.env, PATH="/.proctor/bin") | _WORKER_ENV
        process = asyncio.ensure_future(
            sandbox.capture_output(argv, AGENT_USER, _UNLIMITED_TIMEOUT_SEC, env=env, cwd="/tools")
        )
        try:
            futures: list[asyncio.Future[Any]] = [connected, process]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if not connected.done():
                status, output = process.result()
                raise TrialError(
                    f"the process for Python tools did not start (exit code {status.code}): {output[-1000:]}"
                )
            yield reader, connected.result()
            if sandbox.connection.disconnected.is_set():
                raise SandboxError("the sandbox of the Python tools stopped during a call")
        finally:
            process.cancel()
            await asyncio.gather(process, return_exceptions=True)


_pools: dict[tuple[object, ...], WorkerPool] = {}
_pools_lock = threading.Lock()


def get_executor(options: Options) -> PythonToolSession:
    """Return a new session on this process's workers for the sandbox settings in `options`."""
    key = os.getpid(), options.sandbox, options.image, tuple(options.allow_env), tuple(options.allow_python)
    with _pools_lock:
        if key not in _pools:
            _pools[key] = WorkerPool(options)
        return PythonToolSession(_pools[key])


def _close_pools() -> None:
    for (process_id, *_), pool in _pools.items():
        if process_id == os.getpid():  # Those that a forked process inherited have no thread.
            pool.close()


# Removing a sandbox uses thread pools, which have already stopped when `atexit` handlers run.
threading._register_atexit(_close_pools)  # type: ignore[attr-defined]
