"""Finds and removes the containers, networks and volumes of runs whose process has exited."""

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from docker.errors import APIError

from proctor.utils.processes import is_process_alive

RUN_LABEL = "proctor.run"
ORPHAN_AGE_SEC = 3600
"""The minimum age at which another machine's containers can count as orphans."""


def _get_pid_namespace_id() -> str:
    """Return a string that is equal for two processes only if they interpret pids alike."""
    boot_id_path = Path("/proc/sys/kernel/random/boot_id")
    if boot_id_path.exists():
        return f"{boot_id_path.read_text().strip()}-{os.stat('/proc/self/ns/pid').st_ino}"
    return f"{socket.gethostname()}-{os.stat('/').st_ctime_ns}"


def create_run_label() -> str:
    """Return a unique value for RUN_LABEL that identifies the current process."""
    return f"{secrets.token_hex(6)}/{os.getpid()}/{_get_pid_namespace_id()}"


def _is_running_sandbox(container: dict[str, Any]) -> bool:
    """A sandbox stops with its run. A sidecar, which is named after its Compose project, may not."""
    is_sidecar = any(name.startswith("/proctor-") for name in container["Names"] or ())
    return container["State"] == "running" and not is_sidecar


def _is_run_dead(run_label: str, containers: list[dict[str, Any]]) -> bool:
    if run_label.count("/") < 2:
        return False
    _, pid, pid_namespace_id = run_label.split("/", 2)
    if pid_namespace_id == _get_pid_namespace_id():
        return not is_process_alive(int(pid))
    # The run's process is not visible from this namespace, so its containers are the only evidence.
    cutoff_time = time.time() - ORPHAN_AGE_SEC
    return bool(containers) and all(
        container["Created"] < cutoff_time and not _is_running_sandbox(container) for container in containers
    )


def remove_orphans(
    api: Any, finished_run_label: str | None = None, *, always_scan_networks_and_volumes: bool = False
) -> tuple[int, int]:
    """Remove the objects of dead runs and of `finished_run_label`.

    Return the number of objects removed, and the number of runs that are still alive.
    """
    label_filter = {"label": RUN_LABEL}
    containers_by_run: dict[str, list[dict[str, Any]]] = {}
    for container in api.containers(all=True, filters=label_filter):
        containers_by_run.setdefault(container["Labels"][RUN_LABEL], []).append(container)

    def is_orphaned(run_label: str) -> bool:
        return run_label == finished_run_label or _is_run_dead(
            run_label, containers_by_run.get(run_label, [])
        )

    removals: list[Callable[[], object]] = [
        partial(api.remove_container, container["Id"], force=True, v=True)
        for run_label, containers in containers_by_run.items()
        if is_orphaned(run_label)
        for container in containers
    ]
    if removals or always_scan_networks_and_volumes:  # Few runs have labelled ones.
        for network in api.networks(filters=label_filter):
            if is_orphaned(network["Labels"][RUN_LABEL]):
                removals.append(partial(api.remove_network, network["Id"]))
        for volume in api.volumes(label_filter)["Volumes"] or ():
            if is_orphaned(volume["Labels"][RUN_LABEL]):
                removals.append(partial(api.remove_volume, volume["Name"]))
    removed_count = 0
    for remove_object in removals:
        with contextlib.suppress(APIError):  # A concurrent run may have removed it.
            remove_object()
            removed_count += 1
    live_runs = [run_label for run_label in containers_by_run if run_label and not is_orphaned(run_label)]
    return removed_count, len(live_runs)
