"""Mounts directories and files of a running container into another."""

import base64
import contextlib
import functools
import json
from collections.abc import AsyncIterator
from typing import Any

from proctor.guest.files import is_within, iter_parents
from proctor.sandbox.base import ProcessPeer
from proctor.sandbox.docker.engine import DockerEngine

GO_MODE_FILE = 0
GO_MODE_DIRECTORY = 1 << 31
GO_MODE_TYPE_MASK = 0x8F280000


@contextlib.asynccontextmanager
async def prepare_shared_mounts(
    engine: DockerEngine, peer: ProcessPeer
) -> AsyncIterator[list[dict[str, Any]]]:
    """Yield the HostConfig.Mounts for what `peer` shares. Start the container inside the block.

    The engine resolves a source on the host, so a symlink in it would mount a host path. The peer is
    therefore paused, which unlike SIGSTOP it cannot undo, and only real directories and files are mounted.
    """
    if not peer.directories and not peer.files:
        yield []
        return
    sandbox = peer.sandbox
    sandbox.is_paused = True
    await engine.call_api(engine.api.pause, sandbox.id)
    try:
        yield await engine.call_api(_build_mounts, engine.api, peer)
    finally:
        await engine.call_api(engine.api.unpause, sandbox.id)
        sandbox.is_paused = False


async def build_namespace_paths(engine: DockerEngine, peer: ProcessPeer, network_mode: str) -> dict[str, str]:
    """Return HostConfig fields that name the namespaces of `peer` by path, for Podman.

    Podman does not start a container that refers to a paused one by its id.
    """
    inspection = await engine.call_api(engine.api.inspect_container, peer.sandbox.id)
    directory = f"/proc/{inspection['State']['Pid']}/ns"
    host_config = {"PidMode": f"ns:{directory}/pid"} if peer.shares_pid_namespace else {}
    if network_mode == f"container:{peer.sandbox.id}":
        host_config["NetworkMode"] = f"ns:{directory}/net"
    return host_config


def _build_mounts(api: Any, peer: ProcessPeer) -> list[dict[str, Any]]:
    container_id = peer.sandbox.id
    inspection = api.inspect_container(container_id)
    graph_data = (inspection.get("GraphDriver") or {}).get("Data") or {}
    # The containerd image store does not report the directory.
    root = graph_data.get("MergedDir") or f"{api.info()['DockerRootDir']}/rootfs/overlayfs/{container_id}"
    volumes = {mount["Destination"]: mount for mount in inspection["Mounts"]}
    mount_points = [*volumes, *(inspection["HostConfig"].get("Tmpfs") or ())]
    get_file_type = functools.cache(functools.partial(_get_file_type, api, container_id))

    def is_mountable(path: str, file_type: int) -> bool:
        parents = reversed(list(iter_parents(path)))
        return (
            not is_within(path, mount_points)
            and all(get_file_type(parent) == GO_MODE_DIRECTORY for parent in parents)
            and get_file_type(path) == file_type
        )

    sources = {path: root + path for path in peer.directories if is_mountable(path, GO_MODE_DIRECTORY)}
    sources |= {
        target: root + path for path, target in peer.files.items() if is_mountable(path, GO_MODE_FILE)
    }
    for destination, mount in volumes.items():
        if mount["RW"] and mount["Source"] and is_within(destination, peer.directories):
            sources[destination] = mount["Source"]
    return [{"Type": "bind", "Source": source, "Target": target} for target, source in sources.items()]


def _get_file_type(api: Any, container_id: str, path: str) -> int | None:
    """Return the type bits from the engine's lstat of `path` in the container, or None if that fails."""
    response = api.head(api._url("/containers/{0}/archive", container_id), params={"path": path})
    if not response.ok:
        return None
    status = json.loads(base64.urlsafe_b64decode(response.headers["X-Docker-Container-Path-Stat"]))
    return int(status["mode"] & GO_MODE_TYPE_MASK)
