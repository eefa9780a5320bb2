"""JSON Schema validation with a bounded run time and no remote references.

Agents receive the violation messages, so rewording one invalidates the model recordings that contain it.
"""

import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cache
from itertools import count, islice
from typing import Any

from proctor_mocks.plain_schemas import PlainSchema
from proctor_mocks.regexes import search_regex, share_regex_time_limit, validate_regex
from proctor_mocks.values import (
    format_json_preview,
    format_key_path,
    is_number,
    make_equality_key,
    truncate_string,
    validate_json,
)

MAX_VALIDATION_STEPS = 50_000
"""The maximum number of keywords applied while validating one value."""
_MAX_UNEVALUATED_ITEMS = 2_000
"""The maximum container size for the `unevaluated*` keywords, which take quadratic time."""
_MAX_COMPARED_ERRORS = 5

_step_counter: ContextVar[Iterator[int]] = ContextVar("step_counter")


class SchemaLimitError(Exception):
    """A value could not be validated within the limits on size, depth, steps or time."""


class JsonSchema:
    """A compiled JSON Schema. The constructor raises ValueError if `raw_schema` is invalid."""

    def __init__(self, raw_schema: Any) -> None:
        self._validator = _compile_schema(json.dumps(validate_json(raw_schema)))
        self._plain_schema = PlainSchema(raw_schema)

    def find_violation(self, value: Any) -> str | None:
        """Return a message that names the invalid field of `value`, or None if `value` is valid.

        Raise SchemaLimitError if validation exceeds a limit.
        """
        if self._plain_schema.accepts_value(value):
            return None
        from jsonschema.exceptions import best_match

        _step_counter.set(count())
        try:
            with share_regex_time_limit():
                error = best_match(islice(self._validator.iter_errors(value), _MAX_COMPARED_ERRORS))
        except RecursionError:
            raise SchemaLimitError("nested too deeply to check against the schema") from None
        if error is None:
            return None
        message = error.message.replace(repr(error.instance), format_json_preview(error.instance), 1)
        message = truncate_string(message, 400)
        return f"{format_key_path(error.absolute_path)}: {message}" if error.absolute_path else message


@cache
def _compile_schema(schema_json: str) -> Any:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    schema = json.loads(schema_json)
    is_schema_object = isinstance(schema, dict) and isinstance(schema.get("$schema", ""), str)
    if not (is_schema_object or isinstance(schema, bool)):
        raise ValueError(
            "a JSON Schema must be an object, such as {type: object}, and its $schema must be a string; "
            f"got {format_json_preview(schema)}"
        )
    validator_class = validators.validator_for(schema, default=Draft202012Validator)
    try:
        validator_class.check_schema(schema, format_checker=None)  # type: ignore[call-arg]
    except SchemaError as error:
        location = format_key_path(error.absolute_path) or "the root"
        reason = truncate_string(error.message, 300)
        raise ValueError(f"the JSON Schema is invalid at {location}: {reason}") from None
    if '"unevaluatedProperties":' in schema_json and '"patternProperties":' in schema_json:
        raise ValueError(
            "unevaluatedProperties cannot be combined with patternProperties; use additionalProperties"
        )
    _prepare_subschemas(schema, validator_class)
    return _build_bounded_validator_class(validator_class)(schema, registry=Registry())


def _prepare_subschemas(root_schema: Any, validator_class: Any) -> None:
    """Remove `$schema` from every subschema of `root_schema`, and validate its regexes and references.

    An invalid regex or reference would otherwise raise during a trial instead of at load time.
    """
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    create_resource = specification_with(validator_class.META_SCHEMA["$schema"]).create_resource
    queue = [(root_schema, Registry().resolver_with_root(create_resource(root_schema)))]
    visited_ids = set()
    for schema, resolver in queue:
        if not isinstance(schema, dict) or id(schema) in visited_ids:
            continue
        visited_ids.add(id(schema))
        schema.pop("$schema", None)  # It would make jsonschema switch back to its unbounded validator class.
        for pattern in filter(None, [schema.get("pattern"), *schema.get("patternProperties", ())]):
            validate_regex(pattern)
        for reference in filter(None, [schema.get("$ref"), schema.get("$dynamicRef")]):
            try:
                target = resolver.lookup(reference)
            except Unresolvable:
                raise ValueError(
                    f"the JSON Schema cannot resolve the reference {reference!r}. "
                    "Remote schemas are not fetched; define it under $defs"
                ) from None
            queue.append((target.contents, target.resolver))
        for subresource in create_resource(schema).subresources():
            queue.append((subresource.contents, resolver.in_subresource(subresource)))


def _enforce_step_limit() -> None:
    if next(_step_counter.get()) > MAX_VALIDATION_STEPS:
        raise SchemaLimitError(f"too large to check against the schema in {MAX_VALIDATION_STEPS:,} steps")


def _matches_regex(pattern: str, string: str) -> bool:
    _enforce_step_limit()
    is_match = search_regex(pattern, string)
    if is_match is None:
        raise SchemaLimitError(
            f"{format_json_preview(string)} could not be matched with {format_json_preview(pattern)} in time"
        )
    return is_match


def _limit_keyword(keyword: str, validate_keyword: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `validate_keyword` so that it counts a step and rejects an oversized container."""
    max_items = _MAX_UNEVALUATED_ITEMS if keyword.startswith("unevaluated") else MAX_VALIDATION_STEPS

    def validate_within_limits(validator: Any, keyword_value: Any, value: Any, schema: Any) -> Any:
        _enforce_step_limit()
        if isinstance(value, list | dict) and len(value) > max_items:
            raise SchemaLimitError(f"too large to check against the schema: over {max_items:,} items")
        return validate_keyword(validator, keyword_value, value, schema)

    return validate_within_limits


@cache
def _build_bounded_validator_class(base_class: Any) -> Any:
    """Extend `base_class` with limits, replacing the keywords that are slow or inexact in jsonschema."""
    from jsonschema import ValidationError, validators

    def validate_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
        if isinstance(value, str) and not _matches_regex(pattern, value):
            yield ValidationError(
                f"{format_json_preview(value)} does not match {format_json_preview(pattern)}"
            )

    def validate_pattern_properties(
        validator: Any, subschemas: Any, value: Any, schema: Any
    ) -> Iterator[Any]:
        if not isinstance(value, dict):
            return
        for key in value:
            for pattern, subschema in subschemas.items():
                if _matches_regex(pattern, key):
                    yield from validator.descend(value[key], subschema, path=key)

    def validate_additional_properties(
        validator: Any, subschema: Any, value: Any, schema: Any
    ) -> Iterator[Any]:
        if not isinstance(value, dict):
            return
        properties = schema.get("properties", ())
        patterns = schema.get("patternProperties", ())
        for key in value:
            if key in properties or any(_matches_regex(pattern, key) for pattern in patterns):
                continue
            if subschema is False:
                yield ValidationError(f"{format_json_preview(key)} is not a known field")
            else:
                yield from validator.descend(value[key], subschema, path=key)

    def validate_unique_items(validator: Any, is_required: bool, value: Any, schema: Any) -> Iterator[Any]:
        if is_required and isinstance(value, list) and len(set(map(make_equality_key, value))) < len(value):
            yield ValidationError("holds the same item twice")

    def validate_multiple_of(validator: Any, divisor: float, value: Any, schema: Any) -> Iterator[Any]:
        # In floating point, 19.99 is not a multiple of 0.01.
        if is_number(value) and Fraction(str(value)) % Fraction(str(divisor)):
            yield ValidationError(f"{format_json_preview(value)} is not a multiple of {divisor}")

    overrides = {
        "pattern": validate_pattern,
        "patternProperties": validate_pattern_properties,
        "additionalProperties": validate_additional_properties,
        "uniqueItems": validate_unique_items,
        "multipleOf": validate_multiple_of,
    }
    keyword_validators = {
        keyword: _limit_keyword(keyword, validate_keyword)
        for keyword, validate_keyword in (base_class.VALIDATORS | overrides).items()
    }
    return validators.extend(base_class, keyword_validators)  # type: ignore[no-untyped-call]
