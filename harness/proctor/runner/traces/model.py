"""The form into which every trace format is read."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict

from proctor.gateway.strict_json import parse_strict_json
from proctor.models.simulated_user import ASK_USER_TOOL_NAME, TURN_VIA
from proctor_verifier.evidence import Call


class TraceModel(BaseModel):
    """A part of a trace file. Producers add their own keys, so unknown keys are ignored."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)


@dataclass
class RecordedRun:
    """What a trace shows of one run of an agent."""

    calls: list[Call] = field(default_factory=list)
    """In order. Each message that the user replied to is a call of the kind `user`."""
    answer: str | None = ""
    """The agent's last message. Empty if one of `calls` follows it, and None if no message is recorded."""
    prompt: str | None = None
    system: str | None = None
    tools_without_arguments: set[str] = field(default_factory=set)
    """The tools that have a call whose arguments the trace does not record."""
    indexes_without_status: set[int] = field(default_factory=set)
    """The indexes in `calls` of the results that the trace marks neither as an error nor as a success."""


def build_user_turn(agent_message: str, user_reply: str, timestamp: float) -> Call:
    """Return the call that represents one exchange with the user, as a trial records it."""
    arguments = {"message": agent_message}
    return Call(ASK_USER_TOOL_NAME, arguments, timestamp, timestamp, user_reply, kind="user", via=TURN_VIA)


def decode_arguments(arguments: Any) -> Any:
    """Parse `arguments` if they are a JSON string. Invalid JSON stays a string, which is a malformed call."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        return parse_strict_json(arguments.encode(errors="replace")) if arguments.strip() else {}
    except ValueError:
        return arguments


def decode_result(result: Any) -> Any:
    """Parse `result` if it is a string that contains a JSON object or list."""
    if isinstance(result, str) and result.lstrip().startswith(("{", "[")):
        return decode_arguments(result)
    return result
