"""The Docker backend: each sandbox is a container."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from proctor.errors import TrialError
from proctor.guest.files import is_within
from proctor.sandbox.base import DEFAULT_PATH, Image, ImageLayer, ProcessPeer, Sandbox
from proctor.sandbox.bundle import read_host_files
from proctor.sandbox.cache import compute_cache_key, lock_cache_directory
from proctor.sandbox.docker.compose import ComposeResources, start_compose_resources
from proctor.sandbox.docker.engine import DockerEngine
from proctor.sandbox.docker.host_isolation import HostIsolator
from proctor.sandbox.docker.images import ImageStore
from proctor.sandbox.docker.networks import NetworkPool
from proctor.sandbox.docker.orphans import RUN_LABEL
from proctor.sandbox.docker.shared_directories import build_namespace_paths, prepare_shared_mounts
from proctor.sandbox.docker.watchdog import start_watchdog
from proctor.tasks.model import AGENT_USER, Environment, PhaseSettings, Task

SUPERVISOR_CAPABILITIES = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "KILL",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_PTRACE",
]
PEER_CAPABILITIES = ["SYS_PTRACE", "WAKE_ALARM"]
"""What a verifier beside the agent's processes has in addition. It can open their /proc, but not they its."""
LAYER_REPOSITORY = "proctor-layer"
CPU_PERIOD_MICROSEC = 100_000
MIN_CPU_QUOTA_MICROSEC = 1000


class DockerBackend:
    name = "docker"

    def __init__(
        self,
        default_image: str | None,
        install_env: Mapping[str, str],
        log: Callable[[str], None],
        allowed_hosts: Sequence[str] = (),
    ) -> None:
        """`default_image` replaces the built-in image. `install_env` is set while layers are built."""
        self.engine = DockerEngine(log)
        self._exit_stack = contextlib.ExitStack()
        with contextlib.suppress(OSError):  # This backend uses the cache directory only for its lock.
            self._exit_stack.callback(os.close, lock_cache_directory())
        self.images = ImageStore(self.engine, default_image, log)
        self._cache = self.images.cache
        self._host_isolator = HostIsolator(self.engine, self.images, allowed_hosts)
        self._network_pool = NetworkPool(self.engine, self.images, self._host_isolator)
        self._install_env = install_env
        self._log = log
        self._compose_resources_by_sandbox_id: dict[str, ComposeResources] = {}

    def get_skip_reason(self, task: Task) -> str | None:
        return None

    async def get_memory_mb(self) -> int:
        return int((await self.engine.get_info())["MemTotal"]) >> 20

    def hide_directory(self, directory: Path) -> None:
        """Do nothing: a container sees only the host paths that --allow-mount names."""

    async def prepare_image(
        self, environment: Environment, owner: str | None, layers: Sequence[ImageLayer]
    ) -> Image:
        image = await self._get_base_image(environment)
        has_custom_image = environment.context or environment.image
        if environment.files or (owner == AGENT_USER and has_custom_image):
            image = await self._add_workdir(image, environment, owner)
        for layer in layers:
            image = await self._add_layer(image, layer, environment.build_timeout_sec)
        return image

    async def _get_base_image(self, environment: Environment) -> Image:
        inspection = await self.images.get_base_image(environment)
        config = inspection["Config"] or {}
        image_workdir = config.get("WorkingDir") if config.get("WorkingDir") != "/" else None
        env = {"PATH": DEFAULT_PATH}
        for assignment in config.get("Env") or ():
            name, _, value = assignment.partition("=")
            env[name] = value
        return Image(
            id=inspection["Id"],
            workdir=environment.workdir or image_workdir or environment.spare_workdir,
            env=env,
            user=config.get("User") or "root",
            entrypoint=config.get("Entrypoint") or (),
            platform=f"linux/{inspection['Architecture']}" if self.images.default_platform else None,
        )

    async def _add_workdir(self, image: Image, environment: Environment, owner: str | None) -> Image:
        """Return `image` with `environment.files` in its working directory, which `owner` owns."""

        async def populate_workdir(sandbox: Sandbox) -> None:
            await sandbox.prepare_directories({image.workdir: owner or "root"})
            if environment.files:
                await sandbox.upload_files(read_host_files(environment.files, image.workdir), owner)

        files_digest = await self._cache.get_tree_digest(environment.files)
        cache_key = compute_cache_key(image.id, image.workdir, owner, files_digest)
        return await self._derive_image(cache_key, image, {}, populate_workdir)

    async def _add_layer(self, image: Image, layer: ImageLayer, timeout: float) -> Image:
        async def build_layer(sandbox: Sandbox) -> None:
            await sandbox.build_layer(layer, timeout, self._install_env, self._log)

        cache_key = await self._cache.compute_layer_key(image.id, layer)
        host_config = {"NetworkMode": "bridge"} if layer.steps else {}
        derived_image = await self._derive_image(cache_key, image, host_config, build_layer)
        return replace(derived_image, env=image.build_layer_env(layer))

    async def _derive_image(
        self,
        cache_key: str,
        image: Image,
        host_config: dict[str, Any],
        modify: Callable[[Sandbox], Awaitable[None]],
    ) -> Image:
        """Run `modify` in a container of `image` and commit the result, unless `cache_key` is cached."""

        async def find_or_commit_image() -> str:
            if inspection := await self.images.find_image(f"{LAYER_REPOSITORY}:{cache_key}"):
                return str(inspection["Id"])
            runtime_config = await self.images.get_runtime_host_config()
            async with self.engine.start_sandbox(image, host_config | runtime_config) as sandbox:
                sandbox.resolver_files = {}
                await modify(sandbox)
                return await self.engine.commit_container(sandbox.id, LAYER_REPOSITORY, cache_key)

        return replace(image, id=await self._cache.get_or_compute(cache_key, find_or_commit_image))

    @contextlib.asynccontextmanager
    async def start_sandbox(
        self,
        image: Image,
        environment: Environment,
        phase: PhaseSettings,
        network_peer: Sandbox | None = None,
        process_peer: ProcessPeer | None = None,
    ) -> AsyncIterator[Sandbox]:
        host_config = await self.images.get_runtime_host_config()
        host_config |= _build_resource_config(environment) | _build_security_config(phase)
        is_online = phase.network_mode == "public"
        async with contextlib.AsyncExitStack() as stack:
            # A verifier reuses the Compose resources that the agent's sandbox, its network peer, owns.
            resources = self._compose_resources_by_sandbox_id.get(network_peer.id) if network_peer else None
            owns_resources = bool(environment.compose) and resources is None
            if owns_resources:
                await self._cache.get_or_compute("watchdog", self._start_watchdog)
                resources = await stack.enter_async_context(
                    start_compose_resources(self.engine, self.images, environment, image, is_online)
                )
                # Podman gives the host an address even on an internal network.
                if is_online or await self.engine.is_podman():
                    await asyncio.gather(
                        *map(self._host_isolator.restrict_container, resources.network_owner_ids)
                    )
            if resources:
                host_config |= resources.build_host_config(include_writable_mounts=owns_resources)
            if not network_peer and is_online and "NetworkMode" not in host_config:
                network_peer = await stack.enter_async_context(self._network_pool.lease_network())
            if network_peer:
                host_config["NetworkMode"] = network_peer.network_mode

            if process_peer:
                sandbox = await self._join_peer(process_peer, image, host_config, stack)
            else:
                sandbox = await stack.enter_async_context(self.engine.start_sandbox(image, host_config))
            if network_peer:
                sandbox.resolver_files = network_peer.resolver_files
            if resources and owns_resources:
                await resources.attach_agent_sandbox(sandbox, stack)
                self._compose_resources_by_sandbox_id[sandbox.id] = resources
                stack.callback(self._compose_resources_by_sandbox_id.pop, sandbox.id)
            elif resources and resources.initial_files:
                shared_paths = sandbox.process_peer.directories if sandbox.process_peer else ()
                items = [
                    item for item in resources.initial_files if not is_within(item[0].path, shared_paths)
                ]
                await sandbox.upload_files(items)
            yield sandbox
            if network_peer:  # The next trial may lease the network before this container is removed.
                await sandbox.kill_processes()

    async def _join_peer(
        self, peer: ProcessPeer, image: Image, host_config: dict[str, Any], stack: contextlib.AsyncExitStack
    ) -> Sandbox:
        """Start a sandbox, which `stack` stops, that shares with `peer` what `peer` specifies."""
        if peer.files:
            with contextlib.suppress(TrialError):  # Not every storage driver exposes a container's files.
                return await self._start_beside_peer(peer, image, host_config, stack)
        return await self._start_beside_peer(replace(peer, files={}), image, host_config, stack)

    async def _start_beside_peer(
        self, peer: ProcessPeer, image: Image, host_config: dict[str, Any], stack: contextlib.AsyncExitStack
    ) -> Sandbox:
        async with prepare_shared_mounts(self.engine, peer) as mounts:
            peer_config: dict[str, Any] = {
                "CapAdd": list({*host_config.get("CapAdd", ()), *PEER_CAPABILITIES}),
                "Mounts": [*host_config["Mounts"], *mounts],
            }
            if peer.shares_pid_namespace:
                peer_config["PidMode"] = f"container:{peer.sandbox.id}"
            if peer.sandbox.is_paused and await self.engine.is_podman():
                peer_config |= await build_namespace_paths(self.engine, peer, host_config["NetworkMode"])
            sandbox = await stack.enter_async_context(
                self.engine.start_sandbox(image, host_config | peer_config)
            )
        targets = [mount["Target"] for mount in mounts]
        files = {path: target for path, target in peer.files.items() if target in targets}
        directories = [target for target in targets if target not in files.values()]
        sandbox.process_peer = replace(peer, directories=directories, files=files)
        return sandbox

    async def _start_watchdog(self) -> None:
        self._exit_stack.enter_context(start_watchdog(self.engine.labels[RUN_LABEL]))

    async def close(self) -> None:
        with self._exit_stack:
            await self._cache.cancel_pending()
            await self._network_pool.close()
            await self.engine.close()


def _build_resource_config(environment: Environment) -> dict[str, Any]:
    """Return the HostConfig fields that limit memory, processes and CPU."""
    memory_bytes = environment.memory_mb * 1024 * 1024
    config = {"Memory": memory_bytes, "MemorySwap": memory_bytes, "PidsLimit": environment.processes}
    if environment.cpus:  # Unlike NanoCpus, a quota may exceed the machine's CPU count.
        config["CpuPeriod"] = CPU_PERIOD_MICROSEC
        config["CpuQuota"] = max(MIN_CPU_QUOTA_MICROSEC, round(environment.cpus * CPU_PERIOD_MICROSEC))
    return config


def _build_security_config(phase: PhaseSettings) -> dict[str, Any]:
    """Return the HostConfig fields that restrict capabilities for `phase.user`."""
    if phase.user == AGENT_USER:
        return {"CapDrop": ["ALL"], "CapAdd": SUPERVISOR_CAPABILITIES, "SecurityOpt": ["no-new-privileges"]}
    return {"CapDrop": ["NET_RAW", "MKNOD"]}
