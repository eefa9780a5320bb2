"""Fits the result of a mock to the `outputSchema` of the server's tool that it replaces."""

import json
from typing import Any

from proctor.models.json_values import as_dict, decode_json_leniently


def build_structured_content(result: Any, output_schema: dict[str, Any]) -> Any:
    """Return `result`, converted or wrapped to match `output_schema`. Raises ValueError if no form does."""
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from jsonschema.validators import validator_for
    from referencing import Registry

    # An empty registry prevents the download of a remote `$ref`.
    validator = validator_for(output_schema, Draft202012Validator)(output_schema, registry=Registry())
    values = [result, decode_json_leniently(result) if isinstance(result, str) else json.dumps(result)]
    # Servers wrap a value that is not an object in an object with one property.
    property_names = list(as_dict(output_schema.get("properties")))
    candidates = list(values)
    if len(property_names) == 1:
        candidates += [{property_names[0]: value} for value in values]
    for candidate in candidates:
        if validator.is_valid(candidate):
            return candidate
    raise ValueError(best_match(validator.iter_errors(result)).message[:300])
