import pytest

from proctor_mocks.routing import resolve_route
from tests.support.mock_tools import build_engine


def test_resolve_route_selects_tool_and_converts_parameters():
    fields = {
        "id": {"type": "integer"},
        "code": {"type": "string"},
        "all": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "n": {"type": "array", "items": {"$ref": "#/$defs/n"}},
    }
    parameters = {"properties": fields, "$defs": {"n": {"type": "number"}}}
    engine = build_engine(
        get={"http": {"method": "get", "path": "/v1/orders/{id}"}, "parameters": parameters, "response": 1},
        new={"http": {"method": "GET", "path": "/v1/orders/new"}},
        put={"http": {"method": "PUT", "path": "/files/{name}.json"}},
    )
    query = [("code", "007"), ("all", "True"), ("n", "1,2.5"), ("id", "9")]
    assert resolve_route(engine.tools, "GET", "/v1/orders/42/", query, None) == (
        "get",
        {"id": 42, "code": "007", "all": True, "n": [1, 2.5]},
    )
    assert resolve_route(engine.tools, "GET", "/v1/orders/1", [("n", "3")], None)[1]["n"] == [3]
    assert resolve_route(engine.tools, "GET", "/v1/orders/new", [], None) == ("new", {})
    assert resolve_route(engine.tools, "PUT", "/files/a%2Fb.json", [], {"name": "x", "k": 1}) == (
        "put",
        {"name": "a/b", "k": 1},
    )
    assert resolve_route(engine.tools, "PUT", "/files/a.json", [], [1])[1] == {"name": "a", "body": [1]}
    for invalid_id in ("abc", "NaN", "1e999", "9" * 5000):
        name, arguments = resolve_route(engine.tools, "GET", f"/v1/orders/{invalid_id}", [], None)
        assert "id: " in engine.call_tool(name, arguments).error.message
    assert resolve_route(engine.tools, "POST", "/v1/orders/42", [], None) is None
    assert resolve_route(engine.tools, "GET", "/v1/orders", [], None) is None


def test_query_parameter_with_recursive_array_schema_is_converted():
    reference = {"$ref": "#/$defs/n"}
    parameters = {"properties": {"n": reference}, "$defs": {"n": {"type": "array", "items": reference}}}
    engine = build_engine(t={"http": {"path": "/a"}, "parameters": parameters})
    assert resolve_route(engine.tools, "GET", "/a", [("n", "x")], None) == ("t", {"n": ["x"]})


def test_tools_on_one_route_are_selected_by_a_constant_parameter():
    def build_tool(action):
        return {"http": {"method": "POST", "path": "/"}, "parameters": {"properties": {"Action": action}}}

    engine = build_engine(read=build_tool({"enum": ["Get", "List"]}), drop=build_tool({"const": "Drop"}))
    assert resolve_route(engine.tools, "POST", "/", [("Action", "Drop")], None)[0] == "drop"
    assert resolve_route(engine.tools, "POST", "/", [], {"Action": "List"})[0] == "read"
    assert resolve_route(engine.tools, "POST", "/", [], {"Action": "Other"}) is None


def test_route_with_longer_suffix_takes_precedence():
    engine = build_engine(gzip={"http": {"path": "/{name}.gz"}}, tar={"http": {"path": "/{name}.tar.gz"}})
    assert resolve_route(engine.tools, "GET", "/a.tar.gz", [], None) == ("tar", {"name": "a"})


@pytest.mark.parametrize(
    ("method", "path", "host", "expected"),
    [
        ("GET", "/files/a/b%20c.txt", None, ("file", {"path": "a/b c.txt"})),
        ("GET", "/files/", None, ("file", {"path": ""})),
        ("GET", "/files/a", None, ("top", {"name": "a"})),
        ("GET", "/files/a/b/owner", None, ("owner", {"path": "a/b"})),
        ("GET", "/", None, None),
        ("HEAD", "/files/a/b", None, ("file", {"path": "a/b"})),
        ("HEAD", "/files/a", None, ("exists", {"name": "a"})),
        ("GET", "/files/a", "files.example.test", ("hosted", {"name": "a"})),
        ("GET", "/files/a/b", "files.example.test", None),
    ],
)
def test_route_is_selected_by_segments_method_and_host(method, path, host, expected):
    engine = build_engine(
        hosted={"http": {"path": "/files/{name}", "host": "Files.example.test"}},
        file={"http": {"path": "/files/{path:path}"}},
        owner={"http": {"path": "/files/{path:path}/owner"}},
        top={"http": {"path": "/files/{name}"}},
        exists={"http": {"method": "HEAD", "path": "/files/{name}"}},
    )
    assert resolve_route(engine.tools, method, path, [], None, host) == expected


@pytest.mark.parametrize(
    "host", ["localhost", "10.0.0.1", "https://a.test", "a.test:443", "*.a.test", "a.test\n"]
)
def test_host_must_be_a_dns_name(host):
    with pytest.raises(ValueError, match="write a DNS name"):
        build_engine(get={"http": {"path": "/", "host": host}})
