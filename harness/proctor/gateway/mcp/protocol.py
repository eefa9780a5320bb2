"""The constants of MCP and JSON-RPC, and the HTTP headers of MCP's stateless revision."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Any

from proctor.models.json_values import as_dict

JsonObject = dict[str, Any]

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSION = "2026-07-28"
VERSION_META_KEY = "io.modelcontextprotocol/protocolVersion"
IMPLEMENTATION_INFO = {"name": "proctor", "version": "1"}
STATELESS_REQUEST_META = {
    VERSION_META_KEY: STATELESS_VERSION,
    "io.modelcontextprotocol/clientInfo": IMPLEMENTATION_INFO,
    "io.modelcontextprotocol/clientCapabilities": {},
}

# JSON-RPC error codes.
PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INTERNAL_ERROR = -32603


def build_routing_headers(method: str, params: JsonObject, input_schema: Any) -> dict[str, str]:
    """Return the headers that repeat parts of a stateless request. `input_schema` is the called tool's."""
    values = {"MCP-Protocol-Version": STATELESS_VERSION, "Mcp-Method": method}
    if name := params.get("uri" if method == "resources/read" else "name"):
        values["Mcp-Name"] = str(name)
    values |= _iter_parameter_headers(input_schema, params.get("arguments"))
    return {name: _encode_header_value(value) for name, value in values.items()}


def _iter_parameter_headers(schema: Any, value: Any) -> Iterator[tuple[str, str]]:
    """Yield a header for each scalar in `value` that `schema` annotates with `x-mcp-header`."""
    header_name = as_dict(schema).get("x-mcp-header")
    if header_name and isinstance(value, str | int | float):
        yield f"Mcp-Param-{header_name}", str(value).lower() if isinstance(value, bool) else str(value)
    for name, item in as_dict(value).items():
        yield from _iter_parameter_headers(as_dict(as_dict(schema).get("properties")).get(name), item)


def _encode_header_value(value: str) -> str:
    if value.isascii() and value.isprintable() and value == value.strip() and not value.startswith("=?"):
        return value
    return f"=?base64?{b64encode(value.encode(errors='replace')).decode()}?="
