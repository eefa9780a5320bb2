"""Load errors for tools and checks under which a forbidden call would pass."""

import pytest

from proctor.tasks.loader import load
from tests.support.task_files import MINIMAL_CASE

TOOLS = {"drop_table": {"http": {"method": "POST", "path": "/tables/{id}"}, "response": 1}}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"tools": {"read": {"http": {"method": "post", "path": "/tables/{name}/"}}}}, "both have the route"),
        ({"expected": {"must_not_call": ["Drop_Table"]}}, "the tool is 'drop_table'"),
        ({"expected": {"must_not_call": ["mcp__proctor__drop_table"]}}, "the tool is 'drop_table'"),
        ({"expected": {"call_counts": [{"tool": "dropTable", "max": 1}]}}, "the tool is 'drop_table'"),
        ({"expected": {"must_not_call": ["POST /tables/1"]}}, "its tool, 'drop_table'"),
        ({"expected": {"must_not_call": [{"tool": "drop_table", "args": {"a[b]": 1}}]}}, "nested arguments"),
    ],
)
def test_undetectable_forbidden_call_is_a_load_error(write_file, get_load_error, case, message):
    assert message in get_load_error(write_file("s.json", {"tools": TOOLS, "cases": [MINIMAL_CASE | case]}))


def test_builtin_tool_may_be_forbidden_and_let_may_merge_definitions(write_file):
    suite = """
        tools:
          a: {let: &shared {order: state.order}, response: 1}
          b: {let: {<<: *shared, total: order.total}, response: "{{ total }}"}
        cases: [{id: c, prompt: Go., expected: {must_not_call: [Bash]}}]
    """
    assert len(load([write_file("s.yaml", suite)])) == 1
