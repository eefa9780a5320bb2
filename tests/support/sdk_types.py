"""Serializes the scripted provider's replies through the types of the `openai` and `anthropic` SDKs."""

from functools import cache
from typing import get_args

from pydantic import BaseModel

_ERROR_TYPE_BY_STATUS = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}


@cache
def load_sdk_types():
    """Return the SDK's class for each value of the `type` or `object` field of a body or an event."""
    from anthropic import types as anthropic_types
    from openai import types as openai_types
    from openai.types import chat, responses

    sdk_types = {
        "chat.completion": chat.ChatCompletion,
        "chat.completion.chunk": chat.ChatCompletionChunk,
        "response": responses.Response,
        "response.compaction": responses.CompactedResponse,
        "response.input_tokens": responses.InputTokenCountResponse,
        "list": openai_types.CreateEmbeddingResponse,
        "text_completion": openai_types.Completion,
        "message": anthropic_types.Message,
    }
    for union in responses.ResponseStreamEvent, anthropic_types.RawMessageStreamEvent:
        for event_class in get_args(get_args(union)[0]):
            (event_type,) = get_args(event_class.model_fields["type"].annotation)
            sdk_types[event_type] = event_class
    for name in "chat.completion", "response", "message":  # Otherwise the first reply would be slow.
        sdk_types[name].model_rebuild()
    return sdk_types


def serialize_with_sdk(fields):
    """Build the SDK's object from `fields` and serialize it. A missing, invalid or unknown field raises."""
    return _serialize_as(load_sdk_types()[fields.get("object") or fields["type"]], fields)


def build_error_body(is_anthropic, status, message, code=None):
    """Return the body of an HTTP error. Anthropic's errors have no `code`."""
    from anthropic.types import ErrorResponse
    from openai.types import ErrorObject

    error = {"type": _ERROR_TYPE_BY_STATUS.get(status, "api_error"), "message": message}
    if is_anthropic:
        return _serialize_as(ErrorResponse, {"type": "error", "error": error})
    return {"error": _serialize_as(ErrorObject, error | {"code": code, "param": None})}


def build_model_body(is_anthropic, name, max_tokens):
    """Return an entry of the Models API. Only Anthropic's has `max_tokens`."""
    from anthropic.types import ModelInfo
    from openai.types import Model

    if is_anthropic:
        fields = {"type": "model", "display_name": name, "created_at": 1, "lifecycle": "active"}
        return _serialize_as(ModelInfo, fields | {"id": name, "max_tokens": max_tokens})
    return _serialize_as(Model, {"object": "model", "id": name, "created": 1, "owned_by": "test"})


def _serialize_as(sdk_type, fields):
    sdk_object = sdk_type.model_validate(fields)
    _assert_no_unknown_fields(sdk_object)
    return sdk_object.model_dump(mode="json", exclude_unset=True, by_alias=True)


def _assert_no_unknown_fields(value):
    if isinstance(value, BaseModel):
        assert not value.model_extra, f"{type(value).__name__} has no field {list(value.model_extra)}"
        value = list(vars(value).values())
    if isinstance(value, list):
        for item in value:
            _assert_no_unknown_fields(item)
