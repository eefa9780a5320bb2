"""Converts each document format to well-formed HTML, in which all of the document's own text is escaped.

Each reader imports its library, so that a worker loads only what it uses.
"""

import io
import json
import re
import zipfile
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from html import escape
from typing import Any
from xml.etree import ElementTree

from proctor.documents.archives import open_archive
from proctor.documents.extraction import ExtractedDocument
from proctor.documents.markup import parse_html
from proctor.documents.workbooks import SheetCell, WorkbookReader, format_cell_value

MAX_PREVIEW_CELLS = 100_000

_WORD_NAMESPACE = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_WORD_STYLE_MAP = "p[style-name='Title'] => h1:fresh"
_NOTEBOOK_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif")
_ANSI_SEQUENCE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_FRONT_MATTER = re.compile(r"--- *\n(\w[\w-]*:.*?\n)--- *(\n|\Z)", re.DOTALL)


def read_document(content: bytes, document_format: str, *, with_preview: bool) -> ExtractedDocument:
    """Return the text of `content`, and its preview if `with_preview` is set and it is small enough."""
    if document_format == "xlsx":
        return _read_workbook(content, with_preview)
    return parse_html(_READER_BY_FORMAT[document_format](content), with_preview)


def read_docx(content: bytes) -> str:
    import mammoth

    with open_archive(content) as archive:
        headers, footers = (_read_page_margins(archive, kind) for kind in ("header", "footer"))
    # A style map inside the file could hide text from the checks.
    result = mammoth.convert_to_html(
        io.BytesIO(content),
        style_map=_WORD_STYLE_MAP,
        include_embedded_style_map=False,
        external_file_access=False,
    )
    return f"{headers}{result.value}{footers}"


def _read_page_margins(archive: zipfile.ZipFile, kind: str) -> str:
    """Return the distinct paragraphs of the headers or footers, as `kind` says. mammoth omits them."""
    paragraphs = dict.fromkeys(
        "".join(
            "\t" if node.tag == f"{_WORD_NAMESPACE}tab" else node.text or ""
            for run in paragraph.iter(f"{_WORD_NAMESPACE}r")
            for node in run
            if node.tag in (f"{_WORD_NAMESPACE}t", f"{_WORD_NAMESPACE}tab")
        )
        for name in archive.namelist()
        if re.fullmatch(rf"word/{kind}\d*\.xml", name)
        for paragraph in ElementTree.fromstring(archive.read(name)).iter(f"{_WORD_NAMESPACE}p")
    )
    return "".join(_render_element("aside", paragraph) for paragraph in paragraphs)


def read_pptx(content: bytes) -> str:
    from pptx import Presentation

    open_archive(content).close()
    sections = []
    for slide in Presentation(io.BytesIO(content)).slides:
        body = "".join(_render_shapes(slide.shapes, slide.shapes.title))
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame):
            body += _render_text_frame(notes, "aside")
        sections.append(f"<section>{body}</section>")
    return "".join(sections)


def _render_shapes(shapes: Iterable[Any], title_shape: Any) -> Iterator[str]:
    for shape in shapes:
        if hasattr(shape, "shapes"):
            yield from _render_shapes(shape.shapes, title_shape)
        elif shape.has_text_frame:
            yield _render_text_frame(shape.text_frame, "h2" if shape == title_shape else "p")
        elif getattr(shape, "has_table", False):
            yield _render_table((row.cells for row in shape.table.rows), _render_slide_cell)
        elif getattr(shape, "has_chart", False):
            yield from _render_chart(shape.chart)
        elif relationship_id := getattr(shape.element, "blip_rId", None):
            relationship = shape.part.rels[relationship_id]
            if not relationship.is_external:
                image = relationship.target_part
                yield _render_image(image.content_type, b64encode(image.blob).decode(), shape.name)


def _render_slide_cell(cell: Any) -> str:
    return _render_text_frame(cell.text_frame, "p")


def _render_text_frame(text_frame: Any, paragraph_tag: str) -> str:
    paragraphs = (
        "".join(map(_render_run, paragraph._p.content_children)) for paragraph in text_frame.paragraphs
    )
    return "".join(f"<{paragraph_tag}>{runs}</{paragraph_tag}>" for runs in paragraphs if runs)


def _render_run(run: Any) -> str:
    """Render the XML element of a run, a field or a line break. python-pptx has no API for superscript."""
    html = escape(run.text).replace("\v", "<br>")
    is_superscript = any(re.match("[1-9]", child.get("baseline", "")) for child in run)
    return f"<sup>{html}</sup>" if is_superscript else html


def _render_chart(chart: Any) -> Iterator[str]:
    """Yield the title of `chart`, and a table of the data of each of its plots."""
    if chart.has_title:
        yield _render_element("p", chart.chart_title.text_frame.text)
    try:
        tables = [
            [["", *plot.categories], *([series.name, *series.values] for series in plot.series)]
            for plot in chart.plots
        ]
    except (ValueError, NotImplementedError):  # python-pptx does not read some valid types, such as 3D bars.
        return
    for rows in tables:
        yield _render_table(rows, _render_value)


def _read_workbook(content: bytes, with_preview: bool) -> ExtractedDocument:
    """Return the text of a table for each sheet. The preview is `sheets`, which also has the formulas."""
    rows_by_sheet = {name: list(rows) for name, rows in WorkbookReader(content).iter_sheets()}
    html = "".join(
        _render_element("h2", name) + _render_table(map(_list_row_values, rows), _render_value)
        for name, rows in rows_by_sheet.items()
    )
    document = parse_html(html, with_preview=False)
    cell_count = sum(len(row) for rows in rows_by_sheet.values() for row in rows)
    if not with_preview or cell_count > MAX_PREVIEW_CELLS:
        return document
    sheets = [
        {"name": name, "cells": [_encode_cell(cell) for row in rows for cell in row]}
        for name, rows in rows_by_sheet.items()
    ]
    return replace(document, sheets=sheets)


def _list_row_values(cells: list[SheetCell]) -> list[Any]:
    """Return a value for each column. A formula cell has its cached value, or its formula if it has none."""
    value_by_column = {cell.column: cell.formula if cell.value is None else cell.value for cell in cells}
    return [value_by_column.get(column) for column in range(1, max(value_by_column) + 1)]


def _encode_cell(cell: SheetCell) -> list[Any]:
    text = None if cell.value is None else format_cell_value(cell.value)
    return [cell.row, cell.column, text, cell.formula, type(cell.value) in (int, float)]


def read_pdf(content: bytes) -> str:
    from pypdf import PdfReader

    pages = PdfReader(io.BytesIO(content)).pages
    return "".join(f"<section>{_render_element('p', page.extract_text())}</section>" for page in pages)


def read_markdown(content: bytes) -> str:
    source = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    if front_matter := _FRONT_MATTER.match(source):
        return _render_element("pre", front_matter[1]) + _render_markdown(source[front_matter.end() :])
    return _render_markdown(source)


def _render_markdown(source: str) -> str:
    from markdown_it import MarkdownIt

    return str(MarkdownIt("js-default", {"html": False}).render(source))


def read_notebook(content: bytes) -> str:
    """Return the cells and stored outputs of a notebook in format 4. HTML and script outputs are omitted."""
    blocks = []
    for cell in json.loads(content)["cells"]:
        source = "".join(cell["source"])
        is_markdown = cell["cell_type"] == "markdown"
        blocks.append(_render_markdown(source) if is_markdown else _render_element("pre", source))
        blocks += map(_render_cell_output, cell.get("outputs", ()))
    return "".join(blocks)


def _render_cell_output(output: dict[str, Any]) -> str:
    data = output.get("data", {})
    text = "".join(output.get("text") or data.get("text/plain", ""))
    for media_type in _NOTEBOOK_IMAGE_TYPES:
        if media_type in data:
            return _render_image(media_type, "".join("".join(data[media_type]).split()), text)
    if "image/svg+xml" in data:
        return _render_image(
            "image/svg+xml", b64encode("".join(data["image/svg+xml"]).encode()).decode(), text
        )
    if "text/markdown" in data:
        return _render_markdown("".join(data["text/markdown"]))
    if output["output_type"] == "error":
        text = "\n".join(output["traceback"]) or f"{output['ename']}: {output['evalue']}"
    return f"<pre>{_render_element('samp', _ANSI_SEQUENCE.sub('', text))}</pre>" if text else ""


def _render_element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>" if text else ""


def _render_image(media_type: str, base64_data: str, description: str) -> str:
    url = f"data:{media_type};base64,{base64_data}"
    return f'<p><img src="{escape(url)}" alt="{escape(description)}"></p>'


def _render_table(rows: Iterable[Iterable[Any]], render_cell: Callable[[Any], str]) -> str:
    rendered_rows = ("".join(f"<td>{render_cell(cell)}</td>" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{cells}</tr>' for cells in rendered_rows)}</table>"


def _render_value(value: Any) -> str:
    return escape(format_cell_value(value))


_READER_BY_FORMAT: dict[str, Callable[[bytes], str]] = {
    "docx": read_docx,
    "pptx": read_pptx,
    "pdf": read_pdf,
    "markdown": read_markdown,
    "notebook": read_notebook,
}
