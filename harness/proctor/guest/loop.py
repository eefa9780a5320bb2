"""The supervisor's event loop: moves bytes between file descriptors and frames to or from the host."""

from __future__ import annotations

import _socket
import os
import select

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

MAX_CONNECTIONS = 512
MAX_FLUSH_READS = 64
"""Enough reads to empty a socket's buffer, without waiting for a process that keeps writing."""


class EventLoop:
    """A select() loop. `readers` and `writers` map a file descriptor to its callback."""

    def __init__(self) -> None:
        self.readers: dict[int, Callable[[], object]] = {}
        self.writers: dict[int, Callable[[], object]] = {}
        self.connections: dict[int, ForwardedConnection] = {}
        self._listeners: dict[int, _socket.socket] = {}
        self._last_stream_id = -1
        self._output_buffer = bytearray()

    def send_frame(self, kind: int, stream_id: int, payload: object = b"") -> None:
        """Buffer a frame for the host. A `payload` that is not bytes is encoded as JSON."""
        encoded_payload = payload if isinstance(payload, bytes) else wire.encode_json(payload)
        self._output_buffer += wire.encode_frame(kind, stream_id, encoded_payload)
        if len(self._output_buffer) >= wire.MAX_BUFFERED_BYTES:
            self._flush_output()

    def _flush_output(self) -> None:
        while self._output_buffer:
            del self._output_buffer[: os.write(1, self._output_buffer)]

    def dispatch_events(self, timeout: float | None) -> None:
        """Wait up to `timeout` seconds for ready descriptors, and run their callbacks."""
        self._flush_output()
        readable, writable, _ = select.select(self.readers, self.writers, (), timeout)
        for descriptors, callbacks in (writable, self.writers), (readable, self.readers):
            for descriptor in descriptors:
                if descriptor in callbacks:  # An earlier callback may have removed it.
                    callbacks[descriptor]()
        self._flush_output()

    def open_listener(self, listener_id: int, host: str, port: int) -> int:
        """Listen on `host` and `port`, forwarding each connection to the host. Return the bound port."""
        listener = self._listeners[listener_id] = _socket.socket()
        listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)  # Each step reopens its listeners.
        listener.bind((host, port))
        listener.listen(MAX_CONNECTIONS)
        listener.setblocking(False)
        self.readers[listener.fileno()] = lambda: self._accept_connection(listener_id)
        return int(listener.getsockname()[1])

    def _accept_connection(self, listener_id: int) -> bool:
        """Accept one connection. Return False if none was pending."""
        try:
            descriptor, _ = self._listeners[listener_id]._accept()  # type: ignore[attr-defined]
        except OSError:
            return False
        if len(self.connections) >= MAX_CONNECTIONS:
            os.close(descriptor)
            return True
        self._last_stream_id += 2
        self.send_frame(wire.OPEN, self._last_stream_id, listener_id)
        ForwardedConnection(self, self._last_stream_id, _socket.socket(fileno=descriptor)).read_socket()
        return True

    def flush_connections(self) -> None:
        """Forward all pending data to the host, so that a request sent just before an exit is recorded."""
        for listener_id in self._listeners:
            for _ in range(MAX_CONNECTIONS):
                if not self._accept_connection(listener_id):
                    break
        for connection in list(self.connections.values()):
            for _ in range(MAX_FLUSH_READS):
                if not connection.read_socket():
                    break

    def close_sockets(self) -> None:
        """Close every listener and connection."""
        for listener in self._listeners.values():
            del self.readers[listener.fileno()]
            listener.close()
        self._listeners.clear()
        for connection in list(self.connections.values()):
            connection.close()


class ForwardedConnection:
    """A TCP connection in the sandbox that is forwarded to the host. It registers itself with `loop`."""

    def __init__(self, loop: EventLoop, stream_id: int, socket: _socket.socket) -> None:
        self._loop = loop
        self._stream_id = stream_id
        self._socket = socket
        self._descriptor = socket.fileno()
        self._write_buffer = bytearray()
        self._is_closing = False
        self._is_buffer_full = False
        socket.setblocking(False)
        socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        loop.connections[stream_id] = self
        loop.readers[self._descriptor] = self.read_socket

    def read_socket(self) -> bool:
        """Forward one chunk to the host, or close at EOF. Return True if data was forwarded."""
        try:
            data = self._socket.recv(wire.CHUNK_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if data:
            self._loop.send_frame(wire.DATA, self._stream_id, data)
        else:
            self.close()
        return bool(data)

    def handle_frame(self, kind: int, payload: bytes) -> None:
        if kind == wire.PAUSE:
            self._loop.readers.pop(self._descriptor, None)
        elif kind == wire.RESUME:
            self._loop.readers[self._descriptor] = self.read_socket
        else:
            self._write_buffer += payload
            if kind == wire.CLOSE:
                self._is_closing = True
            self._write_socket()

    def _write_socket(self) -> None:
        """Write as much of the buffer as the socket accepts, and apply backpressure to the host."""
        try:
            if self._write_buffer:
                sent_bytes = self._socket.send(self._write_buffer)
                del self._write_buffer[:sent_bytes]
        except BlockingIOError:
            pass
        except OSError:
            self._write_buffer.clear()  # The peer has closed, but the data that it sent must still be read.
        is_buffer_full = len(self._write_buffer) > wire.MAX_PAYLOAD_BYTES
        if is_buffer_full != self._is_buffer_full:
            self._is_buffer_full = is_buffer_full
            self._loop.send_frame(wire.PAUSE if is_buffer_full else wire.RESUME, self._stream_id)
        if self._write_buffer:
            self._loop.writers[self._descriptor] = self._write_socket
        elif self._is_closing:
            self.close()
        else:
            self._loop.writers.pop(self._descriptor, None)

    def close(self) -> None:
        self._loop.readers.pop(self._descriptor, None)
        self._loop.writers.pop(self._descriptor, None)
        del self._loop.connections[self._stream_id]
        self._socket.close()
        self._loop.send_frame(wire.CLOSE, self._stream_id)
