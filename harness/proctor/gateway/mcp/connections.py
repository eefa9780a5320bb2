"""HTTP connections from the host to an address in a sandbox's network namespace."""

import asyncio
import socket
import ssl
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

from proctor.errors import TrialError
from proctor.sandbox.connection import PortClosedError, SupervisorConnection
from proctor.sandbox.service_proxy import TcpRelay


class _SandboxConnector(aiohttp.BaseConnector):
    """Opens each connection through a sandbox's supervisor."""

    def __init__(self, connection: SupervisorConnection, host_override: str | None) -> None:
        super().__init__(force_close=True, limit=0)
        self._connection = connection
        self._host_override = host_override

    async def _create_connection(
        self, req: aiohttp.ClientRequest, traces: Any, timeout: Any
    ) -> ResponseHandler:
        loop = asyncio.get_running_loop()
        # asyncio can run TLS only over a real socket, so a socket pair is relayed to the supervisor.
        client_socket, relay_socket = socket.socketpair()
        tls_options: dict[str, Any] = {}
        if req.is_ssl():
            tls_options = {"ssl": ssl.create_default_context(), "server_hostname": req.host}
        try:
            _, relay = await loop.create_connection(TcpRelay, sock=relay_socket)
            await self._connection.open_connection(
                self._host_override or req.host, req.port or 80, relay.peer
            )
            _, handler = await loop.create_connection(
                lambda: ResponseHandler(loop), sock=client_socket, **tls_options
            )
        except TrialError as error:
            client_socket.close()
            error_type = ConnectionRefusedError if isinstance(error, PortClosedError) else ConnectionError
            raise error_type(error) from None
        except BaseException:
            client_socket.close()
            raise
        return handler


def create_http_session(
    connection: SupervisorConnection, host_override: str | None = None
) -> aiohttp.ClientSession:
    """Return an HTTP client in the network of `connection`. `host_override` replaces each URL's host."""
    return aiohttp.ClientSession(
        connector=_SandboxConnector(connection, host_override),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )
