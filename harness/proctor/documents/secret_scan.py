"""Finds secrets in a document or an archive, where compression hides them from the redaction of its bytes."""

import html
import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

from proctor.documents.extraction import BINARY_FORMATS, UnreadableDocumentError
from proctor.documents.readers import read_document
from proctor.documents.unpacking import ArchiveReader, detect_archive_format
from proctor.utils.redaction import Redactor

MAX_NESTING_DEPTH = 8
_XML_TAG = re.compile(rb"<[^<>]*>")


def scan_document(content: bytes, document_format: str, secrets: Mapping[str, str]) -> list[str]:
    """Return the names of the `secrets` in the text of `content`, or in a part, such as a comment."""
    redactor = Redactor(secrets)
    names = set()
    if document_format in BINARY_FORMATS:
        text = read_document(content, document_format, with_preview=False).text
        names = redactor.find_secret_names(text.encode())
    is_office_document = document_format in BINARY_FORMATS and document_format != "pdf"
    for part in _iter_parts(content, "zip" if is_office_document else document_format, ArchiveReader(), 0):
        names |= redactor.find_secret_names(part)
    return sorted(names)


def _iter_parts(
    content: bytes, archive_format: str | None, reader: ArchiveReader, depth: int
) -> Iterator[bytes]:
    """Yield `content` and all that is nested in it, such as a chart's workbook in a presentation."""
    yield content
    if depth > MAX_NESTING_DEPTH:
        raise UnreadableDocumentError(f"it has more than {MAX_NESTING_DEPTH} levels of nested archives")
    if archive_format == "pdf":
        yield from _iter_pdf_parts(content)
    elif archive_format:
        for member in reader.iter_members(content, archive_format):
            yield from _iter_parts(member, detect_archive_format(member), reader, depth + 1)
    elif b"<" in content[:4]:  # In XML, formatting can split a value across elements.
        yield html.unescape(_XML_TAG.sub(b"", content).decode(errors="replace")).encode()


def _iter_pdf_parts(content: bytes) -> Iterator[bytes]:
    """Yield the decoded strings and streams of every object, which include metadata and form fields."""
    from pypdf import PdfReader
    from pypdf.generic import IndirectObject, StreamObject

    reader = PdfReader(io.BytesIO(content))
    numbers_by_generation = [*reader.xref.items(), (0, reader.xref_objStm)]
    pending_objects: list[Any] = [
        reader.get_object(IndirectObject(number, generation, reader))
        for generation, numbers in numbers_by_generation
        for number in list(numbers)
    ]
    while pending_objects:
        pdf_object = pending_objects.pop()
        if isinstance(pdf_object, StreamObject) and pdf_object.get("/Subtype") != "/Image":
            yield pdf_object.get_data()
        if isinstance(pdf_object, dict):
            pending_objects += pdf_object.values()
        elif isinstance(pdf_object, list):
            pending_objects += pdf_object
        elif isinstance(pdf_object, str | bytes):
            yield pdf_object if isinstance(pdf_object, bytes) else pdf_object.encode(errors="replace")
