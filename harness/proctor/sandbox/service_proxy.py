"""A proxy sandbox that takes a sidecar's hostnames, so that the host can intercept connections to it."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import cast

from proctor.errors import TrialError
from proctor.sandbox.connection import ProtocolFactory, SupervisorConnection


class ServiceProxy:
    """Accepts connections for the Compose `service`, through the proxy sandbox's `connection`."""

    def __init__(self, connection: SupervisorConnection, service: str, hostnames: Collection[str]) -> None:
        self.connection = connection
        self.service = service
        self.hostnames = hostnames
        self.port_handlers: dict[int, ProtocolFactory] = {}
        """The handler of each intercepted port. Connections to other ports are relayed to the service."""
        self._connect_tasks: set[asyncio.Task[None]] = set()

    async def open_listeners(self, ports: Collection[int]) -> None:
        for port in ports:
            await self.connection.open_listener(partial(self._create_protocol, port), "0.0.0.0", port)

    def _create_protocol(self, port: int) -> asyncio.Protocol:
        if protocol_factory := self.port_handlers.get(port):
            return protocol_factory()
        client_side = TcpRelay()
        connect_task = asyncio.create_task(self._connect_to_service(port, client_side.peer))
        self._connect_tasks.add(connect_task)
        connect_task.add_done_callback(self._connect_tasks.discard)
        return client_side

    async def _connect_to_service(self, port: int, service_side: "TcpRelay") -> None:
        with suppress(TrialError):  # A failure closes `service_side`, which closes the client's connection.
            await self.connection.open_connection(self.service, port, service_side)


class TcpRelay(asyncio.Protocol):
    """One side of a TCP relay. Forwards data, backpressure and close to `peer`."""

    def __init__(self, peer: "TcpRelay | None" = None) -> None:
        self.transport: asyncio.Transport | None = None
        self.peer: TcpRelay = peer or TcpRelay(self)
        self._buffer: bytearray | None = bytearray()
        """Data received before `peer` has connected. None once forwarding has started."""
        self._is_closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self.peer.transport:
            # Deferred, because a ChannelTransport has not yet sent its request to connect.
            asyncio.get_running_loop().call_soon(self.peer._start_forwarding)
            self._buffer = None
        else:
            self.transport.pause_reading()

    def _start_forwarding(self) -> None:
        assert self.transport and self.peer.transport
        buffered_data, self._buffer = self._buffer, None
        if buffered_data:
            self.peer.transport.write(buffered_data)
        if self._is_closed:
            self.peer.transport.close()
        else:
            self.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._buffer is not None:
            self._buffer += data
        elif self.peer.transport:
            self.peer.transport.write(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        if self.peer.transport and self._buffer is None:
            self.peer.transport.close()

    def pause_writing(self) -> None:
        if self.peer.transport:
            self.peer.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.peer.transport:
            self.peer.transport.resume_reading()
