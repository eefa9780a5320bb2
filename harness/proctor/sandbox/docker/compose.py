"""The network, volumes and sidecars that a task's Compose file gives to its sandboxes."""

import asyncio
import contextlib
import secrets
import shutil
import subprocess
from collections.abc import AsyncIterator, Awaitable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from proctor.errors import UnsupportedTaskError
from proctor.sandbox.base import Image, Sandbox
from proctor.sandbox.bundle import FileBundle, TransferLimits
from proctor.sandbox.docker.compose_project import ComposeProject
from proctor.sandbox.docker.engine import DockerEngine
from proctor.sandbox.docker.images import ImageStore
from proctor.sandbox.service_proxy import ServiceProxy
from proctor.tasks.model import MAIN_SERVICE, Compose, Environment

MAX_MOUNT_ENTRIES = 1_000_000


@dataclass
class ComposeResources:
    """The Compose resources of one trial, which the agent's container and the verifier's both use."""

    environment: Environment
    compose: Compose
    project_name: str
    network_mode: str | None = None
    network_owner_ids: list[str] = field(default_factory=list)
    """The running containers that have a network namespace of their own."""
    service_proxies: list[ServiceProxy] = field(default_factory=list)
    proxy_host_entries: list[str] = field(default_factory=list)
    initial_files: FileBundle | None = None
    """The contents of the writable mounts before the agent runs."""

    def build_host_config(self, *, include_writable_mounts: bool) -> dict[str, Any]:
        """Return HostConfig fields. A verifier gets a copy of the writable mounts, not the mounts."""
        binds = [
            _format_bind(mount, self.project_name)
            for mount in self.compose.mounts
            if mount["type"] != "tmpfs" and (include_writable_mounts or mount.get("read_only"))
        ]
        host_config: dict[str, Any] = {"Binds": binds, "ShmSize": self.compose.shm_size or 0}
        if include_writable_mounts:
            tmpfs_mounts = [mount for mount in self.compose.mounts if mount["type"] == "tmpfs"]
            host_config["Tmpfs"] = {mount["target"]: mount["options"] for mount in tmpfs_mounts}
        if self.network_mode:
            host_config["NetworkMode"] = self.network_mode
        return host_config

    async def attach_agent_sandbox(self, sandbox: Sandbox, exit_stack: contextlib.AsyncExitStack) -> None:
        """Give `sandbox` the service proxies, and record its initial state for the verifier's sandbox.

        `exit_stack` closes `initial_files`.
        """
        sandbox.service_proxies = self.service_proxies
        if self.network_mode:
            resolver_files = await sandbox.read_resolver_files()
            resolver_files["/etc/hosts"] = "".join([*self.proxy_host_entries, resolver_files["/etc/hosts"]])
            sandbox.resolver_files = resolver_files
        writable_paths = [
            mount["target"].rstrip("/") for mount in self.compose.mounts if not mount.get("read_only")
        ]
        if writable_paths:
            max_bytes = self.environment.storage_mb * 1024 * 1024
            limits = TransferLimits(max_bytes, max_bytes, MAX_MOUNT_ENTRIES)
            bundle = await sandbox.download_files(writable_paths, limits)
            self.initial_files = exit_stack.enter_context(contextlib.closing(bundle))


@cache
def find_compose_command() -> list[str]:
    """Return the argv prefix that runs Docker Compose 2 or later."""
    for command in ["docker", "compose"], ["docker-compose"]:
        if shutil.which(command[0]):
            result = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
            if result.returncode == 0 and not result.stdout.startswith("1."):
                return command
    raise UnsupportedTaskError("the task has sidecar services; install Docker Compose 2, as `docker compose`")


@contextlib.asynccontextmanager
async def start_compose_resources(
    engine: DockerEngine, images: ImageStore, environment: Environment, image: Image, is_online: bool
) -> AsyncIterator[ComposeResources]:
    """Start what `environment.compose` declares, and remove it on exit. `image` is the agent's image."""
    assert environment.compose
    resources = ComposeResources(environment, environment.compose, f"proctor-{secrets.token_hex(6)}")
    async with contextlib.AsyncExitStack() as stack:
        if resources.compose.project:
            compose_command = await asyncio.to_thread(find_compose_command)
            project = ComposeProject(engine, images, environment, resources.project_name, compose_command)
            stack.push_async_callback(lambda: _await_despite_cancellation(project.remove_resources()))
            proxied_services = project.isolate_mcp_services()
            await project.start_services(image, is_online)
            main_container = await project.get_running_container(MAIN_SERVICE)
            resources.network_mode = f"container:{main_container['Id']}"
            resources.network_owner_ids = await project.list_network_owners()
            for service in proxied_services:
                proxy = await stack.enter_async_context(project.start_service_proxy(service, image))
                resources.service_proxies.append(proxy)
            resources.proxy_host_entries = project.proxy_host_entries
        yield resources


def _format_bind(mount: Mapping[str, Any], project_name: str) -> str:
    """Convert a Compose mount to the `source:target:mode` form of HostConfig.Binds."""
    source = mount["source"] if mount["type"] == "bind" else f"{project_name}_{mount['source']}"
    mode = "ro" if mount.get("read_only") else "rw"
    return f"{source}:{mount['target']}:{mode}"


async def _await_despite_cancellation(cleanup: Awaitable[None]) -> None:
    """Run `cleanup` to completion, even if the calling task is cancelled meanwhile."""
    task = asyncio.ensure_future(cleanup)
    try:
        await asyncio.shield(task)
    finally:
        await task
