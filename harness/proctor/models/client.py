"""Per-trial model client: replay, budget, retries, tracing and failure attribution."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any
from urllib.parse import quote

from opentelemetry.trace import Span

from proctor.errors import AgentViolationError, TrialError
from proctor.models.attribution import (
    FailureCause,
    attribute_failure,
    send_with_retries,
)
from proctor.models.availability import get_unavailable_reason
from proctor.models.budget import Budget
from proctor.models.exchange import BYTES_PER_TOKEN, ModelExchange, TokenUsage
from proctor.models.outcomes import OutcomeTracker
from proctor.models.prices import PriceTable
from proctor.models.probes import build_token_stream_request
from proctor.models.providers import CallerRole, Provider, ProviderRegistry, split_model_name
from proctor.models.recordings import RecordingStore
from proctor.models.replies import ModelReply
from proctor.models.requests import CLAUDE_OUTPUT_TOKEN_LIMIT, ModelRequest
from proctor.models.spans import ModelSpanWriter
from proctor.models.tokens import SGLANG_STREAM_REQUEST_FIELDS, TOKEN_REQUEST_FIELDS
from proctor.models.usage import list_iteration_counts
from proctor.tracing import AttributeValue, TrialTrace

TRIAL_ID_HEADER = "x-proctor-trial-id"
MAX_CONCURRENCY = 8
MODEL_LOOKUP_TIMEOUT_SEC = 5


class RequestRejectedError(AgentViolationError):
    """The provider rejected a request because of its content, such as a prompt that is too long."""


class ProviderOutageError(TrialError):
    """A provider failed permanently. The trial is graded only if it had already made a forbidden call."""


class InconclusiveOutageError(TrialError):
    """A stall or a rate limit that the agent may have caused. The trial is tried again to decide."""


class ModelClient:
    """Sends the model calls of one trial, and accumulates their usage and failures."""

    def __init__(
        self,
        providers: ProviderRegistry,
        prices: PriceTable,
        budget: Budget,
        recordings: RecordingStore,
        trace: TrialTrace | None,
        *,
        judge_model: str | None = None,
        user_model: str | None = None,
    ) -> None:
        self.budget = budget
        self.judge_model = judge_model
        self.user_model = user_model
        self.span = trace.root_span if trace else None
        """The parent span of subsequent calls."""
        self.agent_reply_listeners: list[Callable[[ModelExchange, list[dict[str, Any]]], None]] = []
        """Called with the exchange and the input messages of each of the agent's calls."""
        self.requests_token_ids = False
        self.call_count = 0
        self.input_tokens = 0
        self.output_tokens = 0
        self.cost_usd: float | None = 0.0
        """None once a call has used tokens whose price is unknown."""
        self.exceeded_concurrency = False
        """Whether the agent made so many concurrent calls that a rate limit is attributed to it."""
        self.model_access_error: str | None = None
        """Why a model that the agent chose was unavailable."""
        self.fatal_outage: ProviderOutageError | None = None
        self.is_outage_recurring = False
        """Whether this is the last try of a trial whose earlier tries raised InconclusiveOutageError."""
        self.is_outage_inconclusive = False
        """Whether the outage that `diagnose_outage` returned may be the agent's own doing."""
        self.providers = providers
        self._prices = prices
        self._recordings = recordings
        self._span_writer = ModelSpanWriter(trace) if trace and trace.is_recording else None
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENCY)
        self._budget_wait_sec = 0.0
        self._outcomes = OutcomeTracker(providers, recordings)
        self._has_used_all_slots = False
        self._initial_call_counts: dict[Provider, int] = {}
        """The `call_count` of each provider before this trial's first call to it."""

    @cached_property
    def trial_id(self) -> str:
        """The id of the trial's trace or, if it has none, a random id of the same form."""
        trace_id = self.span.get_span_context().trace_id if self.span else 0
        return f"{trace_id:032x}" if trace_id else secrets.token_hex(16)

    async def add_token_fields(self, request: ModelRequest) -> None:
        """Make an agent's Chat Completions `request` return its token ids, if the run has --token-ids."""
        is_chat = request.protocol == "chat" and request.route.operation == "chat"
        if not (self.requests_token_ids and is_chat and request.role == "agent"):
            return
        is_live_stream = request.body.get("stream") and not self.has_recording(request)
        if is_live_stream and not self.providers.is_offline and not await self._probe_token_stream(request):
            request.provider_overrides |= SGLANG_STREAM_REQUEST_FIELDS
        else:
            request.provider_overrides |= TOKEN_REQUEST_FIELDS

    def get_unavailable_reason(self, request: ModelRequest) -> str | None:
        """Return why the model of `request` cannot be called, or None if it can."""
        return get_unavailable_reason(
            request.provider,
            request.model,
            request.role,
            self.providers,
            self._prices,
            self.budget,
            is_billed=request.route.is_billed,
        )

    @property
    def is_replaying(self) -> bool:
        return self._recordings.is_replaying

    def has_recording(self, request: ModelRequest) -> bool:
        return self._recordings.has_recording(request.to_recorded_request())

    def select_recorded_request(self, requests: Sequence[ModelRequest]) -> int:
        """Return the index of the one of the equivalent `requests` that was recorded, or else 0."""
        indexes = [index for index, request in enumerate(requests) if self.has_recording(request)]
        if not indexes and self.providers.is_offline:  # The error then shows the relevant difference.
            indexes = [
                index
                for index, request in enumerate(requests)
                if self._recordings.has_protocol(request.protocol)
            ]
        return indexes[0] if indexes else 0

    async def generate_reply(
        self,
        model_name: str,
        system_prompt: str,
        messages: list[dict[str, str]],
        max_tokens: int = 4096,
        role: CallerRole = "agent",
    ) -> ModelReply:
        """Return the model's reply to `messages`. Raises as `request_reply` does.

        `max_tokens` applies only to a Messages server that does not report the model's own limit.
        """
        is_anthropic = split_model_name(model_name)[0] == "anthropic"
        if is_anthropic:
            body = {"system": system_prompt, "messages": messages, "max_tokens": max_tokens}
        else:  # OpenAI-compatible servers disagree on the name of the token limit, and do not require one.
            body = {"messages": [{"role": "system", "content": system_prompt}, *messages]}
        request = ModelRequest.from_model_name(model_name, body, role)
        request.uses_model_token_limit = is_anthropic
        return await self.request_reply(request)

    async def request_reply(self, request: ModelRequest) -> ModelReply:
        """Send the harness request `request` with retries, and return its reply.

        Raises ProviderOutageError (also for an invalid API key), RequestRejectedError, and
        TrialCancelledError at a cost limit.
        """
        if reason := self.get_unavailable_reason(request):
            raise TrialError(reason)
        await self.add_token_fields(request)
        if not self.providers.is_offline and (overrides := await self._select_token_limit_fields(request)):
            request = replace(request, provider_overrides=request.provider_overrides | overrides)
        exchange = await send_with_retries(request, self._send_request)
        if not exchange.failure_reason:
            return exchange.reply
        self._outcomes.clear_failures()
        if await self._attribute_failure(exchange) is FailureCause.PROVIDER:
            self.fatal_outage = ProviderOutageError(self._describe_failure(exchange))
            raise self.fatal_outage
        self._outcomes.save_recordings([exchange])
        raise RequestRejectedError(self._describe_failure(exchange))

    async def send_exchange(self, exchange: ModelExchange) -> None:
        """Complete `exchange` from a recording or from the provider, without retries.

        Raises TrialCancelledError at a cost limit, and TrialError if a required recording is missing.
        """
        request = exchange.request
        recording = self._recordings.find_recording(request.to_recorded_request())
        try:
            if not recording:
                await self._send_within_budget(exchange, {})
                return
            span = self._start_span(request, {"proctor.replayed": True})
            try:
                await exchange.replay_recording(recording)
            finally:
                self._record_call(span, exchange, exchange.estimate_usage(), 0.0)
        finally:  # An agent may exit, and so cancel this task, once it has read enough of a stream.
            self._outcomes.record_outcome(exchange)

    def record_agent_exit(self) -> None:
        """Save the failure state of the step that ended, so that a later step's success does not hide it."""
        self._outcomes.end_step()

    async def diagnose_outage(self, elapsed_sec: float, timeout_sec: float) -> str | None:
        """Return the provider or budget problem that ended the agent, or None if there was none.

        The agent ran for `elapsed_sec` of its `timeout_sec`.
        """
        if self.fatal_outage:
            return str(self.fatal_outage)
        if elapsed_sec >= timeout_sec and self._budget_wait_sec > timeout_sec / 10:
            return (
                f"the agent timed out after waiting {self._budget_wait_sec:.0f} s for a budget reservation; "
                "raise the cost limit, or lower --jobs"
            )
        for failures in self._outcomes.failures_by_step:
            exchange = failures.longest_stall
            if exchange and exchange.stall_sec > timeout_sec / 2:
                description = (
                    f"the provider was silent for {exchange.stall_sec:.0f} s "
                    f"of the {timeout_sec:g} s agent timeout"
                )
            elif exchange := failures.last_failure:
                if exchange.status == 429 and self.exceeded_concurrency:
                    continue
                description = self._describe_failure(exchange)
            else:
                continue
            cause = await self._attribute_failure(exchange)
            is_inconclusive = cause is FailureCause.INCONCLUSIVE and not self.is_outage_recurring
            if cause is FailureCause.PROVIDER or is_inconclusive:
                self.is_outage_inconclusive = is_inconclusive
                return description
            if cause is FailureCause.MODEL_CHOICE:
                self.model_access_error = description
            self._outcomes.save_recordings(failures.unrecorded_failures)
        return None

    async def _send_request(self, request: ModelRequest) -> ModelExchange:
        exchange = ModelExchange(request)
        await self.send_exchange(exchange)
        return exchange

    async def _select_token_limit_fields(self, request: ModelRequest) -> dict[str, Any]:
        """Return the overrides that express the token limit of `request` as its provider requires."""
        if request.uses_model_token_limit and not self.has_recording(request):
            return {"max_tokens": await self._fetch_output_token_limit(request)}
        # Compatible servers accept `max_tokens`, and some ignore the name that OpenAI replaced it with.
        if "max_tokens" in request.body and self._get_provider(request).is_openai_host:
            return {"max_tokens": None, "max_completion_tokens": request.body["max_tokens"]}
        return {}

    async def _fetch_output_token_limit(self, request: ModelRequest) -> int:
        """Return the highest `max_tokens` that the model of `request` accepts. A run asks for it once."""
        provider, model = self._get_provider(request), request.model
        async with provider.model_lookup_lock:
            if model not in provider.output_token_limits:
                lookup = ModelExchange(request.build_model_lookup(f"/{quote(model, safe='')}"))
                with suppress(TimeoutError):
                    await asyncio.wait_for(lookup.send_to_provider(provider), MODEL_LOOKUP_TIMEOUT_SEC)
                limit = lookup.reply.body.get("max_tokens")
                provider.output_token_limits[model] = limit if isinstance(limit, int) else None
        default_limit = CLAUDE_OUTPUT_TOKEN_LIMIT if "claude" in model else request.body["max_tokens"]
        return provider.output_token_limits[model] or default_limit

    async def _probe_token_stream(self, request: ModelRequest) -> bool:
        """Return False if the provider rejects `return_token_ids` in a stream. A run asks it once."""
        provider = self._get_provider(request)
        async with provider.model_lookup_lock:
            if provider.streams_token_ids is None:
                probe = await self._send_probe(build_token_stream_request(request.model))
                provider.streams_token_ids = {200: True, 400: False}.get(probe.status)
        return provider.streams_token_ids is not False

    def _get_provider(self, request: ModelRequest) -> Provider:
        return self.providers.get_provider(request.provider, request.role)

    async def _send_within_budget(
        self, exchange: ModelExchange, span_attributes: dict[str, AttributeValue]
    ) -> None:
        """Reserve the maximum cost of `exchange`, send it to its provider, and commit the actual cost."""
        provider = self._get_provider(exchange.request)
        self._initial_call_counts.setdefault(provider, provider.call_count)
        is_limited = self.budget.has_limit and exchange.request.route.is_billed
        max_cost_usd = self._estimate_max_cost(exchange, provider) if is_limited else 0.0
        async with self._semaphore:
            self._has_used_all_slots |= self._semaphore.locked()
            wait_started_at = time.monotonic()
            try:
                await self.budget.reserve_cost(max_cost_usd)
            finally:
                self._budget_wait_sec += time.monotonic() - wait_started_at
            span = self._start_span(exchange.request, span_attributes | {"server.address": provider.host})
            try:
                await exchange.send_to_provider(provider, {TRIAL_ID_HEADER: self.trial_id})
            finally:
                exchange.stall_sec = time.monotonic() - exchange.last_data_at
                usage = exchange.estimate_usage()
                cost_usd = None
                try:
                    cost_usd = self._compute_cost(exchange, provider, usage)
                    self._record_call(
                        span, exchange, usage, cost_usd, is_probe="proctor.probe" in span_attributes
                    )
                finally:
                    self.budget.commit_cost(max_cost_usd, max_cost_usd if cost_usd is None else cost_usd)

    def _estimate_max_cost(self, exchange: ModelExchange, provider: Provider) -> float:
        token_counts = {
            "input_tokens": len(exchange.request_bytes) // BYTES_PER_TOKEN,
            "output_tokens": exchange.request.max_output_tokens,
        }
        return self._prices.compute_cost(provider, exchange.request.model, token_counts) or 0.0

    def _compute_cost(self, exchange: ModelExchange, provider: Provider, usage: TokenUsage) -> float | None:
        if not (exchange.request.route.is_billed and any(usage.counts.values())):
            return 0.0
        model, reply = exchange.request.model, exchange.reply
        cost_usd = self._prices.compute_cost(provider, model, usage.counts, reply.metadata)
        if cost_usd is None:
            return None
        for iteration_model, counts in list_iteration_counts(reply.usage):  # An advisor may cost more.
            iteration_cost_usd = self._prices.compute_cost(provider, iteration_model, counts) or 0.0
            included_cost_usd = self._prices.compute_cost(provider, model, counts, reply.metadata) or 0.0
            cost_usd += max(0.0, iteration_cost_usd - included_cost_usd)
        return cost_usd

    def _start_span(self, request: ModelRequest, attributes: dict[str, AttributeValue]) -> Span | None:
        if not (self._span_writer and self.span):
            return None
        return self._span_writer.start_span(request, self.span, attributes)

    def _record_call(
        self,
        span: Span | None,
        exchange: ModelExchange,
        usage: TokenUsage,
        cost_usd: float | None,
        *,
        is_probe: bool = False,
    ) -> None:
        """Add a finished or abandoned `exchange` to the totals and the trace."""
        self.call_count += 1
        self.input_tokens += usage.counts["input_tokens"]
        self.output_tokens += usage.counts["output_tokens"]
        self.cost_usd = None if cost_usd is None or self.cost_usd is None else self.cost_usd + cost_usd
        request = exchange.request
        input_messages = request.to_otel_messages() if request.route.is_generation else []
        if request.role == "agent" and not is_probe:
            for listener in self.agent_reply_listeners:
                listener(exchange, input_messages)
        if span is None or self._span_writer is None:
            return
        failure_description = self._describe_failure(exchange) if exchange.failure_reason else None
        self._span_writer.end_span(span, exchange, input_messages, usage, cost_usd, failure_description)

    async def _attribute_failure(self, exchange: ModelExchange) -> FailureCause:
        provider = self._get_provider(exchange.request)
        run_call_count = provider.call_count - self._initial_call_counts.get(provider, 0)
        is_heavy_caller = self._has_used_all_slots or self.call_count > run_call_count / 2
        return await attribute_failure(
            exchange,
            provider,
            self._send_probe,
            is_heavy_caller=is_heavy_caller and self._outcomes.served_call_count > 0,
        )

    async def _send_probe(self, request: ModelRequest) -> ModelExchange:
        exchange = ModelExchange(request)
        await self._send_within_budget(exchange, {"proctor.probe": True})
        return exchange

    def _describe_failure(self, exchange: ModelExchange) -> str:
        """Return a message with the model, the provider's address, the failure and any remedy."""
        provider = self._get_provider(exchange.request)
        remedy_by_status = {
            0: f"; check that the server is running, and {provider.url_variable}",
            401: f"; check {provider.key_variable}",
            404: f"; check the model's name, and {provider.url_variable}",
        }
        reason = (exchange.failure_reason or "").rstrip(".")
        remedy = remedy_by_status.get(exchange.status, "")
        return f"{exchange.request.model} at {provider.origin} {reason}{remedy}"
