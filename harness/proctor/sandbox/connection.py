"""The host's connection to a supervisor: requests, and the TCP connections that are forwarded over it."""

import asyncio
import itertools
import json
from collections.abc import Callable
from struct import Struct
from typing import Any, cast

from proctor.errors import SandboxError, TrialError
from proctor.guest import wire

FrameHandler = Callable[[int, bytes], None]
ProtocolFactory = Callable[[], asyncio.Protocol]

# The supervisor reports Linux's error numbers, which may differ from the host's `errno` module.
LINUX_ENOSPC = 28
LINUX_ECONNREFUSED = 111
LINUX_EDQUOT = 122

DOCKER_FRAME_HEADER = Struct("!BBxxI")
DOCKER_STDOUT = 1
MAX_CHANNELS = 1024
MAX_BYTES_WHILE_PAUSED = 64 * 1024 * 1024
MAX_STDERR_BYTES = 2000
CLOSE_DELAY_ITERATIONS = 10
"""Event loop iterations that a server needs to start handling a request that has arrived.

A server drops the requests of a closed connection, but a call must be recorded even if its client has exited.
"""


class SupervisorRequestError(TrialError):
    """The supervisor could not carry out a request, usually because of the state of a file."""


class PortClosedError(TrialError):
    """Nothing listens at the address that the supervisor was asked to connect to."""


class SupervisorDisconnectedError(SandboxError):
    """The connection to the supervisor closed. The backend determines whether the agent caused that."""


class SupervisorConnection(asyncio.Protocol):
    """Multiplexes requests and TCP connections over the supervisor's standard input and output."""

    def __init__(self, *, multiplexed: bool) -> None:
        """`multiplexed` means that standard output and error arrive wrapped in Docker's frames."""
        self._docker_decoder = wire.FrameDecoder(DOCKER_FRAME_HEADER) if multiplexed else None
        self._decoder = wire.FrameDecoder()
        self._stream_ids = itertools.count(2, 2)
        self._pending_requests: dict[int, tuple[asyncio.Future[Any], FrameHandler | None]] = {}
        self._listeners: dict[int, ProtocolFactory] = {}
        self._error_output = b""
        self._has_sent_eof = False
        self._output_buffer = bytearray()
        self.channels: dict[int, ChannelTransport] = {}
        self.writable = asyncio.Event()
        self.disconnected = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.writable.set()

    def data_received(self, data: bytes) -> None:
        try:
            chunks = [(DOCKER_STDOUT, 0, data)]
            if self._docker_decoder:
                chunks = self._docker_decoder.decode_frames(data)
            for source, _, chunk in chunks:
                if source == DOCKER_STDOUT:
                    for frame in self._decoder.decode_frames(chunk):
                        self._dispatch_frame(*frame)
                else:
                    self._error_output = (self._error_output + chunk)[-MAX_STDERR_BYTES:]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            self._error_output = f"Its supervisor sent an invalid frame: {error}".encode()
            self.transport.abort()

    def _dispatch_frame(self, kind: int, stream_id: int, payload: bytes) -> None:
        if channel := self.channels.get(stream_id):
            channel.handle_frame(kind, payload)
        elif kind == wire.OPEN:
            if len(self.channels) >= MAX_CHANNELS:
                raise ValueError(f"more than {MAX_CHANNELS} connections are open")
            protocol_factory = self._listeners[int(payload)]
            ChannelTransport(self, stream_id, protocol_factory())
        elif stream_id in self._pending_requests:
            future, frame_handler = self._pending_requests[stream_id]
            if future.done():
                return
            if kind == wire.REPLY:
                future.set_result(dict(json.loads(payload)))
            elif frame_handler:
                try:
                    frame_handler(kind, payload)
                except OSError as error:  # For example, the host's disk is full.
                    future.set_exception(error)

    def connection_lost(self, exc: Exception | None) -> None:
        self.disconnected.set()
        self.writable.set()
        for channel in list(self.channels.values()):
            channel.handle_frame(wire.CLOSE, b"")
        for future, _ in self._pending_requests.values():
            if not future.done():
                future.set_exception(self._create_disconnected_error())

    def _create_disconnected_error(self) -> SupervisorDisconnectedError:
        detail = self._error_output.decode(errors="replace")
        return SupervisorDisconnectedError(f"the sandbox stopped unexpectedly. {detail}".strip())

    def pause_writing(self) -> None:
        self.writable.clear()
        for channel in self.channels.values():
            channel.update_backpressure()

    def resume_writing(self) -> None:
        self.writable.set()
        for channel in self.channels.values():
            channel.update_backpressure()

    def send_eof(self) -> None:
        """Close the supervisor's input, which makes it exit."""
        self._flush_output()
        self._has_sent_eof = True
        self.transport.write_eof()

    def send_frame(self, kind: int, stream_id: int, payload: bytes = b"") -> None:
        """Send `payload` by the event loop's next iteration, unless the connection is closed."""
        if self._has_sent_eof or self.transport.is_closing():
            return
        if not self._output_buffer:
            asyncio.get_running_loop().call_soon(self._flush_output)
        max_bytes = wire.CHUNK_BYTES if kind == wire.DATA else wire.MAX_PAYLOAD_BYTES
        for offset in range(0, len(payload) or 1, max_bytes):
            self._output_buffer += wire.encode_frame(kind, stream_id, payload[offset : offset + max_bytes])
            if len(self._output_buffer) >= wire.MAX_BUFFERED_BYTES:
                self._flush_output()

    def _flush_output(self) -> None:
        data, self._output_buffer = self._output_buffer, bytearray()
        if data and not self.transport.is_closing():
            self.transport.write(data)

    def send_notification(self, method: str, **arguments: object) -> int:
        """Call the supervisor's `do_<method>` without waiting for a reply. Return the stream id."""
        stream_id = next(self._stream_ids)
        self.send_frame(wire.REQUEST, stream_id, json.dumps({"method": method, **arguments}).encode())
        return stream_id

    async def send_request(
        self, method: str, frame_handler: FrameHandler | None = None, /, **arguments: object
    ) -> dict[str, Any]:
        """Call the supervisor's `do_<method>` and return its reply. `frame_handler` gets earlier frames."""
        return await self._wait_for_reply(self.send_notification(method, **arguments), frame_handler)

    async def _wait_for_reply(self, stream_id: int, frame_handler: FrameHandler | None) -> dict[str, Any]:
        if self.disconnected.is_set():
            raise self._create_disconnected_error()
        future: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self._pending_requests[stream_id] = future, frame_handler
        try:
            reply = await future
        finally:
            del self._pending_requests[stream_id]
        if "error" not in reply:
            return reply
        if reply.get("errno") in (LINUX_ENOSPC, LINUX_EDQUOT):
            raise SandboxError(f"in the sandbox: {reply['error']}; free disk space, and use --resume")
        if reply.get("errno") == LINUX_ECONNREFUSED:
            raise PortClosedError(f"in the sandbox: {reply['error']}")
        raise SupervisorRequestError(f"in the sandbox: {reply['error']}")

    async def open_listener(
        self, protocol_factory: ProtocolFactory, host: str = "127.0.0.1", port: int = 0
    ) -> int:
        """Listen on `host` and `port` in the sandbox, served by `protocol_factory`. Return the bound port."""
        stream_id = self.send_notification("open_listener", host=host, port=port)
        self._listeners[stream_id] = protocol_factory
        reply = await self._wait_for_reply(stream_id, None)
        return int(reply["port"])

    async def open_connection(self, host: str, port: int, protocol: asyncio.Protocol) -> "ChannelTransport":
        """Connect `protocol` to `host` and `port` from inside the sandbox's network."""
        channel = ChannelTransport(self, next(self._stream_ids), protocol)
        try:
            await self.send_request("open_connection", channel_id=channel.stream_id, host=host, port=port)
        except TrialError:
            channel.handle_frame(wire.CLOSE, b"")
            raise
        return channel


class ChannelTransport(asyncio.Transport):
    """An asyncio transport for one TCP connection in the sandbox. It registers itself with `connection`."""

    def __init__(self, connection: SupervisorConnection, stream_id: int, protocol: asyncio.Protocol) -> None:
        super().__init__()
        self.stream_id = stream_id
        self._connection = connection
        self._protocol = protocol
        self._is_closing = False
        self._is_peer_buffer_full = False
        self._is_writing_paused = False
        self._is_reading_paused = False
        self._bytes_while_paused = 0
        connection.channels[stream_id] = self
        protocol.connection_made(self)

    def handle_frame(self, kind: int, payload: bytes) -> None:
        if kind == wire.DATA and not self._is_closing:
            if self._is_reading_paused:
                self._bytes_while_paused += len(payload)
            if self._bytes_while_paused > MAX_BYTES_WHILE_PAUSED:
                self.close()
            else:
                self._protocol.data_received(payload)
        elif kind == wire.CLOSE:
            del self._connection.channels[self.stream_id]
            self._schedule_close(CLOSE_DELAY_ITERATIONS)
        elif kind in (wire.PAUSE, wire.RESUME):
            self._is_peer_buffer_full = kind == wire.PAUSE
            self.update_backpressure()

    def update_backpressure(self) -> None:
        """Pause the protocol's writing while the peer's buffer or the supervisor connection is full."""
        should_pause = self._is_peer_buffer_full or not self._connection.writable.is_set()
        if should_pause == self._is_writing_paused or self._is_closing:
            return
        self._is_writing_paused = should_pause
        if should_pause:
            self._protocol.pause_writing()
        else:
            self._protocol.resume_writing()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._is_closing:
            self._connection.send_frame(wire.DATA, self.stream_id, bytes(data))

    def close(self) -> None:
        if not self._is_closing:
            self._connection.send_frame(wire.CLOSE, self.stream_id)
            self._mark_closed()

    abort = close

    def _schedule_close(self, delay_iterations: int) -> None:
        if delay_iterations and not self._is_closing:
            asyncio.get_running_loop().call_soon(self._schedule_close, delay_iterations - 1)
        else:
            self._mark_closed()

    def _mark_closed(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    def is_closing(self) -> bool:
        return self._is_closing

    def can_write_eof(self) -> bool:
        return False

    def pause_reading(self) -> None:
        if not self._is_reading_paused:
            self._is_reading_paused = True
            self._connection.send_frame(wire.PAUSE, self.stream_id)

    def resume_reading(self) -> None:
        if self._is_reading_paused:
            self._is_reading_paused = False
            self._bytes_while_paused = 0
            self._connection.send_frame(wire.RESUME, self.stream_id)
