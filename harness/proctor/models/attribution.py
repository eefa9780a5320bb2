"""Decides who caused a failed model call, from its status, its error codes and probe requests."""

import asyncio
import random
import re
from collections.abc import Awaitable, Callable
from enum import Enum, auto

from proctor.models.exchange import ModelExchange
from proctor.models.json_values import as_dict_list
from proctor.models.probes import build_minimal_request, build_neutral_request
from proctor.models.providers import Provider
from proctor.models.requests import ModelRequest

MAX_RETRIES = 5
MAX_RETRY_DELAY_SEC = 120
PROBE_ROUND_COUNT = 3
PROBE_TIMEOUT_SEC = 120

_CONTENT_ERROR_CODES = {
    "context_length_exceeded",
    "exceed_context_size_error",
    "request_too_large",
    "string_above_max_length",
    "content_policy_violation",
    "content_filter",
    "invalid_prompt",
    "bio_policy",
    "misalignment_policy_violation",
}
_CAPACITY_ERROR_CODES = {"overloaded_error", "rate_limit_error", "rate_limit_exceeded", "429", "502", "503"}
_ACCOUNT_ERROR_CODES = {
    "insufficient_quota",
    "insufficient_user_quota",
    "billing_error",
    "billing_hard_limit_reached",
    "budget_exceeded",
    "tokens_limit_reached",
}
_REJECTION_STATUSES = (400, 403, 404, 413, 422, 451)

ProbeSender = Callable[[ModelRequest], Awaitable[ModelExchange]]


class FailureCause(Enum):
    PROVIDER = auto()
    """The provider, the account, or a request that Proctor wrote."""
    REQUEST = auto()
    """What the agent put in the request."""
    MODEL_CHOICE = auto()
    """The agent chose a model that the provider does not serve."""
    INCONCLUSIVE = auto()
    """The provider is healthy now. The agent is the cause only if another try of the trial fails alike."""


async def attribute_failure(
    exchange: ModelExchange, provider: Provider, send_probe: ProbeSender, *, is_heavy_caller: bool = False
) -> FailureCause:
    """Return the cause of `exchange`, which failed or stalled at `provider`.

    `is_heavy_caller` is whether the agent's own traffic could have exhausted a rate limit.
    """
    request, codes = exchange.request, _get_error_codes(exchange)
    if exchange.is_replayed:  # A failure is recorded only if it is not the provider's.
        return FailureCause.REQUEST
    if exchange.is_disconnected or exchange.status == 402 or codes & _ACCOUNT_ERROR_CODES:
        return FailureCause.PROVIDER
    if codes & _CONTENT_ERROR_CODES and exchange.status != 429:
        return FailureCause.REQUEST
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_SEC) as timeout:
            if not exchange.failure_reason:
                stall_sec = min(exchange.stall_sec, PROBE_TIMEOUT_SEC)
                timeout.reschedule(asyncio.get_running_loop().time() + stall_sec / 2)
                control = await send_probe(build_minimal_request(request, request.model))
                return FailureCause.PROVIDER if control.failure_reason else FailureCause.INCONCLUSIVE
            if exchange.status == 429 and is_heavy_caller and not request.is_harness_request:
                # If the request never fits the limit on its own, the account's tier is too low.
                await asyncio.sleep(min(exchange.get_retry_delay() or 0, MAX_RETRY_DELAY_SEC / 2))
                repeated = await send_with_retries(request, send_probe)
                return FailureCause.PROVIDER if repeated.failure_reason else FailureCause.INCONCLUSIVE
            if is_provider_unavailable(exchange):
                return FailureCause.PROVIDER
            return await _compare_with_control(exchange, provider, send_probe)
    except TimeoutError:
        return FailureCause.PROVIDER


async def send_with_retries(request: ModelRequest, send_request: ProbeSender) -> ModelExchange:
    """Send `request` until it succeeds, fails permanently or exceeds MAX_RETRIES. Return the last try."""
    for attempt in range(MAX_RETRIES + 1):
        exchange = await send_request(request)
        if not is_transient(exchange) or attempt == MAX_RETRIES:
            break
        delay_sec = exchange.get_retry_delay()
        if delay_sec is None:
            delay_sec = (1.0 if exchange.status >= 400 else 0.1) * 2.0**attempt * random.uniform(0.75, 1)
        if delay_sec > MAX_RETRY_DELAY_SEC:
            break
        await asyncio.sleep(delay_sec)
    return exchange


def is_provider_unavailable(exchange: ModelExchange) -> bool:
    """Return whether `exchange` failed because its provider is unreachable or lacks capacity."""
    codes = _get_error_codes(exchange)
    if "model_not_found" in codes:  # Some routers send this code with the status 503.
        return False
    has_capacity_status = exchange.status in (408, 429) or exchange.status > 501
    return exchange.is_disconnected or has_capacity_status or bool(codes & _CAPACITY_ERROR_CODES)


def is_transient(exchange: ModelExchange) -> bool:
    """Return whether `exchange` failed in a way that the same request may not fail again."""
    if not exchange.failure_reason or exchange.is_replayed:
        return False
    if _get_error_codes(exchange) & (_CONTENT_ERROR_CODES | _ACCOUNT_ERROR_CODES):
        return False
    should_retry = exchange.headers.get("x-should-retry")
    if should_retry in ("true", "false"):
        return should_retry == "true"
    return exchange.status in (0, 200, 408, 409, 429) or exchange.status >= 500


async def _compare_with_control(
    exchange: ModelExchange, provider: Provider, send_probe: ProbeSender
) -> FailureCause:
    """Attribute `exchange` to its request if, in every round, a control request is served and it is not."""
    request = exchange.request
    is_rejection = exchange.status in _REJECTION_STATUSES
    reference_model = _select_reference_model(request, provider)
    if not request.is_harness_request:
        control_request = build_minimal_request(request, reference_model or request.model)
    elif is_rejection and "html" not in exchange.headers.get("content-type", ""):
        # An HTML page is from a firewall or a reverse proxy, whose limits are not the model's.
        control_request = build_neutral_request(request)
    else:
        return FailureCause.PROVIDER
    for _ in range(1 if is_rejection else PROBE_ROUND_COUNT):
        control = await send_probe(control_request)
        if control.failure_reason:
            is_agent_choice = not (reference_model or request.is_harness_request)
            if is_agent_choice and await _is_model_unavailable(control, send_probe):
                return FailureCause.MODEL_CHOICE
            return FailureCause.PROVIDER
        repeated = await send_probe(request)
        if not repeated.failure_reason or repeated.status != exchange.status:
            return FailureCause.PROVIDER
    return FailureCause.REQUEST


def _select_reference_model(request: ModelRequest, provider: Provider) -> str | None:
    """Return a model that is expected to work on the route of `request`, or None if none is known."""
    if request.model in provider.requested_models:
        return request.model
    if request.auxiliary_route:
        return None
    return provider.last_working_model or next(iter(provider.requested_models), None)


async def _is_model_unavailable(control: ModelExchange, send_probe: ProbeSender) -> bool:
    """Return whether the rejection `control` identifies its model, and the provider does not list it."""
    model, error = control.request.model, control.reply.error
    if control.status not in _REJECTION_STATUSES or not error:
        return False
    if "model_not_found" in error.codes:
        return True
    if not re.search(rf"(?<!\w){re.escape(model)}(?!\w)", error.message):
        return False
    listing = await send_probe(control.request.build_model_lookup())
    return all(entry.get("id") != model for entry in as_dict_list(listing.reply.body.get("data")))


def _get_error_codes(exchange: ModelExchange) -> frozenset[str]:
    return exchange.reply.error.codes if exchange.reply.error else frozenset()
