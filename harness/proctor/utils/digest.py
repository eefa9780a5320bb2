"""SHA-256 content hashes that are independent of a file's location, timestamps and owner.

The string literals in this module are part of every stored digest, so they must not change.
"""

import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_READ_BLOCK_BYTES = 1 << 16


def hash_value(value: Any, default: Callable[[Any], Any] | None = None) -> str:
    """Hash the JSON `value`, ignoring key order. `default` is passed to `json.dumps`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=default).encode()).hexdigest()


def hash_tree(path: Path) -> str:
    """Hash the names, contents, execute bits and symlink targets under `path`, excluding `__pycache__`.

    `path` is a file, a directory or a symlink to either. Symlinks below it are not followed.
    """
    return hash_value(list(_walk_tree(os.path.realpath(path))))


def _walk_tree(root: str) -> Iterator[tuple[str, str, str]]:
    """Yield the relative path, file type and content hash or symlink target of each entry under `root`."""
    pending = [(root, "")]
    while pending:
        path, relative_path = pending.pop()
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode):
            yield relative_path, "folder", ""
            children = sorted(set(os.listdir(path)) - {"__pycache__"})
            pending += [(os.path.join(path, child), f"{relative_path}/{child}") for child in children]
        elif stat.S_ISLNK(mode):
            yield relative_path, "link", os.readlink(path)
        elif stat.S_ISREG(mode):
            file_type = "program" if mode & stat.S_IXUSR else "file"
            yield relative_path, file_type, _hash_file(path)
        else:
            yield relative_path, "special", ""


def _hash_file(path: str) -> str:
    # hashlib.file_digest allocates a large buffer per file, which takes longer than hashing most files.
    content_hash = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_READ_BLOCK_BYTES):
            content_hash.update(block)
    return content_hash.hexdigest()
