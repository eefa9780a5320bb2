"""Parses YAML, JSON and JSON Lines into JSON values that carry their line numbers.

    agent = read_document(path).validate(AgentFile)

Invalid input raises `TaskFileError`, whose message has one `file:line: problem; remedy` per line.
"""

import copy
import json
import re
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from proctor.errors import TaskFileError
from proctor.tasks.parsing.diagnostics import (
    MAX_DOCUMENT_BYTES,
    MAX_NESTING_DEPTH,
    NESTING_DEPTH_MESSAGE,
    KeyPath,
    PathKey,
    build_file_error,
    describe_validation_errors,
    filter_existing_keys,
    format_duplicate_key,
)
from proctor_verifier.text import NumericString

if TYPE_CHECKING:
    from proctor.tasks.parsing.yaml12 import SourceMap

MAX_REPORTED_ERRORS = 25

ModelT = TypeVar("ModelT", bound=BaseModel)


class ErrorCollector:
    """A reusable context manager that collects `TaskFileError` and `OSError`, to report them together.

    It raises as soon as it holds more than `MAX_REPORTED_ERRORS` distinct messages.
    """

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}  # An ordered set.

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, OSError):
            error = TaskFileError(f"{error.filename}: {error.strerror}; check the path and its permissions")
        if not isinstance(error, TaskFileError):
            return False
        self._messages.update(dict.fromkeys(str(error).split("\n")))
        if len(self._messages) > MAX_REPORTED_ERRORS:
            self.raise_if_any()
        return True

    def raise_if_any(self) -> None:
        """Raise one `TaskFileError` with the collected messages, if there are any."""
        messages = list(self._messages)
        if len(messages) > MAX_REPORTED_ERRORS:
            messages[MAX_REPORTED_ERRORS:] = [
                f"... and more: these are the first {MAX_REPORTED_ERRORS} errors"
            ]
        if messages:
            raise TaskFileError("\n".join(messages)) from None


class Document:
    """A JSON value with its file and line. Indexing and iteration return its children as `Document`s."""

    def __init__(self, path: Path, value: Any, line: int = 1, literal: str | None = None) -> None:
        self.path = path
        self.value = value
        self.line = line
        self.literal = literal
        """The source text of a number, a boolean or an omitted YAML value. None for any other value."""

    def __getitem__(self, key: PathKey) -> "Document":
        return Document(self.path, self.value[key], self.line)

    def __iter__(self) -> Iterator["Document"]:
        return (self[index] for index in range(len(self.value)))

    def find_nearest(self, *keys: PathKey) -> "Document":
        """Return the descendant at `keys`, skipping each key that does not exist."""
        node = self
        for key in filter_existing_keys(self.value, keys):
            node = node[key]
        return node

    def get_literal_value(self) -> Any:
        """Return the value, with a number or a boolean replaced by its source text, also inside lists."""
        if isinstance(self.value, list):
            return [item.get_literal_value() for item in self]
        if not self.literal:
            return self.value
        return NumericString(self.literal) if type(self.value) is float else self.literal

    def raise_if_value_omitted(self) -> None:
        """Raise at a key that has nothing after its colon. Only YAML has that, and reads it as null."""

    def build_error(self, message: str) -> TaskFileError:
        """Return an error that prefixes `message` with this value's file and line."""
        return build_file_error(self.path, self.line, message)

    def validate(self, model: type[ModelT], value: Any = None) -> ModelT:
        """Validate this document's value against `model`, and report each error at its line.

        `value`, if given, is validated instead. It must be a modified copy with the same structure.
        """
        if value is None:
            value = self.value
        try:
            return model.model_validate(value)
        except ValidationError as validation_error:
            errors = validation_error.errors(include_url=False)
        # Where the model requires a string, an unquoted `1.10` or `true` means its source text.
        string_paths = {
            filter_existing_keys(value, error["loc"]) for error in errors if error["type"] == "string_type"
        }
        if value_with_literals := self._substitute_literals(value, string_paths):
            return self.validate(model, value_with_literals)
        located_messages = [
            (self.find_nearest(*key_path), message)
            for key_path, message in describe_validation_errors(model, value, errors)
        ]
        located_messages.sort(key=lambda pair: pair[0].line)
        raise TaskFileError("\n".join(str(node.build_error(message)) for node, message in located_messages))

    def _substitute_literals(self, value: Any, key_paths: set[KeyPath]) -> Any:
        """Return a copy of `value` with the source text at each of `key_paths`, or None if none differs."""
        result = None
        for *parent_keys, last_key in filter(None, key_paths):
            literal = self.find_nearest(*parent_keys, last_key).literal
            if not literal:
                continue
            if result is None:
                result = _copy_without_aliases(value)
            container = result
            for key in parent_keys:
                container = container[key]
            container[last_key] = literal
        return result if result != value else None


def _copy_without_aliases(value: Any) -> Any:
    """Deep-copy `value`. Unlike `copy.deepcopy`, give each YAML alias of a value its own copy."""
    if isinstance(value, dict):
        return {key: _copy_without_aliases(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy_without_aliases(item) for item in value]
    return value


def read_document(path: Path) -> Document:
    """Parse the file at `path` as JSON, JSON Lines (a list) or, for any other extension, YAML."""
    text = read_text(path)
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return _JsonLinesDocument(path, text)
    return parse_json(text, path) if suffix == ".json" else parse_yaml(text, path)


def read_text(path: Path) -> str:
    """Read `path` as UTF-8. Raise `TaskFileError` if it is unreadable, too large or in another encoding."""
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            message = f"the file exceeds the size limit of {MAX_DOCUMENT_BYTES >> 20} MiB; split it"
            raise build_file_error(path, 1, message)
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TaskFileError(f"{path}: {error.strerror}; check the path and its permissions") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"not valid UTF-8 (byte {error.object[error.start]:#04x}); save the file as UTF-8"
        raise build_file_error(path, line, message) from None


_JSON_SEPARATOR_PATTERN = re.compile(r"[\s,:]*")
_JSON_LITERAL_PATTERN = re.compile(r"[\w.+-]+")
_decode_json_at_offset = json.JSONDecoder().raw_decode


class _JsonDocument(Document):
    """A JSON value. The standard library decodes it, and the lines of its children are computed lazily."""

    def __init__(self, path: Path, value: Any, line: int, text: str, start_offset: int) -> None:
        match = _JSON_LITERAL_PATTERN.match(text, start_offset) if isinstance(value, int | float) else None
        super().__init__(path, value, line, match[0] if match else None)
        self._text = text
        self._start_offset = start_offset

    def __getitem__(self, key: PathKey) -> "_JsonDocument":
        return self._children[key]

    def __iter__(self) -> Iterator[Document]:
        # Yield copies, so that the cached children of each of thousands of cases can be freed.
        return map(copy.copy, super().__iter__())

    @cached_property
    def _children(self) -> dict[PathKey, "_JsonDocument"]:
        """The child at each key or index. Raises `TaskFileError` for a duplicate key."""
        children: dict[PathKey, _JsonDocument] = {}
        text = self._text
        line = self.line
        previous_offset = self._start_offset
        offset = _skip_separators(text, previous_offset + 1)
        while text[offset] not in "]}":
            key: PathKey = len(children)
            if isinstance(self.value, dict):
                key, offset = _decode_json_at_offset(text, offset)
                offset = _skip_separators(text, offset)
            line += text.count("\n", previous_offset, offset)
            previous_offset = offset
            if key in children:
                raise build_file_error(self.path, line, format_duplicate_key(key, children[key].line))
            children[key] = _JsonDocument(self.path, self.value[key], line, text, offset)
            offset = _skip_separators(text, _decode_json_at_offset(text, offset)[1])
        return children

    def raise_if_invalid(self) -> None:
        """Raise `TaskFileError` at the first duplicate key, non-finite number or invalid Unicode value."""
        if isinstance(self.value, dict | list):
            for child in self._children.values():
                child.raise_if_invalid()
        elif not _is_strict_json(self.value):
            raise self.build_error(
                f"{self.value!r:.60} is not a finite number or a valid Unicode string; fix or quote it"
            )


def _skip_separators(text: str, offset: int) -> int:
    """Return the offset of the next JSON token in `text` at or after `offset`."""
    return _JSON_SEPARATOR_PATTERN.match(text, offset).end()  # type: ignore[union-attr]


def _is_strict_json(value: Any) -> bool:
    """Return True if `value` contains no NaN, infinity or unpaired surrogate."""
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        return False
    return True


def _exceeds_max_depth(value: Any) -> bool:
    containers = [[value]]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
            if type(child) in (dict, list)
        ]
        if not containers:
            return False
    return True


def parse_json(text: str, path: Path, line: int = 1) -> Document:
    """Parse `text` as strict JSON. It starts at `line` of the file `path`."""
    has_duplicate_keys = False

    def build_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal has_duplicate_keys
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            has_duplicate_keys = True
        return mapping

    try:
        value = json.loads(text, object_pairs_hook=build_mapping)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
        remedy = "check for a missing or extra comma, quote or bracket, or a comment"
        raise build_file_error(path, line + error.lineno - 1, f"{problem}; {remedy}") from None
    except RecursionError:
        raise build_file_error(path, line, NESTING_DEPTH_MESSAGE) from None
    except ValueError:
        message = f"an integer has more than {sys.get_int_max_str_digits():,} digits; quote it"
        raise build_file_error(path, line, message) from None
    if _exceeds_max_depth(value):
        raise build_file_error(path, line, NESTING_DEPTH_MESSAGE)
    start_offset = _skip_separators(text, 0)
    document = _JsonDocument(path, value, line + text.count("\n", 0, start_offset), text, start_offset)
    if has_duplicate_keys or not _is_strict_json(value):
        document.raise_if_invalid()
        surrogate_match = re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False))
        surrogate = surrogate_match and surrogate_match.group()
        raise document.build_error(f"a key contains an unpaired surrogate, {surrogate!a}; fix that escape")
    return document


class _JsonLinesDocument(Document):
    """A JSON Lines file, as a list with one item per non-blank line."""

    def __init__(self, path: Path, text: str) -> None:
        if text.startswith(("[\n", "{\n")):
            raise build_file_error(path, 1, "a JSON value spans multiple lines; write one value per line")
        self._children = []
        errors = ErrorCollector()
        for line_number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                with errors:
                    self._children.append(parse_json(line, path, line_number))
        errors.raise_if_any()
        super().__init__(path, [child.value for child in self._children])

    def __getitem__(self, key: PathKey) -> Document:
        return self._children[int(key)]


class _YamlDocument(Document):
    def __init__(
        self, path: Path, value: Any, line: int, literal: str | None, source_map: "SourceMap"
    ) -> None:
        super().__init__(path, value, line, literal)
        self._source_map = source_map

    def __getitem__(self, key: PathKey) -> Document:
        value = self.value[key]
        line, literal = self._source_map[id(self.value)][key]
        return _YamlDocument(self.path, value, line, literal, self._source_map)

    def raise_if_value_omitted(self) -> None:
        if self.literal == "":
            raise self.build_error(
                "the key has no value; add one, and quote it if it starts with '#', or else remove the key"
            )
        if type(self.value) in (dict, list):
            for key, (_, literal) in self._source_map[id(self.value)].items():
                if literal == "" or type(self.value[key]) in (dict, list):
                    self[key].raise_if_value_omitted()


def parse_yaml(text: str, path: Path, line: int = 1) -> Document:
    """Parse `text` with the YAML 1.2 core schema. It starts at `line` of the file `path`."""
    from proctor.tasks.parsing.yaml12 import parse_yaml12  # PyYAML is slow to import.

    return _YamlDocument(path, *parse_yaml12(text, path, line))
