"""The only server that an agent can reach. It runs on the host, with one instance for each trial."""

import logging
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from proctor.errors import AgentViolationError, SandboxError, TrialError
from proctor.gateway import otlp, tool_routes
from proctor.gateway.egress import EgressProxy
from proctor.gateway.http import ActiveRequests, build_error_response
from proctor.gateway.inference import InferenceProxy, build_sdk_environment
from proctor.gateway.mcp import server as mcp_server
from proctor.gateway.session import GatewaySession
from proctor.gateway.tls import TlsServerConnection
from proctor.sandbox.base import Sandbox
from proctor.sandbox.mocked_hosts import HTTPS_PORT, LISTEN_ADDRESS, MockedHosts

RouteHandler = Callable[[web.BaseRequest, GatewaySession], Awaitable[web.StreamResponse]]

# An agent's malformed requests must not be logged to the user's terminal.
_silent_logger = logging.Logger("gateway", logging.CRITICAL)


class Gateway:
    """Routes an agent's HTTP requests by the first segment of their path."""

    def __init__(self, session: GatewaySession) -> None:
        self.session = session
        self.server = web.Server(
            self._handle_request, access_log=None, logger=_silent_logger, max_line_size=65536
        )
        self._active_requests = ActiveRequests()
        self._egress_proxy: EgressProxy | None = None
        inference_proxy = InferenceProxy()
        self._routes: dict[str, RouteHandler] = {
            "tools": tool_routes.handle_tool_request,
            "api": tool_routes.handle_rest_request,
            "mcp": mcp_server.handle_http_request,
            "v1": otlp.handle_export_request,
            "openai": inference_proxy.handle_request,
            "anthropic": inference_proxy.handle_request,
        }

    async def start_listening(self, sandbox: Sandbox) -> dict[str, str]:
        """Listen on the loopback interface of `sandbox`, and return the agent's environment variables."""
        session = self.session
        port = await sandbox.connection.open_listener(self.server)
        url = f"http://127.0.0.1:{port}"
        proxy_environment = {}
        if session.task.agent.network_mode == "allowlist":
            self._egress_proxy = EgressProxy(session.task.agent.allowed_hosts, session.trace, session.span)
            self._egress_proxy.local_servers["127.0.0.1", port] = self.server
            proxy_environment = await self._egress_proxy.start_listening(sandbox.connection)
        if sandbox.mocked_hosts:
            await self._serve_mocked_hosts(sandbox, sandbox.mocked_hosts)
        span_context = session.span.get_span_context()
        return {
            **proxy_environment,
            "PROCTOR_URL": url,
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "TRACEPARENT": f"00-{span_context.trace_id:032x}-{span_context.span_id:016x}-01",
            **build_sdk_environment(url),
        }

    async def _serve_mocked_hosts(self, sandbox: Sandbox, hosts: MockedHosts) -> None:
        def create_connection() -> TlsServerConnection:
            return TlsServerConnection(hosts.tls_context, self.server())

        try:
            await sandbox.connection.open_listener(create_connection, LISTEN_ADDRESS, HTTPS_PORT)
        except SandboxError:
            raise
        except TrialError as error:
            # In a later step, one of the agent's processes may have taken the port.
            error_type = AgentViolationError if sandbox.is_untrusted else TrialError
            raise error_type(
                f"cannot serve {hosts.names[0]} at {LISTEN_ADDRESS}:{HTTPS_PORT} ({error}); "
                "a service on that port must listen on 127.0.0.1 only"
            ) from None
        if self._egress_proxy:
            self._egress_proxy.local_servers |= {
                (name, HTTPS_PORT): create_connection for name in hosts.names
            }

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        handler = self._routes.get(request.path.lstrip("/").partition("/")[0])
        if request.secure:  # Only the mocked hosts use TLS.
            handler = tool_routes.handle_rest_request
        if handler is None or self._active_requests.is_closed:
            prefixes = ", ".join(f"/{name}" for name in self._routes)
            message = f"No route matches {request.path[:200]!r}. The gateway serves {prefixes}."
            return build_error_response("NotFound", message, 404)
        try:
            return await self._active_requests.run_handler(request, handler(request, self.session))
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError) as error:
            message = f"The body of the request to {request.path!r:.200} is truncated or malformed: {error}"
            return build_error_response("BadRequest", message, 400)
        except Exception as error:  # A call may have gone unrecorded, so the trial cannot be graded.
            self.session.abort_agent(TrialError(f"the gateway failed on {request.path[:200]!r}: {error!r}"))
            raise

    async def close(self) -> None:
        """Stop serving. Calls in progress remain recorded, marked as unanswered."""
        await self._active_requests.close()
        if self._egress_proxy:
            await self._egress_proxy.close()
        self.session.close()
