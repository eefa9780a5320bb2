"""The instructions, resources and prompts of a task's MCP servers, as the gateway passes them on."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from proctor.gateway.mcp.client import SERVER_ERRORS, McpClient, RequestRefusedError
from proctor.gateway.mcp.protocol import INTERNAL_ERROR, JsonObject

_FIELD_BY_LIST_METHOD = {
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "prompts/list": "prompts",
}
_READ_METHODS = ("resources/read", "prompts/get")


class ServerFeatures:
    """Merges what the servers of `clients` offer besides tools."""

    def __init__(self, clients: Sequence[McpClient]) -> None:
        self._clients = clients
        self.instructions = "\n\n".join(client.instructions for client in clients if client.instructions)
        self.capabilities = [
            name
            for name in ("resources", "prompts")
            if any(name in client.capabilities for client in clients)
        ]

    async def relay_request(self, method: str, params: JsonObject) -> JsonObject | None:
        """Return the `result` or `error` member of the response, or None if no server offers `method`."""
        clients = [client for client in self._clients if method.partition("/")[0] in client.capabilities]
        try:
            if clients and method in _FIELD_BY_LIST_METHOD:
                return {"result": await _merge_lists(clients, method)}
            if clients and method in _READ_METHODS:
                return await _read_from_first_server(clients, method, params)
        except SERVER_ERRORS as error:
            return {"error": {"code": INTERNAL_ERROR, "message": f"The server failed: {error}"}}
        return None


async def _merge_lists(clients: Sequence[McpClient], method: str) -> JsonObject:
    field_name = _FIELD_BY_LIST_METHOD[method]
    items: list[Any] = []
    for client in clients:
        with suppress(RequestRefusedError):  # A server may have resources and no templates.
            items += await client.list_items(method, field_name)
    return {field_name: items}


async def _read_from_first_server(
    clients: Sequence[McpClient], method: str, params: JsonObject
) -> JsonObject:
    """Return the first result of `method`, or else the last server's error."""
    params = {name: params[name] for name in ("uri", "name", "arguments") if name in params}
    for client in clients:
        response = await client.send_request(method, **params)
        if isinstance(response.get("result"), dict):
            return {"result": response["result"]}
    return {"error": response.get("error")}
