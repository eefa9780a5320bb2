"""Opens the ZIP archive of a docx, pptx or xlsx file, under a limit on its decompressed size."""

import io
import zipfile

from proctor.documents.extraction import UnreadableDocumentError

MAX_UNCOMPRESSED_BYTES = 64 * 1024**2


def open_archive(content: bytes, max_uncompressed_bytes: int = MAX_UNCOMPRESSED_BYTES) -> zipfile.ZipFile:
    """Open `content`, unless it is too large when decompressed. zipfile enforces the declared sizes."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(member.file_size for member in archive.infolist()) > max_uncompressed_bytes:
        raise UnreadableDocumentError(f"it decompresses to more than {max_uncompressed_bytes >> 20:,} MB")
    return archive
