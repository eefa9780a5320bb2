"""The message history of the built-in agent, in each protocol."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from proctor.agents.model_settings import ModelSettings
from proctor.gateway.quotas import LimitExceededError
from proctor.gateway.strict_json import parse_strict_json
from proctor.models.json_values import as_dict, as_dict_list
from proctor.models.replies import ApiProtocol, ModelReply
from proctor.models.requests import ModelRequest

JsonObject = dict[str, Any]

DEFAULT_MAX_TOKENS = 8192
"""The `max_tokens` in recordings of Messages requests, and for a model whose own limit is unknown."""
_EMPTY_CONTENT_PLACEHOLDER = "(nothing)"


@dataclass(frozen=True)
class ToolUse:
    """A tool call that a model requested."""

    id: str
    name: str
    arguments: Any
    """The parsed JSON, or the raw string if it is not valid JSON."""


@dataclass(frozen=True)
class ToolUseResult:
    tool_use: ToolUse
    text: str
    is_error: bool

    @property
    def labelled_text(self) -> str:
        """The text for a protocol that has no error flag."""
        return f"Error: {self.text}" if self.is_error else self.text


class Chat(ABC):
    """A conversation with `model`. Each of `tools` has a name, a description and parameters."""

    protocol: ClassVar[ApiProtocol]

    def __init__(
        self, model: str, system_prompt: str, tools: list[JsonObject], settings: ModelSettings
    ) -> None:
        self.settings = settings
        self.model = model
        self.system_prompt = system_prompt
        self.tools = tools
        self.messages: list[JsonObject] = []

    def add_message(self, role: str, text: str) -> None:
        self.messages.append({"role": role, "content": text if text.strip() else _EMPTY_CONTENT_PLACEHOLDER})

    def build_request(self) -> ModelRequest:
        """Return the request for the model's next message."""
        body = self.settings.apply_to_body(self._build_body(), self.protocol)
        return ModelRequest(self.protocol, body, is_harness_request=True)

    def add_reply(self, reply: ModelReply) -> list[ToolUse]:
        """Append the message of `reply` to the conversation, and return its tool calls."""
        tool_uses = [
            ToolUse(call.id or f"call_{len(self.messages)}_{index}", call.name, _parse_arguments(call.text))
            for index, call in enumerate(reply.tool_calls)
        ]
        self._append_reply(reply, tool_uses)
        return tool_uses

    @abstractmethod
    def _build_body(self) -> JsonObject: ...

    @abstractmethod
    def _append_reply(self, reply: ModelReply, tool_uses: list[ToolUse]) -> None:
        """Append `reply`, with the opaque fields that its provider requires in later requests."""

    @abstractmethod
    def add_tool_results(self, results: list[ToolUseResult]) -> None:
        """Append the results of the tool calls in the last reply."""


class CompletionsChat(Chat):
    protocol = "chat"

    def _build_body(self) -> JsonObject:
        system_messages = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        body: JsonObject = {"model": self.model, "messages": [*system_messages, *self.messages]}
        if self.tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in self.tools]
        return body

    def _append_reply(self, reply: ModelReply, tool_uses: list[ToolUse]) -> None:
        choices = as_dict_list(reply.body.get("choices"))
        message = as_dict(choices[0].get("message")) if choices else {}
        raw_calls = dict(enumerate(as_dict_list(message.get("tool_calls"))))
        tool_calls = [
            raw_calls.get(index, {}) | _encode_tool_call(tool_use) for index, tool_use in enumerate(tool_uses)
        ]
        if reply.tokens.prompt_token_ids:  # The next prompt must continue the sampled tokens exactly.
            for tool_call, tool_use, part in zip(tool_calls, tool_uses, reply.tool_calls, strict=True):
                if isinstance(tool_use.arguments, dict) and part.text.strip():
                    tool_call["function"]["arguments"] = part.text
        history_message: JsonObject = {"role": "assistant", "content": reply.raw_text}
        if tool_calls:
            # Some providers require their reasoning to be sent back with the results of its tool calls.
            for key in ("reasoning_content", "reasoning_details"):
                if message.get(key):
                    history_message[key] = message[key]
            history_message["tool_calls"] = tool_calls
        self.messages.append(history_message)

    def add_tool_results(self, results: list[ToolUseResult]) -> None:
        for result in results:
            self.messages.append(
                {"role": "tool", "tool_call_id": result.tool_use.id, "content": result.labelled_text}
            )


class ResponsesChat(Chat):
    protocol = "responses"

    def _build_body(self) -> JsonObject:
        # The provider stores nothing, so each reasoning item is passed back with its encrypted content.
        body: JsonObject = {
            "model": self.model,
            "input": [*self.messages],
            "store": False,
        }
        if self.system_prompt:
            body["instructions"] = self.system_prompt
        if self.tools:  # Strict mode, the default, would make every optional parameter required.
            body["tools"] = [{"type": "function", **tool, "strict": False} for tool in self.tools]
        return body

    def _append_reply(self, reply: ModelReply, tool_uses: list[ToolUse]) -> None:
        arguments_by_id = {tool_use.id: _encode_arguments(tool_use) for tool_use in tool_uses}
        for item in as_dict_list(reply.body.get("output")):
            if item.get("type") == "function_call" and item.get("call_id") in arguments_by_id:
                item = item | {"arguments": arguments_by_id[item["call_id"]]}
            self.messages.append(item)

    def add_tool_results(self, results: list[ToolUseResult]) -> None:
        self.messages += [
            {"type": "function_call_output", "call_id": result.tool_use.id, "output": result.labelled_text}
            for result in results
        ]


class MessagesChat(Chat):
    protocol = "messages"

    def build_request(self) -> ModelRequest:
        request = super().build_request()
        extra_body = self.settings.extra_body
        request.uses_model_token_limit = not (self.settings.max_tokens or "max_tokens" in extra_body)
        if "cache_control" not in extra_body:  # Caches the conversation up to its last block.
            request.provider_overrides["cache_control"] = {"type": "ephemeral"}
        return request

    def _build_body(self) -> JsonObject:
        body: JsonObject = {
            "model": self.model,
            "max_tokens": DEFAULT_MAX_TOKENS,
            "messages": [*self.messages],
        }
        if self.system_prompt:
            body["system"] = self.system_prompt
        if self.tools:
            body["tools"] = [
                {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
                for tool in self.tools
            ]
        return body

    def _append_reply(self, reply: ModelReply, tool_uses: list[ToolUse]) -> None:
        # The provider can return an empty text block, but rejects a request that contains one.
        blocks = [
            block
            for block in as_dict_list(reply.body.get("content"))
            if block.get("type") != "text" or str(block.get("text") or "").strip()
        ]
        self.messages.append({"role": "assistant", "content": blocks or _EMPTY_CONTENT_PLACEHOLDER})

    def add_tool_results(self, results: list[ToolUseResult]) -> None:
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": result.tool_use.id,
                "content": result.text,
                "is_error": result.is_error,
            }
            for result in results
        ]
        self.messages.append({"role": "user", "content": blocks})


CHAT_CLASSES: dict[ApiProtocol, type[Chat]] = {
    chat_class.protocol: chat_class for chat_class in (CompletionsChat, ResponsesChat, MessagesChat)
}


def _parse_arguments(source: str) -> Any:
    """Parse a tool call's arguments by the gateway's JSON rules. Return `source` if it is invalid."""
    if not source.strip():
        return {}
    encoded_source = source.encode(errors="replace")
    try:
        return parse_strict_json(encoded_source)
    except (ValueError, LimitExceededError):
        return encoded_source.decode()


def _encode_tool_call(tool_use: ToolUse) -> JsonObject:
    """Return `tool_use` as an entry of `tool_calls` in Chat Completions."""
    function = {"name": tool_use.name, "arguments": _encode_arguments(tool_use)}
    return {"id": tool_use.id, "type": "function", "function": function}


def _encode_arguments(tool_use: ToolUse) -> str:
    """Serialize the arguments of `tool_use`, replacing malformed ones with `{}`."""
    # Local servers parse the arguments in the history again, and reject the request if they cannot.
    return json.dumps(tool_use.arguments) if isinstance(tool_use.arguments, dict) else "{}"
