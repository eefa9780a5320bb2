"""Tool call outcomes as the gateway returns them to an agent."""

from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from proctor_mocks.engine import CallOutcome


@dataclass
class RelayedOutcome(CallOutcome):
    """The outcome of a call to one of the task's own MCP servers."""

    mcp_result: dict[str, Any] = field(default_factory=dict)
    """The server's unmodified `tools/call` result."""


def format_outcome(outcome: CallOutcome) -> str:
    """Return the result or error of `outcome` as the string that a model receives."""
    error = outcome.error
    if not error:
        return outcome.result if isinstance(outcome.result, str) else to_json(outcome.result).decode()
    message = error.type if error.message == error.type else f"{error.type}: {error.message}"
    if error.retry_after is not None:
        message += f" (retry after {error.retry_after:g} s)"
    return message
