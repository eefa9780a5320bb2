"""JSON parsing for input that an agent controls."""

import math
import sys
from typing import Any

from pydantic_core import from_json

from proctor.gateway.quotas import LimitExceededError

MAX_NESTING_DEPTH = 64

_CONTAINER_TYPES = frozenset({dict, list})
_NESTING_MESSAGE = f"The request nests more than {MAX_NESTING_DEPTH} deep."


def parse_strict_json(data: bytes) -> Any:
    """Parse `data` as JSON that has only finite numbers.

    Raises ValueError if `data` is invalid, and LimitExceededError if it nests deeper than MAX_NESTING_DEPTH.
    """
    try:
        value = from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if "recursion limit" in str(error):  # The parser has no separate exception type for this.
            raise LimitExceededError(_NESTING_MESSAGE) from None
        raise
    level = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        if math.inf in level or -math.inf in level:
            raise ValueError(f"the JSON has a number whose magnitude exceeds {sys.float_info.max:.1e}")
        if _CONTAINER_TYPES.isdisjoint(map(type, level)):
            return value
        parents, level = level, []
        for item in parents:
            if type(item) in _CONTAINER_TYPES:
                level += item.values() if type(item) is dict else item
    raise LimitExceededError(_NESTING_MESSAGE)
