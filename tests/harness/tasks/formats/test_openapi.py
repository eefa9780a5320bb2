"""OpenAPI specifications as a source of tools, and the rules that `proctor init` drafts from them."""

import json
from pathlib import Path

import pytest

from proctor import load
from proctor.authoring.openapi_init import create_openapi_suite
from proctor.errors import TaskFileError
from proctor_mocks.engine import MockEngine
from proctor_mocks.routing import resolve_route
from tests.support.gateway_agents import assert_passed

SPECIFICATION_PATH = Path(__file__).parents[3] / "support/pets.openapi.yaml"
SPECIFICATION = SPECIFICATION_PATH.read_text()
DELETE_TOOL = "delete_shops_shop_pets_petId"


@pytest.fixture
def load_engine(write_refund_suite, tmp_path):
    def load_engine(tools, specification=SPECIFICATION):
        (tmp_path / "api.yaml").write_text(specification)
        [task] = load([write_refund_suite({"tools": tools})])
        return MockEngine(task.tools, seed="")

    return load_engine


def test_operations_supply_routes_schemas_and_examples(load_engine):
    engine = load_engine("api.yaml")
    name, arguments = resolve_route(engine.tools, "GET", "/v1/shops/a/pets/7", [], None, "eu.pets.test")
    assert (name, arguments) == ("pets_get", {"shop": "a", "petId": 7})
    assert engine.call_tool(name, arguments).result == {"id": 7, "name": "Rex", "age": 3}
    assert engine.call_tool("pets_list", {"shop": "a"}).result["items"][0]["name"] == "string"
    created = engine.call_tool("pets_create", {"shop": "a", "name": "Tom", "age": None})
    assert (created.status, created.writes) == (201, True)
    for invalid_fields in {}, {"name": "Tom", "age": 0}, {"name": "Tom", "parent": {"name": 1}}:
        assert engine.call_tool("pets_create", {"shop": "a"} | invalid_fields).refusal == "invalid"
    download = engine.call_tool(*resolve_route(engine.tools, "GET", "/v1/files/a/b", [], None))
    assert (download.result, download.headers) == ("{{ literal }}", {"Content-Type": "text/plain"})


def test_version_3_1_schemas_are_enforced(load_engine):
    schema = {"properties": {"tags": {"type": ["array", "null"], "items": True}, "kind": {"const": "a"}}}
    operation = {"requestBody": {"content": {"application/json": {"schema": schema}}}}
    engine = load_engine(
        {"openapi": "api.yaml"}, json.dumps({"openapi": "3.1.0", "paths": {"/a": {"post": operation}}})
    )
    assert engine.call_tool("post_a", {"tags": None}).error is None
    assert engine.call_tool("post_a", {"kind": "b"}).refusal == "invalid"


def test_response_may_have_an_empty_description(load_engine):
    engine = load_engine("api.yaml", SPECIFICATION.replace("description: The pets.", "description:"))
    assert engine.call_tool("pets_list", {"shop": "a"}).status == 200


def test_selected_operations_take_overlays(load_engine):
    source = {
        "openapi": "api.yaml",
        "tags": ["read"],
        "operations": ["pets/create"],
        "exclude": ["pets_list"],
    }
    engine = load_engine([source | {"host": None}, {"pets_get": {"response": "{{ args.petId }}"}}])
    assert {name: tool.http.host for name, tool in engine.tools.items()} == {
        "pets_create": None,
        "pets_get": None,
    }
    assert engine.call_tool("pets_get", {"shop": "a", "petId": 2}).result == 2


@pytest.mark.parametrize(
    ("selection", "specification", "message"),
    [
        ({"operations": ["pets/gte"]}, SPECIFICATION, "'pets/gte' in `operations`.*pets/get"),
        ({"tag": ["read"]}, SPECIFICATION, "tags"),
        ({}, "swagger: '2.0'", "not OpenAPI 3.0 or 3.1"),
        ({}, SPECIFICATION.replace("#/components/parameters", "other.yaml#"), r"api.yaml:7: .*into one file"),
        (
            {},
            "openapi: 3.1.0\npaths: {/a: {get: {parameters: [{in: query}]}}}",
            r"api.yaml:2: .*get /a: name",
        ),
        ({}, "openapi: 3.1.0\npaths: {/a: {$ref: '#/paths/~1a'}}", "circular"),
        ({}, "openapi: 3.1.0\npaths: {/a: {get: 1}}", "wrong structure"),
    ],
    ids=range(7),
)
def test_invalid_source_is_a_load_error(load_engine, selection, specification, message):
    with pytest.raises(TaskFileError, match=message):
        load_engine([{"openapi": "api.yaml"} | selection], specification)


def test_drafted_rules_keep_state(tmp_path, run_evaluation):
    path, _ = create_openapi_suite(tmp_path / "pets", SPECIFICATION_PATH, [], [])
    assert_passed(run_evaluation(tmp_path, agent="oracle"))
    [task] = load([path])
    engine = MockEngine(task.tools, task.state, seed="")

    def call_tool(name, /, shop="example", **arguments):
        return engine.call_tool(name, {"shop": shop, **arguments})

    created = call_tool("pets_create", name="Tom")
    assert (created.status, created.result) == (201, {"id": 8, "name": "Tom", "age": None})
    assert call_tool("pets_update", petId=8, name="Tim", age=2).result == {"id": 8, "name": "Tim", "age": 2}
    assert call_tool("pets_list", name="Tim").result == {
        "total": 1,
        "items": [call_tool("pets_get", petId=8).result],
    }
    assert call_tool(DELETE_TOOL, petId=7).status == 204
    assert call_tool("pets_get", petId=7).status == 404
    assert call_tool("pets_list", shop="other").result["items"] == []
    assert call_tool("pets_get", shop="other", petId=8).status == 404
    assert call_tool("pets_create", shop="other", name="Ann").result["id"] == 1


def test_drafted_put_creates_a_record_and_a_range_is_not_an_equality_filter(tmp_path):
    specification = SPECIFICATION.replace("    post:", "    x-post:").replace("    patch:", "    put:")
    range_parameter = "{name: age, in: query, schema: {anyOf: [{type: object}, {type: integer}]}}"
    specification = specification.replace("{name: page, in: query, schema: {type: integer}}", range_parameter)
    (tmp_path / "api.yaml").write_text(specification)
    [task] = load([create_openapi_suite(tmp_path / "pets", tmp_path / "api.yaml", [], [])[0]])
    engine = MockEngine(task.tools, task.state, seed="")
    for name in "Tom", "Tim":
        record = engine.call_tool("pets_update", {"shop": "a", "petId": 3, "name": name, "age": 2}).result
        assert record == {"id": 3, "name": name, "age": 2}
        assert engine.call_tool("pets_list", {"shop": "a", "age": {"gte": 1}}).result["items"] == [record]
