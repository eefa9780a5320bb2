"""The wire protocol between the host and the supervisor, over the sandbox's standard input and output.

A frame has a kind, a stream id and a payload. The host gives its requests even stream ids, and the
supervisor gives the connections that it accepts odd ones.
"""

import _json
from struct import Struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REQUEST, REPLY, DATA, STDERR, ENTRY, OPEN, CLOSE, PAUSE, RESUME = range(9)

UPLOAD_STREAM_ID = 0
HEADER = Struct("!BII")
CHUNK_BYTES = 256 * 1024
MAX_PAYLOAD_BYTES = 4 * 1024 * 1024
MAX_BUFFERED_BYTES = 64 * 1024
"""Each side joins small frames into one write, because every write wakes the engine's relay processes."""


class _ScannerOptions:
    """The options that `json` passes to its C scanner. Importing `json` doubles the supervisor's start-up."""

    strict = True
    object_hook = None
    object_pairs_hook = None
    array_hook = None
    parse_float = float
    parse_int = int
    parse_constant = float


def decode_json(payload: bytes) -> "Any":
    return _json.make_scanner(_ScannerOptions)(payload.decode(), 0)[0]  # type: ignore[arg-type]


def encode_json(value: object) -> bytes:
    encoder = _json.make_encoder(
        None, repr, _json.encode_basestring_ascii, None, ":", ",", False, False, True
    )
    return "".join(encoder(value, 0)).encode()


def encode_frame(kind: int, stream_id: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, stream_id, len(payload)) + payload


class FrameDecoder:
    """Splits a byte stream into frames whose `header` unpacks to (kind, stream id, payload length)."""

    def __init__(self, header: Struct = HEADER) -> None:
        self._header = header
        self._buffer = bytearray()

    def decode_frames(self, data: bytes) -> list[tuple[int, int, bytes]]:
        """Buffer `data`, and return the (kind, stream id, payload) of each frame that is now complete."""
        buffer = self._buffer
        buffer += data
        frames = []
        offset = 0
        while (payload_start := offset + self._header.size) <= len(buffer):
            kind, stream_id, length = self._header.unpack_from(buffer, offset)
            if length > MAX_PAYLOAD_BYTES:
                raise ValueError(f"frame payload of {length} bytes exceeds the limit of {MAX_PAYLOAD_BYTES}")
            if payload_start + length > len(buffer):
                break
            offset = payload_start + length
            frames.append((kind, stream_id, bytes(buffer[payload_start:offset])))
        del buffer[:offset]
        return frames
