"""A running sandbox, and the interface that each sandbox backend implements."""

import asyncio
import json
import os
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from proctor.errors import AgentViolationError, SandboxError, TrialError
from proctor.guest import wire
from proctor.guest.limits import DISK_FILLED_BY_OTHERS, DISK_FILLED_BY_SANDBOX, MEMORY_EXHAUSTED_BY_HOST
from proctor.sandbox.bundle import FileBundle, FileItem, TransferLimits, read_host_files
from proctor.sandbox.connection import SupervisorConnection
from proctor.sandbox.service_proxy import ServiceProxy
from proctor.tasks.model import Environment, PhaseSettings, Resources, Task

if TYPE_CHECKING:
    from proctor.sandbox.mocked_hosts import MockedHosts

MAX_OUTPUT_BYTES = 32 * 1024 * 1024
MAX_QUERY_BYTES = 256 * 1024 * 1024
MAX_BATCH_CHARS = 256 * 1024
"""Few enough characters of paths to fit in one frame, however they are escaped."""
MAX_CONCURRENT_STARTS = max(4, 2 * (os.cpu_count() or 1))
"""Starting a sandbox is CPU-bound, so more concurrency would only slow down the running trials."""
REPLY_GRACE_PERIOD_SEC = 60
"""How long after a command's timeout the host waits for the supervisor's reply."""
MAX_STARVATION_FACTOR = 20
"""The multiple of its timeout for which a command may be starved of CPU, before the trial is retried."""
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
RESOLVER_PATHS = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
LOOPBACK_RESOLVER_FILES = {"/etc/hosts": "127.0.0.1 localhost\n::1 localhost\n127.0.1.1 $HOSTNAME\n"}
UPLOADED_ENTRY_FIELDS = (
    *("path", "kind", "mode", "mtime", "owner", "target"),
    *("times_ns", "file_type", "xattrs", "hard_link", "extents"),
)

OutputSink = Callable[[bytes], object]


@dataclass(frozen=True)
class ImageLayer:
    """The files of `source` copied to `path`, and the shell commands in `steps` run there.

    The commands run once, as root and with network access, and the result is cached by content.
    Packages that they install with pip are on the PYTHONPATH and PATH of anything that runs on the layer.
    """

    path: str
    source: Path | None = None
    steps: tuple[str, ...] = ()


@dataclass(frozen=True)
class Image:
    """The file system and the default settings that a sandbox starts from."""

    id: str
    workdir: str
    env: Mapping[str, str]
    user: str = "root"
    entrypoint: Sequence[str] = ()
    mounts: Mapping[str, Path] = field(default_factory=dict)
    """Host directories to mount read-only, by their path in the sandbox."""
    workdir_source: Path | None = None
    """Files to upload to `workdir` at start, for a backend that cannot build them into the image."""
    needs_privileged_ports: bool = False
    """Whether the supervisor listens on a port below 1024. Docker always allows that."""
    platform: str | None = None
    """The platform to select if `id` has several. None selects the engine's."""

    def build_layer_env(self, layer: ImageLayer) -> dict[str, str]:
        """Return `env` with the packages that `layer` installs first on PATH and PYTHONPATH."""
        if not layer.steps:
            return dict(self.env)
        site_directory = f"{layer.path}/site"
        return extend_search_paths(
            self.env, PATH=f"{site_directory}/bin", PYTHONPATH=site_directory, prepend=True
        )


def extend_search_paths(
    env: Mapping[str, str], *, prepend: bool = False, **directories: str
) -> dict[str, str]:
    """Return a copy of `env` with each of `directories` appended, or prepended, to the named variable."""
    extended_env = dict(env)
    for variable, directory in directories.items():
        parts = (directory, env.get(variable)) if prepend else (env.get(variable), directory)
        extended_env[variable] = ":".join(filter(None, parts))
    return extended_env


@dataclass(frozen=True)
class ExitStatus:
    code: int
    """The exit code, or the negated number of the signal that killed the command."""
    timed_out: bool = False
    exceeded_limit: str | None = None
    """A description of the resource limit that the sandbox exceeded, if any."""

    def describe_exit(self, timeout: float) -> str:
        """Return a verb phrase for an error message. `timeout` is the command's, in seconds."""
        if self.timed_out:
            return f"timed out after {timeout:g} s"
        return f"exited with {self.code}" if self.code >= 0 else f"was killed by signal {-self.code}"


@dataclass(frozen=True)
class SandboxState:
    has_processes: bool
    has_intact_devices: bool
    """Whether /dev still has every entry that it had at `start_monitoring`."""


@dataclass(frozen=True)
class ProcessPeer:
    """A `sandbox` with running processes, and what another sandbox shares with it."""

    sandbox: "Sandbox"
    directories: Sequence[str] = ()
    shares_pid_namespace: bool = True
    files: Mapping[str, str] = field(default_factory=dict)
    """Regular files of `sandbox`, and the path at which the other sandbox mounts each."""


class Sandbox:
    """A client for the supervisor of one running sandbox. It is the same for every backend."""

    def __init__(
        self, connection: SupervisorConnection, image: Image, *, has_cgroup: bool, id: str = ""
    ) -> None:
        self.connection = connection
        self.image = image
        self.id = id
        self.has_cgroup = has_cgroup
        """False under bubblewrap, where files are stored in memory."""
        self.resolver_files: Mapping[str, str] = LOOPBACK_RESOLVER_FILES
        """Contents for /etc/hosts and similar files, by path. Sandboxes on one network share them."""
        self._has_written_resolver_files = False
        self.network_mode: str | None = None
        """The Docker NetworkMode with which another container joins this sandbox's network."""
        self.service_proxies: Sequence[ServiceProxy] = ()
        """The proxies that accept this sandbox's connections to sidecars that are MCP servers."""
        self.mocked_hosts: MockedHosts | None = None
        """The hostnames at which the gateway serves the task's REST routes."""
        self._cpu_share = 1.0
        self.is_untrusted = False
        """Whether the agent's code may have run in this sandbox."""
        self.process_peer: ProcessPeer | None = None
        """The sandbox beside whose processes this one runs, and the directories and files actually shared."""
        self.is_paused = False
        """Whether Proctor itself has frozen the sandbox."""

    async def prepare_directories(
        self, owners: Mapping[str, str], recreate: Mapping[str, int] | None = None
    ) -> None:
        """Recreate each directory in `recreate` with its mode, then chown each in `owners` to its user.

        The key `~` in `owners` is the user's home directory. The first call also writes `resolver_files`.
        """
        resolver_files = {} if self._has_written_resolver_files else self.resolver_files
        self._has_written_resolver_files = True
        await self.connection.send_request(
            "prepare_directories", owners=owners, recreate=recreate or {}, resolver_files=resolver_files
        )

    async def write_resolver_files(self, resolver_files: Mapping[str, str]) -> None:
        """Replace `resolver_files`, and write them now."""
        self.resolver_files = resolver_files
        self._has_written_resolver_files = False
        await self.prepare_directories({})

    async def read_resolver_files(self) -> dict[str, str]:
        """Return the current contents of RESOLVER_PATHS, by path."""
        limits = TransferLimits(max_file_bytes=2**20, max_total_bytes=2**22, max_entries=len(RESOLVER_PATHS))
        with closing(await self.download_files(RESOLVER_PATHS, limits)) as bundle:
            return {
                path: (data or b"").decode(errors="replace") for path, data in bundle.read_contents().items()
            }

    async def upload_files(
        self, items: Iterable[FileItem], owner: str | None = None, *, lenient: bool = False
    ) -> None:
        """Create `items`, owned by `owner`. With `lenient`, skip entries that fail, except on disk errors."""
        self.connection.send_notification("begin_upload", owner=owner, lenient=lenient)
        for entry, chunks in items:
            metadata = {name: getattr(entry, name) for name in UPLOADED_ENTRY_FIELDS}
            self.connection.send_frame(wire.ENTRY, wire.UPLOAD_STREAM_ID, json.dumps(metadata).encode())
            for chunk in chunks:
                self.connection.send_frame(wire.DATA, wire.UPLOAD_STREAM_ID, chunk)
                await self.connection.writable.wait()
        await self.connection.send_request("finish_upload")

    async def download_files(
        self, roots: Sequence[str], limits: TransferLimits, *, changed_only: bool = False, exact: bool = False
    ) -> FileBundle:
        """Fetch the entries under `roots` without following symlinks. The caller closes the bundle.

        With `changed_only`, fetch only what has changed since `start_monitoring`. With `exact`, also fetch
        what an exact copy needs; the data of a sparse file then omits its holes.
        """
        bundle = FileBundle(roots, limits)
        try:
            reply = await self.connection.send_request(
                "download_files",
                bundle.handle_frame,
                roots=roots,
                changed_only=changed_only,
                exact=exact,
                **vars(limits),
            )
        except BaseException:
            bundle.close()
            raise
        bundle.omitted_count = int(reply["omitted_count"])
        return bundle

    async def start_monitoring(
        self,
        resources: Resources,
        tracked_roots: Sequence[str] = (),
        pinned_paths: Sequence[str] = (),
        *,
        has_soft_limits: bool = False,
    ) -> float:
        """Start enforcing `resources` and tracking changes under `tracked_roots`. Return the sandbox's time.

        Symlinks in `tracked_roots` and `pinned_paths` are resolved now, for later downloads of those paths.
        """
        limits = resources.model_dump(include={"memory_mb", "processes", "storage_mb"})
        self._cpu_share = min(1.0, resources.cpus or 1.0)
        limits |= {"has_cgroup": self.has_cgroup, "has_soft_limits": has_soft_limits}
        reply = await self.connection.send_request(
            "start_monitoring", limits=limits, tracked_roots=tracked_roots, pinned_paths=pinned_paths
        )
        return float(reply["start_time"])

    async def run_command(
        self,
        argv: Sequence[str],
        *,
        user: str,
        timeout: float,
        stdout: OutputSink,
        stderr: OutputSink | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        stdin: str = "/dev/null",
    ) -> ExitStatus:
        """Run `argv` until it exits or `timeout` seconds pass. `stdin` is a path in the sandbox.

        `stderr` defaults to `stdout`. Background processes keep running until `kill_processes`.
        """
        sinks = {wire.DATA: stdout, wire.STDERR: stderr or stdout}
        remaining_bytes = MAX_OUTPUT_BYTES

        reply_deadline = asyncio.get_running_loop().time() + timeout + REPLY_GRACE_PERIOD_SEC
        reply_timeout = asyncio.timeout_at(reply_deadline)
        is_starved = False

        def handle_output(kind: int, payload: bytes) -> None:
            nonlocal remaining_bytes, is_starved
            if kind == wire.ENTRY:  # The supervisor has extended the timeout.
                starved_sec = float(json.loads(payload)["starved_sec"])
                if not reply_timeout.expired():
                    is_starved = starved_sec > MAX_STARVATION_FACTOR * timeout
                    reply_timeout.reschedule(0 if is_starved else reply_deadline + starved_sec)
                return
            remaining_bytes -= len(payload)
            if remaining_bytes < 0:
                raise ValueError(f"command output exceeds the limit of {MAX_OUTPUT_BYTES} bytes")
            sinks[kind](payload)

        try:
            async with reply_timeout:
                reply = await self.connection.send_request(
                    "run_command",
                    handle_output,
                    user=user,
                    argv=argv,
                    env=env or self.image.env,
                    cwd=cwd or self.image.workdir,
                    stdin=stdin,
                    timeout=timeout,
                    max_output_bytes=MAX_OUTPUT_BYTES,
                    cpu_share=self._cpu_share,
                )
        except TimeoutError:
            if is_starved:
                raise SandboxError(
                    f"the machine is overloaded: a command waited for a CPU for over {MAX_STARVATION_FACTOR} "
                    f"times its {timeout:g} s timeout; lower --jobs, and use --resume"
                ) from None
            error_type = AgentViolationError if self.is_untrusted else SandboxError
            raise error_type(
                f"the sandbox supervisor did not reply within {REPLY_GRACE_PERIOD_SEC} s "
                f"of the command's {timeout:g} s timeout"
            ) from None
        _raise_if_machine_exhausted(reply["exceeded_limit"])
        return ExitStatus(int(reply["code"]), bool(reply["timed_out"]), reply["exceeded_limit"])

    async def capture_output(
        self, argv: Sequence[str], user: str, timeout: float, **run_options: Any
    ) -> tuple[ExitStatus, str]:
        """Call `run_command`, and return its status with the combined standard output and error."""
        output = bytearray()
        status = await self.run_command(argv, user=user, timeout=timeout, stdout=output.extend, **run_options)
        return status, output.decode(errors="replace")

    async def kill_processes(self, *, keep_services: bool = False) -> None:
        """Kill every process. With `keep_services`, keep sessions that predate `start_monitoring`."""
        await self.connection.send_request("kill_processes", keep_services=keep_services)

    def suspend_processes(self) -> None:
        """Send SIGSTOP to every process. This takes effect before any later request, so it is not awaited."""
        self.connection.send_notification("suspend_processes")

    async def resume_processes(self) -> None:
        """Send SIGCONT to every process."""
        await self.connection.send_request("resume_processes")

    async def close_connections(self) -> None:
        """Flush and close the listeners and connections that are forwarded to the host.

        Raise if the machine's disk or memory has run out, which a background command cannot report by itself,
        or if the sandbox is still over a soft limit.
        """
        reply = await self.connection.send_request("close_connections")
        _raise_if_machine_exhausted(reply["exceeded_limit"])
        if reply["exceeded_soft_limit"]:
            raise AgentViolationError(f"the agent exceeded its limit of {reply['exceeded_soft_limit']}")

    async def get_state(self) -> SandboxState:
        return SandboxState(**await self.connection.send_request("get_state"))

    async def read_change_time_boundary(self) -> float:
        """Return a time that separates the ctimes of earlier changes from those of later ones."""
        return float((await self.connection.send_request("read_change_time_boundary"))["time"])

    async def get_home_directory(self, user: str) -> str:
        """Return the home directory of `user`. The name keeps its meaning from its first use on."""
        return str((await self.connection.send_request("look_up_user", name=user))["home"])

    async def run_query(self, name: str, **arguments: object) -> Any:
        """Return the result of the supervisor's method `query_<name>`."""
        document = bytearray()

        def handle_data(_: int, payload: bytes) -> None:
            document.extend(payload)
            if len(document) > MAX_QUERY_BYTES:
                raise ValueError(f"the result of the query {name!r} exceeds {MAX_QUERY_BYTES} bytes")

        await self.connection.send_request("query", handle_data, name=name, arguments=arguments)
        return json.loads(document)

    async def query_paths(self, name: str, paths: Iterable[str], **arguments: object) -> dict[str, Any]:
        """Call `run_query` on batches of `paths`, and merge the results, which are keyed by path."""
        results: dict[str, Any] = {}
        for batch in _split_into_batches(paths):
            results |= await self.run_query(name, paths=batch, **arguments)
        return results

    async def modify_paths(self, method: str, paths: Iterable[str], **arguments: object) -> list[str]:
        """Call the supervisor's `do_<method>` on batches of `paths`. Return the paths that it reports."""
        reported_paths: list[str] = []
        for batch in _split_into_batches(paths):
            reply = await self.connection.send_request(method, paths=batch, **arguments)
            reported_paths += reply.get("paths", ())
        return reported_paths

    async def list_directories(self, directories: Collection[str]) -> dict[str, set[str]]:
        """Map each of `directories` that exists to the file names in it."""
        return {path: set(names) for path, names in (await self.query_paths("listings", directories)).items()}

    async def resolve_symlink_chains(self, paths: Collection[str]) -> dict[str, list[str]]:
        """Map each existing path to the directories and symlinks that it traverses, then its real path."""
        return await self.query_paths("symlink_chains", paths)

    async def build_layer(
        self, layer: ImageLayer, timeout: float, install_env: Mapping[str, str], log: Callable[[str], None]
    ) -> None:
        """Upload `layer.source`, and run each of `layer.steps` with `install_env` and `timeout` seconds."""
        await self.prepare_directories({layer.path: "root"})
        if layer.source:
            await self.upload_files(read_host_files(layer.source, layer.path))
        env = {
            **extend_search_paths(self.image.build_layer_env(layer), PATH="/.proctor/bin"),
            "PIP_TARGET": f"{layer.path}/site",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_ROOT_USER_ACTION": "ignore",
            **install_env,
        }
        for step in layer.steps:
            summary = textwrap.shorten(step.strip().partition("\n")[0], 100)
            log(f"Installing into a cached layer: {summary}")
            status, output = await self.capture_output(
                ["sh", "-ec", step], "root", timeout, env=env, cwd=layer.path
            )
            if status.code:
                raise TrialError(
                    f"{layer.source or layer.path}: `{summary}` {status.describe_exit(timeout)}. Fix the "
                    f"command, or check that sandboxes can reach the package index. Output:\n{output[-1500:]}"
                )


def _raise_if_machine_exhausted(exceeded_limit: str | None) -> None:
    if exceeded_limit == MEMORY_EXHAUSTED_BY_HOST:
        raise SandboxError(
            "the machine ran out of memory, and killed a process of a sandbox that was within "
            "environment.memory_mb; lower --jobs or add memory, and use --resume"
        )
    if exceeded_limit == DISK_FILLED_BY_OTHERS:
        raise SandboxError(
            "the sandboxes' disk is full; free space on the machine that runs them, and use --resume"
        )
    if exceeded_limit == DISK_FILLED_BY_SANDBOX:
        # The agent kept to its limit, so it does not score 0. It gets no retry, which it could exploit.
        raise TrialError(
            "this trial filled the sandboxes' disk, which has less free space than "
            "environment.storage_mb allows; free disk space there or lower that limit, and use --resume"
        )


def _split_into_batches(paths: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    char_count = 0
    for path in paths:
        batch.append(path)
        char_count += len(path) + 1
        if char_count > MAX_BATCH_CHARS:
            yield batch
            batch, char_count = [], 0
    if batch:
        yield batch


class Backend(Protocol):
    """Builds images and starts sandboxes from them."""

    name: str

    def get_skip_reason(self, task: Task) -> str | None:
        """Return why this backend cannot run `task`, or None if it can."""

    async def get_memory_mb(self) -> int:
        """Return the total memory of the machine on which the sandboxes run."""

    def hide_directory(self, directory: Path) -> None:
        """Keep the host's `directory` out of the sandboxes that start later."""

    async def prepare_image(
        self, environment: Environment, owner: str | None, layers: Sequence[ImageLayer]
    ) -> Image:
        """Return the image for `environment` plus `layers`, with its working directory owned by `owner`."""

    def start_sandbox(
        self,
        image: Image,
        environment: Environment,
        phase: PhaseSettings,
        network_peer: Sandbox | None = None,
        process_peer: ProcessPeer | None = None,
    ) -> AbstractAsyncContextManager[Sandbox]:
        """Start a sandbox that shares the network of `network_peer`. It is destroyed when the block exits."""

    async def close(self) -> None: ...
