"""Model providers, configured by the host's environment variables. API keys never leave this module."""

import asyncio
import json
import os
import re
from base64 import b64encode
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Literal, get_args
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

from proctor.errors import UsageError
from proctor.options import Options

if TYPE_CHECKING:
    import aiohttp

ProviderName = Literal["openai", "anthropic"]
CallerRole = Literal["agent", "judge", "user"]

DEFAULT_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
BASE_URL_FLAGS = {"agent": "--base-url", "judge": "--judge-base-url", "user": "--user-base-url"}
CONNECT_TIMEOUT_SEC = 20
READ_TIMEOUT_SEC = 900
"""Long, because a local server may load its model before it sends the first byte."""
REDACTED = b"[redacted]"
MIN_SECRET_LENGTH = 12
"""A shorter key, such as `ollama`, can occur in normal model output, so it is redacted in errors only."""


def split_model_name(model_name: str) -> tuple[ProviderName, str]:
    """Return the provider that serves `model_name`, and the model's name at that provider."""
    prefix, _, unprefixed_name = model_name.partition("/")
    if unprefixed_name and prefix == "anthropic":
        return "anthropic", unprefixed_name
    if unprefixed_name and prefix == "openai":
        return "openai", unprefixed_name
    if model_name.startswith("claude-"):
        return "anthropic", model_name
    return "openai", model_name


class Provider:
    """The address, credentials and connection pool of one provider.

    `base_url` is the URL that an option sets for `role`. It takes precedence over the environment.
    """

    def __init__(self, name: ProviderName, role: CallerRole = "agent", base_url: str | None = None) -> None:
        self.name = name
        self.key_variable = f"{name.upper()}_API_KEY"
        self.url_variable = BASE_URL_FLAGS[role] if base_url else f"{name.upper()}_BASE_URL"
        role_key_variable = f"PROCTOR_{role.upper()}_API_KEY"
        has_role_key = bool(base_url) and role_key_variable in os.environ
        if has_role_key:
            self.key_variable = role_key_variable
        api_key = _read_environment_variable(self.key_variable)
        custom_url = base_url or _read_environment_variable(self.url_variable)
        bearer_token = api_key
        if name == "anthropic":
            bearer_token = "" if has_role_key else _read_environment_variable("ANTHROPIC_AUTH_TOKEN")
        self.is_configured = bool(api_key or bearer_token or custom_url)

        url = _parse_base_url(custom_url or DEFAULT_URLS[name], self.url_variable)
        self.host = str(url.hostname)
        self.origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        self.url = self.origin + url.path.rstrip("/")
        self._query = url.query
        self._session: aiohttp.ClientSession | None = None
        self.requested_models: list[str] = []
        """The models that the run's options name at this provider."""
        self.last_working_model: str | None = None
        """The model of the latest complete reply."""
        self.call_count = 0
        """The number of requests from all trials."""
        self.output_token_limits: dict[str, int | None] = {}
        """By model. None if the provider does not report the limit."""
        self.streams_token_ids: bool | None = None
        """Whether it accepts `return_token_ids` in a streamed request. None until a probe has shown it."""
        self.model_lookup_lock = asyncio.Lock()

        username = unquote(url.username or "")
        password = unquote(url.password or "")
        basic_credentials = (
            b64encode(f"{username}:{password}".encode()).decode() if username or password else ""
        )
        self._headers = _build_request_headers(name, api_key, bearer_token, basic_credentials)

        query_values = [value for parameter, value in parse_qsl(url.query) if "version" not in parameter]
        credentials = (api_key, bearer_token, basic_credentials, password or username, *query_values)
        secrets = [secret for secret in credentials if secret]
        encoded_secrets = _list_encodings(secrets)
        long_secrets = [secret.encode() for secret in encoded_secrets if len(secret) >= MIN_SECRET_LENGTH]
        self._long_secrets = sorted(long_secrets, key=len, reverse=True)
        self._partial_secret_pattern = _compile_partial_secret_pattern(secrets, encoded_secrets, url.path)

    @property
    def is_openai_host(self) -> bool:
        """Whether this is OpenAI's own API, or one of its regional hosts."""
        return f".{self.host}".endswith(".api.openai.com")

    def redact_secrets(self, data: bytes, *, is_error: bool = False) -> bytes:
        """Replace the credentials in `data`. If `is_error`, also replace short, partial and masked ones."""
        for secret in self._long_secrets:
            data = data.replace(secret, REDACTED)
        return self._partial_secret_pattern.sub(REDACTED, data) if is_error else data

    @asynccontextmanager
    async def send_request(
        self, method: str, path: str, query: str, headers: Mapping[str, str], body: bytes | None
    ) -> AsyncIterator["aiohttp.ClientResponse"]:
        """Send `body` to `path` and yield the response. Raises ConnectionError on a network error."""
        import aiohttp

        url = self.url + path
        if full_query := "&".join(filter(None, (self._query, query))):
            url += f"?{full_query}"
        self.call_count += 1
        try:
            async with self._get_session().request(
                method, url, headers={**self._headers, **headers}, data=body, allow_redirects=False
            ) as response:
                yield response
        except aiohttp.ClientError as error:
            # The string of a response error includes a URL, which may have the proxy's credentials.
            detail = (
                f"{error.status} {error.message}" if isinstance(error, aiohttp.ClientResponseError) else error
            )
            message = self.redact_secrets(
                f"{type(error).__name__}: {detail}".encode(), is_error=True
            ).decode()
            raise ConnectionError(message.removesuffix(": ")) from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _get_session(self) -> "aiohttp.ClientSession":
        if self._session is None:
            from aiohttp import ClientTimeout

            from proctor.utils.http_client import create_client_session

            timeout = ClientTimeout(sock_connect=CONNECT_TIMEOUT_SEC, sock_read=READ_TIMEOUT_SEC)
            self._session = create_client_session(self.url, timeout)
        return self._session


class ProviderRegistry:
    """A run's providers, each created on first use. Roles without a base URL of their own share one."""

    def __init__(self, options: Options) -> None:
        self.is_offline = bool(options.replay and not options.record)
        """Whether every call is replayed, so that no provider has to be configured."""
        settings_by_role: dict[CallerRole, tuple[Sequence[str | None], str | None]] = {
            "agent": (options.model, options.base_url),
            "judge": ([options.judge_model], options.judge_base_url),
            "user": ([options.user_model], options.user_base_url),
        }
        self._requested_models: list[tuple[CallerRole, ProviderName, str]] = []
        self._base_urls: dict[tuple[str, CallerRole], str] = {}
        for role, (model_names, base_url) in settings_by_role.items():
            models = [split_model_name(model_name) for model_name in model_names if model_name]
            self._requested_models += [(role, name, model) for name, model in models]
            if base_url is not None:
                _parse_base_url(base_url, BASE_URL_FLAGS[role])
                for name in [name for name, _ in models] or get_args(ProviderName):
                    self._base_urls[name, role] = base_url
        self._providers: dict[tuple[ProviderName, CallerRole | None], Provider] = {}

    def get_provider(self, name: ProviderName, role: CallerRole = "agent") -> Provider:
        """Return the provider `name` for `role`. Raises UsageError if one of its variables is invalid."""
        key = self._get_provider_key(name, role)
        if key not in self._providers:
            provider = self._providers[key] = Provider(name, role, self._base_urls.get((name, role)))
            provider.requested_models = [
                model
                for model_role, provider_name, model in self._requested_models
                if self._get_provider_key(provider_name, model_role) == key
            ]
        return self._providers[key]

    async def close(self) -> None:
        for provider in self._providers.values():
            await provider.close()

    def _get_provider_key(
        self, name: ProviderName, role: CallerRole
    ) -> tuple[ProviderName, CallerRole | None]:
        return name, role if (name, role) in self._base_urls else None


def _read_environment_variable(name: str) -> str:
    value = os.environ.get(name, "").strip()
    if not (value.isascii() and value.isprintable()):
        # The value may be a secret, so the message omits it.
        raise UsageError(f"{name} contains a control character or a non-ASCII character; set it again")
    return value


def _parse_base_url(base_url: str, variable_name: str) -> SplitResult:
    try:
        url = urlsplit(base_url)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass
    # The URL may contain credentials, so the message omits it.
    raise UsageError(f"{variable_name} must be a URL such as http://localhost:11434/v1")


def _build_request_headers(
    provider_name: ProviderName, api_key: str, bearer_token: str, basic_credentials: str
) -> dict[str, str]:
    headers = {}
    if basic_credentials:
        headers["authorization"] = f"Basic {basic_credentials}"
    elif bearer_token:
        headers["authorization"] = f"Bearer {bearer_token}"
    if provider_name == "openai":
        headers["openai-organization"] = _read_environment_variable("OPENAI_ORG_ID")
        headers["openai-project"] = _read_environment_variable("OPENAI_PROJECT_ID")
    else:
        headers |= {"x-api-key": api_key, "anthropic-version": "2023-06-01"}
    headers |= {"content-type": "application/json", "user-agent": "proctor"}
    return {name: value for name, value in headers.items() if value}


def _list_encodings(secrets: Sequence[str]) -> set[str]:
    """Return each of `secrets` verbatim, percent-encoded and JSON-escaped."""
    encodings = set()
    for secret in secrets:
        encodings |= {secret, quote(secret, safe=""), json.dumps(secret)[1:-1]}
    return encodings | {encoding.replace("/", "\\/") for encoding in encodings}


def _compile_partial_secret_pattern(
    secrets: Sequence[str], encoded_secrets: set[str], url_path: str
) -> re.Pattern[bytes]:
    """Return a pattern for credentials as error messages quote them: truncated, or masked with asterisks."""
    patterns = []
    for secret in secrets:
        if len(secret) >= MIN_SECRET_LENGTH:
            patterns += [re.escape(secret[:MIN_SECRET_LENGTH]), re.escape(secret[-8:])]
    # A long path segment may be an access token.
    patterns += [
        re.escape(segment) for segment in url_path.split("/") if len(segment) >= 2 * MIN_SECRET_LENGTH
    ]
    patterns += [
        rf"\b{re.escape(secret)}\b" for secret in encoded_secrets if 4 <= len(secret) < MIN_SECRET_LENGTH
    ]
    patterns.append(r"[\w-]{0,20}\*{3,}")
    return re.compile(rf"(?:{'|'.join(patterns)})[\w-]*".encode())
