"""Parsing YAML, JSON and JSON Lines, and the line numbers in their errors."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict

from proctor.errors import TaskFileError
from proctor.tasks.parsing.document import parse_json, parse_yaml, read_document

PATH = Path("f")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(
            (text, text)
            for text in ["2026-10-12", "14:00", "no", "NO", "on", "y", "007", "02134", "1_000", "="]
        ),
        ("1.10", 1.1),
        ("1e3", 1000.0),
        ("-0", 0),
        ("0x1F", 31),
        ("0o17", 15),
        ("0.5", 0.5),
        ("True", True),
        ("~", None),
        ("", None),
        ("'1'", "1"),
        ("!!str 1", "1"),
        ("! 1", "1"),
        ("!!int '1'", 1),
        ("{404: a, true: b, 1.10: c, null: d}", {"404": "a", "true": "b", "1.10": "c", "null": "d"}),
        (
            "[&a {x: 1, y: 1}, &b {x: 2, z: 2}, {y: 3, <<: [*a, *b]}]",
            [{"x": 1, "y": 1}, {"x": 2, "z": 2}, {"y": 3, "x": 1, "z": 2}],
        ),
        ("{'<<': 1}", {"<<": 1}),
    ],
)
def test_yaml_scalars_keys_and_merge_keys_follow_core_schema(text, value):
    assert json.dumps(parse_yaml(f"key: {text}", PATH).value["key"]) == json.dumps(value)


EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]\n" for level in range(30)
)
DEEPLY_NESTED_ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [*a{level}]\n" for level in range(200)
)


@pytest.mark.parametrize(
    ("name", "text", "line", "expected_message"),
    [
        ("a.yaml", "a: 1\nb: 2\na: 3", 3, "first defined on line 1"),
        ("a.yaml", "1: a\n'1': b", 2, "duplicate key"),
        ("a.yaml", "a:\n  b: .nan", 2, "quote it"),
        ("a.yaml", "a: 12e4567", 1, "quote it"),
        ("a.yaml", "a: " + "9" * 5000, 1, "quote it"),
        ("a.yaml", "a: 1\nb: {{ args.id }}", 2, "quote a value that starts with '{{'"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", 1, "not supported"),
        ("a.yaml", "a: &a [*a]", 1, "undefined or enclosing anchor"),
        ("a.yaml", "a: 1\n---\nb: 2", 3, "second document"),
        ("a.yaml", "a: 1\nb: c: d", 2, "quote a string"),
        ("a.yaml", "a:\n\tb: 1", 2, "not tabs"),
        ("a.yaml", "a:\xa0b\nc: d", 2, "replace '\\xa0'"),
        ("a.jsonl", "[\n{}\n]", 1, "one value per line"),
        ("a.yaml", "é: é\nb: \x1b", 2, "control characters"),
        ("a.yaml", "a: {<<: 1}", 1, "merges mappings"),
        ("a.yaml", "[" * 100_000, 1, "nested more than"),
        ("a.yaml", EXPONENTIAL_ALIASES, 8, "aliases expand"),
        ("a.yaml", DEEPLY_NESTED_ALIASES, 100, "nested more than"),
        ("a.yaml", b"a: 1\nb: caf\xe9", 2, "save the file as UTF-8"),
        ("a.json", '{"a": [{"b": 1,\n"b": 2}]}', 2, "first defined on line 1"),
        ("a.json", '{"a":\n[1,\nNaN]}', 3, "finite"),
        ("a.json", '["",\n"\\ud800"]', 2, "valid Unicode string"),
        ("a.json", '{"a": 1,\n}', 2, "extra comma"),
        ("a.json", "[" * 101 + "]" * 101, 1, "nested more than"),
        ("a.json", "[" * 100_000, 1, "nested more than"),
        ("a.jsonl", '{}\n\n{"a": }\n{}', 3, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_parse_error_reports_line_and_remedy(write_file, name, text, line, expected_message):
    with pytest.raises(TaskFileError) as error_info:
        read_document(write_file(name, text))
    assert f"{name}:{line}: " in str(error_info.value)
    assert expected_message in str(error_info.value)


def test_file_over_size_limit_is_rejected(write_file):
    with (path := write_file("a.yaml", "")).open("r+") as file:
        file.truncate(129 << 20)
    with pytest.raises(TaskFileError, match="128 MiB"):
        read_document(path)


def test_json_lines_are_split_only_at_line_feeds(write_file):
    lines = read_document(write_file("a.jsonl", '\ufeff"a\u2028b"\r\n \r\n2'))
    assert [(line.value, line.line) for line in lines] == [("a\u2028b", 1), (2, 3)]


class VersionedPart(BaseModel):
    model_config = ConfigDict(extra="forbid")
    version: str
    size: float = 0


class PartCatalog(BaseModel):
    parts: dict[str, list[int | VersionedPart]]


@pytest.mark.parametrize("parse", [parse_json, parse_yaml])
def test_string_field_receives_literal_of_number_or_boolean(parse):
    text = '{"parts": {"a": [{"version": 1.10, "size": 1.10}, {"version": true}]}}'
    assert parse(text, PATH).validate(PartCatalog).parts["a"] == [
        VersionedPart(version="1.10", size=1.1),
        VersionedPart(version="true"),
    ]


@pytest.mark.parametrize("parse", [parse_json, parse_yaml])
def test_validation_reports_one_message_per_error(parse):
    text = '{"parts": {"a\\u001b": [\n{"verison": "1"},\n{},\n[]\n]}}'
    with pytest.raises(TaskFileError) as error_info:
        parse(text, PATH).validate(PartCatalog)
    assert str(error_info.value).split("\n") == [
        "f:2: parts.a\\x1b[0]: unknown key 'verison'; did you mean 'version'?",
        "f:3: parts.a\\x1b[1]: the key 'version' is missing; add it",
        "f:4: parts.a\\x1b[2]: found []; write an integer or a mapping here",
    ]


STRINGS = st.text(st.characters(max_codepoint=0xD7FF), max_size=8)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS,
    lambda children: st.lists(children, max_size=4) | st.dictionaries(STRINGS, children, max_size=4),
    max_leaves=12,
)


def describe_tree(document):
    """Return the value, line and literal of `document` and, recursively, of its children."""
    value = document.value
    keys = ()
    if isinstance(value, dict):
        keys = value.keys()
    elif isinstance(value, list):
        keys = range(len(value))
    return json.dumps(value), document.line, document.literal, [describe_tree(document[key]) for key in keys]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(JSON_VALUES)
def test_yaml_and_json_parsers_agree_on_json_input(value):
    text = json.dumps([value], indent=1)
    assert describe_tree(parse_yaml(text, PATH)) == describe_tree(parse_json(text, PATH))
