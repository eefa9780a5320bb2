import json

import pytest


@pytest.fixture
def write_lookup_suite(tmp_path):
    """write_lookup_suite(**fields) writes a suite of one lookup case, with `fields` overriding its own."""

    def write_lookup_suite(**fields):
        schema = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
        search = {"description": "Search.", "parameters": schema, "response": {"region": "us-west-2"}}
        case = {
            "id": "lookup",
            "prompt": "Where is my bucket?",
            "tools": {"search_kb": search, "delete_bucket": {"error": "AccessDenied"}},
            "expected": {"answer": "us-west-2", "must_call": ["search_kb"]},
        }
        path = tmp_path / "suite.json"
        path.write_text(json.dumps({"id": "s", "cases": [case | fields]}))
        return path

    return write_lookup_suite
