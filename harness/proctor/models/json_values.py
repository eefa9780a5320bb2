"""Lenient access to JSON values whose shape a provider or an agent controls."""

from typing import Any

from pydantic_core import from_json


def as_dict(value: Any) -> dict[str, Any]:
    """Return `value` if it is a dict, and otherwise an empty dict."""
    return value if isinstance(value, dict) else {}


def as_dict_list(value: Any) -> list[dict[str, Any]]:
    """Return the dicts in `value` if it is a list, and otherwise an empty list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def decode_json_leniently(data: str | bytes) -> Any:
    """Parse `data` as JSON, or return it unchanged. Bytes may have invalid UTF-8 and NaN, as SDKs allow."""
    try:
        if isinstance(data, str):
            return from_json(data, allow_inf_nan=False)
        return from_json(data.decode(errors="replace"))
    except ValueError:
        return data
