"""Builds a tool's arguments from a request's fields: nests bracketed names, and types values by a schema."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from proctor_mocks.values import validate_json

FormField = tuple[str, Any]
"""The name and value of a query or form field. The value is a string, except for a file or a JSON part."""

_BRACKETED_NAME = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\]){1,30})")
_UPLOADED_FILE_KEYS = ("filename", "content_type", "content")
_PYTHON_TYPES = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "object": (dict,),
    "array": (list,),
}
_TYPED_SCALARS = frozenset({str, int, float, bool, type(None)})
_MAX_SCHEMA_DEPTH = 8
_MAX_JSON_CONTAINERS = 60


class UntypedString(str):
    """A field's value with no type in the tool's schema. A pattern converts it to the type it compares."""

    __slots__ = ()

    def convert_to_schema_type(self, schema: Any) -> Any:
        return _convert_string(str(self), schema, schema)

    def convert_to_object(self) -> Any:
        """Return the JSON object that this string spells, or else the string."""
        return self.convert_to_schema_type({"type": "object"})


def cast_string_arguments(arguments: Any, keys: Collection[str], string_type: type[str]) -> Any:
    """Return `arguments` with the strings under `keys` cast to `string_type`: `UntypedString` or `str`."""
    if not keys:
        return arguments
    converted = {key: _cast_strings(arguments[key], string_type) for key in keys if key in arguments}
    return arguments | converted if converted else arguments


def _cast_strings(value: Any, string_type: type[str]) -> Any:
    if type(value) is list:
        return [_cast_strings(item, string_type) for item in value]
    if type(value) is dict:
        return {key: _cast_strings(item, string_type) for key, item in value.items()}
    return string_type(value) if isinstance(value, str) else value


def list_untyped_keys(arguments: Any) -> list[str]:
    """List the keys of `arguments` whose value is or contains an `UntypedString`."""
    if not isinstance(arguments, dict) or _TYPED_SCALARS.issuperset(map(type, arguments.values())):
        return []
    return [key for key, value in arguments.items() if _has_untyped_string(value)]


def _has_untyped_string(value: Any) -> bool:
    if type(value) is dict:
        return any(map(_has_untyped_string, value.values()))
    if type(value) is list:
        return any(map(_has_untyped_string, value))
    return type(value) is UntypedString


def build_uploaded_file(filename: str, content_type: str, content: str) -> dict[str, str]:
    return dict(zip(_UPLOADED_FILE_KEYS, (filename, content_type, content), strict=True))


def split_field_name(name: str) -> list[str]:
    """Split `a[b][]` into ["a", "b", ""]. Any other name is a single key."""
    match = _BRACKETED_NAME.fullmatch(name)
    return [match[1], *match[2][1:-1].split("][")] if match else [name]


def build_arguments(
    schema: Any, path_parameters: dict[str, str], fields: Sequence[FormField], body: Any
) -> dict[str, Any] | str:
    """Merge `fields`, `body` and `path_parameters` into one object, with string values typed by `schema`.

    `path_parameters` take precedence, because they identify the resource. Contradictory `fields`, such as
    `a=1&a[b]=2`, are returned as a string: the call is then rejected, and matches any forbidden call.
    """
    declared_names = (schema or {}).get("properties", {})
    tree: dict[str | int, Any] = {}
    for name, value in fields:
        keys = [name] if name in declared_names else split_field_name(name)
        if not _insert_field(tree, keys, value):
            return "&".join(f"{name}={value}" for name, value in fields)
    arguments = _convert_object(tree, schema, schema)
    if isinstance(body, dict):
        arguments |= body
    elif body is not None:
        arguments["body"] = body
    path_tree = {name: [value] for name, value in path_parameters.items()}
    return arguments | _convert_object(path_tree, schema, schema)


def _insert_field(tree: dict[str | int, Any], keys: list[str], value: Any) -> bool:
    """Add `value` to `tree`, whose leaves are lists of values. Return False if `keys` conflicts with it."""
    node: Any = tree
    for depth, name in enumerate(keys):
        if not isinstance(node, dict):
            return False
        key: str | int = name
        if depth and not name:
            # `[]` appends an item. In `a[][x]=1&a[][y]=2`, the last item continues until a key repeats.
            key = len(node)
            if key - 1 in node and _has_free_path(node[key - 1], keys[depth + 1 :]):
                key -= 1
        node = node.setdefault(key, [] if depth == len(keys) - 1 else {})
    if isinstance(node, dict):
        return False
    node.append(value)
    return True


def _has_free_path(node: Any, keys: list[str]) -> bool:
    """Return whether a value can be added to `node` at `keys` without meeting an earlier one."""
    for key in keys:
        if not isinstance(node, dict):
            return False
        if key not in node:
            return True
        node = node[key]
    return False


def _convert_object(node: dict[Any, Any], schema: Any, root_schema: Any) -> dict[str, Any]:
    schemas = _flatten_schema(schema, root_schema)
    properties = {name: child for parent in schemas for name, child in parent.get("properties", {}).items()}
    default = _get_subschema(schemas, "additionalProperties")
    return {
        str(key): _convert_node(child, properties.get(key, default), root_schema)
        for key, child in node.items()
    }


def _convert_node(node: Any, schema: Any, root_schema: Any) -> Any:
    """Convert a `node` of the tree that `_insert_field` builds to the type that `schema` declares."""
    schemas = _flatten_schema(schema, root_schema)
    type_names, _ = _collect_allowed_types(schemas)
    item_schema = _get_subschema(schemas, "items")
    if isinstance(node, dict):
        items = _list_items(node, type_names)
        if items is None:
            return _convert_object(node, schema, root_schema)
        return [_convert_node(item, item_schema, root_schema) for item in items]
    value = node[0]
    if len(node) == 1 and isinstance(value, str):
        return _convert_string(value, schema, root_schema)
    is_file = isinstance(value, dict) and tuple(value) == _UPLOADED_FILE_KEYS
    if len(node) > 1 or (is_file and "array" in type_names):
        item_schema = item_schema if "array" in type_names else schema
        return [_convert_item(item, item_schema, root_schema) for item in node]
    return _convert_item(value, schema, root_schema)


def _list_items(node: dict[Any, Any], type_names: set[str]) -> list[Any] | None:
    """Return the children of `node` in order, or None if its keys are not the indexes of a list."""
    if not all(isinstance(key, int) or re.fullmatch("[0-9]{1,9}", key) for key in node):
        return None
    keys = sorted(node, key=int)
    is_dense = all(int(key) == index for index, key in enumerate(keys))
    is_list = "array" in type_names or (is_dense and "object" not in type_names)
    return [node[key] for key in keys] if is_list else None


def _convert_item(value: Any, schema: Any, root_schema: Any) -> Any:
    """Convert one field's `value`, without splitting it. A file that is declared a string is its content."""
    if isinstance(value, str):
        return _convert_string(value, schema, root_schema, allow_array=False)
    type_names, _ = _collect_allowed_types(_flatten_schema(schema, root_schema))
    if "string" in type_names and isinstance(value, dict) and tuple(value) == _UPLOADED_FILE_KEYS:
        return value["content"]
    return value


def _convert_string(string: str, schema: Any, root_schema: Any, allow_array: bool = True) -> Any:
    """Convert `string` to the type that `schema` declares.

    A string that cannot be converted is returned unchanged, so that schema validation reports its field.
    """
    schemas = _flatten_schema(schema, root_schema)
    type_names, python_types = _collect_allowed_types(schemas)
    if not type_names and not python_types:
        return UntypedString(string)
    if "string" not in type_names and str not in python_types:
        with suppress(ValueError, RecursionError):
            return _parse_as_type(string, python_types)
    if "array" in type_names and allow_array:
        item_schema = _get_subschema(schemas, "items")
        return [
            _convert_string(item, item_schema, root_schema, allow_array=False) for item in string.split(",")
        ]
    return string


def _get_subschema(schemas: list[dict[str, Any]], keyword: str) -> Any:
    return next((schema[keyword] for schema in schemas if keyword in schema), None)


def _flatten_schema(
    schema: Any, root_schema: Any, max_depth: int = _MAX_SCHEMA_DEPTH
) -> list[dict[str, Any]]:
    """List `schema` and the subschemas that it combines or references.

    Generated schemas express optional fields and enums with `anyOf` and `$ref`.
    """
    if not isinstance(schema, dict) or max_depth == 0:
        return []
    subschemas = [subschema for key in ("anyOf", "oneOf", "allOf") for subschema in schema.get(key, ())]
    if reference := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", schema.get("$ref", "")):
        subschemas.append(root_schema.get(reference[1], {}).get(reference[2]))
    flattened = [schema]
    for subschema in subschemas:
        flattened += _flatten_schema(subschema, root_schema, max_depth - 1)
    return flattened


def _collect_allowed_types(schemas: list[dict[str, Any]]) -> tuple[set[str], set[type]]:
    """Return the JSON type names in `schemas`, and the Python types of non-string names and enum values."""
    type_names: set[str] = set()
    python_types: set[type] = set()
    for schema in schemas:
        declared = schema.get("type", [])
        type_names.update([declared] if isinstance(declared, str) else declared)
        python_types.update(map(type, [schema["const"]] if "const" in schema else schema.get("enum", ())))
    for type_name in type_names:
        python_types.update(_PYTHON_TYPES.get(type_name, ()))
    return type_names, python_types


def _parse_as_type(string: str, python_types: set[type]) -> Any:
    """Parse `string` as JSON. Raise ValueError unless the result has one of `python_types`."""
    source = string.lower() if bool in python_types else re.sub(r"^0+(?=\d)", "", string)
    if source.count("[") + source.count("{") > _MAX_JSON_CONTAINERS:
        raise ValueError(f"the parameter has more than {_MAX_JSON_CONTAINERS} arrays and objects")
    value = validate_json(json.loads(source))
    if type(value) not in python_types:
        raise ValueError(f"the schema does not allow the type {type(value).__name__}")
    return value
