"""The providers' inference routes, at the paths that an agent's SDK expects. No other route is forwarded."""

import re
from typing import Any
from urllib.parse import quote, urlencode

from aiohttp.web import BaseRequest, Response, StreamResponse

from proctor.errors import AgentViolationError, ProctorError
from proctor.gateway.http import build_json_response
from proctor.gateway.quotas import LimitExceededError
from proctor.gateway.session import GatewaySession
from proctor.gateway.strict_json import parse_strict_json
from proctor.models.exchange import ModelExchange
from proctor.models.network_policy import restrict_to_offline_features
from proctor.models.replies import ApiProtocol
from proctor.models.requests import ModelRequest, Route

PROTOCOL_BY_PATH: dict[str, ApiProtocol] = {
    "/openai/v1/chat/completions": "chat",
    "/openai/v1/responses": "responses",
    "/anthropic/v1/messages": "messages",
}
_AUXILIARY_ROUTES: dict[str, tuple[ApiProtocol, Route]] = {
    "/openai/v1/completions": ("chat", Route("/completions", "text_completion")),
    "/openai/v1/embeddings": ("chat", Route("/embeddings", "embeddings")),
    "/openai/v1/moderations": ("chat", Route("/moderations", "moderation")),
    "/openai/v1/responses/compact": ("responses", Route("/responses/compact", "compact")),
    "/openai/v1/responses/input_tokens": ("responses", Route("/responses/input_tokens", "count_tokens")),
    "/anthropic/v1/messages/count_tokens": ("messages", Route("/v1/messages/count_tokens", "count_tokens")),
}
# Each segment of a model's name starts with a word character, so none is `..`.
_MODELS_PATH = re.compile(r"/(openai|anthropic)/v1/models((?:/\w[\w.:@+-]{0,200}){0,4})", re.ASCII)
_PAGINATION_PARAMETERS = ("limit", "after_id", "before_id")
PLACEHOLDER_API_KEY = "proctor-has-the-key"
MAX_MODEL_REQUEST_BYTES = 32 * 1024 * 1024
MAX_MODEL_TRAFFIC_BYTES = 4 * 1024**3
MAX_MODEL_CALLS = 10_000
MAX_PENDING_MODEL_CALLS = 64
MAX_MODEL_NAME_LENGTH = 300

_FORWARDED_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_ERROR_TYPE_BY_STATUS = {404: "not_found_error", 429: "rate_limit_error", 502: "api_error"}


def build_sdk_environment(gateway_url: str) -> dict[str, str]:
    """Return the environment variables that point the providers' SDKs at `gateway_url`."""
    return {
        "OPENAI_BASE_URL": f"{gateway_url}/openai/v1",
        "ANTHROPIC_BASE_URL": f"{gateway_url}/anthropic",
        "OPENAI_API_KEY": PLACEHOLDER_API_KEY,
        "ANTHROPIC_API_KEY": PLACEHOLDER_API_KEY,
    }


class InferenceProxy:
    """Validates an agent's model requests, enforces their limits, and forwards them to the model client."""

    def __init__(self) -> None:
        self._call_count = 0
        self._pending_call_count = 0
        self._traffic_bytes = 0

    async def handle_request(self, http_request: BaseRequest, session: GatewaySession) -> StreamResponse:
        model_request = _route_request(http_request)
        if not model_request:
            paths = ", ".join([*PROTOCOL_BY_PATH, *_AUXILIARY_ROUTES])
            return _build_provider_error(f"Only GET of models and POST to {paths} are forwarded.", 404)
        self._call_count += 1
        if self._call_count > MAX_MODEL_CALLS or self._traffic_bytes > MAX_MODEL_TRAFFIC_BYTES:
            reason = (
                f"the agent exceeded the limit of {MAX_MODEL_CALLS:,} model calls "
                f"or {MAX_MODEL_TRAFFIC_BYTES // 1024**3} GB of model requests"
            )
            session.abort_agent(AgentViolationError(reason))
            return _build_provider_error(reason)
        if self._pending_call_count >= MAX_PENDING_MODEL_CALLS:
            session.model_client.exceeded_concurrency = True
            return _build_provider_error(
                f"The limit of {MAX_PENDING_MODEL_CALLS} concurrent model calls is exceeded.", 429
            )
        self._pending_call_count += 1
        try:
            if model_request.route.method == "POST":
                model_request.body = _parse_body(await self._read_body(http_request), model_request.route)
            _enforce_access_rules(model_request, session)
        except ValueError as error:
            return _build_provider_error(str(error), 400)
        except LimitExceededError as error:
            return _build_provider_error(str(error), 413)
        else:
            return await _forward_request(model_request, http_request, session)
        finally:
            self._pending_call_count -= 1

    async def _read_body(self, http_request: BaseRequest) -> bytes:
        body = bytearray()
        while chunk := await http_request.content.readany():
            self._traffic_bytes += len(chunk)
            body += chunk
            if len(body) > MAX_MODEL_REQUEST_BYTES:
                raise LimitExceededError(
                    f"The request body exceeds the limit of {MAX_MODEL_REQUEST_BYTES // 1024**2} MB."
                )
        return bytes(body)


def _route_request(http_request: BaseRequest) -> ModelRequest | None:
    """Return a request with the route and the allowed headers of `http_request`, or None if it has none."""
    method, path = http_request.method, http_request.path
    query = {"beta": "true"} if "beta" in http_request.query else {}
    route: Route | None = None
    if method == "POST" and path in PROTOCOL_BY_PATH:
        protocol = PROTOCOL_BY_PATH[path]
    elif method == "POST" and path in _AUXILIARY_ROUTES:
        protocol, route = _AUXILIARY_ROUTES[path]
    elif method == "GET" and (match := _MODELS_PATH.fullmatch(path)):
        protocol = "chat" if match[1] == "openai" else "messages"
        prefix = "/models" if protocol == "chat" else "/v1/models"
        route = Route(prefix + quote(match[2], safe="/:@"), "models")
        query |= {
            name: http_request.query[name] for name in _PAGINATION_PARAMETERS if name in http_request.query
        }
    else:
        return None
    model_request = ModelRequest(protocol, {}, query=urlencode(query), auxiliary_route=route)
    for name in _FORWARDED_HEADERS:
        value = ",".join(http_request.headers.getall(name, ()))
        if value and value.isascii() and value.isprintable():
            model_request.headers[name] = value.strip()
    return model_request


def _parse_body(raw_body: bytes, route: Route) -> dict[str, Any]:
    """Parse the body of a request to `route`. Raises ValueError if it is invalid."""
    body = parse_strict_json(raw_body)
    if not isinstance(body, dict) or not isinstance(body.get("model", None if route.is_billed else ""), str):
        raise ValueError("The request body must be a JSON object whose `model` is a string.")
    if len(body.get("model", "")) > MAX_MODEL_NAME_LENGTH:
        raise ValueError(
            f"`model` has {len(body['model'])} characters; the limit is {MAX_MODEL_NAME_LENGTH}."
        )
    if body.get("background"):
        raise ValueError("`background` is not supported: such a response cannot be traced or priced.")
    return body


def _enforce_access_rules(model_request: ModelRequest, session: GatewaySession) -> None:
    """Raise ValueError if `model_request` would bypass the network mode or its model is unavailable."""
    if session.task.agent.network_mode != "public":
        restrict_to_offline_features(model_request)
    if reason := session.model_client.get_unavailable_reason(model_request):
        if model_request.route.is_billed:
            session.model_client.model_access_error = reason
        raise ValueError(reason)


async def _forward_request(
    model_request: ModelRequest, http_request: BaseRequest, session: GatewaySession
) -> StreamResponse:
    """Send `model_request` to its provider, and write the reply to the agent as it arrives."""
    client = session.model_client
    is_optional = not model_request.route.is_billed
    if is_optional and client.providers.is_offline and not client.has_recording(model_request):
        return _build_provider_error(
            f"--replay has no recording of this request for {model_request.model!r}.", 404
        )
    response: StreamResponse | None = None

    async def write_reply(exchange: ModelExchange, data: bytes) -> None:
        nonlocal response
        if not exchange.is_streamed:
            response = Response(body=data, status=exchange.status, headers=exchange.headers)
            await response.prepare(http_request)
            await response.write_eof()
            return
        if response is None:
            response = StreamResponse(headers=exchange.headers)
            await response.prepare(http_request)
        await response.write(data)

    try:
        await client.add_token_fields(model_request)
        exchange = ModelExchange(model_request, write_reply)
        await client.send_exchange(exchange)
    except ProctorError as error:
        session.abort_agent(error)
        return _build_provider_error("The trial was aborted.") if response is None else response
    if response is None:
        return _build_provider_error(f"The provider {exchange.failure_reason}.", 502)
    is_truncated = exchange.is_streamed and exchange.failure_reason and not exchange.reply.error
    if is_truncated and http_request.transport:
        http_request.transport.close()  # A clean end of stream would make the reply look complete.
    return response


def _build_provider_error(message: str, status: int = 400) -> Response:
    """Return an error response in a format that both providers' SDKs parse."""
    error_type = _ERROR_TYPE_BY_STATUS.get(status, "invalid_request_error")
    error = {"type": error_type, "message": f"Proctor: {message}"}
    return build_json_response({"type": "error", "error": error}, status)
