"""A pool of network namespaces. Creating one takes as long as starting two containers, so trials reuse them.

Each namespace belongs to an idle holder container on a bridge, and a trial's containers join it.
"""

import asyncio
import contextlib
import re
import secrets
from collections.abc import AsyncIterator
from typing import Any

from proctor.errors import SandboxError, TrialError
from proctor.sandbox.base import Image, Sandbox
from proctor.sandbox.docker.engine import DockerEngine
from proctor.sandbox.docker.host_isolation import NETWORK_ADMIN_CONFIG, HostIsolator
from proctor.sandbox.docker.images import ImageStore

BRIDGE_NAME = "proctor"
MTU_OPTION = "com.docker.network.driver.mtu"


class NetworkPool:
    def __init__(self, engine: DockerEngine, images: ImageStore, host_isolator: HostIsolator) -> None:
        self._host_isolator = host_isolator
        self._engine = engine
        self._images = images
        self._idle_holders: list[Sandbox] = []
        self._exit_stack = contextlib.AsyncExitStack()

    @contextlib.asynccontextmanager
    async def lease_network(self) -> AsyncIterator[Sandbox]:
        """Yield a holder whose network a trial can join. It is reused only if the block succeeds."""
        self._idle_holders = [
            holder for holder in self._idle_holders if not holder.connection.disconnected.is_set()
        ]
        holder = self._idle_holders.pop() if self._idle_holders else await self._start_holder()
        try:
            yield holder
            # If the holder has stopped, the trial ran without a network, which is not the agent's fault.
            await holder.connection.send_request("close_connections")
        except BaseException as error:
            has_stopped = holder.connection.disconnected.is_set()
            holder.connection.transport.abort()  # The trial's processes may still be using the network.
            if has_stopped and isinstance(error, TrialError):
                raise SandboxError(
                    f"container {holder.id[:12]}, which holds the trial's network namespace, stopped"
                ) from error
            raise
        self._idle_holders.append(holder)

    async def _start_container(self) -> Sandbox:
        image = Image((await self._images.get_default_image())["Id"], "/", {})
        host_config = await self._images.get_runtime_host_config() | {
            "NetworkMode": await self._get_isolated_network(),
            "Sysctls": {"net.ipv4.tcp_max_tw_buckets": "0"},  # No TIME_WAIT blocks the next trial's ports.
            **NETWORK_ADMIN_CONFIG,
        }
        return await self._exit_stack.enter_async_context(self._engine.start_sandbox(image, host_config))

    async def _start_holder(self) -> Sandbox:
        # `restrict_routes` needs the host's network, whose inspection also starts a container.
        holder, _ = await asyncio.gather(self._start_container(), self._host_isolator.get_host_network())
        await self._host_isolator.restrict_routes(holder)
        holder.network_mode = f"container:{holder.id}"
        resolver_files = await holder.read_resolver_files()
        # On Podman, a container that joins the holder's network keeps its own hostname.
        hostname = resolver_files["/etc/hostname"].strip()
        holder.resolver_files = {
            path: re.sub(rf"(?<!\S){re.escape(hostname)}(?!\S)", "$HOSTNAME", content)
            for path, content in resolver_files.items()
        }
        return holder

    async def _get_isolated_network(self) -> str:
        """Return the id of a network for one holder, on which it cannot reach another holder."""
        if not await self._engine.is_podman():
            return await self._images.cache.get_or_compute(BRIDGE_NAME, self._find_or_create_bridge)
        # Podman ignores `enable_icc`, and isolates only whole networks.
        call_api, api = self._engine.call_api, self._engine.api
        name = f"{BRIDGE_NAME}-{secrets.token_hex(6)}"
        options = {"isolate": "true", MTU_OPTION: await get_default_mtu(self._engine)}
        self._engine.has_labelled_networks = True
        await call_api(api.create_network, name, "bridge", options, labels=self._engine.labels)
        return name

    async def _find_or_create_bridge(self) -> str:
        """Return the id of a bridge network on which containers cannot reach each other."""
        if not await self._list_bridges():
            options = {
                "com.docker.network.bridge.enable_icc": "false",
                MTU_OPTION: await get_default_mtu(self._engine),
            }
            with contextlib.suppress(TrialError):  # A concurrent run may have created it.
                await self._engine.call_api(
                    self._engine.api.create_network, BRIDGE_NAME, "bridge", options, check_duplicate=True
                )
        bridges = await self._list_bridges()
        if not bridges:
            raise TrialError(f"cannot create the Docker network `{BRIDGE_NAME}`; try `docker network prune`")
        return str(bridges[0]["Id"])

    async def _list_bridges(self) -> list[Any]:
        return list(await self._engine.call_api(self._engine.api.networks, names=[f"^{BRIDGE_NAME}$"]))

    async def close(self) -> None:
        await self._exit_stack.aclose()


async def get_default_mtu(engine: DockerEngine) -> str:
    """Return the MTU of the engine's default bridge, which new networks do not inherit."""
    bridge = await engine.call_api(engine.api.inspect_network, "bridge")
    return str(bridge["Options"].get(MTU_OPTION, "1500"))
