"""Runs the health checks of sidecars on Podman, which schedules them only where systemd is running."""

import asyncio
import contextlib
from typing import Any

from proctor.errors import TrialError
from proctor.sandbox.docker.engine import DockerEngine

DISCOVERY_INTERVAL_SEC = 0.2
DEFAULT_CHECK_INTERVAL_SEC = 30


async def run_health_checks(engine: DockerEngine, filters: dict[str, Any]) -> None:
    """Until cancelled, check each running container that matches `filters` while its health is `starting`."""
    known_ids: set[str] = set()
    async with asyncio.TaskGroup() as task_group:
        while True:
            with contextlib.suppress(TrialError):  # The caller's own requests report a failing engine.
                for container in await engine.call_api(engine.api.containers, filters=filters):
                    if container["Id"] not in known_ids:
                        known_ids.add(container["Id"])
                        task_group.create_task(_check_container(engine, container["Id"]))
            await asyncio.sleep(DISCOVERY_INTERVAL_SEC)


async def _check_container(engine: DockerEngine, container_id: str) -> None:
    api: Any = engine.api
    url = f"{api.base_url}/v4.0.0/libpod/containers/{container_id}/healthcheck"
    previous_log = None
    with contextlib.suppress(TrialError):
        while True:
            inspection = await engine.call_api(api.inspect_container, container_id)
            if get_health_status(inspection) != "starting" or not inspection["State"]["Running"]:
                return
            log = inspection["State"]["Health"].get("Log") or None
            if log == previous_log:  # Otherwise Podman has run the check itself.
                await engine.call_api(api.get, url)
                inspection = await engine.call_api(api.inspect_container, container_id)
                log = inspection["State"]["Health"].get("Log") or None
            previous_log = log
            interval_ns = inspection["Config"]["Healthcheck"].get("Interval") or 0
            await asyncio.sleep(interval_ns / 1e9 or DEFAULT_CHECK_INTERVAL_SEC)


def get_health_status(inspection: dict[str, Any]) -> str | None:
    """Return `starting`, `healthy` or `unhealthy`, or None if the container has no health check."""
    return (inspection["State"].get("Health") or {}).get("Status") or None
