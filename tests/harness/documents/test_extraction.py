"""The text of each document format, and the limits on extracting it."""

import datetime
import io
import sys
import zipfile

import openpyxl
import pytest

from proctor.documents import extraction
from proctor.documents.extraction import UnreadableDocumentError, extract_document
from proctor.errors import MachineError
from tests.support.documents import (
    WORD_NAMESPACE,
    build_docx,
    build_notebook,
    build_paragraph,
    build_pdf,
    build_pptx,
    build_zip,
)


def test_docx_text_is_what_a_reader_sees():
    cells = "".join(f"<w:tc>{build_paragraph(text)}</w:tc>" for text in ("1", "", "200"))
    body = (
        build_paragraph("Summary", style="Heading1")
        + build_paragraph("Total: 1", "200 &lt;b&gt;")
        + "<w:p><w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins><w:r><w:t>new</w:t></w:r></w:ins></w:p>"
        + f"<w:sdt><w:sdtContent>{build_paragraph('# in a content control')}</w:sdtContent></w:sdt>"
        + f"<w:tbl><w:tr>{cells}</w:tr></w:tbl>"
    )
    header = f"<w:hdr {WORD_NAMESPACE}>{build_paragraph('DRA', 'FT')}</w:hdr>"
    parts = {"word/header1.xml": header, "word/header2.xml": header, "mammoth/style-map": "p => !"}
    document = extract_document(build_docx(body, parts), "docx")
    assert document.text == "DRAFT\n# Summary\nTotal: 1200 <b>\nnew\n# in a content control\n1\t\t200"
    assert document.headings == [[2, 1, "Summary"]]


def test_pptx_text_includes_groups_notes_tables_and_charts():
    assert extract_document(build_pptx(), "pptx").text == (
        "## Sales <b>\nTotal\n1200^1\nPause here.\n---\nmug\t5\n\tQ1\tQ2\nUnits\t7\t9.5"
    )


def test_xlsx_cell_has_cached_value_or_else_formula():
    workbook = openpyxl.Workbook()
    workbook.active.append([0.1 + 0.2, None, datetime.date(2026, 10, 12)])
    workbook.active.append(["=1+1", '=IF(A1>1,"ERROR","")', "=SUM(A1)"])
    buffer = io.BytesIO()
    workbook.save(buffer)
    archive = zipfile.ZipFile(buffer)
    parts = {name: archive.read(name) for name in archive.namelist()}
    sheet = parts["xl/worksheets/sheet1.xml"].replace(b'r="B2"', b'r="B2" t="str"')
    parts["xl/worksheets/sheet1.xml"] = sheet.replace(b"<f>1+1</f>", b"<f>1+1</f><v>2</v>")
    assert extract_document(build_zip(parts), "xlsx").text == "## Sheet\n0.3\t\t2026-10-12\n2\t\t=SUM(A1)"


def test_pdf_text_is_extracted():
    assert extract_document(build_pdf("Total: 1200 <b>"), "pdf").text == "Total: 1200 <b>"


def test_notebook_text_has_cells_and_plain_outputs():
    notebook = build_notebook(
        "# Zürich\n*Sales*",
        {"output_type": "stream", "text": ["12", "00\n"]},
        {"output_type": "display_data", "data": {"text/html": "<i>html</i>", "text/plain": "plain"}},
        {"output_type": "display_data", "data": {"image/png": "AAAA\n"}},
        {"output_type": "error", "traceback": ["\x1b[0;31mKeyError\x1b[0m: 'a'"]},
    )
    assert extract_document(notebook, "notebook").text == (
        "# Zürich\nSales\nprint(total)\n1200\nplain\nKeyError: 'a'"
    )


def test_preview_has_no_raw_html_link_target_or_remote_image():
    source = b"\xef\xbb\xbf<b onclick=x>[a](http://a.invalid)![b](http://a.invalid/b.png)![c](data:image/gif;base64,AA)"
    children = [
        "<b onclick=x>",
        ["a", {"title": "http://a.invalid"}, ["a"]],
        ["img", {"alt": "b"}, []],
        ["img", {"alt": "c", "src": "data:image/gif;base64,AA"}, []],
    ]
    assert extract_document(source, "markdown", with_preview=True).preview == [["p", {}, children], "\n"]


ENTITY_BOMB = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
UNREADABLE_FILES = {
    "plain text": ("docx", lambda: b"Total: 1200", "not a valid docx file"),
    "truncated": ("pdf", lambda: build_pdf("a")[:60], "not a valid pdf file"),
    "large": ("pdf", lambda: bytes(extraction.MAX_FILE_BYTES + 1), "larger than 16 MB"),
    "zip bomb": ("docx", lambda: build_zip({"a": bytes(65 * 1024**2)}), "decompresses to more than 64 MB"),
    "entity bomb": (
        "docx",
        lambda: build_docx(build_paragraph("&e10;"), doctype=f'<!DOCTYPE d [<!ENTITY e0 "a">{ENTITY_BOMB}]>'),
        "not a valid docx file|CPU time",
    ),
    "deep": ("markdown", lambda: b">" * 200 + b"a", "nested more than 100 levels"),
    "slow": ("docx", lambda: build_docx("<w:p/>" * 2_000_000), "more than 1 seconds of CPU time"),
}


@pytest.mark.parametrize("name", UNREADABLE_FILES)
def test_unreadable_file_is_refused_with_reason(name, monkeypatch):
    document_format, build_content, reason = UNREADABLE_FILES[name]
    monkeypatch.setattr(extraction, "MAX_CPU_SEC", 1)
    with pytest.raises(UnreadableDocumentError, match=reason):
        extract_document(build_content(), document_format)


def test_worker_that_cannot_start_is_not_blamed_on_file(monkeypatch):
    extraction._pool.stop_idle_workers()
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(MachineError, match="exited with code 1"):
        extract_document(b"a", "markdown")
