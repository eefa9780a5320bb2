"""`network_mode: allowlist`: an HTTP proxy on the sandbox's loopback. The sandbox itself has no network."""

import asyncio
import re
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_network
from urllib.parse import urlsplit

from opentelemetry.trace import Span, SpanKind

from proctor.errors import TrialError
from proctor.sandbox.connection import SupervisorConnection
from proctor.tasks.host_rules import HOSTNAME_PATTERN, HostRule, parse_ip_address
from proctor.tracing import AttributeValue, TrialTrace, set_span_error
from proctor.utils.http_headers import CONNECTION_HEADERS

MAX_TOTAL_CONNECTIONS = 20_000
MAX_CONCURRENT_CONNECTIONS = 128
CONNECT_TIMEOUT_SEC = 20
MAX_HOSTNAME_LENGTH = 253
MAX_METHOD_LENGTH = 20

_REQUEST_LINE = re.compile(r"([A-Z]+) ([!-~]+) (HTTP/1\.[01])")
_REMOVED_HEADER_PREFIXES = ("host:", "proxy-", *(f"{name}:" for name in CONNECTION_HEADERS))
_TLS_HANDSHAKE_RECORD_TYPE = 0x16
_LOOPBACK_RULES = [HostRule(ip_network("127.0.0.1")), HostRule(ip_network("::1"))]

_StreamPair = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class EgressDeniedError(Exception):
    """The destination of a connection is not in the task's `allowed_hosts`."""


@dataclass(frozen=True)
class _ProxyRequest:
    method: str
    host: str
    port: int
    upstream_head: bytes
    """The request line and headers to send upstream. Empty for a CONNECT tunnel."""


@dataclass
class _ByteCounts:
    sent: int = 0
    received: int = 0


class EgressProxy:
    """Forwards connections to `allowed_hosts` only, and records each as a child span of `parent_span`."""

    def __init__(self, allowed_hosts: Sequence[str], trace: TrialTrace, parent_span: Span) -> None:
        try:
            self._rules = [HostRule.parse(entry) for entry in allowed_hosts]
        except ValueError as error:
            raise TrialError(f"allowed_hosts: {error}") from None
        self._trace = trace
        self._parent_span = parent_span
        self._connection_tasks: set[asyncio.Task[None]] = set()
        self._connection_count = 0
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_CONNECTIONS)
        self.local_servers: dict[tuple[str, int], Callable[[], asyncio.Protocol]] = {}
        """Servers on the sandbox's loopback interface, by host and port, for clients that use the proxy."""

    async def start_listening(self, connection: SupervisorConnection) -> dict[str, str]:
        """Listen on the sandbox's loopback interface, and return the proxy environment variables."""
        port = await connection.open_listener(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._accept_connection)
        )
        listed_hosts = {
            rule.host if isinstance(rule.host, str) else str(rule.host[0]) for rule in self._rules
        }
        no_proxy = ",".join(host for host in ("127.0.0.1", "localhost") if host not in listed_hosts)
        url = f"http://127.0.0.1:{port}"
        environment = {"http_proxy": url, "https_proxy": url, "no_proxy": no_proxy}
        environment |= {name.upper(): value for name, value in environment.items()}
        return environment | {"NODE_USE_ENV_PROXY": "1"}

    async def close(self) -> None:
        """Reject new connections, and cancel the open ones."""
        self._connection_count = MAX_TOTAL_CONNECTIONS
        for task in self._connection_tasks:
            task.cancel()
        await asyncio.gather(*self._connection_tasks, return_exceptions=True)

    def _accept_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connection_count += 1
        if self._connection_count > MAX_TOTAL_CONNECTIONS:
            writer.close()
            return
        task = asyncio.create_task(self._handle_connection(reader, writer))
        self._connection_tasks.add(task)
        task.add_done_callback(self._connection_tasks.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            request = _parse_request_head(await reader.readuntil(b"\r\n\r\n"))
        except (ValueError, OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            message = "This is an HTTP proxy: send CONNECT, or a request with an absolute http:// URL."
            _write_error_response(writer, "400 Bad Request", message)
            return
        if (request.host, request.port) in self.local_servers:
            await self._forward_to_local_server(request, (reader, writer))
        else:
            await self._forward_to_remote_host(request, (reader, writer))

    async def _forward_to_local_server(self, request: _ProxyRequest, client: _StreamPair) -> None:
        proxy_socket, server_socket = socket.socketpair()
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(self.local_servers[request.host, request.port], server_socket)
        upstream = await asyncio.open_connection(sock=proxy_socket)
        await _relay_streams(client, upstream, request.upstream_head, _ByteCounts())

    async def _forward_to_remote_host(self, request: _ProxyRequest, client: _StreamPair) -> None:
        host, port = request.host, request.port
        _, client_writer = client
        attributes: dict[str, AttributeValue] = {
            "server.address": host,
            "server.port": port,
            "http.request.method": request.method,
        }
        span = self._trace.start_span(
            f"connect {host}:{port}", self._parent_span, attributes, SpanKind.CLIENT
        )
        is_allowed = False
        byte_counts = _ByteCounts()
        try:
            async with self._semaphore:
                addresses = await self._resolve_host(host, port)
                is_allowed = True
                sni_validator = None
                if not request.upstream_head:
                    sni_validator = _SniValidator(lambda name: self._require_allowed_host(name, port))
                upstream = await _connect_to_any(addresses, port)
                await _relay_streams(client, upstream, request.upstream_head, byte_counts, sni_validator)
        except EgressDeniedError as error:
            is_allowed = False
            set_span_error(span, "Refused", str(error))
            _write_error_response(client_writer, "403 Forbidden", str(error))
        except OSError as error:
            is_allowed = True
            message = f"{host}:{port} cannot be reached: {error.strerror or error!r}"
            set_span_error(span, "Unreachable", message)
            _write_error_response(client_writer, "502 Bad Gateway", message)
        finally:
            span.set_attribute("proctor.egress.allowed", is_allowed)
            span.set_attribute("proctor.egress.bytes_sent", byte_counts.sent)
            span.set_attribute("proctor.egress.bytes_received", byte_counts.received)
            span.end()

    def _require_allowed_host(self, host: str, port: int) -> None:
        if not any(rule.matches_host(host, port) for rule in self._rules):
            raise EgressDeniedError(f"{host}:{port} is not in the task's allowed_hosts.")

    async def _resolve_host(self, host: str, port: int) -> list[str]:
        """Return the allowed IP addresses of `host`. Only an allowed name is resolved, and only once."""
        self._require_allowed_host(host, port)
        entries = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        rules = self._rules + _LOOPBACK_RULES if host == "localhost" else self._rules
        resolved_addresses = dict.fromkeys(str(socket_address[0]) for *_, socket_address in entries)
        addresses = [address for address in resolved_addresses if _is_address_allowed(address, port, rules)]
        if not addresses:
            raise EgressDeniedError(
                f"{host} resolves to a private address, which allowed_hosts must list too."
            )
        return addresses


class _SniValidator:
    """Validates the server name in a TLS ClientHello, because one IP address can serve many hosts."""

    def __init__(self, require_allowed_name: Callable[[str], None]) -> None:
        self._require_allowed_name = require_allowed_name
        self._incoming = ssl.MemoryBIO()
        self._server_names: list[str | None] = []
        """Empty until the ClientHello is parsed. None means no server name, or a protocol other than TLS."""
        self._has_received_data = False
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = lambda _socket, name, _context: self._server_names.append(name)
        self._tls_server = context.wrap_bio(self._incoming, ssl.MemoryBIO(), server_side=True)

    def validate_chunk(self, chunk: bytes) -> None:
        """Raise EgressDeniedError if `chunk` completes a ClientHello for a name that is not allowed."""
        if not self._has_received_data and chunk[0] != _TLS_HANDSHAKE_RECORD_TYPE:
            self._server_names.append(None)
        self._has_received_data = True
        if self._server_names:
            return
        self._incoming.write(chunk)
        try:
            self._tls_server.do_handshake()
        except ssl.SSLError as error:  # Without a certificate, the handshake fails after the ClientHello.
            if not self._server_names and not isinstance(error, ssl.SSLWantReadError):
                raise EgressDeniedError(f"The TLS ClientHello cannot be parsed: {error.reason}.") from None
        for name in filter(None, self._server_names):
            self._require_allowed_name(name.lower())


def _is_address_allowed(address: str, port: int, rules: Sequence[HostRule]) -> bool:
    """Return whether `address` is a public unicast IP address, or one that `rules` list explicitly."""
    parsed_address = parse_ip_address(address)
    if parsed_address is None:
        return False
    if parsed_address.is_global and not parsed_address.is_multicast:
        return True
    return any(rule.matches_host(address, port) for rule in rules)


def _parse_request_head(head: bytes) -> _ProxyRequest:
    """Parse the request line and headers in `head`. Raises ValueError if they are not a proxy request."""
    request_line, *headers = head.decode("latin-1").splitlines()[:-1] or [""]
    match = _REQUEST_LINE.fullmatch(request_line)
    if not match:
        raise ValueError(f"invalid request line {request_line!r}")
    method, target, version = match.groups()
    url = urlsplit(f"//{target}" if method == "CONNECT" else target)
    host = (url.hostname or "").rstrip(".")
    if not _is_valid_host(host):
        raise ValueError(f"invalid host {host!r}")
    if method == "CONNECT":
        return _ProxyRequest(method, host, url.port or 443, b"")
    if url.scheme != "http":
        raise ValueError(f"unsupported URL scheme {url.scheme!r}")
    path = url.path or "/"
    if url.query:
        path += f"?{url.query}"
    # Each connection carries one request, whose Host header is the name that was validated.
    lines = [f"{method} {path} {version}", f"Host: {url.netloc.rpartition('@')[2]}", "Connection: close"]
    lines += [
        header for header in headers if header and not header.lower().startswith(_REMOVED_HEADER_PREFIXES)
    ]
    upstream_head = "\r\n".join([*lines, "", ""]).encode("latin-1")
    return _ProxyRequest(method[:MAX_METHOD_LENGTH], host, url.port or 80, upstream_head)


def _is_valid_host(host: str) -> bool:
    if "%" in host or len(host) > MAX_HOSTNAME_LENGTH:
        return False
    return bool(HOSTNAME_PATTERN.fullmatch(host) or parse_ip_address(host))


async def _connect_to_any(addresses: list[str], port: int) -> _StreamPair:
    """Connect to the first reachable one of `addresses`. All but the last get a shorter timeout."""
    for address in addresses[:-1]:
        with suppress(OSError):
            return await asyncio.wait_for(asyncio.open_connection(address, port), CONNECT_TIMEOUT_SEC / 4)
    return await asyncio.wait_for(asyncio.open_connection(addresses[-1], port), CONNECT_TIMEOUT_SEC)


async def _relay_streams(
    client: _StreamPair,
    upstream: _StreamPair,
    upstream_head: bytes,
    byte_counts: _ByteCounts,
    sni_validator: _SniValidator | None = None,
) -> None:
    """Copy data between `client` and `upstream` until either closes, and add it to `byte_counts`."""
    client_reader, client_writer = client
    upstream_reader, upstream_writer = upstream

    def on_client_chunk(chunk: bytes) -> None:
        if sni_validator:
            sni_validator.validate_chunk(chunk)
        byte_counts.sent += len(chunk)

    def on_upstream_chunk(chunk: bytes) -> None:
        byte_counts.received += len(chunk)

    if upstream_head:
        upstream_writer.write(upstream_head)
        byte_counts.sent += len(upstream_head)
    else:
        client_writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    copy_tasks = [
        asyncio.create_task(_copy_stream(client_reader, upstream_writer, on_client_chunk)),
        asyncio.create_task(_copy_stream(upstream_reader, client_writer, on_upstream_chunk)),
    ]
    try:
        finished_tasks, _ = await asyncio.wait(copy_tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in finished_tasks:
            task.result()
    finally:
        for task in copy_tasks:
            task.cancel()
        upstream_writer.close()


async def _copy_stream(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, on_chunk: Callable[[bytes], None]
) -> None:
    """Copy `reader` to `writer`, calling `on_chunk` before each chunk is written."""
    with suppress(OSError):
        while chunk := await reader.read(65536):
            on_chunk(chunk)
            writer.write(chunk)
            await writer.drain()


def _write_error_response(writer: asyncio.StreamWriter, status: str, message: str) -> None:
    body = f"Proctor: {message}\n".encode()
    head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    writer.write(head.encode() + body)
