"""Sends files to the host, and creates the files that the host sends."""

from __future__ import annotations

import errno
import os
import stat

from . import files, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .loop import EventLoop
    from .users import UserAccount

MAX_EXTENTS = 10_000
MAX_XATTR_CHARS = 1024**2
BLOCK_BYTES = 512
MIN_SCAN_BLOCK_BYTES = 64 * 1024


class DownloadSender:
    """Sends entries on `stream_id`, with the data of each file that is within the size limits.

    With `exact`, entries also have extended attributes, hard links and holes.
    """

    def __init__(
        self, loop: EventLoop, stream_id: int, exact: bool, max_file_bytes: int, max_total_bytes: int
    ) -> None:
        self._loop = loop
        self._stream_id = stream_id
        self._exact = exact
        self._max_file_bytes = max_file_bytes
        self._remaining_bytes = max_total_bytes
        self._paths_by_inode: dict[tuple[int, int], str] = {}

    def send_entry(self, entry: dict[str, Any], real_path: str) -> None:
        """Send `entry`. Its metadata is read only now if it has none, since most may never be sent."""
        if "mode" not in entry and entry["kind"] != "gone":
            try:
                entry = entry | files.describe_path(real_path, os.lstat(real_path)) | {"path": entry["path"]}
            except OSError:
                return
        if self._exact and entry["kind"] != "gone":
            self._add_exact_metadata(entry, real_path)
        extents = entry.get("extents") or [(0, entry.get("size", 0))]
        data_bytes = sum(length for _, length in extents)
        max_bytes = min(self._max_file_bytes, self._remaining_bytes)
        entry["has_data"] = entry["kind"] == "file" and data_bytes <= max_bytes
        self._loop.send_frame(wire.ENTRY, self._stream_id, entry)
        if entry["has_data"] and data_bytes:
            self._remaining_bytes -= data_bytes
            self._send_data(real_path, extents)

    def _add_exact_metadata(self, entry: dict[str, Any], path: str) -> None:
        try:
            status = os.lstat(path)
        except OSError:
            return
        entry["times_ns"] = [status.st_atime_ns, status.st_mtime_ns]
        entry["file_type"] = stat.S_IFMT(status.st_mode)
        entry["xattrs"] = _read_xattrs(path)
        if entry["kind"] != "dir" and status.st_nlink > 1:
            first_path = self._paths_by_inode.setdefault((status.st_dev, status.st_ino), entry["path"])
            if first_path != entry["path"]:
                entry["hard_link"] = first_path
        if entry["kind"] == "file" and status.st_blocks * BLOCK_BYTES < entry["size"]:
            entry["extents"] = _find_extents(path, entry["size"], self._remaining_bytes)

    def _send_data(self, path: str, extents: list[tuple[int, int]]) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        for start, length in extents:
            for offset in range(start, start + length, wire.CHUNK_BYTES):
                data = os.pread(descriptor, min(start + length - offset, wire.CHUNK_BYTES), offset)
                self._loop.send_frame(wire.DATA, self._stream_id, data)
        os.close(descriptor)


def _read_xattrs(path: str) -> dict[str, str]:
    """Return the extended attributes of `path`, which include its ACLs, with values in hexadecimal."""
    try:
        names = os.listxattr(path, follow_symlinks=False)
        xattrs = {name: os.getxattr(path, name, follow_symlinks=False).hex() for name in names}
    except OSError:
        return {}
    return xattrs if sum(map(len, xattrs.values())) <= MAX_XATTR_CHARS else {}


def _find_extents(path: str, size: int, max_scanned_bytes: int) -> list[tuple[int, int]]:
    """Return the offset and length of each range of data in a sparse file, then (`size`, 0)."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    extents: list[tuple[int, int]] = []
    end = 0
    try:
        while len(extents) < MAX_EXTENTS:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
            end = os.lseek(descriptor, start, os.SEEK_HOLE)
            extents.append((start, end - start))
    except OSError as error:
        if error.errno == errno.ENXIO:  # No data follows `end`.
            end = size
    if extents == [(0, size)] and size <= max_scanned_bytes:  # FUSE may not report holes.
        extents = _scan_for_data(descriptor, size)
    os.close(descriptor)
    return [*extents, (end, max(0, size - end)), (size, 0)]


def _scan_for_data(descriptor: int, size: int) -> list[tuple[int, int]]:
    """Return the offset and length of at most about MAX_EXTENTS blocks that are not all zeros."""
    block_bytes = max(MIN_SCAN_BLOCK_BYTES, size // MAX_EXTENTS)
    blocks = ((offset, os.pread(descriptor, block_bytes, offset)) for offset in range(0, size, block_bytes))
    return [(offset, len(block)) for offset, block in blocks if block != bytes(len(block))]


class UploadReceiver:
    """Creates files as their frames arrive from the host, and keeps the first error for the reply.

    With `lenient`, only disk errors are kept.
    """

    def __init__(self, owner: UserAccount | None, lenient: bool) -> None:
        self.first_error: Exception | None = None
        self._owner = owner
        self._lenient = lenient
        self._entry: dict[str, Any] | None = None
        self._descriptor: int | None = None
        self._extents: list[list[int]] = []
        """The unwritten ranges of the current sparse file, in reverse order."""
        self._directories: list[dict[str, Any]] = []
        self._created_paths: set[str] = set()

    def handle_frame(self, kind: int, payload: bytes) -> None:
        try:
            if kind == wire.DATA:
                self._write_data(payload)
                return
            self._finish_entry()
            if kind == wire.ENTRY:
                self._start_entry(wire.decode_json(payload))
            else:  # Only now, since creating a child changes a directory's mtime and inherits its ACL.
                while self._directories:
                    entry = self._directories.pop()
                    if os.path.isdir(entry["path"]) and not os.path.islink(entry["path"]):
                        files.set_attributes(entry, self._owner)
        except (OSError, RecursionError, OverflowError) as error:
            is_disk_error = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT, errno.EIO)
            if is_disk_error or not self._lenient:
                self.first_error = self.first_error or error

    def _start_entry(self, entry: dict[str, Any]) -> None:
        if entry["hard_link"] not in self._created_paths:
            entry["hard_link"] = ""
        self._descriptor = files.apply_entry(entry, self._owner)
        self._extents = entry["extents"][::-1]
        if self._extents and self._descriptor is not None:
            os.ftruncate(self._descriptor, self._extents[0][0])
        self._created_paths.add(entry["path"])
        if entry["kind"] == "dir":
            self._directories.append(entry)
        elif "current_mode" in entry:
            self._entry = entry

    def _write_data(self, data: bytes) -> None:
        while data and self._descriptor is not None:
            if not self._extents:
                data = data[os.write(self._descriptor, data) :]
                continue
            offset, length = self._extents.pop()
            written_bytes = os.pwrite(self._descriptor, data[:length], offset)
            data = data[written_bytes:]
            if written_bytes < length:
                self._extents.append([offset + written_bytes, length - written_bytes])

    def _finish_entry(self) -> None:
        entry, self._entry = self._entry, None
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
        if entry:
            files.set_attributes(entry, self._owner)
