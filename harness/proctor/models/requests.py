"""A model request: its route, its messages and its maximum output."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from proctor.models.json_values import as_dict, as_dict_list
from proctor.models.providers import CallerRole, Provider, ProviderName, split_model_name
from proctor.models.replies import ApiProtocol, extract_parts
from proctor.models.usage import MAX_TOKEN_COUNT
from proctor.options import OpenAIProtocol

DEFAULT_MAX_OUTPUT_TOKENS = 32_000
"""The output tokens to reserve for a request whose caller specifies no limit."""
CLAUDE_OUTPUT_TOKEN_LIMIT = 64_000
"""The limit that every current Claude model accepts, for a server that does not report a model's own."""

_TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass(frozen=True)
class Route:
    """An endpoint of a provider."""

    path: str
    """Relative to the provider's base URL."""
    operation: Literal[
        "chat", "text_completion", "embeddings", "compact", "count_tokens", "moderation", "models"
    ] = "chat"

    @property
    def is_generation(self) -> bool:
        """Whether the reply is a model's message."""
        return self.operation in ("chat", "text_completion")

    @property
    def is_billed(self) -> bool:
        return self.is_generation or self.operation in ("embeddings", "compact")

    @property
    def method(self) -> str:
        return "GET" if self.operation == "models" else "POST"


CHAT_ROUTES: dict[ApiProtocol, Route] = {
    "chat": Route("/chat/completions"),
    "responses": Route("/responses"),
    "messages": Route("/v1/messages"),
}


def select_protocol(provider: Provider, requested_protocol: OpenAIProtocol | None) -> ApiProtocol:
    """Return the built-in agent's protocol. OpenAI's newer models accept tools only through Responses."""
    if provider.name == "anthropic":
        return "messages"
    return requested_protocol or ("responses" if provider.is_openai_host else "chat")


@dataclass
class ModelRequest:
    protocol: ApiProtocol
    body: dict[str, Any]
    role: CallerRole = "agent"
    headers: dict[str, str] = field(default_factory=dict)
    query: str = ""
    auxiliary_route: Route | None = None
    """The route, if it is not the chat route of `protocol`."""
    is_harness_request: bool = False
    """Whether Proctor wrote the request, as opposed to an agent's own code."""
    provider_overrides: dict[str, Any] = field(default_factory=dict)
    """Fields that replace those of `body` at the provider, and not in a recording. None removes a field."""
    uses_model_token_limit: bool = False
    """Whether to override `max_tokens` with the model's own limit. Messages requires the field."""
    removed_tools: list[str] = field(default_factory=list)
    """The types of the provider-hosted tools that the network policy removed."""

    @classmethod
    def from_model_name(
        cls, model_name: str, body: dict[str, Any], role: CallerRole = "agent"
    ) -> "ModelRequest":
        """Return a harness request with `body`, in Chat Completions or Messages as `model_name` requires."""
        provider_name, model = split_model_name(model_name)
        protocol: ApiProtocol = "messages" if provider_name == "anthropic" else "chat"
        return cls(protocol, body | {"model": model}, role, is_harness_request=True)

    @property
    def route(self) -> Route:
        return self.auxiliary_route or CHAT_ROUTES[self.protocol]

    @property
    def removed_fields(self) -> list[str]:
        return [name for name, value in self.provider_overrides.items() if value is None]

    @property
    def conversation_field(self) -> str:
        return "input" if self.protocol == "responses" else "messages"

    @property
    def provider(self) -> ProviderName:
        return "anthropic" if self.protocol == "messages" else "openai"

    @property
    def model(self) -> str:
        return str(self.body.get("model", ""))

    @property
    def max_output_tokens(self) -> int:
        """The upper bound on the output tokens of all choices together."""
        if self.route.operation == "embeddings":
            return 0
        body = self.build_provider_body()
        attempts = [body, *as_dict_list(body.get("fallbacks"))]
        token_limit = _get_maximum(
            [attempt.get(name) for attempt in attempts for name in _TOKEN_LIMIT_FIELDS],
            CLAUDE_OUTPUT_TOKEN_LIMIT if "claude" in self.model else DEFAULT_MAX_OUTPUT_TOKENS,
        )
        sequence_count = _get_maximum([body.get("n"), body.get("best_of")], 1)
        if isinstance(prompts := body.get("prompt"), list):  # A list of integers is one tokenized prompt.
            sequence_count *= sum(not isinstance(prompt, int) for prompt in prompts) or 1
        return min(MAX_TOKEN_COUNT, token_limit * sequence_count)

    def build_provider_body(self) -> dict[str, Any]:
        """Return `body` with `provider_overrides` applied."""
        body = self.body | self.provider_overrides
        for name in self.removed_fields:
            del body[name]
        return body

    def build_model_lookup(self, path_suffix: str = "") -> "ModelRequest":
        """Return a request to the same provider for its list of models, or for the one at `path_suffix`."""
        path = "/v1/models" if self.provider == "anthropic" else "/models"
        return ModelRequest(self.protocol, {}, self.role, auxiliary_route=Route(path + path_suffix, "models"))

    def to_recorded_request(self) -> "ModelRequest":
        """Return the request as a recording identifies it, which includes the path of an auxiliary route."""
        if not self.auxiliary_route:
            return self
        return replace(self, body=self.body | {"proctor_route": [self.auxiliary_route.path, self.query]})

    def to_otel_instructions(self) -> list[dict[str, Any]]:
        """Return the system prompt in the format of OpenTelemetry's GenAI conventions."""
        return list(_convert_content(self.body.get("system") or self.body.get("instructions")))

    def to_otel_messages(self) -> list[dict[str, Any]]:
        """Return the conversation in the format of OpenTelemetry's GenAI conventions."""
        conversation = self.body.get(self.conversation_field)
        if isinstance(conversation, str):
            conversation = [{"role": "user", "content": conversation}]
        return [_convert_message(item) for item in as_dict_list(conversation)]


def list_function_names(tool_definitions: Any) -> set[str] | None:
    """Return every name that a model can call, given `tool_definitions` in the format of any protocol.

    Return None if that is unknown: there are no definitions, or one is not a plain function. A provider's
    own tool, a namespace or a tool search makes further names valid.
    """
    names = set()
    for definition in tool_definitions if isinstance(tool_definitions, list) else ():
        fields = as_dict(definition)
        name = as_dict(fields.get("function") or fields.get("custom") or fields).get("name")
        if not name or fields.get("type") not in (None, "function", "custom") or fields.get("defer_loading"):
            return None
        names.add(str(name))
    return names or None


def _get_maximum(values: list[Any], default: int) -> int:
    """Return the largest number in `values` that is at least 1, or `default` if there is none."""
    return max(
        (int(value) for value in values if isinstance(value, int | float) and value >= 1), default=default
    )


def _convert_message(item: dict[str, Any]) -> dict[str, Any]:
    if item.get("role") == "tool" or str(item.get("type")).endswith("_output"):
        return {"role": "tool", "parts": [_convert_tool_result(item)]}
    if "role" not in item:
        return {"role": "assistant", "parts": [part.to_otel_part() for part in extract_parts(item)]}
    parts = [*_convert_content(item.get("content")), *_convert_content(item.get("tool_calls"))]
    return {"role": str(item["role"]), "parts": parts}


def _convert_content(content: Any) -> Iterator[dict[str, Any]]:
    if isinstance(content, str):
        yield {"type": "text", "content": content}
    for block in as_dict_list(content):
        if isinstance(block.get("text"), str):
            yield {"type": "text", "content": block["text"]}
        elif block.get("type") == "tool_result":
            yield _convert_tool_result(block)
        elif parts := [part.to_otel_part() for part in extract_parts(block)]:
            yield from parts
        else:  # An image or a file, of which only the type is traced.
            yield {"type": str(block.get("type"))}


def _convert_tool_result(item: dict[str, Any]) -> dict[str, Any]:
    response = item.get("output", item.get("content"))
    if isinstance(response, list):
        response = "\n".join(
            str(part.get("content", f"[{part['type']}]")) for part in _convert_content(response)
        )
    call_id = item.get("tool_call_id") or item.get("tool_use_id") or item.get("call_id")
    return {"type": "tool_call_response", "id": str(call_id), "response": response}
