"""Builds a trial's `Rollout` from the agent's model calls. No text is ever tokenized again."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from proctor.models.exchange import ModelExchange
from proctor.models.json_values import as_dict_list
from proctor.models.requests import ModelRequest
from proctor.models.tokens import SampledTokens
from proctor.results.rollout import Rollout, TokenSequence
from proctor.utils.redaction import Redactor

MAX_JOIN_CANDIDATES = 32
"""How many of the most recently extended sequences a call is compared with."""


class RolloutRecorder:
    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._longest_exchange: ModelExchange | None = None
        self._longest_message_count = 0
        self._sequences: list[TokenSequence] = []

    def record_exchange(self, exchange: ModelExchange, input_messages: list[dict[str, Any]]) -> None:
        reply = exchange.reply
        if exchange.failure_reason or not reply.is_complete or exchange.request.route.operation != "chat":
            return
        if len(input_messages) >= self._longest_message_count:
            self._longest_exchange, self._longest_message_count = exchange, len(input_messages)
        if reply.tokens.prompt_token_ids and not self._contains_secret(exchange):
            for sampled in reply.tokens.sampled_by_choice.values():
                if sampled.token_ids:
                    self._append_tokens(reply.tokens.prompt_token_ids, sampled)

    def build_rollout(self, trial_id: str) -> Rollout | None:
        """Return None if the agent received no reply from a model."""
        exchange = self._longest_exchange
        if exchange is None:
            return None
        messages = [*_list_chat_messages(exchange.request), _build_reply_message(exchange)]
        tools = as_dict_list(exchange.request.body.get("tools"))
        messages, tools = self._redactor.redact_value((messages, tools))
        return Rollout.model_construct(
            trial_id=trial_id, messages=messages, tools=tools, sequences=self._sequences
        )

    def _contains_secret(self, exchange: ModelExchange) -> bool:
        """A secret cannot be redacted from token ids, so the tokens of such a call are dropped."""
        if not self._redactor.secrets:
            return False
        content = [exchange.request.body, [part.text for part in exchange.reply.parts]]
        return self._redactor.redact_value(content) != content

    def _append_tokens(self, prompt_token_ids: list[int], sampled: SampledTokens) -> None:
        sequence = self._pop_prefix_sequence(prompt_token_ids)
        new_prompt_ids = prompt_token_ids[len(sequence.token_ids) :]
        sequence.token_ids += new_prompt_ids + sampled.token_ids
        sequence.loss_mask += [0] * len(new_prompt_ids) + [1] * len(sampled.token_ids)
        if sequence.logprobs is not None and len(sampled.logprobs) == len(sampled.token_ids):
            sequence.logprobs += [0.0] * len(new_prompt_ids) + sampled.logprobs
        else:
            sequence.logprobs = None
        self._sequences.append(sequence)

    def _pop_prefix_sequence(self, prompt_token_ids: list[int]) -> TokenSequence:
        """Remove and return a sequence that is a prefix of `prompt_token_ids`, or else return a new one."""
        for index in range(len(self._sequences))[::-1][:MAX_JOIN_CANDIDATES]:
            token_ids = self._sequences[index].token_ids
            if prompt_token_ids[: len(token_ids)] == token_ids:
                return self._sequences.pop(index)
        return TokenSequence(token_ids=[], loss_mask=[], logprobs=[])


def _list_chat_messages(request: ModelRequest) -> list[dict[str, Any]]:
    if request.protocol == "chat":
        return as_dict_list(request.body.get("messages"))
    otel_messages = [{"role": "system", "parts": request.to_otel_instructions()}, *request.to_otel_messages()]
    messages: list[dict[str, Any]] = []
    for message in (converted for item in otel_messages for converted in _convert_message(item)):
        if messages and messages[-1]["role"] == message["role"] == "assistant":  # Responses splits a turn.
            messages[-1]["content"] += message["content"]
            if "tool_calls" in message:
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def _build_reply_message(exchange: ModelExchange) -> dict[str, Any]:
    """Return the reply's first choice, with each tool call's arguments as the model wrote them."""
    parts = exchange.reply.first_choice_parts
    text = "".join(part.text for part in parts if part.type == "text")
    tool_calls = [
        _build_tool_call(part.id, part.name, part.text) for part in parts if part.type == "tool_call"
    ]
    message = _build_message("assistant", text, tool_calls)
    if reasoning := "".join(part.text for part in parts if part.type == "reasoning"):
        message["reasoning_content"] = reasoning
    return message


def _convert_message(otel_message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the Chat Completions messages for a message in the format of OpenTelemetry."""
    text, tool_calls = "", []
    for part in otel_message["parts"]:
        if part["type"] == "tool_call_response":
            yield {"role": "tool", "tool_call_id": part["id"], "content": part["response"]}
        elif part["type"] == "tool_call" and "arguments" in part:
            tool_calls.append(_build_tool_call(part["id"], part["name"], to_json(part["arguments"]).decode()))
        elif part["type"] == "text":
            text += part.get("content", "")
    if text or tool_calls:
        yield _build_message(otel_message["role"], text, tool_calls)


def _build_message(role: str, text: str, tool_calls: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": role, "content": text, **({"tool_calls": tool_calls} if tool_calls else {})}


def _build_tool_call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
