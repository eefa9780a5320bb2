"""Connects to the Docker engine, checks that it responds, and waits for it to recover."""

import asyncio
import contextlib
import os
import time

import docker
from docker.errors import DockerException

MAX_API_CONNECTIONS = 32
CONNECT_TIMEOUT_SEC = 10
PING_TIMEOUT_SEC = 4
"""An engine that takes longer has hung: a ping needs no work, however busy the engine is."""
ENGINE_RECOVERY_TIMEOUT_SEC = 60
"""How long all the trials of a run wait for an unreachable engine."""
RECOVERY_POLL_INTERVAL_SEC = 0.25


def connect_to_engine(timeout: int = 600, version: str | None = None) -> docker.APIClient:
    """Return a client whose requests time out after `timeout` seconds. With no `version`, query for it."""
    api = docker.from_env(timeout=timeout, version=version, max_pool_size=MAX_API_CONNECTIONS).api
    api.trust_env = False  # Looking up proxy settings takes as long as the request itself.
    return api


def describe_connection_error(error: BaseException) -> str:
    """Return a message with the cause of, and the remedy for, an `error` from `connect_to_engine`."""
    address = os.environ.get("DOCKER_HOST", "its default socket")
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    if any(isinstance(cause, NameError | ImportError) for cause in causes):  # The SDK lacks its SSH adapter.
        remedy = (
            "ssh:// is not supported, so run `ssh -NL /tmp/docker.sock:/var/run/docker.sock HOST`, "
            "and set DOCKER_HOST=unix:///tmp/docker.sock"
        )
    elif any(isinstance(cause, PermissionError) for cause in causes):
        remedy = "add this user to the `docker` group"
    elif any(isinstance(cause, FileNotFoundError | ConnectionRefusedError) for cause in causes):
        remedy = "start it, or set DOCKER_HOST"
    else:
        remedy = f"check it, or set DOCKER_HOST ({causes[-1]})"
    return f"cannot connect to the Docker engine at {address}; {remedy}"


class EngineHealthMonitor:
    """Tracks an engine outage for all the trials of a run. Setting `is_closing` ends every wait."""

    def __init__(self, api: docker.APIClient) -> None:
        self.is_closing = False
        self._api = api
        self._pending_ping: asyncio.Future[bool] | None = None
        self._outage_start_time: float | None = None

    async def ping_engine(self) -> bool:
        """Return True if the engine responds within PING_TIMEOUT_SEC. Concurrent callers share one ping."""
        if not self._pending_ping or self._pending_ping.done():
            self._pending_ping = asyncio.ensure_future(asyncio.to_thread(self._send_ping))
        return await asyncio.shield(self._pending_ping)

    def _send_ping(self) -> bool:
        with contextlib.suppress(OSError):
            self._api.get(f"{self._api.base_url}/_ping", timeout=PING_TIMEOUT_SEC)
            return True
        return False

    async def wait_for_engine(self) -> bool:
        """Poll the engine for up to ENGINE_RECOVERY_TIMEOUT_SEC. Return True if any ping failed.

        Without this wait, an engine restart would exhaust the retries of one trial after another.
        """
        has_failed = False
        while not self.is_closing:
            if await self._is_accepting_connections():
                self._outage_start_time = None
                break
            has_failed = True
            if self._outage_start_time is None:
                self._outage_start_time = time.monotonic()
            if time.monotonic() - self._outage_start_time > ENGINE_RECOVERY_TIMEOUT_SEC:
                break
            await asyncio.sleep(RECOVERY_POLL_INTERVAL_SEC)
        return has_failed

    async def _is_accepting_connections(self) -> bool:
        with contextlib.suppress(DockerException, OSError):
            if await self.ping_engine():
                # An engine that is shutting down still responds on existing connections, so open a new one.
                api = await asyncio.to_thread(connect_to_engine, CONNECT_TIMEOUT_SEC)
                api.close()
                return True
        return False

    async def is_unreachable(self) -> bool:
        """Return True if a ping fails, and the engine does not recover during `wait_for_engine`."""
        if await self.ping_engine():
            return False
        await self.wait_for_engine()
        return self.is_closing or self._outage_start_time is not None
