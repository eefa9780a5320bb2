"""Resolves a specification's references, converts its schemas to JSON Schema, and generates examples."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

MAX_REFERENCE_DEPTH = 30
MAX_EXAMPLE_VALUES = 2_000
MAX_EXAMPLE_DEPTH = 8
MAX_OPTIONAL_FIELD_DEPTH = 3
"""The depth from which a generated object has only its required fields."""

_SUBSCHEMA_KEYWORDS = {
    *("items", "prefixItems", "contains", "additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
_SUBSCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas"}
_IGNORED_KEYWORDS = {
    *("nullable", "discriminator", "xml", "externalDocs", "example", "examples"),
    *("$id", "$schema", "$defs"),
}
_EXAMPLE_BY_FORMAT = {
    "date": "2025-01-01",
    "date-time": "2025-01-01T00:00:00Z",
    "email": "user@example.com",
    "uri": "https://example.com",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


class SchemaReader:
    """Reads the schemas of the specification `root`. Its methods raise ValueError for a bad reference."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._resolver = Registry().with_resource("", Resource.opaque(root)).resolver()

    def resolve_reference(self, value: Any) -> Any:
        """Return the target of `value` if it is a reference, with the reference's other keys on top."""
        for _ in range(MAX_REFERENCE_DEPTH):
            if not isinstance(value, dict) or not isinstance(value.get("$ref"), str):
                return value
            try:
                target = self._resolver.lookup(value["$ref"]).contents
            except Unresolvable:
                raise ValueError(
                    f"the reference {value['$ref']!r} has no target in this file; "
                    "fix it, or bundle the specification into one file"
                ) from None
            siblings = {key: item for key, item in value.items() if key != "$ref"}
            value = target | siblings if isinstance(target, dict) else target
        raise ValueError(f"the reference {value['$ref']!r} is circular; point it to a definition")

    def flatten_schema(self, schema: Any, visited_references: set[str] | None = None) -> dict[str, Any]:
        """Return `schema` with its reference resolved and the members of its `allOf` merged into it."""
        visited_references = set() if visited_references is None else visited_references
        if isinstance(schema, dict) and "$ref" in schema:
            if schema["$ref"] in visited_references:
                return {}
            visited_references.add(schema["$ref"])
        schema = self.resolve_reference(schema)
        if not isinstance(schema, dict):
            return {}
        merged: dict[str, Any] = {}
        for part in (
            *(self.flatten_schema(item, visited_references) for item in schema.get("allOf", ())),
            schema,
        ):
            combined = merged | part
            if "properties" in part:
                combined["properties"] = merged.get("properties", {}) | part["properties"]
            if isinstance(part.get("required"), list):
                combined["required"] = list(dict.fromkeys([*merged.get("required", ()), *part["required"]]))
            merged = combined
        merged.pop("allOf", None)
        return merged

    def convert_request_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Return `schema` as a self-contained JSON Schema of draft 2020-12."""
        references: dict[str, str] = {}
        converted: dict[str, Any] = self._convert_subschema(schema, references)
        definitions: dict[str, Any] = {}
        while pending := [item for item in references.items() if item[1] not in definitions]:
            for reference, name in pending:
                definitions[name] = self._convert_subschema(
                    self.resolve_reference({"$ref": reference}), references
                )
        return converted | {"$defs": definitions} if definitions else converted

    def _convert_subschema(self, schema: Any, references: dict[str, str]) -> Any:
        """Convert `schema`, and add the name in `$defs` of each of its references to `references`."""
        if isinstance(schema, list):
            return [self._convert_subschema(item, references) for item in schema]
        if not isinstance(schema, dict):
            return schema
        converted: dict[str, Any] = {}
        for keyword, value in schema.items():
            if keyword in _SUBSCHEMA_KEYWORDS:
                converted[keyword] = self._convert_subschema(value, references)
            elif keyword in _SUBSCHEMA_MAP_KEYWORDS:
                converted[keyword] = {
                    key: self._convert_subschema(item, references) for key, item in value.items()
                }
            elif keyword == "$ref":
                name = re.sub(r"[^\w.-]+", "_", value.removeprefix("#/components/schemas/"), flags=re.ASCII)
                if value not in references and name in references.values():
                    name += f"_{len(references)}"
                converted[keyword] = f"#/$defs/{references.setdefault(value, name)}"
            elif keyword not in _IGNORED_KEYWORDS and not keyword.startswith("x-"):
                converted[keyword] = value
        if isinstance(converted.get("required"), list):  # A read-only field is required only in responses.
            properties = schema.get("properties", {})
            converted["required"] = [
                name
                for name in converted["required"]
                if not self.flatten_schema(properties.get(name)).get("readOnly")
            ]
        for flag, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
            if isinstance(converted.get(flag), bool) and converted.pop(flag) and bound in converted:
                converted[flag] = converted.pop(bound)
        # Real specifications use `oneOf` for alternatives that overlap, and their servers accept such values.
        if "oneOf" in converted and "anyOf" not in converted:
            converted["anyOf"] = converted.pop("oneOf")
        return _allow_null(converted) if schema.get("nullable") is True else converted

    def generate_example(self, schema: Any) -> Any:
        """Return the example that `schema` gives, or else a value built from its types and fields."""
        return self._generate_value(schema, 0, count())

    def _generate_value(self, schema: Any, depth: int, value_counter: Iterator[int]) -> Any:
        schema = self.flatten_schema(schema)
        for keyword in "example", "const", "default":
            if keyword in schema:
                return schema[keyword]
        for keyword in "examples", "enum":
            if isinstance(schema.get(keyword), list) and schema[keyword]:
                return schema[keyword][0]
        is_exhausted = next(value_counter) > MAX_EXAMPLE_VALUES or depth >= MAX_EXAMPLE_DEPTH
        alternatives = schema.get("oneOf") or schema.get("anyOf")
        if alternatives and "properties" not in schema:
            return None if is_exhausted else self._generate_value(alternatives[0], depth + 1, value_counter)
        match get_schema_type(schema):
            case "object":
                return {
                    name: self._generate_value(child, depth + 1, value_counter)
                    for name, child in schema.get("properties", {}).items()
                    if not (is_exhausted or self.flatten_schema(child).get("writeOnly"))
                    and (depth < MAX_OPTIONAL_FIELD_DEPTH or name in schema.get("required", ()))
                }
            case "array":
                if is_exhausted or depth > MAX_OPTIONAL_FIELD_DEPTH:
                    return []
                return [self._generate_value(schema.get("items"), depth + 1, value_counter)]
            case "string":
                return _EXAMPLE_BY_FORMAT.get(schema.get("format", ""), "string")
            case "integer" | "number":
                return min(max(1, schema.get("minimum", 1)), schema.get("maximum", float("inf")))
            case "boolean":
                return False
        return None


def get_schema_type(schema: dict[str, Any]) -> str | None:
    """Return the first type other than null that `schema` declares or implies."""
    declared = schema.get("type") or ("object" if "properties" in schema else [])
    return next(
        (name for name in ([declared] if isinstance(declared, str) else declared) if name != "null"), None
    )


def _allow_null(schema: dict[str, Any]) -> dict[str, Any]:
    if isinstance(schema.get("type"), str) and schema.keys().isdisjoint(("enum", "allOf", "anyOf", "$ref")):
        return schema | {"type": [schema["type"], "null"]}
    return {"anyOf": [schema, {"type": "null"}]}
