"""Writes a span for each model call, with the attributes of OpenTelemetry's GenAI conventions."""

from typing import Any

from opentelemetry.trace import Span, SpanKind
from pydantic_core import to_json

from proctor.models.exchange import ModelExchange, TokenUsage
from proctor.models.requests import ModelRequest
from proctor.tracing import AttributeValue, TrialTrace, set_span_error

MAX_FULL_INPUT_BYTES = 100_000
"""The span of a larger request omits the leading messages that it shares with an earlier request."""


class ModelSpanWriter:
    """Writes the model call spans of one trial."""

    def __init__(self, trace: TrialTrace) -> None:
        self._trace = trace
        self._span_id_by_prefix_hash: dict[int, str] = {}

    def start_span(
        self, request: ModelRequest, parent_span: Span, extra_attributes: dict[str, AttributeValue]
    ) -> Span:
        attributes = extra_attributes | {
            "gen_ai.operation.name": request.route.operation,
            "gen_ai.provider.name": request.provider,
            "gen_ai.request.model": request.model,
            "proctor.role": request.role,
            "proctor.protocol": request.protocol,
        }
        if request.removed_tools:
            attributes["proctor.removed_tools"] = request.removed_tools
        if removed_fields := request.removed_fields:
            attributes["proctor.removed_fields"] = removed_fields
        name = f"{request.route.operation} {request.model}".rstrip()
        return self._trace.start_span(name, parent_span, attributes, SpanKind.CLIENT)

    def end_span(
        self,
        span: Span,
        exchange: ModelExchange,
        input_messages: list[dict[str, Any]],
        usage: TokenUsage,
        cost_usd: float | None,
        failure_description: str | None,
    ) -> None:
        """Write the messages, usage, cost and status of `exchange` to `span`, and end it."""
        reply = exchange.reply
        repeated_count, source_span_id = self._index_messages(span, input_messages)
        if len(exchange.request_bytes) <= MAX_FULL_INPUT_BYTES:
            repeated_count, source_span_id = 0, None
        instructions = exchange.request.to_otel_instructions()
        optional_attributes = {
            "gen_ai.system_instructions": to_json(instructions).decode() if instructions else None,
            "gen_ai.input.messages": to_json(input_messages[repeated_count:]).decode(),
            "gen_ai.output.messages": to_json(reply.to_otel_messages()).decode(),
            "gen_ai.response.id": reply.metadata.get("id"),
            "gen_ai.response.model": reply.metadata.get("model"),
            "gen_ai.response.finish_reasons": list(reply.finish_reasons.values()),
            "gen_ai.usage.cache_read.input_tokens": usage.counts["cache_read_tokens"],
            "gen_ai.usage.cache_creation.input_tokens": usage.counts["cache_write_tokens"],
            "http.response.status_code": exchange.status,
            "proctor.input.repeated_messages": repeated_count,
            "proctor.input.repeated_from": source_span_id,
            "proctor.usage.estimated": usage.is_estimated,
        }
        span.set_attributes({name: value for name, value in optional_attributes.items() if value})
        span.set_attribute("gen_ai.usage.input_tokens", usage.counts["input_tokens"])
        span.set_attribute("gen_ai.usage.output_tokens", usage.counts["output_tokens"])
        if cost_usd is not None:
            span.set_attribute("proctor.cost_usd", cost_usd)
        if failure_description:
            error_type = str(exchange.status) if exchange.status >= 300 else "ProviderError"
            set_span_error(span, error_type, failure_description)
        elif not reply.is_complete:
            set_span_error(span, "Abandoned", "the caller disconnected before the reply was complete")
        span.end()

    def _index_messages(self, span: Span, messages: list[dict[str, Any]]) -> tuple[int, str | None]:
        """Register each prefix of `messages`. Return the length and span id of the longest known before."""
        longest_prefix: tuple[int, str | None] = 0, None
        span_id = f"{span.get_span_context().span_id:016x}"
        prefix_hash = 0
        for length, message in enumerate(messages, 1):
            prefix_hash = hash((prefix_hash, to_json(message)))
            source_span_id = self._span_id_by_prefix_hash.setdefault(prefix_hash, span_id)
            if source_span_id != span_id and length < len(messages):
                longest_prefix = length, source_span_id
        return longest_prefix
