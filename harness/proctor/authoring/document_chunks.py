"""Finds the source documents of `proctor generate`, and splits them into chunks that fit in a request."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from proctor.errors import UsageError
from proctor.tasks.parsing.document import read_text

DOCUMENT_SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".rst", ".adoc")
BINARY_DOCUMENT_SUFFIXES = (".pdf", ".docx", ".doc", ".odt", ".pptx", ".xlsx")
MAX_CHUNK_CHARS = 12_000
MIN_EXCERPT_CHARS = 12

_WHITESPACE_ONLY_LINE = re.compile(r"(?m)^[^\S\n]+$")
_ASCII_PUNCTUATION = str.maketrans("‘’“”–—", "''\"\"--")


@dataclass(frozen=True)
class DocumentChunk:
    """The part of a document that is sent in one request."""

    path: Path
    start_line: int
    text: str

    def find_excerpt(self, excerpt: str) -> re.Match[str] | None:
        """Search for `excerpt`, ignoring differences in whitespace and in the style of quotes and dashes."""
        words = unicodedata.normalize("NFC", excerpt).translate(_ASCII_PUNCTUATION).split()
        if sum(map(len, words)) < MIN_EXCERPT_CHARS:
            return None
        return re.search(r"\s+".join(map(re.escape, words)), self.text.translate(_ASCII_PUNCTUATION))


def load_chunks(paths: Sequence[Path]) -> list[DocumentChunk]:
    """Return the non-blank chunks of the documents in `paths`, which are files or directories."""
    document_paths = dict.fromkeys(document for path in paths for document in _list_documents(path))
    return [chunk for path in document_paths for chunk in _split_document(path)]


def _list_documents(path: Path) -> list[Path]:
    """List the documents at `path`. A provider receives them, so hidden files and symlinks are skipped."""
    if not path.is_dir():
        return [path]
    return [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in DOCUMENT_SUFFIXES
        and file.is_file()
        and not file.is_symlink()
        and not any(name.startswith(".") for name in file.relative_to(path).parts)
    ]


def _split_document(path: Path) -> Iterator[DocumentChunk]:
    if path.suffix.lower() in BINARY_DOCUMENT_SUFFIXES:
        raise UsageError(f"{path} is not a text file; convert it first, for example with pdftotext or pandoc")
    text = _WHITESPACE_ONLY_LINE.sub("", unicodedata.normalize("NFC", read_text(path)))
    start = 0
    line = 1
    while start < len(text):
        end = _find_chunk_end(text, start)
        if text[start:end].strip():
            yield DocumentChunk(path, line, text[start:end])
        line += text.count("\n", start, end)
        start = end


def _find_chunk_end(text: str, start: int) -> int:
    """Return the end of the chunk at `start`: the last paragraph, line or word break in its second half."""
    max_end = start + MAX_CHUNK_CHARS
    if max_end < len(text):
        for separator in "\n\n", "\n", " ":
            index = text.rfind(separator, start + MAX_CHUNK_CHARS // 2, max_end)
            if index > 0:
                return index + 1
    return max_end


def allocate_cases(chunks: Sequence[DocumentChunk], case_count: int) -> Iterator[tuple[DocumentChunk, int]]:
    """Divide `case_count` among `chunks` in proportion to their lengths. Chunks that get none are omitted."""
    total_chars = sum(len(chunk.text) for chunk in chunks)
    start = 0
    for chunk in chunks:
        end = start + len(chunk.text)
        if quota := round(case_count * end / total_chars) - round(case_count * start / total_chars):
            yield chunk, quota
        start = end
