"""Control requests. If a provider serves one and fails the original, their difference is the cause."""

from dataclasses import replace
from typing import Any

from proctor.models.json_values import as_dict_list
from proctor.models.requests import ModelRequest
from proctor.models.tokens import TOKEN_REQUEST_FIELDS

PROBE_TEXT = "Say OK."
PROBE_TOKEN_LIMIT = 16

_TEXT_FIELDS = ("content", "text", "output", "system", "instructions")
_SIGNED_BLOCK_TYPES = ("thinking", "redacted_thinking", "reasoning")
_PROBE_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
_PROBE_TOOLS = {
    "chat": {"type": "function", "function": {"name": "echo", "parameters": _PROBE_SCHEMA}},
    "responses": {"type": "function", "name": "echo", "parameters": _PROBE_SCHEMA, "strict": False},
    "messages": {"name": "echo", "input_schema": _PROBE_SCHEMA},
}
_TOKEN_LIMIT_FIELDS = {
    "responses": {"max_output_tokens": PROBE_TOKEN_LIMIT},
    "messages": {"max_tokens": PROBE_TOKEN_LIMIT},
}
"""Chat Completions has no limit field that every server accepts."""


def build_minimal_request(request: ModelRequest, model: str) -> ModelRequest:
    """Return a valid request to `model` on the route of `request`, with a tool if `request` has any."""
    body: dict[str, Any] = {"model": model}
    if request.route.operation == "embeddings":
        body["input"] = PROBE_TEXT
    elif request.route.operation == "text_completion":
        body |= {"prompt": PROBE_TEXT, "max_tokens": PROBE_TOKEN_LIMIT}
    else:
        body[request.conversation_field] = [{"role": "user", "content": PROBE_TEXT}]
    if request.body.get("stream") is True:  # An account may lack the permission to stream.
        body["stream"] = True
    if request.route.operation == "chat":
        body |= _TOKEN_LIMIT_FIELDS.get(request.protocol, {})
        if request.body.get("tools"):
            body["tools"] = [_PROBE_TOOLS[request.protocol]]
    return ModelRequest(request.protocol, body, request.role, auxiliary_route=request.auxiliary_route)


def build_token_stream_request(model: str) -> ModelRequest:
    """Return a streamed Chat Completions request for one token of `model`, and for its id."""
    body = {"model": model, "messages": [{"role": "user", "content": PROBE_TEXT}], "max_tokens": 1}
    return ModelRequest("chat", body | {"stream": True} | TOKEN_REQUEST_FIELDS)


def build_neutral_request(request: ModelRequest) -> ModelRequest:
    """Return `request` with short, harmless text, and with only its first and last turns.

    It keeps the parameters, the tools and the structure of the messages, so it differs only in what can
    exceed a context window or violate a content policy.
    """
    items = as_dict_list(request.body.get(request.conversation_field))
    turn_starts = [
        index
        for index, item in enumerate(items)
        if _is_model_output(item) and (index == 0 or not _is_model_output(items[index - 1]))
    ]
    if turn_starts:
        items = items[: turn_starts[0]] + items[turn_starts[-1] :]
    system_fields = {name: PROBE_TEXT for name in ("system", "instructions") if name in request.body}
    return replace(
        request, body=request.body | system_fields | {request.conversation_field: _replace_text(items)}
    )


def _is_model_output(item: dict[str, Any]) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")


def _replace_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_replace_text(item) for item in value]
    if not isinstance(value, dict) or value.get("type") in _SIGNED_BLOCK_TYPES:
        return value
    replacements: dict[str, Any] = {"arguments": "{}", "input": {}}
    # Empty text is kept, because a provider may reject it.
    replacements |= {
        name: PROBE_TEXT for name in _TEXT_FIELDS if value.get(name) and isinstance(value[name], str)
    }
    return {
        name: replacements[name] if name in replacements else _replace_text(item)
        for name, item in value.items()
    }
