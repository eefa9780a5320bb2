"""Builds JSON values from libyaml's events by YAML 1.2. PyYAML's loaders are slow and implement YAML 1.1."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml._yaml import CParser

from proctor.errors import TaskFileError
from proctor.tasks.parsing.diagnostics import (
    MAX_DOCUMENT_BYTES,
    MAX_NESTING_DEPTH,
    NESTING_DEPTH_MESSAGE,
    PathKey,
    build_file_error,
    format_duplicate_key,
)

SourceMap = dict[int, dict[PathKey, tuple[int, str | None]]]
"""Maps the `id()` of each mapping and list to the line and literal of each of its children."""
_ParsedNode = tuple[Any, str | None]
"""A value and its literal: the source text of a number or a boolean, and otherwise None."""

_KEYWORD_VALUES: dict[str, Any] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
# Digits with a leading zero (007, 02134) are identifiers, so they remain strings.
_NUMBER_PATTERN = re.compile(
    r"(?P<int>[-+]?(0|[1-9][0-9]*)|0o[0-7]+|0x[0-9a-fA-F]+)"
    r"|(?![-+]?0[0-9])(?P<float>[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?)"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"
)
_CORE_TYPES = ("str", "int", "float", "bool", "null", "map", "seq")
_SUPPORTED_TAGS = {None, "!", *(f"tag:yaml.org,2002:{core_type}" for core_type in _CORE_TYPES)}
_NODE_OVERHEAD_BYTES = 8
_INTEGER_LENGTH_LIMIT = 1000


class _AnchoredNode(NamedTuple):
    value: Any
    literal: str | None
    expanded_bytes: int
    height: int


class _YamlParser:
    """Consumes libyaml's events, and limits the document's size and depth after alias expansion."""

    def __init__(self, text: str, path: Path, first_line: int) -> None:
        self._read_event: Any = CParser(text).get_event
        self._path = path
        self._first_line = first_line
        self._source_map: SourceMap = {}
        self._anchors: dict[str, _AnchoredNode] = {}
        self._expanded_bytes = 0
        self._deepest_level = 0

    def parse_stream(self) -> tuple[Any, int, str | None, SourceMap]:
        """Return the value, line, literal and source map of the stream's only non-empty document."""
        self._read_event()  # StreamStartEvent
        root: tuple[Any, int, str | None] = None, self._first_line, None
        while type(self._read_event()) is yaml.DocumentStartEvent:
            event = self._read_event()
            value, literal = self._parse_node(event, 0)
            if value is not None:
                if root[0] is not None:
                    raise self._build_error(
                        event, "a second document starts here; move it to a separate file"
                    )
                root = value, event.start_mark.line + self._first_line, literal
            self._read_event()  # DocumentEndEvent
        return *root, self._source_map

    def _build_error(self, event: Any, message: str) -> TaskFileError:
        return build_file_error(self._path, event.start_mark.line + self._first_line, message)

    def _parse_node(self, event: Any, depth: int) -> _ParsedNode:
        """Parse the node that starts with `event` and is nested in `depth` containers."""
        event_type = type(event)
        if event_type is yaml.AliasEvent:
            return self._resolve_alias(event, depth)
        if event.tag not in _SUPPORTED_TAGS:
            message = f"the tag {event.tag} is not supported; quote a string that starts with '!'"
            raise self._build_error(event, message)
        if event.anchor is not None:
            return self._parse_anchored_node(event, depth)
        if event_type is yaml.ScalarEvent:
            return self._parse_scalar(event)
        self._expanded_bytes += _NODE_OVERHEAD_BYTES
        if depth >= self._deepest_level:
            self._deepest_level = depth + 1
            if depth >= MAX_NESTING_DEPTH:
                raise self._build_error(event, NESTING_DEPTH_MESSAGE)
        if event_type is yaml.MappingStartEvent:
            return self._parse_mapping(depth + 1), None
        return self._parse_sequence(depth + 1), None

    def _parse_anchored_node(self, event: Any, depth: int) -> _ParsedNode:
        """Parse a node that defines an anchor, and record the size and height that each alias will add."""
        anchor = event.anchor
        event.anchor = None
        bytes_before = self._expanded_bytes
        deepest_level_before = self._deepest_level
        self._deepest_level = depth
        value, literal = self._parse_node(event, depth)
        self._anchors[anchor] = _AnchoredNode(
            value, literal, self._expanded_bytes - bytes_before, self._deepest_level - depth
        )
        self._deepest_level = max(deepest_level_before, self._deepest_level)
        return value, literal

    def _resolve_alias(self, event: Any, depth: int) -> _ParsedNode:
        if event.anchor not in self._anchors:
            problem = f"the alias *{event.anchor} refers to an undefined or enclosing anchor"
            remedy = "define the anchor earlier, or quote a string that starts with '*'"
            raise self._build_error(event, f"{problem}; {remedy}")
        node = self._anchors[event.anchor]
        self._expanded_bytes += node.expanded_bytes
        self._deepest_level = max(self._deepest_level, depth + node.height)
        if self._expanded_bytes > MAX_DOCUMENT_BYTES:
            message = f"aliases expand to more than {MAX_DOCUMENT_BYTES >> 20} MiB; use fewer aliases"
            raise self._build_error(event, message)
        if self._deepest_level > MAX_NESTING_DEPTH:
            raise self._build_error(event, NESTING_DEPTH_MESSAGE)
        return node.value, node.literal

    def _parse_scalar(self, event: Any) -> _ParsedNode:
        text = event.value
        self._expanded_bytes += len(text) + _NODE_OVERHEAD_BYTES
        # An explicit tag takes precedence over quoting.
        is_string = event.tag.endswith(("!", ":str")) if event.tag else event.style
        if is_string:
            return text, None
        if text in _KEYWORD_VALUES:
            value = _KEYWORD_VALUES[text]
            return (None, None) if value is None and text else (value, text)
        # No number starts with a character above "9", so most strings skip the regular expression.
        if text[0] > "9" or not (number := _NUMBER_PATTERN.fullmatch(text)):
            return text, None
        if number["int"] and len(text) < _INTEGER_LENGTH_LIMIT:
            return int(text, 0), text
        if number["float"] and math.isfinite(float(text)):
            return float(text), text
        raise self._build_error(event, f"{text:.60} is not a valid JSON number; quote it if it is a string")

    def _parse_sequence(self, depth: int) -> list[Any]:
        items: list[Any] = []
        locations = self._source_map[id(items)] = {}
        while type(event := self._read_event()) is not yaml.SequenceEndEvent:
            value, literal = self._parse_node(event, depth)
            locations[len(items)] = event.start_mark.line + self._first_line, literal
            items.append(value)
        return items

    def _parse_mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        locations = self._source_map[id(mapping)] = {}
        merge_event = None
        while type(event := self._read_event()) is not yaml.MappingEndEvent:
            # Keys are strings, as in JSON: `404:` is the key "404".
            if type(event) is yaml.ScalarEvent and event.anchor is None:
                key = event.value
                self._expanded_bytes += len(key)
            else:
                key = self._parse_complex_key(event, depth)
            if key in mapping:
                raise self._build_error(event, format_duplicate_key(key, locations[key][0]))
            mapping[key], literal = self._parse_node(self._read_event(), depth)
            locations[key] = event.start_mark.line + self._first_line, literal
            if key == "<<" and not getattr(event, "style", True):
                merge_event = event
        if merge_event:
            self._apply_merge_key(mapping, merge_event)
        return mapping

    def _parse_complex_key(self, event: Any, depth: int) -> str:
        """Parse a key that is an alias, has an anchor or is a container. A container is an error."""
        value, literal = self._parse_node(event, depth)
        key = literal or value
        if not isinstance(key, str):
            problem = f"a key must be a string, not {key!r:.80}"
            raise self._build_error(event, problem + "; quote a value that starts with '{{'")
        return key

    def _apply_merge_key(self, mapping: dict[str, Any], merge_event: Any) -> None:
        """Replace the `<<` key of `mapping` with the entries of its value. Existing keys take precedence."""
        locations = self._source_map[id(mapping)]
        sources = mapping.pop("<<")
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, dict):
                message = "'<<' merges mappings only; set it to the alias of a mapping, or a list of them"
                raise self._build_error(merge_event, message)
            for key in source:
                if key not in mapping:
                    mapping[key] = source[key]
                    locations[key] = self._source_map[id(source)][key]


def parse_yaml12(text: str, path: Path, first_line: int) -> tuple[Any, int, str | None, SourceMap]:
    """Parse `text`, which starts at `first_line` of `path`. Return as `parse_stream` does."""
    try:
        return _YamlParser(text, path, first_line).parse_stream()
    except yaml.reader.ReaderError as error:
        line = first_line + text.encode().count(b"\n", 0, error.position)
        message = f"{error.reason}; remove the character, or escape it in double quotes"
        raise build_file_error(path, line, message) from None
    except yaml.MarkedYAMLError as error:
        raise _build_syntax_error(error, text, path, first_line) from None


def _build_syntax_error(error: yaml.MarkedYAMLError, text: str, path: Path, first_line: int) -> TaskFileError:
    """Convert libyaml's `error`, choosing the remedy from the whitespace on and before the failing line."""
    if "nesting depth" in str(error.problem):
        return build_file_error(path, first_line, NESTING_DEPTH_MESSAGE)
    problem = f"not valid YAML: {error.problem}"
    if error.context_mark:
        problem += f" {error.context} from line {error.context_mark.line + first_line}"
    line_offset = error.problem_mark.line if error.problem_mark else 0
    nearby_lines = text.split("\n")[max(line_offset - 1, 0) : line_offset + 1]
    invalid_whitespace = re.search(r"(?m)^ *\t|[\xa0\u3000]", "\n".join(nearby_lines))
    if not invalid_whitespace:
        remedy = (
            "indent consistently with spaces, and quote a string that contains ': ' or starts with a symbol"
        )
    elif "\t" in invalid_whitespace[0]:
        remedy = "indent with spaces, not tabs"
    else:
        remedy = f"replace {invalid_whitespace[0]!a} with a space"
    return build_file_error(path, first_line + line_offset, f"{problem}; {remedy}")
