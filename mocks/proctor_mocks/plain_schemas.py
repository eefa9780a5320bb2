"""A fast test for the common JSON Schemas that constrain only types and required properties."""

from typing import Any

_MAX_PROPERTY_COUNT = 100
_ANNOTATION_KEYWORDS = {"description", "title", "default", "examples"}
_SCALAR_KEYWORDS = {"type", *_ANNOTATION_KEYWORDS}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", *_SCALAR_KEYWORDS}
_PYTHON_TYPES = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,)}


class PlainSchema:
    """The required names and the scalar properties of a valid object schema that has no other constraint."""

    def __init__(self, schema: Any) -> None:
        self._is_plain = _has_only_keywords(schema, _OBJECT_KEYWORDS) and schema.get("type") == "object"
        keywords = schema if self._is_plain else {}
        self._required_names = set(keywords.get("required", ()))
        self._accepted_properties = {
            (name, python_type)
            for name, subschema in keywords.get("properties", {}).items()
            if _has_only_keywords(subschema, _SCALAR_KEYWORDS)
            for python_type in _PYTHON_TYPES.get(str(subschema.get("type")), ())
        }

    def accepts_value(self, value: Any) -> bool:
        """Return True if `value` is a flat object that satisfies the schema, and False if it is undecided."""
        return (
            self._is_plain
            and type(value) is dict
            and len(value) <= _MAX_PROPERTY_COUNT
            and self._required_names <= value.keys()
            and self._accepted_properties.issuperset(zip(value, map(type, value.values()), strict=True))
        )


def _has_only_keywords(schema: Any, keywords: set[str]) -> bool:
    return type(schema) is dict and schema.keys() <= keywords
