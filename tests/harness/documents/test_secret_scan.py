"""Secrets that an agent writes into binary documents and archives."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zlib

import openpyxl
import pytest
from pptx import Presentation
from pypdf import PdfWriter

from proctor.documents import unpacking
from proctor.documents.extraction import UnreadableDocumentError
from proctor.documents.secret_scan import scan_document
from tests.support.documents import build_docx, build_paragraph, build_pdf, build_zip

SECRET = "sk_live_4f9a1c7e2b8d6035aa71"


def serialize_document(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def build_compressed_pdf(text, title=""):
    writer = PdfWriter(clone_from=io.BytesIO(build_pdf(text)))
    writer.pages[0].compress_content_streams()
    writer.add_metadata({"/Title": title})
    return serialize_document(writer.write)


def build_leaking_documents():
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = SECRET
    presentation = Presentation()
    presentation.slides.add_slide(presentation.slide_layouts[0]).shapes.title.text = SECRET
    split_paragraph = build_paragraph(SECRET[:9], SECRET[9:])
    return {
        "runs.docx": build_docx(build_paragraph("Key: ", SECRET[:9], SECRET[9:])),
        "comment.docx": build_docx("", {"word/unused.xml": split_paragraph}),
        "embedded.docx": build_docx("", {"word/embeddings/a.xlsx": build_zip({"a": SECRET * 9})}),
        "book.xlsx": serialize_document(workbook.save),
        "deck.pptx": serialize_document(presentation.save),
        "wrapped.pdf": build_compressed_pdf(f"{SECRET[:12]}) Tj 0 -20 Td ({SECRET[12:]}"),
        "title.pdf": build_compressed_pdf("Text", title=SECRET),
    }


def build_tar(content):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        member = tarfile.TarInfo("a")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def build_archives(text):
    content = text.encode() * 9
    return {
        "a.zip": build_zip({"a": text.upper().encode("utf-16")}),
        "a.pyz": b"#!/usr/bin/env python3\n" + build_zip({"a": content}),
        "a.tar": build_tar(content),
        "a.tgz": gzip.compress(build_tar(build_zip({"a": content}))),
        "gzip.docx": gzip.compress(b"first") + gzip.compress(content),
        "a.bz2": bz2.compress(content),
        "a.xz": lzma.compress(build_compressed_pdf(text)),
        "git-object": zlib.compress(content),
    }


def test_archive_with_secret_is_omitted(write_files, run_evaluation, any_sandbox, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", SECRET)
    leaking_files = build_archives(SECRET)
    clean_files = {f"clean-{name}": content for name, content in build_archives("Some text").items()}
    unreadable_files = {"truncated.gz": gzip.compress(SECRET.encode())[:-4], "a.zst": b"\x28\xb5\x2f\xfd"}
    root = write_files({"t/task.md": "Write.", "t/verifier/expected.yaml": "files: [{path: a.zip}]"})
    (root / "agent").mkdir()
    for name, content in (leaking_files | clean_files | unreadable_files).items():
        (root / "agent" / name).write_bytes(content)
    options = {"agent_dir": root / "agent", "allow_env": ["SERVICE_KEY"], "sandbox": any_sandbox}
    run = run_evaluation(root / "t", agent_cmd="cp /agent/* .", **options)

    directory = run.folder / run.results[0].folder
    manifest = json.loads((directory / "artifacts/manifest.json").read_text())
    reasons = {file["source"].rpartition("/")[2]: file["reason"] for file in manifest["left_out"]}
    for name in unreadable_files:
        assert reasons.pop(name).startswith("the archive cannot be scanned for secrets")
    assert reasons == dict.fromkeys(leaking_files, "the archive contains the value of SERVICE_KEY")
    stored_paths = [directory / file["path"] for file in manifest["files"]]
    assert {path.name: path.read_bytes() for path in stored_paths} == clean_files
    assert run.results[0].reward == 1


def test_scan_is_limited_in_total_size_and_in_depth(monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_UNPACKED_BYTES", 2000)
    with pytest.raises(UnreadableDocumentError, match="unpacks to more than"):
        scan_document(build_zip(dict.fromkeys("abc", gzip.compress(bytes(700)))), "zip", {"KEY": SECRET})
    content = b"text"
    for _ in range(9):
        content = gzip.compress(content)
    with pytest.raises(UnreadableDocumentError, match="levels of nested archives"):
        scan_document(content, "gzip", {"KEY": SECRET})


def test_document_with_secret_is_stored_as_redacted_text(
    write_files, run_evaluation, any_sandbox, monkeypatch
):
    monkeypatch.setenv("SERVICE_KEY", SECRET)
    leaking_files = build_leaking_documents()
    clean_files = {
        "clean.docx": build_docx(build_paragraph("Text")),
        "clean.pdf": build_compressed_pdf("Text"),
        "plain.docx": b"Text",
    }
    other_files = {"invalid.docx": build_zip({"a": SECRET * 9}), "a.md": SECRET.replace("_", r"\_").encode()}
    checks = {
        "files": [
            {"path": name, "text": "sk_live", "text_match": "substring"}
            for name in ("runs.docx", "wrapped.pdf")
        ]
    }
    root = write_files({"t/task.md": "Write.", "t/verifier/expected.yaml": json.dumps(checks)})
    (root / "agent").mkdir()
    for name, content in (leaking_files | clean_files | other_files).items():
        (root / "agent" / name).write_bytes(content)
    options = {"agent_dir": root / "agent", "allow_env": ["SERVICE_KEY"], "sandbox": any_sandbox}
    run = run_evaluation(root / "t", agent_cmd="cp /agent/* .", **options)

    [result] = run.results
    assert result.reward == 1
    directory = run.folder / result.folder
    manifest = json.loads((directory / "artifacts/manifest.json").read_text())
    reasons = {file["source"].rpartition("/")[2]: file["reason"] for file in manifest["left_out"]}
    assert reasons.pop("invalid.docx").startswith("the document cannot be scanned for secrets")
    assert reasons == dict.fromkeys(leaking_files, "the document contains the value of SERVICE_KEY")
    contents = {path.name: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    assert {name: contents[name] for name in clean_files} == clean_files
    assert contents["runs.docx.redacted.txt"] == b"Key: [redacted:SERVICE_KEY]"
    assert contents["wrapped.pdf.redacted.txt"] == contents["a.md"] == b"[redacted:SERVICE_KEY]"
    assert [name for name, content in contents.items() if SECRET[12:].encode() in content] == []
