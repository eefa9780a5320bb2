"""The bubblewrap backend, for Linux machines with no container engine."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from proctor.errors import AgentViolationError, MachineError, SandboxError, UsageError
from proctor.guest import assemble
from proctor.guest.files import is_within
from proctor.guest.users import AGENT_ID
from proctor.sandbox import runtime
from proctor.sandbox.base import DEFAULT_PATH, MAX_CONCURRENT_STARTS, Image, ImageLayer, ProcessPeer, Sandbox
from proctor.sandbox.bundle import read_host_files
from proctor.sandbox.cache import AsyncCache, compute_cache_key, get_cache_directory, lock_cache_directory
from proctor.sandbox.connection import SupervisorConnection, SupervisorDisconnectedError
from proctor.tasks.model import AGENT_USER, Environment, PhaseSettings, Task, Verifier

SYSTEM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
SYSTEM_CONFIG_PATHS = (
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/ssl/certs",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
)
ESSENTIAL_DIRECTORY_PATTERN = r"(/usr)?(/local)?(/(s?bin|lib\d*|share))?"
"""System directories that are never masked, because programs cannot run without them."""
CA_BUNDLE_PATH = "/etc/ssl/certs/ca-certificates.crt"
NOBODY_ID = 65534


class BubblewrapBackend:
    """Runs sandboxes on read-only mounts of the host's system directories."""

    name = "bubblewrap"

    def __init__(
        self,
        hidden_directories: Iterable[Path],
        install_env: Mapping[str, str],
        log: Callable[[str], None] = print,
    ) -> None:
        """`hidden_directories` are masked if they lie inside a system directory."""
        bwrap_path = shutil.which("bwrap")
        if not bwrap_path:
            raise UsageError("bubblewrap is not installed; on Debian or Ubuntu: apt-get install bubblewrap")
        self._bwrap_path = bwrap_path
        self._install_env = install_env
        self._log = log
        self._cache = AsyncCache()
        self._start_semaphore = asyncio.Semaphore(MAX_CONCURRENT_STARTS)
        self._cache_lock_descriptor: int | None = None
        self._hidden_directories = set(hidden_directories)
        self._base_command = _build_base_command(bwrap_path, self._hidden_directories)
        self._no_nesting_options = self._probe_no_nesting_options()
        runtime_key = compute_cache_key(runtime.compute_sources_key(), sys.version)
        self._runtime_directory = get_cache_directory() / f"runtime-{runtime_key}"

    def hide_directory(self, directory: Path) -> None:
        if directory not in self._hidden_directories and is_within(
            str(directory.resolve()), SYSTEM_DIRECTORIES
        ):
            self._hidden_directories.add(directory)
            self._base_command = _build_base_command(self._bwrap_path, self._hidden_directories)

    def _probe_no_nesting_options(self) -> list[str]:
        """Check that a sandbox starts. Return the option that forbids nesting, if bwrap has it (0.8+)."""
        for options in ["--disable-userns"], []:
            command = [*self._base_command, *options, "true"]
            result = subprocess.run(command, capture_output=True, text=True, env={"PATH": DEFAULT_PATH})
            if result.returncode == 0:
                return options
        raise UsageError(
            f"bubblewrap cannot start a sandbox: {result.stderr.strip()}. It needs unprivileged user "
            "namespaces (on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0)"
        )

    def get_skip_reason(self, task: Task) -> str | None:
        feature = _find_unsupported_feature(task)
        if feature is None:
            return None
        return f"the task needs {feature}, which bubblewrap does not support; use --sandbox docker"

    async def get_memory_mb(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20

    async def prepare_image(
        self, environment: Environment, owner: str | None, layers: Sequence[ImageLayer]
    ) -> Image:
        await self._cache.get_or_compute("runtime", self._prepare_runtime)
        env = {"PATH": f"/.proctor/bin:{DEFAULT_PATH}", "LANG": "C.UTF-8"}
        image_id = f"python-{compute_cache_key(sys.version)}"
        image = Image(image_id, environment.workdir or "/app", env, AGENT_USER)
        for layer in layers:
            image = await self._add_layer(image, layer, environment.build_timeout_sec)
        return replace(image, workdir_source=environment.files)

    async def _prepare_runtime(self) -> None:
        """Lock the cache directory, and build the runtime in it if it is missing."""
        cache_directory = self._runtime_directory.parent
        try:
            self._cache_lock_descriptor = lock_cache_directory()
        except OSError as error:
            raise MachineError(
                f"cannot use {cache_directory} ({error.strerror}); set PROCTOR_CACHE to another directory"
            ) from None
        ancestors = (cache_directory, *cache_directory.parents)
        if os.getuid() == 0 and not all(directory.stat().st_mode & 0o001 for directory in ancestors):
            raise MachineError(
                f"bubblewrap runs as the user `nobody`, who cannot access {cache_directory}; "
                "set PROCTOR_CACHE to another directory"
            )
        await _ensure_cached_directory(self._runtime_directory, _build_runtime)

    async def _add_layer(self, image: Image, layer: ImageLayer, timeout: float) -> Image:
        """Return `image` with `layer` mounted from the cache directory, building the layer if necessary."""

        async def build_layer(output_directory: Path) -> None:
            if os.getuid() == 0:
                os.chown(output_directory, NOBODY_ID, NOBODY_ID)
            options = ["--share-net", *_build_read_only_binds(["/etc/resolv.conf", "/etc/hosts"])]
            options += ["--bind", str(output_directory), layer.path]
            pip_env = {"PIP_CERT": CA_BUNDLE_PATH} if os.path.exists(CA_BUNDLE_PATH) else {}
            async with self._start_supervisor(image, options) as sandbox:
                sandbox.resolver_files = {}
                await sandbox.build_layer(layer, timeout, {**pip_env, **self._install_env}, self._log)

        directory = get_cache_directory() / f"layer-{await self._cache.compute_layer_key(image.id, layer)}"
        await self._cache.get_or_compute(
            directory.name, lambda: _ensure_cached_directory(directory, build_layer)
        )
        mounts = {**image.mounts, layer.path: directory}
        return replace(image, id=directory.name, env=image.build_layer_env(layer), mounts=mounts)

    @asynccontextmanager
    async def start_sandbox(
        self,
        image: Image,
        environment: Environment,
        phase: PhaseSettings,
        network_peer: Sandbox | None = None,
        process_peer: ProcessPeer | None = None,
    ) -> AsyncIterator[Sandbox]:
        # Only a verifier may nest a sandbox, for `as-agent`. An agent could hide its memory usage in one.
        if isinstance(phase, Verifier):
            options = ["--ro-bind", self._bwrap_path, "/.proctor/bin/bwrap"]
        else:
            options = self._no_nesting_options
        async with AsyncExitStack() as stack:
            async with self._start_semaphore:
                sandbox = await stack.enter_async_context(self._start_supervisor(image, options))
                await sandbox.prepare_directories({})
            if image.workdir_source:
                await sandbox.upload_files(read_host_files(image.workdir_source, image.workdir))
            yield sandbox

    @asynccontextmanager
    async def _start_supervisor(self, image: Image, bwrap_options: list[str]) -> AsyncIterator[Sandbox]:
        """Run the supervisor under bwrap, and attribute a disconnection to the agent or the machine."""
        command = list(self._base_command)
        for target, source in {"/.proctor": self._runtime_directory, **image.mounts}.items():
            command += ["--ro-bind", str(source), target]
        host_socket, guest_socket = socket.socketpair()
        with guest_socket, ExitStack() as stack:
            inherited_descriptors = []
            if image.needs_privileged_ports:  # The setting belongs to the sandbox's own network namespace.
                setting = stack.enter_context(tempfile.TemporaryFile())
                os.pwrite(setting.fileno(), b"0", 0)
                inherited_descriptors.append(setting.fileno())
                command += ["--file", str(setting.fileno()), "/proc/sys/net/ipv4/ip_unprivileged_port_start"]
            process = subprocess.Popen(
                [*command, *bwrap_options, *assemble.build_module_command("supervisor")],
                stdin=guest_socket.fileno(),
                stdout=guest_socket.fileno(),
                stderr=subprocess.PIPE,
                env={"PATH": DEFAULT_PATH},
                pass_fds=inherited_descriptors,
                start_new_session=True,  # Only the harness handles Ctrl-C.
            )
        connection = SupervisorConnection(multiplexed=False)
        sandbox = Sandbox(connection, image, has_cgroup=False, id=str(process.pid))
        try:
            await asyncio.get_running_loop().create_connection(lambda: connection, sock=host_socket)
            yield sandbox
        except SupervisorDisconnectedError as error:
            connection.transport.abort()
            _, stderr = await asyncio.to_thread(process.communicate)
            # No process in the sandbox can signal the supervisor, but one with its uid can make it fail.
            caused_by_agent = sandbox.is_untrusted and 0 < process.returncode < 128
            error_type = AgentViolationError if caused_by_agent else SandboxError
            raise error_type(f"{error} {stderr[-1500:].decode(errors='replace')}".strip()) from None
        finally:
            if hasattr(connection, "transport"):
                connection.transport.abort()
            if process.returncode is None:
                await asyncio.to_thread(process.communicate)

    async def close(self) -> None:
        await self._cache.cancel_pending()
        if self._cache_lock_descriptor is not None:
            os.close(self._cache_lock_descriptor)


def _find_unsupported_feature(task: Task) -> str | None:
    environment = task.environment
    verifier = task.verifier
    if environment.context or environment.image:
        return "its own image"
    if verifier and verifier.sees in ("filesystem", "container"):
        return "grading of its whole file system"
    if environment.compose:
        return "Docker Compose"
    if environment.cpus:
        return "a limit on CPUs"
    if task.agent.network_mode == "public" or (verifier and verifier.network_mode == "public"):
        return "a network"
    if task.agent.user != AGENT_USER:
        return "another user for the agent"
    return None


def _build_base_command(bwrap_path: str, hidden_directories: Iterable[Path]) -> list[str]:
    """Return the start of the argv that every sandbox shares."""
    command = []
    if os.getuid() == 0:  # If root started bwrap, the sandbox's user would map to root on the host.
        command += ["setpriv", f"--reuid={NOBODY_ID}", f"--regid={NOBODY_ID}", "--clear-groups"]
    command += [bwrap_path, "--unshare-all", "--unshare-user", "--uid", str(AGENT_ID), "--gid", str(AGENT_ID)]
    command += ["--as-pid-1", "--new-session", "--hostname", "sandbox", "--chdir", "/"]
    command += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
    return command + _build_system_mounts(hidden_directories)


def _build_system_mounts(hidden_directories: Iterable[Path]) -> list[str]:
    """Return the bwrap options that expose the system directories, with `hidden_directories` masked."""
    options = []
    bound_directories = []
    for path in SYSTEM_DIRECTORIES:
        if os.path.islink(path):
            options += ["--symlink", os.readlink(path), path]
        else:
            bound_directories.append(path)
    options += _build_read_only_binds([*bound_directories, *SYSTEM_CONFIG_PATHS])
    masked_directories: list[str] = []
    for path in sorted({str(directory.resolve()) for directory in hidden_directories}):
        is_exposed = is_within(path, bound_directories) and not is_within(path, masked_directories)
        if is_exposed and os.path.isdir(path) and not re.fullmatch(ESSENTIAL_DIRECTORY_PATTERN, path):
            masked_directories.append(path)
            options += ["--tmpfs", path, "--remount-ro", path]
    return options


def _build_read_only_binds(paths: Iterable[str]) -> list[str]:
    options = []
    for path in filter(os.path.exists, paths):
        options += ["--ro-bind", path, path]
    return options


async def _build_runtime(output_directory: Path) -> None:
    with tempfile.TemporaryDirectory() as sources:
        runtime.copy_sources(Path(sources))
        command = [sys.executable, "-I", assemble.__file__, sources, str(output_directory)]
        result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    if result.returncode:
        raise MachineError(f"cannot copy this Python into {output_directory}:\n{result.stderr[-1500:]}")


async def _ensure_cached_directory(directory: Path, populate: Callable[[Path], Awaitable[None]]) -> None:
    """Create `directory` with `populate` unless it exists. It appears atomically to concurrent runs."""
    if directory.exists():
        return
    directory.parent.mkdir(parents=True, exist_ok=True)
    staging_directory = Path(tempfile.mkdtemp(prefix="draft-", dir=directory.parent))
    try:
        staging_directory.chmod(0o755)
        await populate(staging_directory)
        if not directory.exists():
            staging_directory.rename(directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
