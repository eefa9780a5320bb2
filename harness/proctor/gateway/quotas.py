"""Limits on what one trial's agent can make the host store or process."""

MAX_REQUEST_BYTES = 10 * 1024 * 1024
MAX_TRAFFIC_BYTES = 256 * 1024 * 1024
MAX_TOOL_CALLS = 20_000
MAX_REJECTED_CALLS = 100


class LimitExceededError(Exception):
    """A request exceeds a size, nesting or traffic limit.

    An agent may pass the message to its model, so rewording it invalidates stored recordings.
    """


class TrialQuota:
    """Counts a trial's traffic and rejected calls, and compares its usage with the limits."""

    def __init__(self) -> None:
        self._traffic_bytes = 0
        self._rejected_call_count = 0

    def add_traffic(self, byte_count: int) -> None:
        """Count `byte_count` bytes that the host has to store or write, without enforcing the limit."""
        self._traffic_bytes += byte_count

    def consume_traffic(self, byte_count: int) -> None:
        """Count `byte_count` bytes. Raises LimitExceededError if the total exceeds MAX_TRAFFIC_BYTES."""
        self._traffic_bytes += byte_count
        if self._traffic_bytes > MAX_TRAFFIC_BYTES:
            raise LimitExceededError(
                f"The trial is past {MAX_TRAFFIC_BYTES // 1024**2} MB of requests and results."
            )

    def add_rejected_call(self) -> None:
        self._rejected_call_count += 1

    @property
    def has_too_many_rejections(self) -> bool:
        return self._rejected_call_count > MAX_REJECTED_CALLS


def check_call_limit(recorded_call_count: int) -> None:
    """Raise LimitExceededError if a trial with `recorded_call_count` calls may not make another."""
    if recorded_call_count >= MAX_TOOL_CALLS:
        raise LimitExceededError(f"The trial is past {MAX_TOOL_CALLS:,} calls.")
