"""An asynchronous client for the Docker engine. It starts supervisor containers, and removes them."""

import asyncio
import contextlib
import socket
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

from docker.errors import APIError, DockerException, NotFound

from proctor.errors import AgentViolationError, SandboxError, TrialError, UsageError
from proctor.guest.assemble import build_module_command
from proctor.sandbox.base import MAX_CONCURRENT_STARTS, Image, Sandbox
from proctor.sandbox.cache import AsyncCache
from proctor.sandbox.connection import SupervisorConnection, SupervisorDisconnectedError
from proctor.sandbox.docker.health import (
    CONNECT_TIMEOUT_SEC,
    MAX_API_CONNECTIONS,
    EngineHealthMonitor,
    connect_to_engine,
    describe_connection_error,
)
from proctor.sandbox.docker.orphans import RUN_LABEL, create_run_label, remove_orphans
from proctor.sandbox.docker.watchdog import remove_orphans_in_background

P = ParamSpec("P")
T = TypeVar("T")

EXTERNAL_EXIT_CODES = (0, 137, 255)
"""The supervisor's exit codes after EOF on its input, after SIGKILL, and after an engine crash."""
POLL_INTERVAL_SEC = 1
GRACEFUL_EXIT_TIMEOUT_SEC = 2
REMOVAL_TIMEOUT_SEC = 2
SHIM_GROUP_ANNOTATION = "io.containerd.runc.v2.group"
"""Names a container whose containerd shim also runs this one, as in a Kubernetes pod. That saves starting
a shim, which is a process on the host. An engine that does not know the annotation ignores it."""


class DockerEngine:
    """Wraps the blocking Docker SDK. Every container that it creates has this run's `labels`."""

    def __init__(self, log: Callable[[str], None] = print) -> None:
        try:
            # The first request has a short timeout, since `api` would wait for a hung engine as for a build.
            with connect_to_engine(CONNECT_TIMEOUT_SEC) as probe:
                self.api = connect_to_engine(version=probe.api_version)
        except DockerException as error:
            raise UsageError(describe_connection_error(error)) from None
        self.labels = {RUN_LABEL: create_run_label()}
        self._executor = ThreadPoolExecutor(MAX_API_CONNECTIONS, "docker")
        self._start_semaphore = asyncio.Semaphore(MAX_CONCURRENT_STARTS)
        self._removal_tasks: set[asyncio.Task[None]] = set()
        self._has_unfinished_removal = False
        self._health = EngineHealthMonitor(self.api)
        self.has_labelled_networks = False
        """Whether `close` must remove networks, even if no container remains."""
        self._cache = AsyncCache()
        self._log = log
        self._reported_warnings: set[str] = set()
        self._pending_warnings: deque[str] = deque()

    async def get_info(self) -> dict[str, Any]:
        """Return the engine's response to `docker info`."""
        return await self._cache.get_or_compute("info", lambda: self.call_api(self.api.info))

    async def is_podman(self) -> bool:
        return "BuildahVersion" in await self.get_info()

    async def raise_if_interrupted(self) -> None:
        """If the engine is unreachable, wait for it to recover, and raise SandboxError."""
        if await self._health.wait_for_engine():
            raise SandboxError("the Docker engine stopped during the trial; check that it is running")

    async def call_api(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a blocking SDK `function` in a thread. Raise TrialError for a 4xx, otherwise SandboxError."""
        loop = asyncio.get_running_loop()
        future = loop.run_in_executor(self._executor, partial(function, *args, **kwargs))
        try:
            while True:
                completed, _ = await asyncio.wait([future], timeout=POLL_INTERVAL_SEC)
                if completed:
                    return future.result()
                if await self._health.is_unreachable():
                    raise SandboxError(
                        "the Docker engine does not respond to pings; check that it is running"
                    )
        except APIError as error:
            error_type = TrialError if error.is_client_error() else SandboxError
            raise error_type(f"Docker: {error.explanation}") from None
        except (DockerException, OSError) as error:
            await self._health.wait_for_engine()
            raise SandboxError(
                f"a request to the Docker engine failed; check that it is running ({error})"
            ) from None
        finally:
            future.cancel()

    async def find_object(self, inspect: Callable[[str], T], name: str) -> T | None:
        """Return the SDK's `inspect(name)`, or None if the engine has no such object."""

        def inspect_if_present() -> T | None:
            with contextlib.suppress(NotFound):
                return inspect(name)
            return None

        return await self.call_api(inspect_if_present)

    def create_container(self, image: Image, command: list[str], host_config: dict[str, Any]) -> str:
        """Create a container and return its id. Without a NetworkMode in `host_config`, it has only `lo`."""
        mode, _, network_owner_id = host_config.get("NetworkMode", "").partition(":")
        if mode == "container":
            host_config = host_config | {"Annotations": {SHIM_GROUP_ANNOTATION: network_owner_id}}
        config = {
            "Image": image.id,
            "Entrypoint": command,
            "Cmd": [],
            "User": "0:0",
            "WorkingDir": "/",
            "Env": ["LD_PRELOAD=", "LD_AUDIT="],
            "Healthcheck": {"Test": ["NONE"]},
            "StopSignal": "SIGKILL",  # PID 1 ignores other signals, which would delay an engine restart.
            "Labels": self.labels,
            **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
            # With only NetworkMode=none, the engine still sets up a network, which doubles the start time.
            "NetworkDisabled": "NetworkMode" not in host_config,
            # The engine's default may be `--init`, but only PID 1 is safe from a root agent's signals.
            "HostConfig": {
                "NetworkMode": "none",
                "LogConfig": {"Type": "none"},
                "Init": False,
                **host_config,
            },
        }
        response = self.api.create_container_from_config(config, platform=image.platform)  # type: ignore[no-untyped-call]
        self._pending_warnings.extend(response.get("Warnings") or ())
        return str(response["Id"])

    def _report_warnings(self) -> None:
        """Log each new warning of the engine, such as that it has discarded a resource limit."""
        while self._pending_warnings:
            if (warning := self._pending_warnings.popleft()) not in self._reported_warnings:
                self._reported_warnings.add(warning)
                self._log(f"The Docker engine warns: {warning}")

    def _start_supervisor(self, image: Image, host_config: dict[str, Any]) -> tuple[str, socket.socket]:
        """Start a supervisor container. Return its id, and a socket attached to its standard streams."""
        container_id = self.create_container(image, build_module_command("supervisor"), host_config)
        attach_options = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
        stream = _to_plain_socket(self.api.attach_socket(container_id, attach_options))
        try:
            self.api.start(container_id)
        except BaseException:
            stream.close()
            raise
        return container_id, stream

    @contextlib.asynccontextmanager
    async def start_sandbox(self, image: Image, host_config: dict[str, Any]) -> AsyncIterator[Sandbox]:
        """Yield a sandbox in a new container, which is removed in the background when the block exits."""
        async with self._start_semaphore:
            container_id, stream = await self.call_api(self._start_supervisor, image, host_config)
        self._report_warnings()
        connection = SupervisorConnection(multiplexed=True)
        await asyncio.get_running_loop().create_connection(lambda: connection, sock=stream)
        sandbox = Sandbox(connection, image, has_cgroup=True, id=container_id)
        sandbox.network_mode = host_config.get("NetworkMode", f"container:{container_id}")
        try:
            async with self._detect_stalls(sandbox):
                yield sandbox
        except SupervisorDisconnectedError as error:
            raise await self._classify_disconnection(sandbox, error) from None
        finally:
            removal_task = asyncio.create_task(self._remove_container(sandbox))
            self._removal_tasks.add(removal_task)
            removal_task.add_done_callback(self._removal_tasks.discard)

    async def commit_container(self, container_id: str, repository: str, tag: str) -> str:
        """Save the container as the image `repository:tag`, and return the image's id."""
        # Containers inherit an image's labels, and must not be mistaken for this run's.
        config: Any = {"Labels": {RUN_LABEL: ""}}
        return str((await self.call_api(self.api.commit, container_id, repository, tag, conf=config))["Id"])

    @contextlib.asynccontextmanager
    async def _detect_stalls(self, sandbox: Sandbox) -> AsyncIterator[None]:
        """Raise SandboxError, instead of blaming the agent, if the engine stalls `sandbox` in the block."""
        monitor_task = asyncio.create_task(self._disconnect_if_stalled(sandbox))

        def has_stalled() -> bool:
            return monitor_task.done() and monitor_task.result()

        try:
            yield
            # A stall matters even if the block succeeded, as the verifier may have needed this sandbox.
            if not (sandbox.is_untrusted and has_stalled()):
                return
        except (SupervisorDisconnectedError, AgentViolationError):
            if not has_stalled():
                raise
        finally:
            monitor_task.cancel()
        await self._health.wait_for_engine()
        raise SandboxError(
            "the Docker engine hung, or paused the sandbox, during the trial; check that it is running"
        )

    async def _disconnect_if_stalled(self, sandbox: Sandbox) -> bool:
        """Ping the supervisor until it disconnects. Abort, and return True, if the engine has stalled it.

        A stall would otherwise consume the agent's timeout. A missed ping alone could be the agent's fault.
        """
        with contextlib.suppress(SupervisorDisconnectedError):
            while True:
                await asyncio.sleep(POLL_INTERVAL_SEC)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(sandbox.connection.send_request("ping"), POLL_INTERVAL_SEC)
                    continue
                if sandbox.is_paused:
                    continue
                if not await self._health.ping_engine() or await self._is_paused(sandbox.id):
                    sandbox.connection.transport.abort()
                    return True
        return False

    async def _is_paused(self, container_id: str) -> bool:
        with contextlib.suppress(TrialError):
            return bool((await self.call_api(self.api.inspect_container, container_id))["State"]["Paused"])
        return False

    async def _classify_disconnection(
        self, sandbox: Sandbox, error: SupervisorDisconnectedError
    ) -> SandboxError | AgentViolationError:
        """Return AgentViolationError if the agent made the supervisor exit, and otherwise SandboxError."""
        if await self._health.wait_for_engine():
            return SandboxError("the Docker engine stopped during the trial; check that it is running")
        peer = sandbox.process_peer
        if peer and peer.shares_pid_namespace and await _is_responsive(peer.sandbox):
            return AgentViolationError("a process that the agent left running stopped or killed the verifier")
        if sandbox.is_untrusted:
            state = await self._wait_for_exit_state(sandbox.id)
            # Only the OOM killer or a process outside the container can SIGKILL PID 1.
            if state and (state["OOMKilled"] or state["ExitCode"] not in EXTERNAL_EXIT_CODES):
                return AgentViolationError(
                    "the sandbox supervisor ran out of memory or crashed while the agent's code was running "
                    f"(OOMKilled={str(state['OOMKilled']).lower()}, exit code {state['ExitCode']})"
                )
        return SandboxError(str(error))

    async def _wait_for_exit_state(self, container_id: str) -> dict[str, Any] | None:
        """Wait for the container to exit, and return its `State`, or None if it has been removed."""
        await self.find_object(partial(self.api.wait, timeout=30), container_id)
        inspection = await self.find_object(self.api.inspect_container, container_id)
        return inspection["State"] if inspection else None

    async def _remove_container(self, sandbox: Sandbox) -> None:
        with contextlib.suppress(TimeoutError, OSError):  # A graceful exit is faster than a kill.
            sandbox.connection.send_eof()
            await asyncio.wait_for(sandbox.connection.disconnected.wait(), GRACEFUL_EXIT_TIMEOUT_SEC)
        sandbox.connection.transport.abort()
        with contextlib.suppress(TrialError):
            await self.call_api(self._request_removal, sandbox.id)

    def _request_removal(self, container_id: str) -> None:
        """Wait for at most REMOVAL_TIMEOUT_SEC. The engine then continues without a client."""
        url = f"{self.api.base_url}/v{self.api.api_version}/containers/{container_id}"
        try:
            self.api.delete(url, params={"force": True, "v": True}, timeout=REMOVAL_TIMEOUT_SEC)
        except OSError:
            self._has_unfinished_removal = True

    async def close(self) -> None:
        """Remove this run's containers, even those whose start was interrupted, and those of dead runs."""
        self._health.is_closing = True
        await self._cache.cancel_pending()
        await asyncio.gather(*self._removal_tasks)
        is_reachable = await self._health.ping_engine()
        await asyncio.to_thread(self._executor.shutdown, wait=is_reachable, cancel_futures=True)
        if is_reachable and self._has_unfinished_removal:
            await asyncio.to_thread(remove_orphans_in_background, self.labels[RUN_LABEL])
        elif is_reachable:
            with contextlib.suppress(DockerException, OSError):
                await asyncio.to_thread(
                    remove_orphans,
                    self.api,
                    self.labels[RUN_LABEL],
                    always_scan_networks_and_volumes=self.has_labelled_networks,
                )
        self.api.close()


async def _is_responsive(sandbox: Sandbox) -> bool:
    with contextlib.suppress(SupervisorDisconnectedError):
        await sandbox.connection.send_request("ping")
        return True
    return False


def _to_plain_socket(attachment: Any) -> socket.socket:
    """Convert the SDK's `attachment` to a socket for asyncio. Over TLS or SSH, two threads relay the data."""
    engine_socket = getattr(attachment, "_sock", attachment)
    if type(engine_socket) is socket.socket:
        stream = engine_socket.dup()
        attachment._response.close()
        return stream
    stream, relay_socket = socket.socketpair()
    engine_socket.settimeout(None)

    def relay_data(source: Any, target: Any) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        attachment.close()

    for source, target in (engine_socket, relay_socket), (relay_socket, engine_socket):
        threading.Thread(target=relay_data, args=(source, target), daemon=True).start()
    return stream
