"""Writes human-editable YAML files that load back to the same values."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from proctor.errors import UsageError
from proctor.utils.escaping import escape_control_characters, escape_for_terminal
from proctor_mocks.arguments import UntypedString

YAML_SUFFIXES = (".yaml", ".yml")
MAX_FLOW_STYLE_CHARS = 72
"""A list or mapping up to this length is written on one line."""
MAX_SLUG_WORDS = 8
MAX_SLUG_CHARS = 48


class NumberLiteral(str):
    """A number with its original spelling: `answer: 1.10` does not expect `1.1`."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def _represent_string(dumper: _Dumper, string: str) -> yaml.Node:
    # A block scalar that keeps its trailing blank lines would absorb the blank lines after it.
    ends_with_blank_line = string.endswith("\n\n") or string == "\n"
    needs_escapes = not string.replace("\n", "").isprintable() or escape_for_terminal(string) != string
    style = None
    if ends_with_blank_line or needs_escapes:
        style = '"'
    elif "\n" in string:
        style = "|"
    return dumper.represent_scalar("tag:yaml.org,2002:str", string, style)


def _represent_number(dumper: _Dumper, number: NumberLiteral) -> yaml.Node:
    tag = dumper.resolve(yaml.ScalarNode, number, (True, False))
    return dumper.represent_scalar(tag, str(number))


def _represent_dict(dumper: _Dumper, value: dict[Any, Any]) -> yaml.Node:
    return dumper.represent_mapping("tag:yaml.org,2002:map", value, flow_style=_is_short(value))


def _represent_list(dumper: _Dumper, value: list[Any]) -> yaml.Node:
    return dumper.represent_sequence("tag:yaml.org,2002:seq", value, flow_style=_is_short(value))


def _is_short(value: Any) -> bool:
    return _compute_remaining_chars(value, MAX_FLOW_STYLE_CHARS) >= 0


def _compute_remaining_chars(value: Any, available_chars: int) -> int:
    """Subtract the flow-style length of `value` from `available_chars`. Negative means it does not fit."""
    if not isinstance(value, dict | list):
        string = str(value)
        return -1 if "\n" in string else available_chars - len(string) - 2
    for item in value.items() if isinstance(value, dict) else value:
        available_chars = _compute_remaining_chars(
            list(item) if isinstance(item, tuple) else item, available_chars - 1
        )
        if available_chars < 0:
            break
    return available_chars


_Dumper.add_representer(str, _represent_string)
_Dumper.add_representer(UntypedString, _represent_string)
_Dumper.add_representer(NumberLiteral, _represent_number)
_Dumper.add_representer(dict, _represent_dict)
_Dumper.add_representer(list, _represent_list)
# PyYAML quotes the strings that YAML 1.1 would parse as another type. These are numbers only in YAML 1.2.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"(0o[0-7]+|[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?)$"),
    list("-+.0123456789"),
)


def to_yaml(value: Mapping[str, Any]) -> str:
    """Serialize `value` as a block mapping, with short values in flow style."""
    output = io.StringIO()
    dumper = _Dumper(output, allow_unicode=True, sort_keys=False, width=2**30)
    node = dumper.represent_data(value)
    if isinstance(node, yaml.MappingNode):
        node.flow_style = False
    dumper.open()
    dumper.serialize(node)
    # Control characters occur only inside double quotes, where YAML parses the same escape sequences.
    return escape_control_characters(output.getvalue())


def render_list_item(value: Mapping[str, Any], indent: int) -> str:
    """Serialize `value` as an item of a block sequence, with `indent` spaces before the dash."""
    first_line, *other_lines = to_yaml(value).split("\n")
    margin = " " * indent
    return "\n".join(
        [f"{margin}- {first_line}", *(f"{margin}  {line}" if line else "" for line in other_lines)]
    )


def render_suite(comments: Sequence[str], cases: Sequence[Mapping[str, Any]]) -> str:
    """Return a suite file that has `comments` at the top, followed by `cases`."""
    comment_lines = (line for comment in comments for line in escape_control_characters(comment).split("\n"))
    header = "".join(f"# {line}\n" for line in comment_lines)
    return header + "cases:\n" + "\n".join(render_list_item(case, 2) for case in cases)


def make_slug(text: str) -> str:
    """Return a case id made from the first words of `text`."""
    words = re.findall(r"[^\W_]+", text.lower())[:MAX_SLUG_WORDS]
    return "-".join(words)[:MAX_SLUG_CHARS].strip("-") or "case"


def require_yaml_suffix(path: Path) -> None:
    if path.suffix.lower() not in YAML_SUFFIXES:
        raise UsageError(f"{path}: a suite is written as YAML; end its name with .yaml")


def require_new_yaml_path(path: Path) -> None:
    """Raise UsageError unless `path` has a YAML suffix and does not exist."""
    require_yaml_suffix(path)
    if path.exists():
        raise UsageError(f"{path} already exists, and is never overwritten; choose another name")


def create_file(path: Path, content: str) -> None:
    """Create `path` and its parent directories. Raise UsageError if it exists or cannot be created."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        raise UsageError(f"cannot create {path} ({error.strerror}); choose another path") from None
