"""Terminates TLS on a connection that a sandbox forwards. asyncio's public TLS API needs a real socket."""

import asyncio
import ssl
from contextlib import suppress
from typing import cast

_READ_BYTES = 65536


class TlsServerConnection(asyncio.Protocol, asyncio.Transport):
    """The protocol of an encrypted connection, and the transport of the `application` that it carries."""

    def __init__(self, context: ssl.SSLContext, application: asyncio.Protocol) -> None:
        asyncio.Transport.__init__(self, {"sslcontext": context})
        self._application = application
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._application.connection_made(self)

    def data_received(self, data: bytes) -> None:
        self._incoming.write(data)
        try:
            # The first read performs the handshake. After the client's close_notify, the connection stays
            # open until the sandbox closes it, so that a request just before it is still recorded.
            while plaintext := self._tls.read(_READ_BYTES):
                self._application.data_received(plaintext)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            self.close()
        self._send_records()

    def connection_lost(self, exc: Exception | None) -> None:
        self._application.connection_lost(exc)

    def pause_writing(self) -> None:
        self._application.pause_writing()

    def resume_writing(self) -> None:
        self._application.resume_writing()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        with suppress(ssl.SSLError):  # The connection has been shut down.
            self._tls.write(data)
        self._send_records()

    def close(self) -> None:
        with suppress(ssl.SSLError):  # This sends close_notify, and fails because there is no answer yet.
            self._tls.unwrap()
        self._send_records()
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def pause_reading(self) -> None:
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._transport.resume_reading()

    def _send_records(self) -> None:
        if (records := self._outgoing.read()) and not self._transport.is_closing():
            self._transport.write(records)
