"""Response forwarding, shared by the proxy for a task's MCP servers and the proxy of `proctor record`."""

from collections.abc import AsyncIterable, Callable, Collection, Iterable

from aiohttp import web

from proctor.utils.http_headers import HOP_BY_HOP_HEADERS, remove_headers
from proctor.utils.sse import EventSplitter


def build_relayed_response(
    status: int,
    upstream_headers: Iterable[tuple[str, str]],
    excluded_headers: Collection[str] = HOP_BY_HOP_HEADERS,
) -> web.StreamResponse:
    """Return an unprepared response with `status`, and `upstream_headers` except for `excluded_headers`."""
    return web.StreamResponse(status=status, headers=remove_headers(upstream_headers, excluded_headers))


async def relay_event_stream(
    chunks: AsyncIterable[bytes],
    response: web.StreamResponse,
    on_event: Callable[[bytes], None],
    max_event_bytes: int,
) -> None:
    """Copy the SSE stream `chunks` to `response`, calling `on_event` before the client receives each event.

    Each event is one write, so the caller may insert events of its own concurrently.
    Raises ValueError if an event exceeds `max_event_bytes`.
    """
    splitter = EventSplitter(max_event_bytes)
    async for chunk in chunks:
        for event in splitter.split_chunk(chunk):
            on_event(event)
            await response.write(event)
    if splitter.pending:
        await response.write(bytes(splitter.pending))
