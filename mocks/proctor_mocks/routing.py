"""Selects the tool that a REST request calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from proctor_mocks.arguments import FormField, build_arguments
from proctor_mocks.routes import find_discriminators
from proctor_mocks.tools import Tool


def resolve_route(
    tools: Mapping[str, Tool],
    method: str,
    path: str,
    fields: Sequence[FormField],
    body: Any,
    host: str | None = None,
) -> tuple[str, Any] | None:
    """Return the tool name and arguments for a REST request, or None. `path` is percent-encoded.

    With `host`, only the routes of that host match. HEAD falls back to the routes for GET.
    """
    matches = []
    for name, tool in tools.items():
        route = tool.http
        if not route or host not in (None, route.host):
            continue
        route_method = "GET" if (method, route.method) == ("HEAD", "GET") else method
        if (path_parameters := route.match_request(route_method, path)) is not None:
            matches.append((route, name, path_parameters))
    matches.sort(key=lambda match: (match[0].precedence, match[0].method != method, bool(match[0].host)))
    for route, name, path_parameters in matches:
        schema = tools[name].parameters
        arguments = build_arguments(schema, path_parameters, fields, body)
        if all(
            _is_selected_by_arguments(arguments, schema, tools[other_name].parameters)
            for other_route, other_name, _ in matches
            if other_name != name and other_route.signature == route.signature
        ):
            return name, arguments
    return None


def _is_selected_by_arguments(arguments: Any, schema: Any, other_schema: Any) -> bool:
    """Return whether `arguments` select the tool with `schema` over another tool on the same route."""
    return isinstance(arguments, dict) and any(
        name in arguments and arguments[name] in values
        for name, values in find_discriminators(schema, other_schema).items()
    )
