"""Files in transfer to or from a sandbox.

A download is spooled to one temporary file, so that its paths and symlinks are never created on the host.
"""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Literal, get_args

from proctor.guest import files, wire

EntryKind = Literal["file", "dir", "link", "other", "gone"]
ENTRY_KINDS = get_args(EntryKind)
UTF8_BOM = b"\xef\xbb\xbf"
MAX_IN_MEMORY_BYTES = 1024 * 1024


@dataclass(slots=True)
class FileEntry:
    """The metadata of one path. The kind `gone` marks a deletion."""

    path: str
    kind: EntryKind = "file"
    mode: int = 0o644
    mtime: float = 0
    ctime: float = 0
    owner: Sequence[int] = ()
    """The uid and gid, if they are known."""
    size: int = 0
    target: str = ""
    """A symlink's target."""
    has_data: bool = True
    """False for a file whose data exceeded a transfer limit."""
    offset: int = 0
    """The position of the file's data in its bundle's spool."""
    is_new: bool = False
    """Whether a changed path is known not to have existed before."""
    # Only an exact download sets the remaining fields.
    times_ns: Sequence[int] = ()
    """The access and modification times."""
    file_type: int = 0
    """The S_IFMT bits."""
    xattrs: Mapping[str, str] = field(default_factory=dict)
    hard_link: str = ""
    """An earlier path of the download that is the same inode."""
    extents: Sequence[Sequence[int]] = ()
    """The offset and length of each range of a sparse file that its data fills. The last is (size, 0)."""


FileItem = tuple[FileEntry, Iterable[bytes]]


def make_file_item(path: str, content: str | bytes, mode: int = 0o644) -> FileItem:
    return FileEntry(path, mode=mode), [content.encode() if isinstance(content, str) else content]


def read_host_files(source: Path, target: str) -> Iterator[FileItem]:
    """Yield the items that copy the host directory `source` to `target`, or the file `source` into it.

    Symlinks are copied as symlinks, so that they cannot expose files from elsewhere on the host.
    """
    root = source.resolve()
    if not root.is_dir():
        target = posixpath.join(target, source.name)
    for metadata in files.iter_entries(str(root)):
        path = Path(metadata["path"])
        relative_path = path.relative_to(root)
        if "__pycache__" in relative_path.parts:
            continue
        entry = FileEntry(**metadata)
        entry.owner = ()
        entry.path = posixpath.normpath(f"{target}/{relative_path.as_posix()}")
        entry.mode = 0o755 if entry.mode & 0o100 or path.suffix == ".sh" else 0o644
        yield entry, _read_host_file(path) if entry.kind == "file" else ()


def _read_host_file(path: Path) -> Iterator[bytes]:
    if path.suffix == ".sh":  # A shell fails on the BOM and the CRLF line endings that Windows editors add.
        yield path.read_bytes().removeprefix(UTF8_BOM).replace(b"\r\n", b"\n")
        return
    with path.open("rb") as file:
        while chunk := file.read(wire.CHUNK_BYTES):
            yield chunk


@dataclass(frozen=True)
class TransferLimits:
    max_file_bytes: int
    max_total_bytes: int
    max_entries: int
    by_priority: bool = False
    """Whether the limits drop the largest directories, instead of the last paths."""


class FileBundle:
    """The entries and data of one download. The supervisor applies `limits`, and this class rechecks them."""

    def __init__(self, roots: Sequence[str], limits: TransferLimits) -> None:
        self.roots = roots
        self.entries: list[FileEntry] = []
        self.omitted_count = 0
        """The number of entries beyond `limits.max_entries`."""
        self._limits = limits
        self._spool = SpooledTemporaryFile(MAX_IN_MEMORY_BYTES)  # noqa: SIM115  # Closed by close().
        self._total_bytes = 0

    def handle_frame(self, kind: int, payload: bytes) -> None:
        """Add an entry, or data for the last entry. Raise ValueError if the frame is invalid."""
        if kind == wire.ENTRY:
            self._add_entry(FileEntry(**json.loads(payload), offset=self._total_bytes))
        else:
            self.entries[-1].size += len(payload)
            self._total_bytes += self._spool.write(payload)
        if self._total_bytes > self._limits.max_total_bytes or len(self.entries) > self._limits.max_entries:
            raise ValueError(
                f"download of {len(self.entries)} entries and {self._total_bytes} bytes "
                f"exceeds {self._limits}"
            )

    def _add_entry(self, entry: FileEntry) -> None:
        if entry.kind not in ENTRY_KINDS or type(entry.size) is not int or "\0" in entry.path:
            raise ValueError(
                f"entry {entry.path!r:.200} has an invalid kind, size or path: kind={entry.kind!r:.50} "
                f"(expected one of {sorted(ENTRY_KINDS)}), size={entry.size!r:.50} (expected an integer); "
                "the path must contain no NUL"
            )
        if posixpath.normpath(entry.path) != entry.path or not files.is_within(entry.path, self.roots):
            raise ValueError(f"entry {entry.path!r:.200} is not a normalized path under {list(self.roots)}")
        if entry.has_data:
            entry.size = 0  # Counted as its data arrives.
        self.entries.append(entry)

    def read_chunks(self, entry: FileEntry) -> Iterator[bytes]:
        if not entry.has_data:
            return
        end_offset = entry.offset + entry.size
        for offset in range(entry.offset, end_offset, wire.CHUNK_BYTES):
            self._spool.seek(offset)
            yield self._spool.read(min(wire.CHUNK_BYTES, end_offset - offset))

    def read_contents(self) -> dict[str, bytes | None]:
        """Map each regular file's path to its data, or to None if it exceeded a transfer limit."""
        return {
            entry.path: b"".join(self.read_chunks(entry)) if entry.has_data else None
            for entry in self.entries
            if entry.kind == "file"
        }

    @property
    def is_complete(self) -> bool:
        """Whether the transfer limits excluded no entry and no data."""
        return not self.omitted_count and all(
            entry.has_data for entry in self.entries if entry.kind == "file"
        )

    def __iter__(self) -> Iterator[FileItem]:
        return ((entry, self.read_chunks(entry)) for entry in self.entries)

    def close(self) -> None:
        self._spool.close()
