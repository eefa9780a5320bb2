"""Parses a model's reply in any of the three protocols, from a complete body or from stream events."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic_core import to_json

from proctor.models.inline_reasoning import split_inline_reasoning
from proctor.models.json_values import as_dict, as_dict_list, decode_json_leniently
from proctor.models.tokens import ReplyTokens
from proctor.models.usage import count_tokens

ApiProtocol = Literal["chat", "responses", "messages"]

MAX_ERROR_MESSAGE_LENGTH = 500
MAX_QUOTED_SCRIPT_LENGTH = 1000

_ONLY_CHOICE = "0"
"""The choice index used for the protocols that have a single choice."""
_TOKEN_LIMIT_REASONS = (
    "length",
    "max_tokens",
    "max_output_tokens",
    "model_length",
    "model_context_window_exceeded",
)
_REFUSAL_REASONS = (
    "content_filter",
    "content_filtered",
    "refusal",
    "sensitive",
    "guardrail_intervened",
    "safety",
    "prohibited_content",
    "blocklist",
    "recitation",
    "error_toxic",
)
_ERROR_REASONS = (
    "error",
    "network_error",
    "server_error",
    "abort",
    "aborted",
    "timeout",
    "insufficient_system_resource",
    "failed",
    "cancelled",
    "queued",
    "in_progress",
)
"""Finish reasons, and statuses of a final Responses body, in lower case."""
_STRING_LITERAL = r'"(?:\\.|[^"\\])*+"'
_SCRIPTED_CALL = re.compile(
    rf"""\btools(?:\.|\[["'])(\w+)(?:["']\])?(?:\(\s*(\{{(?:{_STRING_LITERAL}|[^"{{}}])*+\}})\s*\))?"""
)
_STRING_OR_UNQUOTED_KEY = re.compile(rf"({_STRING_LITERAL})|\b(\w++)(?=\s*:)")


@dataclass(frozen=True)
class ReplyError:
    """The error object that a provider sent instead of a reply, or instead of the rest of one."""

    message: str
    """Truncated, and on one line."""
    codes: frozenset[str]
    """The values of its machine-readable `code` and `type` fields, in lower case."""

    @classmethod
    def from_body(cls, body: Any) -> Self:
        if isinstance(body, list) and body:  # Gemini wraps the object in an array.
            body = body[0]
        error = as_dict(body).get("error") or body
        fields = as_dict(error)
        sources = (fields, as_dict(fields.get("innererror")), as_dict(fields.get("details")))
        codes = [source.get(name) for source in sources for name in ("code", "type", "error_code")]
        message = fields.get("message") or error
        if not isinstance(message, str | bytes):
            message = to_json(message)
        if isinstance(message, bytes):
            message = message.decode(errors="replace")
        return cls(
            " ".join(message[:MAX_ERROR_MESSAGE_LENGTH].split()),
            frozenset(str(code).lower() for code in codes if isinstance(code, str | int)),
        )


@dataclass(slots=True)
class ReplyPart:
    """A text block, a reasoning block or a tool call."""

    type: Literal["text", "reasoning", "tool_call"] = "text"
    fragments: list[str] = field(default_factory=list)
    """The fragments of the text, or of a tool call's arguments."""
    id: str = ""
    name: str = ""
    is_complete: bool = False
    """Whether the provider has marked its end, after which a client may execute a call mid-stream."""
    is_commentary: bool = False
    """Whether the text is a progress note that precedes the answer."""

    @property
    def text(self) -> str:
        return "".join(self.fragments)

    def append_fragment(self, fragment: Any) -> None:
        """Append a non-empty `fragment`, serialized as JSON unless it is a string."""
        if fragment:
            self.fragments.append(fragment if isinstance(fragment, str) else to_json(fragment).decode())

    def extract_scripted_calls(self) -> Iterator["ReplyPart"]:
        """Yield the tool calls in the script of a Codex `exec` call.

        If a call's arguments are not a flat object literal, the start of the script replaces them.
        """
        if self.name != "exec":
            return
        script = self.text
        for tool_name, object_literal in _SCRIPTED_CALL.findall(script):
            arguments = _quote_object_keys(object_literal) or script[:MAX_QUOTED_SCRIPT_LENGTH]
            yield ReplyPart("tool_call", [arguments], self.id, tool_name, self.is_complete)

    def to_otel_part(self) -> dict[str, Any]:
        """Return the part in the format of OpenTelemetry's GenAI conventions."""
        if self.type != "tool_call":
            return {"type": self.type, "content": self.text}
        arguments = decode_json_leniently(self.text or "{}")
        return {"type": self.type, "id": self.id, "name": self.name, "arguments": arguments}


def extract_parts(item: dict[str, Any]) -> Iterator[ReplyPart]:
    """Yield the parts of `item`: a Messages block, a Responses item or a Chat Completions tool call."""
    item_type = str(item.get("type"))
    if function := as_dict(item.get("function")) or as_dict(item.get("custom")):
        yield _parse_tool_call(function | {"id": item.get("id")}, "function_call")
    elif item_type.endswith(("_call", "tool_use")):
        yield _parse_tool_call(item, item_type)
    elif item_type in ("message", "reasoning"):
        own_text = [item] if item.get("text") else []
        for block in as_dict_list(item.get("content")) or as_dict_list(item.get("summary")) or own_text:
            content = str(block.get("text") or block.get("refusal") or "")
            yield ReplyPart(
                "text" if item_type == "message" else "reasoning",
                [content],
                is_commentary=item.get("phase") == "commentary",
            )
    elif item_type in ("text", "output_text", "thinking"):
        value = item.get(item_type) or item.get("text") or ""
        if isinstance(value, list):  # Mistral nests text blocks in a thinking block.
            value = "".join(str(block.get("text") or "") for block in as_dict_list(value))
        is_reasoning = item_type == "thinking" or item.get("thought")
        yield ReplyPart("reasoning" if is_reasoning else "text", [str(value)])


class ModelReply:
    """Accumulates a reply from its events, and presents it independently of `protocol`.

    `protocol` is None for a route that generates no message, of whose reply only the usage is read.
    """

    def __init__(self, protocol: ApiProtocol | None) -> None:
        self._protocol = protocol
        self._parts_by_choice: dict[str, dict[str, ReplyPart]] = defaultdict(dict)
        self.metadata: dict[str, str] = {}
        """The reply's ID, its model, and the other fields that affect its price."""
        self.usage: dict[str, Any] = {}
        self.finish_reasons: dict[str, str] = {}
        """By choice index."""
        self.tokens = ReplyTokens()
        self.is_complete = False
        self.error: ReplyError | None = None
        self.body: dict[str, Any] = {}
        """The last event. For a reply that was not streamed, that is the whole body."""
        self._has_refusal_text = False

    @classmethod
    def from_body(cls, protocol: ApiProtocol, body: dict[str, Any]) -> Self:
        """Parse the complete response `body`."""
        reply = cls(protocol)
        reply.read_event(body)
        return reply

    @property
    def parts(self) -> list[ReplyPart]:
        return [part for parts in self._parts_by_choice.values() for part in parts.values()]

    @property
    def first_choice_parts(self) -> list[ReplyPart]:
        return list(next(iter(self._parts_by_choice.values()), {}).values())

    @property
    def raw_text(self) -> str:
        """The text as the provider sent it, including any inline reasoning."""
        text_parts = [part for part in self.parts if part.type == "text"]
        answer_parts = [part for part in text_parts if not part.is_commentary]
        return "".join(part.text for part in answer_parts or text_parts)

    @property
    def text(self) -> str:
        """The text without reasoning, in which a rejected guess could match a check."""
        return split_inline_reasoning(self.raw_text)[1]

    @property
    def reasoning(self) -> str:
        separate_reasoning = "".join(part.text for part in self.parts if part.type == "reasoning")
        return separate_reasoning + split_inline_reasoning(self.raw_text)[0]

    @property
    def tool_calls(self) -> list[ReplyPart]:
        return [part for part in self.parts if part.type == "tool_call"]

    @property
    def has_reached_token_limit(self) -> bool:
        return any(reason.lower() in _TOKEN_LIMIT_REASONS for reason in self.finish_reasons.values())

    @property
    def is_refusal(self) -> bool:
        """Whether the model or the provider's content filter declined the request."""
        return self._has_refusal_text or any(
            reason.lower() in _REFUSAL_REASONS for reason in self.finish_reasons.values()
        )

    def read_event(self, event: Any) -> None:
        """Add `event`, which is a decoded complete body or the next decoded stream event."""
        fields = self.body = as_dict(event)
        if event == b"[DONE]":  # Some servers send no finish reason.
            self.is_complete |= bool(self.parts)
        elif fields.get("error") or fields.get("type") == "error":
            self._read_metadata(fields)
            self.error = ReplyError.from_body(fields)
        elif self._protocol == "chat":
            self._read_chat_event(fields)
        elif self._protocol == "responses":
            self._read_responses_event(fields)
        elif self._protocol == "messages":
            self._read_messages_event(fields)
        else:
            self._read_plain_body(fields)

    def to_otel_messages(self) -> list[dict[str, Any]]:
        """Return a message for each choice, in the format of OpenTelemetry's GenAI conventions."""
        return [
            {
                "role": "assistant",
                "parts": [part.to_otel_part() for part in parts.values()],
                "finish_reason": self.finish_reasons.get(choice_index, "error"),
            }
            for choice_index, parts in self._parts_by_choice.items()
        ]

    def count_tokens(self) -> dict[str, int]:
        """Return the usage with the keys of genai-prices, whose input count includes the cached tokens."""
        return count_tokens(self.usage)

    def _read_metadata(self, source: dict[str, Any]) -> None:
        usage = {name: value for name, value in as_dict(source.get("usage")).items() if value is not None}
        self.usage |= usage
        for name in ("id", "model", "service_tier", "speed"):
            value = source.get(name) or usage.get(name)
            if isinstance(value, str):
                self.metadata[name] = value

    def _store_item(self, item_key: object, item: dict[str, Any], *, is_complete: bool = False) -> None:
        """Store the parts of `item`, replacing any earlier ones that have the same `item_key`."""
        for index, part in enumerate(extract_parts(item)):
            part.is_complete = is_complete
            self._parts_by_choice[_ONLY_CHOICE][f"{item_key}.{index}"] = part

    def _finish_choice(self, choice_index: str, reason: Any) -> None:
        reason = self.finish_reasons[choice_index] = str(reason or "stop")
        if reason.lower() in _ERROR_REASONS:
            self.error = self.error or ReplyError(f"the finish reason is {reason!r}", frozenset())
        else:
            self.is_complete = True

    def _read_plain_body(self, body: dict[str, Any]) -> None:
        self._read_metadata(body)
        self.is_complete = bool(body)

    def _read_chat_event(self, event: dict[str, Any]) -> None:
        self._read_metadata(event)
        for choice in as_dict_list(event.get("choices")):
            choice_index = str(choice.get("index", 0))
            parts = self._parts_by_choice[choice_index]
            self.tokens.read_choice(event, choice, choice_index)
            is_delta = "delta" in choice or ("text" in choice and "message" not in choice)
            if choice.get("error"):
                self.error = ReplyError.from_body(choice)
            message = as_dict(choice.get("delta") or choice.get("message"))
            if reasoning := message.get("reasoning_content") or message.get("reasoning"):
                parts.setdefault("reasoning", ReplyPart("reasoning")).append_fragment(reasoning)
            self._has_refusal_text |= bool(message.get("refusal"))
            content = message.get("content") or message.get("refusal") or choice.get("text")
            blocks = as_dict_list(content) if isinstance(content, list) else [{"text": content}]
            for block in blocks if content else ():
                for part in extract_parts({"type": "text"} | block):
                    if part.type != "tool_call":
                        parts.setdefault(part.type, ReplyPart(part.type)).append_fragment(part.text)
            tool_calls = as_dict_list(message.get("tool_calls"))
            if not tool_calls and message.get("function_call"):  # The deprecated single-call format.
                tool_calls = [{"function": message["function_call"]}]
            for position, tool_call in enumerate(tool_calls):
                call_index = tool_call.get("index", position) if is_delta else position
                _merge_chat_tool_call(parts, str(call_index), tool_call)
            if choice.get("finish_reason") or not is_delta:
                self._finish_choice(choice_index, choice.get("finish_reason"))
        if extension := as_dict(event.get("sglext")):
            self.tokens.read_sglang_extension(extension)

    def _read_responses_event(self, event: dict[str, Any]) -> None:
        event_type = str(event.get("type"))
        output_index = event.get("output_index")
        if event_type.startswith("response.output_item."):
            item = as_dict(event.get("item"))
            item_key = item.get("id") or item.get("call_id") or output_index
            self._store_item(item_key, item, is_complete=event_type.endswith("done"))
            return
        if event_type.endswith(".delta"):
            part_key = f"{event.get('item_id') or output_index}.0"
            new_part = ReplyPart("reasoning" if "reasoning" in event_type else "text")
            self._parts_by_choice[_ONLY_CHOICE].setdefault(part_key, new_part).append_fragment(
                event.get("delta")
            )
            return
        response = as_dict(event.get("response")) if "type" in event else event
        if not response:
            return
        self._read_metadata(response)
        if response.get("error"):
            self.error = ReplyError.from_body(response)
        elif event_type in ("response.completed", "response.incomplete") or "output" in event:
            output_items = as_dict_list(response.get("output"))
            if output_items:
                self._parts_by_choice.clear()
            for index, item in enumerate(output_items):
                self._store_item(index, item)
                self._has_refusal_text |= any(
                    block.get("refusal") for block in as_dict_list(item.get("content"))
                )
            reason = as_dict(response.get("incomplete_details")).get("reason")
            is_failed = response.get("status") in _ERROR_REASONS
            self._finish_choice(_ONLY_CHOICE, response["status"] if is_failed else reason)

    def _read_messages_event(self, event: dict[str, Any]) -> None:
        is_complete_body = "content" in event
        message = event if is_complete_body else as_dict(event.get("message"))
        delta = as_dict(event.get("delta"))
        if message:
            self._read_metadata(message)
            for index, block in enumerate(as_dict_list(message.get("content"))):
                self._store_item(index, block)
        elif block := as_dict(event.get("content_block")):
            self._store_item(event.get("index"), block)
        elif part := self._parts_by_choice[_ONLY_CHOICE].get(f"{event.get('index')}.0"):
            part.append_fragment(delta.get("text") or delta.get("thinking") or delta.get("partial_json"))
            part.is_complete = event.get("type") == "content_block_stop"
        else:
            self._read_metadata(event)
        stop_reason = (delta or event).get("stop_reason")
        if stop_reason or is_complete_body:
            self._finish_choice(_ONLY_CHOICE, stop_reason)


def _parse_tool_call(item: dict[str, Any], item_type: str) -> ReplyPart:
    name = str(item.get("name") or item_type.removesuffix("_call"))
    namespace = str(item.get("namespace"))
    if namespace.startswith("mcp__"):
        name = f"{namespace.rstrip('_')}__{name.lstrip('_')}"
    part = ReplyPart("tool_call", [], str(item.get("call_id") or item.get("id") or ""), name)
    part.append_fragment(
        item.get("arguments") or item.get("input") or item.get("action") or item.get("operation")
    )
    return part


def _merge_chat_tool_call(parts: dict[str, ReplyPart], key: str, tool_call: dict[str, Any]) -> None:
    """Merge `tool_call`, a complete Chat Completions call or a delta of one, into `parts[key]`."""
    function = as_dict(tool_call.get("function") or tool_call.get("custom"))
    name = str(function.get("name") or "")
    if key in parts and name and tool_call.get("id") not in (None, "", parts[key].id):
        # Some servers give every call the index 0, so the previous call moves to a key of its own.
        previous_call = parts.pop(key)
        parts[f"{key}.{len(parts)}"] = previous_call
    part = parts.setdefault(key, ReplyPart("tool_call"))
    part.id = part.id or str(tool_call.get("id") or "")
    if name != part.name:
        part.name += name
    part.append_fragment(function.get("arguments") or function.get("input"))


def _quote_object_keys(object_literal: str) -> str:
    """Put the unquoted keys of the JavaScript `object_literal` in quotes, as JSON requires."""
    return _STRING_OR_UNQUOTED_KEY.sub(lambda match: match[1] or f'"{match[2]}"', object_literal)
