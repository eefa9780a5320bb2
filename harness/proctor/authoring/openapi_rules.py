"""Drafts stateful create, read, list, update and delete rules for the operations of a specification."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from proctor.tasks.formats.openapi.operations import MockedOperation
from proctor.tasks.formats.openapi.schemas import get_schema_type
from proctor_mocks.values import is_template, iter_strings

DEFAULT_PAGE_SIZE = 30

_PATH_PARAMETER = re.compile(r"\{([^{}/:]+)(?::path)?\}")
_ITEM_PATH = re.compile(r"(.*)/\{([^{}/:]+)(?::path)?\}")
_PAGE_SIZE_FIELDS = ("per_page", "page_size", "pageSize", "limit")


@dataclass
class RuleDraft:
    state: dict[str, Any] = field(default_factory=dict)
    overlays: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The replies to lay over the specification's tools, by tool name."""
    read_calls: list[dict[str, Any]] = field(default_factory=list)
    """For each collection, a call that reads its initial record."""


@dataclass(frozen=True)
class _Collection:
    """The records at one path. If the path has parameters, the state has a list for each of their values."""

    name: str
    parent_parameters: list[str]
    id_parameter: str
    id_field: str
    example: dict[str, Any]

    @property
    def records_expression(self) -> str:
        parent_key = " ~ '/' ~ ".join(f"{_format_argument(name)} | string" for name in self.parent_parameters)
        return f"state.{self.name}[{parent_key}]" if parent_key else f"state.{self.name}"


def draft_rules(operations: dict[str, MockedOperation]) -> RuleDraft:
    """Draft the rules of each collection: a path such as /pets that has an item path such as /pets/{id}."""
    names_by_path: dict[str, dict[str, str]] = {}
    for name, operation in operations.items():
        assert operation.tool.http
        names_by_path.setdefault(operation.tool.http.path.rstrip("/"), {})[operation.tool.http.method] = name
    draft = RuleDraft()
    for path, item_names in names_by_path.items():
        match = _ITEM_PATH.fullmatch(path)
        if match and not match[1].endswith("}"):
            _draft_collection(
                draft, operations, match[1], match[2], names_by_path.get(match[1], {}), item_names
            )
    return draft


def _draft_collection(
    draft: RuleDraft,
    operations: dict[str, MockedOperation],
    path: str,
    id_parameter: str,
    collection_names: dict[str, str],
    item_names: dict[str, str],
) -> None:
    """Add the collection at `path` to `draft`, unless no response shows a record with its id."""
    example_name = item_names.get("GET") or collection_names.get("POST")
    example = operations[example_name].tool.response if example_name else None
    if not isinstance(example, dict) or any(map(is_template, iter_strings(example))):
        return
    last_word = re.split(r"[_-]|(?=[A-Z])", id_parameter)[-1].lower()
    id_field = next((name for name in (id_parameter, last_word, "id") if name in example), "")
    if not id_field.isidentifier() or not isinstance(example[id_field], str | int):
        return
    item_properties = _get_properties(operations[next(iter(item_names.values()))])
    record_id = _convert_example(item_properties.get(id_parameter), example[id_field])
    name = re.sub(r"\W+|^(?=\d)", "_", path.rpartition("/")[2], flags=re.ASCII) or "records"
    if name in draft.state:
        name = f"{name}_{len(draft.state)}"
    parents = _PATH_PARAMETER.findall(path)
    collection = _Collection(name, parents, id_parameter, id_field, example | {id_field: record_id})
    parent_arguments = {
        parent: _convert_example(item_properties.get(parent), "example") for parent in parents
    }
    parent_key = "/".join(map(str, parent_arguments.values()))
    draft.state[name] = {parent_key: [collection.example]} if parents else [collection.example]

    for method, tool_name in collection_names.items():
        draft_reply = {"GET": _draft_list, "POST": _draft_create}.get(method)
        if draft_reply and (overlay := draft_reply(collection, operations[tool_name])):
            draft.overlays[tool_name] = overlay
    for method, tool_name in item_names.items():
        draft.overlays[tool_name] = _draft_item_reply(collection, method, operations[tool_name])
    if "PUT" in item_names and "POST" not in collection_names:
        draft.overlays[item_names["PUT"]] = _draft_upsert(collection, operations[item_names["PUT"]])
    if "GET" in item_names:
        draft.read_calls.append(
            {"tool": item_names["GET"], "args": parent_arguments | {id_parameter: record_id}}
        )


def _draft_list(collection: _Collection, operation: MockedOperation) -> dict[str, Any] | None:
    properties = _get_properties(operation)
    filters = [
        f"{name}=args.{name}"
        for name in operation.query_fields
        if name.isidentifier()
        and isinstance(collection.example.get(name), str | int)
        and _is_scalar(properties[name])
        and "all" not in properties[name].get("enum", ())
    ]
    variables = {"matches": f"{collection.records_expression} | default([]) | where({', '.join(filters)})"}
    if not filters:
        variables["matches"] = variables["matches"].removesuffix(" | where()")
    records = "{{ matches }}"
    if properties.get("page", {}).get("type") == "integer":
        size_field = next((name for name in _PAGE_SIZE_FIELDS if name in properties), None)
        size = f"args.{size_field} | default({DEFAULT_PAGE_SIZE})" if size_field else DEFAULT_PAGE_SIZE
        records = f"{{{{ matches | page(args.page, {size}) }}}}"
    example = operation.tool.response
    if isinstance(example, list):
        return {"let": variables, "response": records}
    if not isinstance(example, dict):
        return None
    list_keys = [key for key, value in example.items() if isinstance(value, list)]
    if not list_keys:
        return None
    totals = {key: "{{ matches | length }}" for key in ("total", "total_count", "count") if key in example}
    return {"let": variables, "response": example | totals | {list_keys[0]: records}}


def _is_scalar(schema: dict[str, Any]) -> bool:
    """Return whether `schema` excludes lists and objects, such as a range, which `where` cannot compare."""
    return get_schema_type(schema) not in ("array", "object") and all(
        map(_is_scalar, schema.get("anyOf", ()))
    )


def _draft_record(collection: _Collection, operation: MockedOperation) -> dict[str, Any]:
    """Return the example record, with a template for each field that the request body supplies."""
    properties = _get_properties(operation)
    record = dict(collection.example)
    for name in operation.body_fields:
        if name in record:
            empty_value = type(record[name])() if isinstance(record[name], list | dict | bool) else None
            default = properties[name].get("default", empty_value)
            fallback = "" if default is None else f" | default({json.dumps(default)})"
            record[name] = f"{{{{ {_format_argument(name)}{fallback} }}}}"
    return record


def _draft_create(collection: _Collection, operation: MockedOperation) -> dict[str, Any]:
    id_field, record = collection.id_field, _draft_record(collection, operation)
    prefix = f"'{collection.name}_', " if isinstance(collection.example[id_field], str) else ""
    new_id = f"records | next_id({prefix}field='{id_field}')"
    if id_field in operation.body_fields:
        new_id = f"args.{id_field} | default({new_id})"
    record[id_field] = f"{{{{ {new_id} }}}}"
    return {
        "let": {"records": collection.records_expression, "record": record},
        "append": {"records": "{{ record }}"},
        "status": operation.tool.status,
        "response": "{{ record }}",
    }


def _draft_upsert(collection: _Collection, operation: MockedOperation) -> dict[str, Any]:
    """Return a reply that updates the record, or creates it with the id in the path."""
    reply = _draft_item_reply(collection, "PUT", operation)
    record = _draft_record(collection, operation)
    record[collection.id_field] = f"{{{{ {_format_argument(collection.id_parameter)} }}}}"
    create_rule = {
        "if": "not record",
        "append": {"records": "{{ new_record }}"},
        "status": reply["status"],
        "response": "{{ new_record }}" if reply["response"] == "{{ record }}" else reply["response"],
    }
    variables = reply["let"] | {"records": collection.records_expression, "new_record": record}
    return reply | {"let": variables, "rules": [create_rule]}


def _draft_item_reply(collection: _Collection, method: str, operation: MockedOperation) -> dict[str, Any]:
    id_argument = _format_argument(collection.id_parameter)
    reply: dict[str, Any] = {
        "let": {"record": f"{collection.records_expression} | find({collection.id_field}={id_argument})"},
        "rules": [{"if": "not record", "error": f"NotFound: There is no record {{{{ {id_argument} }}}}."}],
    }
    changed_fields = [name for name in operation.body_fields if name != collection.id_field]
    if method == "DELETE":
        reply["delete"] = "record"
    elif changed_fields:
        reply["merge"] = {
            "record": {
                name: f"{{{{ {_format_argument(name)} }}}}"
                for name in changed_fields
                if name in collection.example
            }
        }
    example = operation.tool.response
    has_record = isinstance(example, dict) and collection.id_field in example
    if has_record and method == "DELETE":
        example = example | {collection.id_field: f"{{{{ {id_argument} }}}}"}
    elif has_record:
        example = "{{ record }}"
    return reply | {"status": operation.tool.status, "response": example}


def _get_properties(operation: MockedOperation) -> dict[str, dict[str, Any]]:
    """Return the schema of each argument, with a reference replaced by its target."""
    parameters = operation.tool.parameters or {}
    return {
        name: parameters.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], schema)
        if isinstance(schema, dict)
        else {}
        for name, schema in parameters["properties"].items()
    }


def _convert_example(schema: dict[str, Any] | None, example: str | int) -> str | int:
    """Return `example` in the type that a path parameter with `schema` has in expressions."""
    if schema and schema.get("enum"):
        return example if example in schema["enum"] else schema["enum"][0]
    if schema and schema.get("type") in ("integer", "number"):
        return example if isinstance(example, int) else 1
    return str(example)


def _format_argument(name: str) -> str:
    return f"args.{name}" if name.isidentifier() else f"args[{json.dumps(name)}]"
