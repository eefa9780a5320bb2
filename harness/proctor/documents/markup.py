"""Converts a reader's HTML to plain text, and to a tree that has only inert elements and attributes."""

import re
from collections.abc import Iterable
from html.parser import HTMLParser
from itertools import groupby
from typing import Any, NamedTuple

from proctor.documents.extraction import ExtractedDocument, UnreadableDocumentError

MAX_TEXT_CHARS = 16_000_000
MAX_PREVIEW_ELEMENTS = 50_000
MAX_PREVIEW_IMAGE_CHARS = 4_000_000
"""The total length of the images' data URLs. Further images are replaced by their descriptions."""
MAX_NESTING_DEPTH = 100

_HEADING_PREFIXES = {f"h{level}": "#" * level + " " for level in range(1, 7)}
_LINE_PREFIXES = _HEADING_PREFIXES | {"li": "• ", "section": "---"}
"""They have no numbers, which a check could mistake for the document's own."""
_BLOCK_TAGS = {*_LINE_PREFIXES, "p", "pre", "blockquote", "aside", "ul", "ol", "table", "tr", "hr"}
_ALLOWED_TAGS = _BLOCK_TAGS | {"td", "th", "br", "strong", "em", "s", "sub", "sup", "code", "samp"}
_VOID_TAGS = {"br", "hr", "img", "input"}
_INTEGER_ATTRIBUTES = ("colspan", "rowspan", "start")
_IMAGE_URL = re.compile(r"data:image/(png|jpeg|gif|webp|bmp|svg\+xml);base64,")
_NOTE_LINK = re.compile(r"#(foot|end)note-")
"""Matches the links that mammoth adds between a note and its mark, which would interrupt a sentence."""

_Element = tuple[str, dict[str, str], list[Any]]
"""A tag, its attributes and its children, each of which is a string or an element."""


class _Line(NamedTuple):
    text: str
    tag: str = ""
    """The tag of the element whose prefix starts `text`, if any."""


def parse_html(html: str, with_preview: bool) -> ExtractedDocument:
    """Return the text of `html` and, if `with_preview` is set and the tree is small enough, its nodes."""
    builder = _TreeBuilder()
    builder.feed(html.encode(errors="replace").decode())
    builder.close()
    lines = _format_lines(builder.root_nodes)
    if lines and lines[0].tag == "section":
        del lines[0]
    text = "\n".join(line.text for line in lines)
    if len(text) > MAX_TEXT_CHARS:
        raise UnreadableDocumentError(f"its text is longer than {MAX_TEXT_CHARS:,} characters")
    has_preview = with_preview and builder.element_count <= MAX_PREVIEW_ELEMENTS
    headings = [
        [line_number, int(line.tag[1]), line.text.partition(" ")[2]]
        for line_number, line in enumerate(lines, 1)
        if line.tag in _HEADING_PREFIXES
    ]
    return ExtractedDocument(text, builder.root_nodes if has_preview else None, headings)


class _TreeBuilder(HTMLParser):
    """Builds the tree of well-formed HTML. An element that is not allowed is replaced by its children."""

    def __init__(self) -> None:
        super().__init__()
        self.root_nodes: list[Any] = []
        self.element_count = 0
        self._open_children = [self.root_nodes]
        self._remaining_image_chars = MAX_PREVIEW_IMAGE_CHARS

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        children = self._open_children[-1]
        if element := self._build_element(tag, {name: value or "" for name, value in attrs}):
            self.element_count += 1
            children.append(element)
            children = element[2]
        if tag not in _VOID_TAGS:
            self._open_children.append(children)
        if len(self._open_children) > MAX_NESTING_DEPTH:
            raise UnreadableDocumentError(f"its content is nested more than {MAX_NESTING_DEPTH} levels deep")

    def handle_endtag(self, tag: str) -> None:
        if tag not in _VOID_TAGS:
            self._open_children.pop()

    def handle_data(self, data: str) -> None:
        self._open_children[-1].append(data)

    def _build_element(self, tag: str, attributes: dict[str, str]) -> _Element | None:
        if tag == "img":
            url = attributes.get("src", "")
            image = {"alt": attributes.get("alt", "")}
            if _IMAGE_URL.match(url) and len(url) <= self._remaining_image_chars:
                self._remaining_image_chars -= len(url)
                image["src"] = url
            return "img", image, []
        if tag == "a" and "href" in attributes:  # Without `href`, a link cannot be followed.
            return "a", {"title": attributes["href"]}, []
        if tag not in _ALLOWED_TAGS:
            return None
        integers = {
            name: value
            for name, value in attributes.items()
            if name in _INTEGER_ATTRIBUTES and value.isdecimal()
        }
        return tag, integers, []


def _format_lines(nodes: list[Any]) -> list[_Line]:
    """Return the lines of `nodes` that are not blank. Each block starts a line."""
    lines: list[_Line] = []
    for is_block, siblings in groupby(nodes, lambda node: type(node) is tuple and node[0] in _BLOCK_TAGS):
        if is_block:
            lines += (line for tag, _, children in siblings for line in _format_block(tag, children))
        else:
            lines += (_Line(line) for line in _format_inline(siblings).splitlines() if line.strip())
    return lines


def _format_block(tag: str, children: list[Any]) -> list[_Line]:
    if tag == "tr":
        cells = [_format_lines(cell[2]) for cell in children if type(cell) is tuple]
        row = "\t".join(" ".join(line.text for line in cell) for cell in cells).rstrip("\t")
        return [_Line(row)] if row else []
    lines = _format_lines(children)
    if lines and tag == "section":
        lines.insert(0, _Line(_LINE_PREFIXES[tag], tag))
    elif lines and tag in _LINE_PREFIXES:
        lines[0] = _Line(_LINE_PREFIXES[tag] + lines[0].text, tag)
    return lines


def _format_inline(nodes: Iterable[Any]) -> str:
    text = ""
    for node in nodes:
        if isinstance(node, str):
            text += node
            continue
        tag, attributes, children = node
        if tag == "br":
            text += "\n"
        elif not _NOTE_LINK.match(attributes.get("title", "")):
            inner_text = _format_inline(children)
            # Without the caret, 10 to the power of 2 would read as 102.
            text += "^" + inner_text if tag == "sup" and inner_text[:1].isdigit() else inner_text
    return text
