"""Finds the files that have several names, and detects writes to them."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from . import files, links


def describe_aliases(paths: list[str]) -> dict[str, tuple[str, str, bool]]:
    """Map each symlink or hard link in `paths` to its real path, its identity, and whether it is a directory.

    All names of a file have the same identity. Links to devices, sockets and FIFOs are omitted.
    """
    aliases = {}
    for path in paths:
        with suppress(OSError):
            status = os.lstat(path)
            if not stat.S_ISLNK(status.st_mode) and status.st_nlink == 1:
                continue
            real_path = links.trace_path(path)[-1]
            if not os.path.exists(real_path):
                aliases[path] = real_path, real_path, False
            elif (kind := files.get_kind(status := os.stat(real_path))) != "other":
                aliases[path] = real_path, f"{status.st_dev}:{status.st_ino}", kind == "dir"
    return aliases


def read_version(path: str) -> list[int]:
    """Return values that change with a write to the real path `path`, or to a file below it.

    If `path` is missing, they are those of its nearest parent, which shows a file that existed briefly.
    """
    if os.path.isdir(path):
        return [max((status.st_ctime_ns for _, status in files.walk_tree(path)), default=0)]
    existing_path = next(filter(os.path.exists, (path, *files.iter_parents(path))), "/")
    status = os.stat(existing_path)
    return [status.st_ino, status.st_size, status.st_mtime_ns]
