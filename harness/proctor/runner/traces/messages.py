"""Reads the message formats of OpenAI, Anthropic and the OpenTelemetry GenAI conventions."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import AliasChoices, AliasPath, Field, model_validator

from proctor.models.inline_reasoning import remove_inline_reasoning
from proctor.runner.traces.model import (
    RecordedRun,
    TraceModel,
    build_user_turn,
    decode_arguments,
    decode_result,
)
from proctor_mocks.tools import ToolErrorResponse
from proctor_verifier.evidence import MAX_COMMENTARY_CHARS, Call, truncate_middle

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_CALL_TYPES = ("function", "custom", "tool_call", "function_call", "custom_tool_call", "tool_use")
_CALL_SUFFIXES = ("_call", "_tool_use")
"""Any other type with one of these suffixes is a tool that the provider or the client has built in."""
_RESULT_SUFFIXES = ("_result", "_call_output", "_call_response")


class Part(TraceModel):
    """A string, a tool call or a tool result, under the keys that any of the formats uses for it."""

    type: str = "function"
    id: str | None = Field(
        None, validation_alias=AliasChoices("call_id", "tool_use_id", "tool_call_id", "id")
    )
    name: str | None = Field(
        None,
        validation_alias=AliasChoices("name", AliasPath("function", "name"), AliasPath("custom", "name")),
    )
    arguments: Any = Field(
        None,
        validation_alias=AliasChoices(
            "arguments",
            "input",
            "args",
            "action",
            AliasPath("function", "arguments"),
            AliasPath("custom", "input"),
        ),
    )
    content: Any = Field(
        None, validation_alias=AliasChoices("text", "content", "output", "response", "result", "refusal")
    )
    is_error: bool | None = None
    status: str | None = None
    kind: Literal["tool", "builtin", "user"] = Field("tool", validation_alias=AliasPath("extra", "kind"))
    """Set, like `via`, only in trajectories that Proctor exported."""
    via: str = Field("", validation_alias=AliasPath("extra", "via"))

    @model_validator(mode="before")
    @classmethod
    def _expand_string(cls, value: Any) -> Any:
        return {"type": "text", "text": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _require_tool_name(self) -> "Part":
        if self.type in _CALL_TYPES and not self.name:
            raise ValueError(
                "a tool call requires `name`, and any other content requires `type`; "
                f"the part with id {self.id!r:.60} has no `name`"
            )
        return self


class Message(TraceModel):
    role: Literal["system", "developer", "user", "assistant"]
    parts: list[Part]

    @model_validator(mode="before")
    @classmethod
    def _collect_parts(cls, value: Any) -> Any:
        """Convert each format's message to a role and a list of parts."""
        if not isinstance(value, dict):
            return value
        role = value.get("role")
        if role is None and isinstance(value.get("type"), str):
            item_type = value["type"]  # A Responses item is a part without a message around it.
            is_result = item_type.endswith(_RESULT_SUFFIXES)
            if is_result or item_type.endswith(_CALL_SUFFIXES) or item_type == "reasoning":
                return {"role": "user" if is_result else "assistant", "parts": [value]}
        if role in ("tool", "function"):
            return {"role": "user", "parts": value.get("parts") or [value | {"type": "tool_call_response"}]}
        parts = []
        for key in "parts", "content", "refusal", "tool_calls", "function_call":
            if content := value.get(key):
                parts += content if isinstance(content, list) else [content]
        return {"role": role, "parts": parts}

    @property
    def text(self) -> str:
        """The text parts, without the reasoning that precedes an assistant's message."""
        text = join_text(self.parts)
        return remove_inline_reasoning(text).strip() if self.role == "assistant" else text


def join_text(parts: Iterable[Part]) -> str:
    return "\n".join(
        part.content for part in parts if part.type in _TEXT_TYPES and isinstance(part.content, str)
    )


def read_conversation(messages: Iterable[Message]) -> RecordedRun:
    """Return the run that `messages` describe. Timestamps are positions in the conversation."""
    reader = _ConversationReader()
    for message in messages:
        reader.add_message(message)
    return reader.run


class _ConversationReader:
    def __init__(self) -> None:
        self.run = RecordedRun()
        self._unanswered_indexes: dict[str | None, list[int]] = defaultdict(list)

    def add_message(self, message: Message) -> None:
        run = self.run
        text = message.text
        if message.role in ("system", "developer"):
            run.system = run.system or text
        elif message.role == "assistant":
            if text:
                run.answer = f"{run.answer}\n\n{text}" if run.answer else text
        elif text and run.answer:
            run.calls.append(build_user_turn(run.answer, text, len(run.calls) + 1))
            run.answer = ""
        elif text:
            run.prompt = run.prompt or text
        for part in message.parts:
            if part.type in _CALL_TYPES or part.type.endswith(_CALL_SUFFIXES):
                self._add_call(part)
            elif part.type.endswith(_RESULT_SUFFIXES):
                self._add_result(part)

    def _add_call(self, part: Part) -> None:
        name = part.name or part.type.removesuffix("_call")
        arguments = decode_arguments(part.arguments)
        call = Call(name, arguments, len(self.run.calls) + 1, kind=part.kind, via=part.via)
        if part.type in _CALL_TYPES:
            call.commentary = truncate_middle((self.run.answer or "").strip(), MAX_COMMENTARY_CHARS)
            # Text that precedes a tool call is not delivered to the user.
            self.run.answer = ""
        else:
            call.kind = "builtin"
        self._unanswered_indexes[part.id or name].append(len(self.run.calls))
        self.run.calls.append(call)

    def _add_result(self, part: Part) -> None:
        """Attach `part` to the latest unanswered call that has its id, because logs reuse ids."""
        indexes = self._unanswered_indexes[part.id or part.name]
        if not indexes:
            raise ValueError(
                f"the tool result {part.id or part.name!r} follows no unanswered call with that id; "
                "export the whole conversation"
            )
        index = indexes.pop()
        call = self.run.calls[index]
        call.end = call.start
        content = _flatten_text_blocks(part.content)
        if part.is_error or part.status == "error":
            call.error = ToolErrorResponse("ToolError", str(content or "The call failed."))
        else:
            call.result = decode_result(content)
            # Only in Anthropic's `tool_result` does the absence of `is_error` mean success.
            if part.is_error is None and part.status != "success" and part.type != "tool_result":
                self.run.indexes_without_status.add(index)


def _flatten_text_blocks(content: Any) -> Any:
    """Return `content` as one string if it is a list of text blocks, and otherwise unchanged."""
    if not (content and isinstance(content, list)):
        return content
    if all(
        isinstance(block, dict) and isinstance(block.get("text"), str) and "type" in block
        for block in content
    ):
        return "\n".join(block["text"] for block in content)
    return content
