"""Tracks the failures of a trial's model calls, and saves the exchanges that were not an outage."""

from dataclasses import dataclass, field

from proctor.models.attribution import (
    is_provider_unavailable,
    is_transient,
)
from proctor.models.exchange import ModelExchange
from proctor.models.providers import ProviderRegistry
from proctor.models.recordings import RecordingStore


@dataclass
class FailureState:
    """What has gone wrong since the provider last responded normally."""

    last_failure: ModelExchange | None = None
    longest_stall: ModelExchange | None = None
    unrecorded_failures: list[ModelExchange] = field(default_factory=list)
    """Not recorded until they are known not to be an outage."""


class OutcomeTracker:
    """Holds the failure state of one trial, which decides when an exchange is saved to `recordings`."""

    def __init__(self, providers: ProviderRegistry, recordings: RecordingStore) -> None:
        self.failures_by_step: list[FailureState] = []
        self.served_call_count = 0
        self._providers = providers
        self._recordings = recordings
        self._failures = FailureState()

    def record_outcome(self, exchange: ModelExchange) -> None:
        """Update the failure state with `exchange`, and save the recordings that it confirms."""
        request, failures = exchange.request, self._failures
        if not request.route.is_billed:
            self._record_free_route_outcome(exchange)
        elif exchange.failure_reason:
            failures.last_failure = exchange
            if not is_transient(exchange):
                failures.longest_stall = None
            if self._recordings.is_recording and not request.is_harness_request:
                failures.unrecorded_failures.append(exchange)
        elif exchange.reply.is_complete:
            self.served_call_count += 1
            if not (request.auxiliary_route or exchange.is_replayed):
                self._providers.get_provider(
                    request.provider, request.role
                ).last_working_model = request.model
            last_failure = failures.last_failure
            if request.route.is_generation or (last_failure and last_failure.request.route == request.route):
                self.clear_failures()
                self.save_recordings(
                    [failure for failure in failures.unrecorded_failures if not is_transient(failure)]
                )
            self.save_recordings([exchange])
        elif not failures.longest_stall or exchange.stall_sec > failures.longest_stall.stall_sec:
            failures.longest_stall = exchange

    def clear_failures(self) -> None:
        self._failures = FailureState()

    def end_step(self) -> None:
        self.failures_by_step.append(self._failures)
        self.clear_failures()

    def save_recordings(self, exchanges: list[ModelExchange]) -> None:
        for exchange in exchanges:
            if not exchange.is_replayed:
                content_type = exchange.headers.get("content-type", "application/json")
                request = exchange.request.to_recorded_request()
                self._recordings.save_recording(request, exchange.status, content_type, exchange.body)

    def _record_free_route_outcome(self, exchange: ModelExchange) -> None:
        """Count only an outage or an invalid key as a failure, because many servers lack the free routes."""
        last_failure = self._failures.last_failure
        if is_provider_unavailable(exchange) or (exchange.status == 401 and not self.served_call_count):
            self._failures.last_failure = exchange
        elif exchange.status and not (exchange.is_abandoned or is_transient(exchange)):
            if last_failure and last_failure.request.route == exchange.request.route:
                self._failures.last_failure = None
            self.save_recordings([exchange])
