"""Parses OTLP spans, and reads the attributes of the GenAI and OpenInference conventions."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic import AliasPath, ConfigDict, Field, TypeAdapter, field_validator
from pydantic.alias_generators import to_camel

from proctor.models.json_values import decode_json_leniently
from proctor.models.requests import list_function_names
from proctor.runner.traces.messages import Message
from proctor.runner.traces.model import TraceModel
from proctor.tracing import decode_attributes

_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content")
_OPENINFERENCE_TOOL_ATTRIBUTE = re.compile(r"llm\.tools\.\d+\.tool\.json_schema")
_MESSAGES_ADAPTER = TypeAdapter(list[Message])


class _OtlpModel(TraceModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)


class Span(_OtlpModel):
    trace_id: str = ""
    span_id: str
    parent_span_id: str | None = None
    name: str = ""
    start_time_unix_nano: int
    end_time_unix_nano: int = 0
    attributes: dict[str, Any] = Field(default_factory=dict)
    status_code: int | str = Field(0, validation_alias=AliasPath("status", "code"))
    status_message: str = Field("", validation_alias=AliasPath("status", "message"))

    @field_validator("attributes", mode="before")
    @classmethod
    def _decode_attributes(cls, entries: Any) -> dict[str, Any]:
        try:
            return decode_attributes(entries or ())
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"`attributes` must be a list of OTLP `key` and `value` objects ({error!r:.100})"
            ) from None

    def get_attribute(self, *names: str) -> Any:
        """Return the value of the first of `names` that the span has, or None."""
        for name in names:
            # OpenInference replaces a value that it is configured to hide with this marker.
            if (value := self.attributes.get(name)) not in (None, "__REDACTED__"):
                return value
        return None

    @cached_property
    def tool_name(self) -> str | None:
        """The name of the tool that the span executes, or None for any other span."""
        is_genai_tool = self.attributes.get("gen_ai.operation.name") == "execute_tool"
        if not is_genai_tool and self.attributes.get("openinference.span.kind") != "TOOL":
            return None
        name = self.get_attribute("gen_ai.tool.name", "tool.name")
        return str(name or self.name.removeprefix("execute_tool "))

    @property
    def is_model_call(self) -> bool:
        is_genai_call = self.attributes.get("gen_ai.operation.name") in _MODEL_OPERATIONS
        return is_genai_call or self.attributes.get("openinference.span.kind") == "LLM"

    @property
    def has_failed(self) -> bool:
        return self.status_code in (2, "2", "STATUS_CODE_ERROR") or "error.type" in self.attributes

    def list_offered_tools(self) -> set[str] | None:
        """Return the names of all tools that this model call offered, or None if they are not recorded."""
        definitions = self.get_attribute("gen_ai.tool.definitions") or [
            decode_json_leniently(str(value))
            for name, value in self.attributes.items()
            if _OPENINFERENCE_TOOL_ATTRIBUTE.fullmatch(name)
        ]
        if isinstance(definitions, str):
            definitions = decode_json_leniently(definitions)
        return list_function_names(definitions)

    def read_messages(self, direction: str) -> list[Message]:
        """Return the `input` or `output` messages of the span, which are empty if it records none."""
        messages = self.get_attribute(f"gen_ai.{direction}.messages")
        if isinstance(messages, str):
            messages = json.loads(messages)
        if messages is None:
            messages = list(self._iter_openinference_messages(f"llm.{direction}_messages."))
        return _MESSAGES_ADAPTER.validate_python(messages)

    def _iter_openinference_messages(self, prefix: str) -> Iterator[dict[str, Any]]:
        """Rebuild the messages that OpenInference flattens into one attribute for each field."""
        tree: dict[str, Any] = {}
        for name in self.attributes:
            if name.startswith(prefix) and (value := self.get_attribute(name)) is not None:
                *parent_keys, last_key = name.removeprefix(prefix).split(".")
                node = tree
                for key in parent_keys:
                    if not isinstance(node.setdefault(key, {}), dict):
                        raise ValueError(f"the attribute {name!r} is nested inside another attribute")
                    node = node[key]
                node[last_key] = value
        for message in _unwrap_items(tree, "message"):
            contents = _unwrap_items(message.get("contents"), "message_content")
            yield message | {
                "content": message.get("content") or contents,
                "tool_calls": _unwrap_items(message.get("tool_calls"), "tool_call"),
            }


def _unwrap_items(items_by_index: Any, wrapper_key: str) -> list[dict[str, Any]]:
    """Convert `{"0": {wrapper_key: item}, ...}` to the list of its items."""
    if not isinstance(items_by_index, dict):
        return []
    wrappers = [items_by_index[index] for index in sorted(items_by_index, key=int)]
    items = [wrapper.get(wrapper_key) for wrapper in wrappers if isinstance(wrapper, dict)]
    return [item for item in items if isinstance(item, dict)]


class _ScopeSpans(_OtlpModel):
    spans: list[Span] = Field(default_factory=list)


class _ResourceSpans(_OtlpModel):
    scope_spans: list[_ScopeSpans] = Field(default_factory=list)


class TracesData(_OtlpModel):
    """One OTLP export request, or one line of an OTLP JSON Lines file."""

    resource_spans: list[_ResourceSpans]

    def list_spans(self) -> list[Span]:
        return [
            span for resource in self.resource_spans for scope in resource.scope_spans for span in scope.spans
        ]
