"""Parses TOML into a `Document`."""

import json
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from proctor.tasks.parsing.diagnostics import NESTING_DEPTH_MESSAGE, KeyPath, PathKey, build_file_error
from proctor.tasks.parsing.document import Document, read_text

_LineIndex = dict[KeyPath, int]
_DEFINITION_PATTERN = re.compile(r"""[ \t]*(\[{0,2})([\w."' -]+)[\]=]""")
"""Matches `key =`, `[table]` and `[[array]]`. The groups are the opening brackets and the dotted key."""


class _TomlDocument(Document):
    def __init__(self, path: Path, value: Any, line: int, line_index: _LineIndex, key_path: KeyPath) -> None:
        super().__init__(path, value, line, json.dumps(value) if isinstance(value, int | float) else None)
        self._line_index = line_index
        self._key_path = key_path

    def __getitem__(self, key: PathKey) -> Document:
        key_path = (*self._key_path, key)
        line = self._line_index.get(key_path, self.line)
        return _TomlDocument(self.path, self.value[key], line, self._line_index, key_path)


def read_toml(path: Path) -> Document:
    """Parse the TOML file at `path`. Dates and times are converted to strings."""
    text = read_text(path)
    try:
        value = json.loads(json.dumps(tomllib.loads(text), default=str))
    except RecursionError:
        raise build_file_error(path, 1, NESTING_DEPTH_MESSAGE) from None
    except ValueError as error:
        problem, _, location = str(error).partition(" (at ")
        line_match = re.search(r"\d+", location)
        line = int(line_match[0]) if line_match else text.count("\n") + 1
        remedy = "check for a missing quote or bracket, or a duplicate key"
        raise build_file_error(path, line, f"not valid TOML: {problem}; {remedy}") from None
    return _TomlDocument(path, value, 1, _build_line_index(text), ())


def _build_line_index(text: str) -> _LineIndex:
    """Return the first line of each table and key in `text`, which tomllib does not report.

    The result is approximate, and is used only in error messages.
    """
    line_index: _LineIndex = {}
    array_lengths: Counter[KeyPath] = Counter()
    table_path: KeyPath = ()
    for line_number, line in enumerate(text.split("\n"), 1):
        match = _DEFINITION_PATTERN.match(line)
        if not match:
            continue
        brackets, dotted_key = match.groups()
        key_path = () if brackets else table_path
        *parent_keys, last_key = (key.strip("\"' ") for key in dotted_key.split("."))
        for key in parent_keys:
            key_path += (key,)
            if key_path in array_lengths:
                key_path += (array_lengths[key_path] - 1,)
            line_index.setdefault(key_path, line_number)
        key_path += (last_key,)
        line_index.setdefault(key_path, line_number)
        if brackets == "[[":
            array_lengths[key_path] += 1
            key_path += (array_lengths[key_path] - 1,)
            line_index[key_path] = line_number
        if brackets:
            table_path = key_path
    return line_index
