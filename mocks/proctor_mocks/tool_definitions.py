"""Converts the tool definitions of MCP and of model APIs to mock tools."""

from typing import Any

from pydantic import ValidationError

from proctor_mocks.tools import Tool


def parse_tool_definitions(data: Any) -> dict[str, Tool]:
    """Parse `data`: an MCP `tools/list` result, or the `tools` of an OpenAI or Anthropic request."""
    for wrapper_key in ("result", "tools"):
        if isinstance(data, dict):
            data = data.get(wrapper_key, data)
    if not isinstance(data, list):
        raise ValueError(
            "expected an MCP tools/list result, or an OpenAI or Anthropic tools array, "
            f"got a value of type {type(data).__name__}"
        )
    tools: dict[str, Tool] = {}
    for position, entry in enumerate(data, 1):
        definition = entry.get("function", entry) if isinstance(entry, dict) else None
        name = definition.get("name") if isinstance(definition, dict) else None
        if not isinstance(name, str) or not name:
            raise ValueError(f"tool {position} has no name; only function tools can be mocked, so remove it")
        if name in tools:
            raise ValueError(f"the tool {name!r} is defined twice; remove one definition")
        tools[name] = _parse_tool_definition(name, definition)
    return tools


def _parse_tool_definition(name: str, definition: Any) -> Tool:
    schema = definition.get("inputSchema") or definition.get("input_schema") or definition.get("parameters")
    fields = {"description": definition.get("description") or "", "parameters": schema}
    annotations = definition.get("annotations")
    if isinstance(annotations, dict) and annotations.get("readOnlyHint") is False:
        fields["writes"] = True
    try:
        return Tool.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = first_error["msg"].removeprefix("Value error, ")
        raise ValueError(f"invalid {first_error['loc'][0]} in the tool {name!r}: {reason}") from None
