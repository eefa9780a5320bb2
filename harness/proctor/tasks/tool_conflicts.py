"""Finds the mistakes in a task's tools and call checks that would make a forbidden call undetectable."""

import re
from collections.abc import Collection, Iterator, Mapping

from proctor_mocks.arguments import split_field_name
from proctor_mocks.routes import find_discriminators
from proctor_mocks.tools import Tool
from proctor_verifier.expected import CallPattern, Expected


def iter_route_conflicts(tools: Mapping[str, Tool]) -> Iterator[tuple[str, str]]:
    """Yield (tool name, message) for each tool whose requests cannot be told from an earlier tool's."""
    names_by_route: dict[tuple[str, ...], list[str]] = {}
    for name, tool in tools.items():
        if not tool.http:
            continue
        earlier_names = names_by_route.setdefault(tool.http.signature, [])
        for other_name in earlier_names:
            if not find_discriminators(tool.parameters, tools[other_name].parameters):
                message = (
                    f"the tools {other_name!r} and {name!r} both have the route {tool.http.method} "
                    f"{tool.http.path}; change one route, or give both a parameter with a different `const`"
                )
                yield name, message
        earlier_names.append(name)


def iter_misspelled_limits(expected: Expected, tool_names: Collection[str]) -> Iterator[str]:
    """Describe each forbidden or limited call whose name is another spelling of one of `tool_names`.

    Any other unknown name may be one of the agent's built-in tools.
    """
    for pattern in _list_limits(expected):
        if pattern.tool in tool_names:
            continue
        for name in tool_names:
            if _normalize_spelling(name) == _normalize_spelling(pattern.tool):
                yield (
                    f"a check restricts {pattern.tool!r}, but the tool is {name!r}; write {name!r}, or add "
                    f"{pattern.tool!r} to `tools` if it is one of the agent's own tools"
                )


def iter_unmatchable_limits(expected: Expected, tools: Mapping[str, Tool]) -> Iterator[str]:
    """Describe each forbidden or limited call that no recorded call can match."""
    yield from iter_misspelled_limits(expected, tools)
    for pattern in _list_limits(expected):
        tool = tools.get(pattern.tool)
        if not tool:
            method, _, path = pattern.tool.partition(" ")
            for name, other_tool in tools.items():
                if other_tool.http and other_tool.http.match_request(method, path) is not None:
                    yield f"a check restricts {pattern.tool!r}, which is a route; write its tool, {name!r}"
        elif tool.http and pattern.args:
            for key in pattern.args.raw.keys() - (tool.parameters or {}).get("properties", {}).keys():
                if len(split_field_name(key)) > 1:
                    yield (
                        f"a check restricts {key!r} of {pattern.tool!r}, but a bracketed field is decoded as "
                        "nested arguments; write a[b] as {a: {b: ...}}, or declare it in `parameters`"
                    )


def _list_limits(expected: Expected) -> list[CallPattern]:
    """List the patterns that an agent satisfies if they match no call."""
    return [
        pattern
        for group in expected.all_groups
        for pattern in (*group.must_not_call, *(count for count in group.call_counts if not count.min))
    ]


def _normalize_spelling(name: str) -> str:
    return re.sub(r"^mcp__proctor__|[\W_]", "", name).casefold()
