"""Fitting a mock's result to a tool's `outputSchema`."""

import pytest

from proctor.gateway.mcp.structured_content import build_structured_content


@pytest.mark.parametrize(
    ("result", "result_type", "expected_value"),
    [
        ({"id": 1}, "string", '{"id": 1}'),
        (42, "string", "42"),
        ("42", "string", "42"),
        ("42", "integer", 42),
        ([1], "array", [1]),
        (None, "null", None),
    ],
)
def test_result_is_converted_to_the_wrapped_type(result, result_type, expected_value):
    schema = {"type": "object", "properties": {"result": {"type": result_type}}, "required": ["result"]}
    assert build_structured_content(result, schema) == {"result": expected_value}
