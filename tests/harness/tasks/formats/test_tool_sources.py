"""Tools that a suite loads from files."""

import pytest

from proctor.tasks.loader import load
from tests.support.task_files import MINIMAL_CASE

PARAMETER_SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
TOOL_DEFINITION = {"name": "find", "description": "Finds."}


@pytest.mark.parametrize(
    "tools_file_content",
    [
        {"find": {"description": "Finds.", "parameters": PARAMETER_SCHEMA}},
        {"tools": {"find": {"description": "Finds.", "parameters": PARAMETER_SCHEMA}}},
        {"tools": [TOOL_DEFINITION | {"inputSchema": PARAMETER_SCHEMA}]},
        {
            "jsonrpc": "2.0",
            "id": 1,
            "result": {"tools": [TOOL_DEFINITION | {"inputSchema": PARAMETER_SCHEMA}]},
        },
        [{"type": "function", "function": TOOL_DEFINITION | {"parameters": PARAMETER_SCHEMA}}],
        [TOOL_DEFINITION | {"input_schema": PARAMETER_SCHEMA}],
    ],
)
def test_tools_file_accepts_native_mcp_openai_and_anthropic_formats(write_file, tmp_path, tools_file_content):
    write_file("shared/tools.json", tools_file_content)
    write_file("s.json", {"tools": ["shared/tools.json", {"find": {"response": 1}}], "cases": [MINIMAL_CASE]})
    [task] = load([tmp_path])
    tool = task.tools["find"]
    assert (task.key, tool.description, tool.parameters, tool.response) == (
        "s/a",
        "Finds.",
        PARAMETER_SCHEMA,
        1,
    )
