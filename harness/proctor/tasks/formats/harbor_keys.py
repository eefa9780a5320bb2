"""Handles the unknown keys of task.toml. Harbor ignores them all; a plain mistake is an error here."""

import re
from copy import deepcopy
from typing import Any

from pydantic import ValidationError

from proctor.tasks.formats.harbor_schema import HarborConfig
from proctor.tasks.parsing.diagnostics import KeyPath, filter_existing_keys, list_valid_keys
from proctor.tasks.parsing.document import Document

_NETWORK_KEYS = ("allow_internet", "network_mode", "allowed_hosts")
_NETWORK_WORD_PATTERN = re.compile(r"(?i)network|internet")
_DISABLING_VALUES = (False, "none", "off", "disabled", "no-network")
_CHECK_KEYS = ("expected", "checks", "must_call", "must_not_call", "must_not_contain")
_MIN_LENGTH_FOR_TWO_EDITS = 8


def remove_unknown_keys(document: Document) -> Any:
    """Return the value of `document` without the keys that `HarborConfig` rejects.

    Raise `TaskFileError` for a misspelled key, a misplaced network restriction or a check.
    """
    raw_config = deepcopy(document.value)
    try:
        HarborConfig.model_validate(raw_config)
    except ValidationError as validation_error:
        for error in validation_error.errors():
            if error["type"] == "extra_forbidden":
                key_path = filter_existing_keys(raw_config, error["loc"])
                if remedy := _get_remedy(document, key_path):
                    node = document.find_nearest(*key_path)
                    raise node.build_error(f"unknown key {key_path[-1]!r}; {remedy}") from None
                table = raw_config
                for key in key_path[:-1]:
                    table = table[key]
                del table[key_path[-1]]
    return raw_config


def _get_remedy(document: Document, key_path: KeyPath) -> str | None:
    """Return the remedy for the unknown key at `key_path`, or None if it can be ignored."""
    if key_path[0] == "task":  # The table is informational.
        return None
    key = str(key_path[-1])
    table = document.find_nearest(*key_path[:-1]).value
    for valid_key in list_valid_keys(HarborConfig, key_path[:-1]):
        # A misspelled table may be one of several, such as one of the `[[steps]]`.
        is_similar = _is_near_miss(key, valid_key) or valid_key in (f"{key}_sec", f"{key}_mb")
        if is_similar and (valid_key not in table or isinstance(table[key], dict | list)):
            return f"did you mean {valid_key!r}?"
    if _restricts_network(key, table[key]):
        return "the network would be public; set `network_mode` in [environment]"
    return "write checks in expected.yaml" if key in _CHECK_KEYS else None


def _restricts_network(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return any(_restricts_network(*item) for item in value.items())
    if _NETWORK_WORD_PATTERN.search(key) and value in _DISABLING_VALUES:
        return True
    return value not in (True, "public") and any(_is_near_miss(key, name) for name in _NETWORK_KEYS)


def _is_near_miss(key: str, valid_key: str) -> bool:
    """Return True if the keys differ by at most one edit, or two if long, ignoring case and separators."""
    left, right = (name.lower().replace("_", "").replace("-", "") for name in (key, valid_key))
    return _is_within_edits(left, right, 2 if len(right) >= _MIN_LENGTH_FOR_TWO_EDITS else 1)


def _is_within_edits(left: str, right: str, max_edits: int) -> bool:
    """An edit inserts, deletes or replaces a character, or swaps two adjacent ones."""
    while left and left[0] == right[:1]:
        left, right = left[1:], right[1:]
    if not (left and right and max_edits):
        return len(left) + len(right) <= max_edits
    remainders = [(left[1:], right), (left, right[1:]), (left[1:], right[1:])]
    if left[:2] == right[1::-1]:
        remainders.append((left[2:], right[2:]))
    return any(_is_within_edits(*remainder, max_edits - 1) for remainder in remainders)
