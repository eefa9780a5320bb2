"""An HTTP server for programs on this machine, which web pages cannot use."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from proctor.errors import UsageError
from proctor.gateway.http import build_error_response

LISTEN_BACKLOG = 8192
"""A trainer connects for all episodes of a batch at once. Past the backlog, it backs off for seconds."""

RequestHandler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


@asynccontextmanager
async def listen_on_loopback(handler: RequestHandler, port: int) -> AsyncIterator[str]:
    """Serve `handler` on 127.0.0.1 at `port`, and yield the base URL. Browser requests are rejected."""

    async def handle_request(request: web.BaseRequest) -> web.StreamResponse:
        if _is_browser_request(request):
            message = "This server accepts only non-browser requests to 127.0.0.1 or localhost."
            return build_error_response("Forbidden", message, 403)
        return await handler(request)

    server = web.Server(handle_request, access_log=None, handler_cancellation=True)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, "127.0.0.1", port, backlog=LISTEN_BACKLOG).start()
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise UsageError(f"cannot listen on port {port} ({reason}); choose another --port") from None
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def _is_browser_request(request: web.BaseRequest) -> bool:
    """Return True if `request` has a header that browsers add, or a foreign Host, as in DNS rebinding."""
    if any(name in request.headers for name in ("Origin", "Sec-Fetch-Site", "Referer")):
        return True
    return request.host.lower().partition(":")[0] not in ("127.0.0.1", "localhost")
