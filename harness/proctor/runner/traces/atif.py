"""Converts an ATIF trajectory, Harbor's format, to messages."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, Literal

from pydantic import AliasChoices, AliasPath, Field

from proctor.runner.traces.messages import Message
from proctor.runner.traces.model import TraceModel


class _ToolCall(TraceModel):
    tool_call_id: str
    function_name: str
    arguments: Any = None
    extra: dict[str, Any] | None = None


class _Result(TraceModel):
    source_call_id: str | None = None
    content: Any = None
    error: Any = Field(
        None,
        validation_alias=AliasChoices(
            "is_error", AliasPath("extra", "is_error"), AliasPath("extra", "error")
        ),
    )


class _Step(TraceModel):
    source: Literal["system", "user", "agent"]
    message: str | list[Any] | None = None
    tool_calls: list[_ToolCall] | None = None
    results: list[_Result] = Field([], validation_alias=AliasPath("observation", "results"))
    is_copied_context: bool | None = None

    @property
    def is_plain_reply(self) -> bool:
        return self.source == "agent" and bool(self.message) and not self.tool_calls


class AtifTrajectory(TraceModel):
    steps: list[_Step]

    def iter_messages(self) -> Iterator[Message]:
        """Yield the messages of every step, except those copied from an earlier conversation."""
        for step, next_step in zip_longest(self.steps, self.steps[1:]):
            # A reply that nobody answered is replaced by the next, as a model's is by the program's output.
            is_replaced = step.is_plain_reply and next_step and next_step.is_plain_reply
            if step.is_copied_context or is_replaced:
                continue
            calls = [
                {
                    "id": call.tool_call_id,
                    "name": call.function_name,
                    "args": call.arguments,
                    "extra": call.extra,
                }
                for call in step.tool_calls or ()
            ]
            role = "assistant" if step.source == "agent" else step.source
            yield Message.model_validate({"role": role, "content": step.message, "tool_calls": calls})
            for result, call_id in _pair_results(step):
                is_error = None if result.error is None else bool(result.error)
                yield Message.model_validate(
                    {"role": "tool", "id": call_id, "content": result.content, "is_error": is_error}
                )


def _pair_results(step: _Step) -> Iterator[tuple[_Result, str]]:
    """Yield each result of `step` with its call's id. One result without an id answers all other calls."""
    answered_ids = {result.source_call_id for result in step.results}
    remaining_ids = [
        call.tool_call_id for call in step.tool_calls or () if call.tool_call_id not in answered_ids
    ]
    yield from ((result, result.source_call_id) for result in step.results if result.source_call_id)
    if anonymous_results := [result for result in step.results if not result.source_call_id]:
        for index, call_id in enumerate(remaining_ids):
            yield anonymous_results[min(index, len(anonymous_results) - 1)], call_id
