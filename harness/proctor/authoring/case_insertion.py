"""Appends cases to the source of a YAML or JSON suite, and preserves its comments and formatting."""

import json
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from proctor.authoring.yaml_writer import NumberLiteral, render_list_item
from proctor.tasks.parsing.document import Document

_JSON_TOKEN_START = re.compile(r"[^\s,:]")


class _ListSpan(NamedTuple):
    """The character offsets of the `cases` list."""

    start: int
    last_item_end: int | None
    """None if the list is empty or null."""
    end: int


def append_cases(source: str, cases: list[Document], *, is_json: bool) -> str:
    """Return `source` with `cases` at the end of its `cases` list, using its line endings."""
    values = [_preserve_number_literals(case) for case in cases]
    normalized = re.sub(r"\r(?!\n)", "\n", source)  # The length is unchanged, so offsets apply to `source`.
    span = _find_json_cases(normalized) if is_json else _find_yaml_cases(normalized)
    last_item_end = span.last_item_end
    is_flow_style = last_item_end is not None and normalized[span.end - 1] == "]" and span.end > last_item_end
    if is_json or is_flow_style:
        items = ",\n".join(_render_json(value, "") for value in values)
        insertion = "\n" + textwrap.indent(items, "    ")
        if last_item_end is None:
            offset = span.end - 1
        else:
            offset = last_item_end
            insertion = "," + insertion
    else:
        if last_item_end is None:  # Reduce `cases: []` to `cases:`, and start a block sequence.
            last_item_end = len(normalized[: span.start].rstrip(" "))
            indent = 2
            source = source[:last_item_end] + source[span.end :]
            normalized = normalized[:last_item_end] + normalized[span.end :]
        else:
            first_line_start = normalized.rfind("\n", 0, span.start) + 1
            indent = len(re.findall(r"(?m)^( *)-(?:\s|$)", normalized[first_line_start:last_item_end])[0])
        offset = _skip_trailing_comments(normalized, last_item_end, indent)
        insertion = _render_block_items(values, indent, preceding_source=normalized[:offset])
    line_ending = re.search(r"\r\n?|\n", source)
    return (
        source[:offset] + insertion.replace("\n", line_ending[0] if line_ending else "\n") + source[offset:]
    )


def _skip_trailing_comments(source: str, offset: int, indent: int) -> int:
    """Return the offset after the line at `offset`, and after any comments indented by more than `indent`."""
    match = re.compile(rf"((?<=\n)|[^\n]*\n?)((\s*\n)? {{{indent + 1},}}#[^\n]*\n?)*").match(source, offset)
    assert match
    return match.end()


def _render_block_items(values: list[Any], indent: int, preceding_source: str) -> str:
    """Render `values` as block sequence items, separated by blank lines if `preceding_source` uses them."""
    uses_blank_lines = re.search(rf"\n\r?\n {{{indent}}}[-#]", preceding_source)
    # A block scalar with the `+` chomping indicator would absorb a blank line.
    has_keep_scalar = re.search(r"[|>]\d?\+", preceding_source)
    separator = "\n" if uses_blank_lines and not has_keep_scalar else ""
    items = "".join(separator + render_list_item(value, indent) for value in values)
    return items if preceding_source.endswith("\n") else "\n" + items


def _preserve_number_literals(node: Document) -> Any:
    """Return the value of `node`, with a NumberLiteral for each number that has a recorded spelling."""
    if isinstance(node.value, dict):
        return {key: _preserve_number_literals(node[key]) for key in node.value}
    if isinstance(node.value, list):
        return [_preserve_number_literals(item) for item in node]
    return NumberLiteral(node.literal) if node.literal else node.value


def _render_json(value: Any, margin: str) -> str:
    """Serialize `value` as JSON. Unlike `json.dumps`, this writes a NumberLiteral verbatim."""
    if isinstance(value, NumberLiteral):
        return value
    if isinstance(value, list):
        return "[" + ", ".join(_render_json(item, margin) for item in value) + "]"
    if not isinstance(value, dict) or not value:
        return json.dumps(value, ensure_ascii=False)
    inner_margin = margin + "  "
    members = (
        f"{inner_margin}{_render_json(key, '')}: {_render_json(item, inner_margin)}"
        for key, item in value.items()
    )
    return "{\n" + ",\n".join(members) + f"\n{margin}}}"


def _find_json_cases(source: str) -> _ListSpan:
    decoder = json.JSONDecoder()
    offset = source.index("{") + 1
    while True:
        key, offset = decoder.raw_decode(source, _find_next_json_token(source, offset))
        value_start = _find_next_json_token(source, offset)
        value, offset = decoder.raw_decode(source, value_start)
        if key == "cases":
            last_item_end = len(source[: offset - 1].rstrip()) if value else None
            return _ListSpan(value_start, last_item_end, offset)


def _find_next_json_token(source: str, offset: int) -> int:
    return next(_JSON_TOKEN_START.finditer(source, offset)).start()


def _find_yaml_cases(source: str) -> _ListSpan:
    """Locate the value of the top-level key `cases`, from the parser's events."""
    open_flow_styles: list[bool] = []  # For each enclosing collection, whether it is in flow style.
    key = None
    is_in_value = True  # The nodes of the top-level mapping alternate between key and value.
    start = 0
    last_item_end = None
    events: Iterator[Any] = yaml.parse(source, yaml.CSafeLoader)
    for event in events:
        event_start = event.start_mark.index
        event_end = event.end_mark.index
        if len(open_flow_styles) == 1 and isinstance(event, yaml.NodeEvent):
            is_in_value = not is_in_value
            start = event_start
            if not is_in_value:
                key = getattr(event, "value", None)
        if isinstance(event, yaml.CollectionStartEvent):
            open_flow_styles.append(bool(event.flow_style))
            ends_content = False
        elif isinstance(event, yaml.CollectionEndEvent):
            # The end mark of a block collection is at the next token, after any comments.
            ends_content = open_flow_styles.pop()
        else:
            ends_content = True
        if key != "cases" or not is_in_value:
            continue
        if len(open_flow_styles) == 1:
            end = event_end if ends_content else last_item_end or 0
            return _ListSpan(start, last_item_end, end)
        if ends_content:
            last_item_end = event_end
    return _ListSpan(0, None, 0)
