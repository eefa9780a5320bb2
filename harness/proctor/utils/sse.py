"""Parsing and formatting of server-sent events (SSE)."""

import re
from collections.abc import AsyncIterable, AsyncIterator

SSE_CONTENT_TYPE = "text/event-stream"

_DATA_PREFIX = b"data:"
_EVENT_TERMINATOR = re.compile(rb"\n\r?\n")
_MAX_TERMINATOR_BYTES = 3


def is_event_stream(content_type: str) -> bool:
    """Return whether the Content-Type header value `content_type` denotes an SSE stream."""
    return content_type.lower().startswith(SSE_CONTENT_TYPE)


class EventSplitter:
    """Incrementally splits a byte stream into events, without modifying the bytes."""

    def __init__(self, max_event_bytes: int) -> None:
        self._max_event_bytes = max_event_bytes
        self.pending = bytearray()
        """The bytes after the last complete event."""

    def split_chunk(self, chunk: bytes) -> list[bytes]:
        """Return the events that `chunk` completes, each with its terminating blank line.

        Raises ValueError if the incomplete event exceeds `max_event_bytes`.
        """
        # A terminator may span two chunks.
        search_offset = max(len(self.pending) - (_MAX_TERMINATOR_BYTES - 1), 0)
        self.pending += chunk
        events = []
        while match := _EVENT_TERMINATOR.search(self.pending, search_offset):
            events.append(bytes(self.pending[: match.end()]))
            del self.pending[: match.end()]
            search_offset = 0
        if len(self.pending) > self._max_event_bytes:
            raise ValueError(f"a server-sent event exceeds the limit of {self._max_event_bytes >> 20} MB")
        return events


async def iter_events(chunks: AsyncIterable[bytes], max_event_bytes: int) -> AsyncIterator[bytes]:
    """Yield each complete event in `chunks`. An incomplete final event is discarded, as SSE specifies."""
    splitter = EventSplitter(max_event_bytes)
    async for chunk in chunks:
        for event in splitter.split_chunk(chunk):
            yield event


def get_event_field(event: bytes, field_name: bytes) -> bytes:
    """Return the value of `field_name` in `event`. The values of a repeated field are joined with LF."""
    fields = (line.partition(b":") for line in event.split(b"\n"))
    return b"\n".join(value.strip() for name, _, value in fields if name == field_name)


def parse_data_line(line: bytes) -> bytes | None:
    """Return the value of `line` if it is a `data` field, and otherwise None."""
    if not line.startswith(_DATA_PREFIX):
        return None
    return line.removeprefix(_DATA_PREFIX).strip()


def format_message_event(data: bytes) -> bytes:
    """Serialize an event of type `message`. `data` must not contain a line break."""
    return b"event: message\ndata: %b\n\n" % data
