"""Recognizes archives and compressed files by their content, and unpacks one level of them."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator

from proctor.documents.extraction import UnreadableDocumentError

MAX_UNPACKED_BYTES = 256 * 1024**2
"""The limit for one file, summed over all levels of nesting."""

_SIGNATURE_PATTERN = re.compile(
    rb"(?P<zip>(?:\#![^\n]*\n)?PK\x03\x04)|(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<sevenzip>7z\xbc\xaf\x27\x1c)|(?P<rar>Rar!\x1a\x07)|(?P<pdf>%PDF-)"
    rb"|(?P<tar>.{257}ustar(?:\x0000|  \0))|(?P<zlib>x[\x01\x9c\xda])",
    re.DOTALL,
)
_OPENER_BY_FORMAT: dict[str, Callable[[io.BytesIO], io.BufferedIOBase]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
}


def detect_archive_format(head: bytes) -> str | None:
    """Return the format of the file that starts with `head`, if that format can hide its content."""
    match = _SIGNATURE_PATTERN.match(head)
    return match.lastgroup if match else None


class ArchiveReader:
    """Unpacks archives, and raises UnreadableDocumentError after MAX_UNPACKED_BYTES in total."""

    def __init__(self) -> None:
        self._remaining_bytes = MAX_UNPACKED_BYTES

    def iter_members(self, content: bytes, archive_format: str) -> Iterator[bytes]:
        """Yield the content of each member of the archive `content`."""
        for member in self._iter_truncated_members(content, archive_format):
            self._remaining_bytes -= len(member)
            if self._remaining_bytes <= 0:
                raise UnreadableDocumentError(f"it unpacks to more than {MAX_UNPACKED_BYTES >> 20} MB")
            yield member

    def _iter_truncated_members(self, content: bytes, archive_format: str) -> Iterator[bytes]:
        if archive_format == "zip":
            with zipfile.ZipFile(io.BytesIO(content)) as zip_archive:
                for zip_member in zip_archive.infolist():
                    with zip_archive.open(zip_member) as zip_file:
                        yield zip_file.read(self._remaining_bytes)
        elif archive_format == "tar":
            with tarfile.open(fileobj=io.BytesIO(content), mode="r:", ignore_zeros=True) as tar_archive:
                for tar_member in tar_archive:
                    if tar_member.isfile() and (tar_file := tar_archive.extractfile(tar_member)):
                        yield tar_file.read(self._remaining_bytes)
        elif archive_format == "zlib":
            yield zlib.decompressobj().decompress(content, self._remaining_bytes)
        elif open_file := _OPENER_BY_FORMAT.get(archive_format):
            with open_file(io.BytesIO(content)) as file:
                yield file.read(self._remaining_bytes)
        else:
            raise UnreadableDocumentError(f"Proctor cannot unpack the {archive_format} format")
