"""Converts the files that checks read to the text that the evidence stores."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass
class CheckedFiles:
    """The values of `Evidence.files`, `Evidence.file_errors` and `Evidence.notebook_texts`."""

    texts: dict[str, str | None] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    notebook_texts: dict[str, str] = field(default_factory=dict)


def read_checked_files(content_by_path: Mapping[str, bytes | None]) -> CheckedFiles:
    """Decode or extract each file, whose content is None if it was too large to download. This blocks."""
    from proctor.documents import extraction

    files = CheckedFiles(dict.fromkeys(content_by_path))
    for path, content in content_by_path.items():
        if content is None:
            files.errors[path] = "it is too large"
            continue
        document_format = extraction.get_document_format(path)
        try:
            if document_format in extraction.BINARY_FORMATS:
                files.texts[path] = extraction.extract_document(content, document_format).text
                continue
            with suppress(UnicodeDecodeError):
                files.texts[path] = content.decode("utf-8-sig")
            if document_format == "notebook":
                files.notebook_texts[path] = extraction.extract_document(content, document_format).text
        except extraction.UnreadableDocumentError as error:
            files.errors[path] = str(error)
    return files
