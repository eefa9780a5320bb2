"""Keeps a sandbox that has a public network away from the engine's host and from link-local addresses."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from ipaddress import IPv4Address, IPv4Network, ip_network
from itertools import islice
from typing import Any, NamedTuple

from proctor.errors import TrialError
from proctor.sandbox.base import Image, Sandbox
from proctor.sandbox.docker.engine import DockerEngine
from proctor.sandbox.docker.images import ImageStore
from proctor.tasks.host_rules import HostRule

DEFAULT_POOL_GATEWAYS = (
    *(f"172.{octet}.0.1" for octet in range(17, 32)),
    *(f"192.168.{octet}.1" for octet in range(0, 256, 16)),
)
"""The addresses that the host acquires when Docker creates more networks during the run."""
MAX_POOL_GATEWAYS = 256
"""How many such addresses are blocked if the engine reports its own pools, as Podman does."""
NETWORK_ADMIN_CONFIG = {"CapDrop": ["ALL"], "CapAdd": ["NET_ADMIN"]}


class HostNetwork(NamedTuple):
    addresses: list[str]
    """The addresses that the engine's host has, or may acquire during the run."""
    nameservers: list[str]
    """The engine's DNS servers, which a user-defined network hides behind a loopback resolver."""


class HostIsolator:
    """`allowed_hosts`, the values of --allow-host, stay reachable if they are addresses or networks."""

    def __init__(self, engine: DockerEngine, images: ImageStore, allowed_hosts: Sequence[str]) -> None:
        self._engine = engine
        self._images = images
        rules = map(HostRule.parse, allowed_hosts)
        self._exceptions = [
            (str(rule.host), rule.port) for rule in rules if isinstance(rule.host, IPv4Network)
        ]

    async def restrict_routes(self, sandbox: Sandbox) -> None:
        """Restrict the network namespace of `sandbox`, which was started with NETWORK_ADMIN_CONFIG."""
        if host := await self.get_host_network():
            await sandbox.connection.send_request(
                "block_destinations",
                host_addresses=host.addresses,
                nameservers=host.nameservers,
                exceptions=self._exceptions,
            )

    async def get_host_network(self) -> HostNetwork | None:
        """Inspect the engine's host once per run. Return None if every address is allowed."""
        if ("0.0.0.0/0", None) in self._exceptions:
            return None
        return await self._images.cache.get_or_compute("host-network", self._inspect_host_network)

    async def restrict_container(self, container_id: str) -> None:
        """Restrict the network namespace of a running container, from another that joins it briefly."""
        host_config = NETWORK_ADMIN_CONFIG | {"NetworkMode": f"container:{container_id}"}
        try:
            async with self._start_helper(host_config) as helper:
                await self.restrict_routes(helper)
        except TrialError:  # A one-shot service may have exited meanwhile.
            inspection = await self._engine.call_api(self._engine.api.inspect_container, container_id)
            if inspection["State"]["Running"]:
                raise

    async def _inspect_host_network(self) -> HostNetwork:
        async with self._start_helper(
            {"NetworkMode": "host", "UsernsMode": "host", "CapDrop": ["ALL"]}
        ) as helper:
            addresses = (await helper.connection.send_request("list_local_addresses"))["addresses"]
            nameservers = await _list_nameservers(helper)
        if not nameservers or any(IPv4Address(server).is_loopback for server in nameservers):
            # The engine gives containers other servers, such as those behind systemd-resolved.
            async with self._start_helper({"NetworkMode": "none", "CapDrop": ["ALL"]}) as helper:
                nameservers = await _list_nameservers(helper)
        return HostNetwork([*addresses, *await self._list_pool_gateways()], nameservers)

    async def _list_pool_gateways(self) -> list[str]:
        pools = (await self._engine.get_info()).get("DefaultAddressPools") or ()
        subnets = (
            subnet
            for pool in pools
            if isinstance(network := ip_network(pool["Base"], strict=False), IPv4Network)
            for subnet in network.subnets(new_prefix=max(pool["Size"], network.prefixlen))
        )
        return [*(str(subnet[1]) for subnet in islice(subnets, MAX_POOL_GATEWAYS)), *DEFAULT_POOL_GATEWAYS]

    @contextlib.asynccontextmanager
    async def _start_helper(self, host_config: dict[str, Any]) -> AsyncIterator[Sandbox]:
        image = Image((await self._images.get_default_image())["Id"], "/", {})
        runtime_config = await self._images.get_runtime_host_config()
        async with self._engine.start_sandbox(image, runtime_config | host_config) as helper:
            yield helper


async def _list_nameservers(sandbox: Sandbox) -> list[str]:
    return list((await sandbox.connection.send_request("list_nameservers"))["addresses"])
