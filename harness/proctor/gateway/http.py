"""Helpers shared by the gateway's routes: request tracking, bounded reads and JSON responses."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Any

from aiohttp.web import BaseRequest, Response, StreamResponse
from pydantic_core import to_json

from proctor.gateway.quotas import MAX_REQUEST_BYTES, LimitExceededError, TrialQuota
from proctor.sandbox.connection import CLOSE_DELAY_ITERATIONS
from proctor.utils.http_headers import remove_headers
from proctor_mocks.engine import CallOutcome


class ActiveRequests:
    """Tracks a server's running request handlers, so that they can be cancelled when the agent exits."""

    def __init__(self) -> None:
        self.is_closed = False
        self._handler_tasks: set[asyncio.Task[Any]] = set()

    async def run_handler(self, request: BaseRequest, handler: Awaitable[StreamResponse]) -> StreamResponse:
        """Await `handler` as a tracked task, first sending `100 Continue` if `request` expects it."""
        handler_task = asyncio.current_task()
        assert handler_task
        self._handler_tasks.add(handler_task)
        try:
            if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return await handler
        finally:
            self._handler_tasks.discard(handler_task)

    async def close(self) -> None:
        """Yield to the event loop so that received requests are recorded, and then cancel all handlers."""
        for _ in range(CLOSE_DELAY_ITERATIONS):
            await asyncio.sleep(0)
        self.is_closed = True
        for handler_task in self._handler_tasks:
            handler_task.cancel()
        await asyncio.gather(*self._handler_tasks, return_exceptions=True)


async def read_request_body(request: BaseRequest, quota: TrialQuota) -> bytes:
    """Return the body of `request`. Raises LimitExceededError if it exceeds MAX_REQUEST_BYTES or `quota`."""
    quota.consume_traffic(1)  # An exhausted quota also rejects requests that have no body.
    body = bytearray()
    while chunk := await request.content.readany():
        quota.consume_traffic(len(chunk))
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise LimitExceededError(f"The request is over {MAX_REQUEST_BYTES // 1024**2} MB.")
    return bytes(body)


def build_json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a response with `value` as its JSON body. `headers` may override the Content-Type."""
    response_headers = remove_headers(headers.items(), {"content-length"}) if headers else None
    response = Response(body=to_json(value), status=status, headers=response_headers)
    response.headers.setdefault("Content-Type", "application/json")
    return response


def build_error_response(error_type: str, message: str, status: int) -> Response:
    return build_json_response({"error": {"type": error_type, "message": message}}, status)


def build_tool_error_response(outcome: CallOutcome) -> Response:
    """Return the HTTP response for `outcome`, which must have an error."""
    assert outcome.error
    error: dict[str, Any] = {"type": outcome.error.type, "message": outcome.error.message}
    if outcome.error.retry_after is not None:
        error["retry_after"] = outcome.error.retry_after
    if outcome.refusal == "unlisted":
        error["unlisted"] = True
    # A status below 400 applies only with the vendor's body, because clients would read this one as a result.
    return build_json_response({"error": error}, max(outcome.status, 400), outcome.headers)
