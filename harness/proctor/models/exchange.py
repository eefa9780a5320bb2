"""One model request and its reply, which is parsed and forwarded to the caller as it arrives."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

from pydantic_core import to_json

from proctor.models.json_values import as_dict, decode_json_leniently
from proctor.models.providers import Provider
from proctor.models.recordings import RecordedExchange
from proctor.models.replies import ModelReply, ReplyError
from proctor.models.requests import ModelRequest
from proctor.utils.sse import is_event_stream, parse_data_line

MAX_REPLY_BYTES = 64 * 1024 * 1024
# These two deliberately overestimate the usage of a call for which the provider reported none.
BYTES_PER_TOKEN = 3
OUTPUT_TOKENS_PER_SEC = 100

_FORWARDED_HEADERS = (
    "content-type",
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
    "request-id",
    "x-request-id",
)

ReplyWriter = Callable[["ModelExchange", bytes], Awaitable[None]]
"""Receives a complete body, or the next lines of a stream. Raises ConnectionError after a disconnect."""


@dataclass(frozen=True)
class TokenUsage:
    counts: dict[str, int]
    """Keyed as `ModelReply.count_tokens` returns them."""
    is_estimated: bool


@dataclass
class ModelExchange:
    """The state of one model call."""

    request: ModelRequest
    reply_writer: ReplyWriter | None = None
    status: int = 0
    """The HTTP status, or 0 until the provider responds."""
    headers: dict[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    failure_reason: str | None = None
    """Why there is no valid reply, as a phrase whose subject is the provider."""
    is_disconnected: bool = False
    """Whether the connection to the provider failed."""
    is_replayed: bool = False
    stall_sec: float = 0.0
    """How long the provider had been silent when the caller abandoned the call."""
    is_abandoned: bool = True
    """Whether the caller disconnected before the provider finished."""

    def __post_init__(self) -> None:
        self.reply = ModelReply(self.request.protocol if self.request.route.is_generation else None)
        self.started_at = self.last_data_at = time.monotonic()
        request_body = self.request.build_provider_body()
        stream_options = as_dict(request_body.get("stream_options"))
        # Chat Completions includes usage in a stream only on request.
        self._injects_usage_option = bool(
            self.request.protocol == "chat"
            and request_body.get("stream")
            and not stream_options.get("include_usage")
        )
        if self._injects_usage_option:
            request_body = request_body | {"stream_options": stream_options | {"include_usage": True}}
        self.request_bytes = to_json(request_body)

    @property
    def is_streamed(self) -> bool:
        return self.status == 200 and is_event_stream(self.headers.get("content-type", ""))

    @property
    def is_outage(self) -> bool:
        """Whether the provider accepted the request, and then failed to complete its reply."""
        return self.status == 200 and self.failure_reason is not None

    async def send_to_provider(self, provider: Provider, extra_headers: Mapping[str, str] = {}) -> None:
        """Post the request to `provider` and process the reply. A failure sets `failure_reason`."""
        request = self.request
        route = request.route
        body = self.request_bytes if route.method == "POST" else None
        buffer = bytearray()
        self.started_at = self.last_data_at = time.monotonic()
        try:
            async with provider.send_request(
                route.method, route.path, request.query, {**request.headers, **extra_headers}, body
            ) as response:
                self.status = response.status
                self._copy_headers(response.headers, provider)
                async for chunk in response.content.iter_any():
                    self.last_data_at = time.monotonic()
                    buffer += chunk
                    if len(self.body) + len(buffer) > MAX_REPLY_BYTES:
                        raise ConnectionError(
                            f"the reply exceeds the limit of {MAX_REPLY_BYTES // 1024**2} MB"
                        )
                    # Only complete lines are forwarded, so that a key split across chunks is still redacted.
                    if self.is_streamed and b"\n" in chunk:
                        lines, _, buffer = buffer.rpartition(b"\n")
                        data = self._process_data(bytes(lines) + b"\n", provider)
                        if not await self._write_to_caller(data):
                            return
        except ConnectionError as error:
            if not self.reply.is_complete and not self.failure_reason:
                failure = "sent a truncated reply" if self.status else "could not be reached"
                self.failure_reason = f"{failure} ({error})"
                self.is_disconnected = True
            self.is_abandoned = False
        else:
            await self._finish_reply(bytes(buffer), provider)

    async def replay_recording(self, recording: RecordedExchange) -> None:
        """Process the reply in `recording` as if the provider had sent it."""
        self.is_replayed = True
        self.status = recording.status
        self.headers = {"content-type": recording.content_type}
        await self._finish_reply(recording.reply.encode(), None)

    def estimate_usage(self) -> TokenUsage:
        """Return the reported usage, or an estimate if there is none: an interrupted call may be billed."""
        reply = self.reply
        counts = reply.count_tokens()
        is_accepted = self.status == 200 or (self.is_abandoned and not self.status)
        is_billable = is_accepted and self.request.route.is_billed
        output_length = sum(len(fragment) for part in reply.parts for fragment in part.fragments)
        is_reported = counts["input_tokens"] and (counts["output_tokens"] or not output_length)
        if (is_reported and reply.is_complete) or not is_billable:
            return TokenUsage(counts, is_estimated=False)
        output_tokens = output_length // BYTES_PER_TOKEN + 1
        if self.is_abandoned or not reply.is_complete:  # Reasoning tokens may be billed without being sent.
            hidden_tokens = int((time.monotonic() - self.started_at) * OUTPUT_TOKENS_PER_SEC)
            output_tokens = max(output_tokens, min(hidden_tokens, self.request.max_output_tokens))
        counts["input_tokens"] = counts["input_tokens"] or len(self.request_bytes) // BYTES_PER_TOKEN
        counts["output_tokens"] = max(output_tokens, counts["output_tokens"])
        return TokenUsage(counts, is_estimated=True)

    def get_retry_delay(self) -> float | None:
        """Return the delay in seconds that the response headers request, or None if they request none."""
        with suppress(ValueError):
            return max(0.0, float(self.headers.get("retry-after-ms", "")) / 1000)
        retry_after = self.headers.get("retry-after", "")
        with suppress(ValueError):
            return max(0.0, float(retry_after))
        with suppress(ValueError):
            return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
        return None

    def _copy_headers(self, response_headers: Mapping[str, str], provider: Provider) -> None:
        for name in _FORWARDED_HEADERS:
            value = response_headers.get(name)
            if value and value.isascii():
                self.headers[name] = provider.redact_secrets(value.encode()).decode()

    async def _finish_reply(self, remaining_data: bytes, provider: Provider | None) -> None:
        """Classify the outcome before forwarding `remaining_data`, after which the agent may exit at once."""
        data = self._process_data(remaining_data, provider)
        self.is_abandoned = False
        if self.status != 200:
            self._record_error(data)
        elif not self.reply.is_complete and not self.failure_reason:
            if self.is_streamed:
                self.failure_reason = "ended the stream before the reply was complete"
            else:
                self.failure_reason = "returned a body that is not a model reply"
        await self._write_to_caller(data)

    async def _write_to_caller(self, data: bytes) -> bool:
        """Pass `data` to `reply_writer`. Return False if the caller has disconnected."""
        try:
            if self.reply_writer and (data or not self.is_streamed):
                await self.reply_writer(self, data)
        except ConnectionError:
            return False
        return True

    def _process_data(self, data: bytes, provider: Provider | None) -> bytes:
        """Redact, parse and store `data`, and return the bytes to forward. `provider` is None in a replay."""
        is_streamed = self.is_streamed
        forwarded_segments = []
        for segment in data.splitlines(keepends=True) if is_streamed else [data]:
            if provider:
                segment = provider.redact_secrets(segment, is_error=self.status != 200)
            event = None
            if self.status == 200 and (not is_streamed or parse_data_line(segment) is not None):
                event = decode_json_leniently(_extract_payload(segment))
                self.reply.read_event(event)
                if error := self.reply.error:
                    message = error.message
                    if provider:
                        segment = provider.redact_secrets(segment, is_error=True)
                        message = provider.redact_secrets(message.encode(), is_error=True).decode()
                    self.failure_reason = self.failure_reason or f"answered with an error: {message}"
            self.body += segment
            if not (is_streamed and self._is_injected_event(as_dict(event))):
                forwarded_segments.append(segment)
        return b"".join(forwarded_segments)

    def _is_injected_event(self, event: dict[str, Any]) -> bool:
        """Return whether only Proctor requested `event`. Some clients fail on an event without choices."""
        if event.get("choices"):
            return False
        if event.get("sglext"):
            # A replay sets the overrides of vLLM, whichever server the recording is from.
            requests_tokens = any(name.startswith("return_") for name in self.request.provider_overrides)
            return requests_tokens and not any(name.startswith("return_") for name in self.request.body)
        return self._injects_usage_option and bool(event.get("usage"))

    def _record_error(self, error_body: bytes) -> None:
        self.reply.error = ReplyError.from_body(decode_json_leniently(error_body))
        self.failure_reason = f"answered {self.status}: {self.reply.error.message}"


def _extract_payload(segment: bytes) -> bytes:
    """Return the value of `segment` if it is an SSE data line, and otherwise all of it."""
    data = parse_data_line(segment)
    return segment.strip() if data is None else data
