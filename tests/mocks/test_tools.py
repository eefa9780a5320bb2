import pytest

from proctor_mocks.engine import MockEngine
from proctor_mocks.tool_definitions import parse_tool_definitions
from proctor_mocks.tools import Tool, ToolErrorResponse
from tests.support.mock_tools import build_engine

SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}


@pytest.mark.parametrize(
    ("raw_error", "expected_error"),
    [
        ("AccessDenied", ToolErrorResponse("AccessDenied", "AccessDenied")),
        ("NotFound: no such key", ToolErrorResponse("NotFound", "no such key", 404)),
        (429, ToolErrorResponse("TooManyRequests", "Too Many Requests", 429)),
        ("The disk is full", ToolErrorResponse("ToolError", "The disk is full")),
        ({"type": "Slow", "status": 429, "retry_after": 2}, ToolErrorResponse("Slow", "Slow", 429, 2)),
    ],
)
def test_error_shorthand_expands_to_type_message_and_status(raw_error, expected_error):
    outcome = build_engine(t={"error": raw_error}).call_tool("t", {})
    assert (outcome.error, outcome.status) == (expected_error, expected_error.status)
    assert outcome.headers == ({"Retry-After": "2"} if expected_error.retry_after else {})


def test_case_tool_inherits_base_definition_and_replaces_all_replies():
    base_tool = Tool(description="d", parameters=SCHEMA, rules=[{"response": 1}], set={"state.a": 1})
    tool = Tool(error="Down").apply_to_base(base_tool)
    engine = MockEngine(
        {"t": tool, "slow": Tool(latency_ms=9).apply_to_base(base_tool), "bare": Tool()}, seed="s"
    )
    outcome = engine.call_tool("t", {"q": ""})
    assert (outcome.error.type, outcome.changes, outcome.writes) == ("Down", [], True)
    assert (engine.call_tool("slow", {"q": ""}).result, engine.call_tool("slow", {"q": ""}).delay_sec) == (
        1,
        0.009,
    )
    assert engine.list_tools()[::2] == [
        {"name": "t", "description": "d", "parameters": SCHEMA},
        {"name": "bare", "description": "", "parameters": {"type": "object", "properties": {}}},
    ]


@pytest.mark.parametrize(
    "data",
    [
        {"jsonrpc": "2.0", "result": {"tools": [{"name": "t", "description": "d", "inputSchema": SCHEMA}]}},
        [{"type": "function", "function": {"name": "t", "description": "d", "parameters": SCHEMA}}],
        [{"type": "function", "name": "t", "description": "d", "parameters": SCHEMA, "strict": True}],
        {"tools": [{"name": "t", "description": "d", "input_schema": SCHEMA}]},
    ],
)
def test_parse_tool_definitions_accepts_mcp_openai_and_anthropic_formats(data):
    assert parse_tool_definitions(data) == {"t": Tool(description="d", parameters=SCHEMA)}


@pytest.mark.parametrize(
    "data", [{"t": {}}, [1], [{"type": "web_search"}], [{"name": "t"}] * 2, [{"name": "t", "parameters": 1}]]
)
def test_parse_tool_definitions_rejects_invalid_input(data):
    with pytest.raises(ValueError, match=r"tool|parameters"):
        parse_tool_definitions(data)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"respones": 1}, "Extra"),
        ({"response": 1, "error": "X"}, "only one"),
        ({"response": 1, "sequence": [{"response": 2}]}, "last entry"),
        ({"rules": [{"when": {}}]}, "a rule requires `response`"),
        ({"rules": [{"when": "args.x", "response": 1}]}, "put an expression in `if`"),
        ({"error": {"type": "X", "staus": 404}}, "staus"),
        ({"error": {"type": "X", "status": 200}}, "400"),
        ({"error": {"code": 404}}, "unknown key 'code'"),
        ({"error": True}, "write an error as"),
        ({"status": 404, "response": 1}, "status inside `error`"),
        ({"http": {"path": "/orders/:id"}}, "names in braces"),
        ({"latency_ms": [9, 1]}, "range"),
        ({"parameters": {"type": "string"}}, "an object"),
        ({"parameters": {"query": {"type": "string"}}}, "under properties"),
        ({"http": {"path": "orders?x=1"}}, "leading slash"),
        ({"response": 1, "headers": {"Content-Length": "1"}}, "cannot send"),
    ],
)
def test_invalid_tool_spec_raises_validation_error(spec, message):
    with pytest.raises(ValueError, match=message):
        Tool.model_validate(spec)


def test_case_let_must_define_variables_of_inherited_reply():
    with pytest.raises(ValueError, match="the variable a"):
        Tool(let={"b": "args.y"}).apply_to_base(Tool(let={"a": "args.x"}, response="{{ a }}"))
