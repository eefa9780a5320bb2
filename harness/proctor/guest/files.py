"""Reads and creates files as entries: dicts with a `path` and a `kind` (file, dir, link, other or gone)."""

from __future__ import annotations

import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator
    from typing import Any

    from .users import UserAccount

SPECIAL_MOUNTS = ("/proc", "/sys", "/dev", "/.proctor")
"""Mount points that are not part of the sandbox's disk."""
MAX_MTIME_SEC = 2**40
KINDS_BY_FILE_TYPE = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "link"}


def is_within(path: str, roots: Collection[str]) -> bool:
    """Return True if `path` is one of `roots` or lies below one. The comparison is lexical."""
    return any(path == root or path.startswith(root.rstrip("/") + "/") for root in roots)


def iter_parents(path: str) -> Iterator[str]:
    """Yield each parent of the absolute `path` except the root, the nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def get_kind(status: os.stat_result) -> str:
    return KINDS_BY_FILE_TYPE.get(stat.S_IFMT(status.st_mode), "other")


def _is_on_disk(path: str) -> bool:
    return path not in SPECIAL_MOUNTS


def walk_tree(
    root: str, should_visit: Callable[[str], bool] = _is_on_disk
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each path from `root` down with its lstat, parents first and sorted by name.

    Symlinks are not followed. A path that `should_visit` rejects is skipped with its subtree.
    """
    pending_paths = [root]
    while pending_paths:
        path = pending_paths.pop()
        try:
            status = os.lstat(path)
            yield path, status
            if stat.S_ISDIR(status.st_mode):
                ensure_permissions(path, status, 0o500)
                children = [os.path.join(path, name) for name in sorted(os.listdir(path), reverse=True)]
                pending_paths += [child for child in children if should_visit(child)]
        except OSError:
            continue  # The path was deleted, or is too long for any program to open.


def ensure_permissions(path: str, status: os.stat_result, mode_bits: int) -> None:
    """Add `mode_bits` to `path`. Under bubblewrap the supervisor is not root, so file modes apply to it."""
    if status.st_mode & mode_bits != mode_bits and os.getuid() != 0:
        os.chmod(path, status.st_mode | mode_bits)


def describe_path(path: str, status: os.stat_result) -> dict[str, Any]:
    """Return the entry for `path`, whose lstat is `status`. A regular file is also made readable."""
    entry = {
        "path": path,
        "kind": get_kind(status),
        "mode": stat.S_IMODE(status.st_mode),
        "mtime": status.st_mtime,
        "ctime": status.st_ctime,
        "owner": [status.st_uid, status.st_gid],
    }
    if stat.S_ISREG(status.st_mode):
        ensure_permissions(path, status, 0o400)
        entry["size"] = status.st_size
    elif stat.S_ISLNK(status.st_mode):
        entry["target"] = os.readlink(path)
    return entry


def iter_entries(root: str) -> Iterator[dict[str, Any]]:
    return (describe_path(path, status) for path, status in walk_tree(root))


def remove_tree(root: str) -> None:
    for path, status in reversed(list(walk_tree(root))):
        if stat.S_ISDIR(status.st_mode):
            os.rmdir(path)
        else:
            os.unlink(path)


def apply_entry(entry: dict[str, Any], owner: UserAccount | None) -> int | None:
    """Create `entry`, replacing whatever is at its path. For a file, return a writable descriptor.

    If `owner` is None, the entry's own `owner` applies, or the supervisor's if it has none.
    """
    path = entry["path"]
    kind = entry["kind"]
    parent = os.path.dirname(path)
    if kind == "gone" or (kind == "other" and entry["file_type"] not in (stat.S_IFIFO, stat.S_IFSOCK)):
        # If a symlink has replaced the parent directory, the deleted path was removed with that directory.
        if kind == "other" or os.path.realpath(parent) == parent:
            remove_tree(path)
        return None
    if kind == "dir" and os.path.isdir(path) and not os.path.islink(path):
        _set_owner(entry, owner, os.lstat(path))
        return None
    try:  # Checking first would take two more system calls per file, and each is slow on FUSE.
        return _create_entry(entry, owner)
    except (FileExistsError, FileNotFoundError):
        remove_tree(path)
        os.makedirs(parent, exist_ok=True)
        return _create_entry(entry, owner)


def _create_entry(entry: dict[str, Any], owner: UserAccount | None) -> int | None:
    path = entry["path"]
    descriptor = None
    if entry["hard_link"]:
        os.link(entry["hard_link"], path, follow_symlinks=False)
        return None
    if entry["kind"] == "other":
        os.mknod(path, entry["file_type"] | 0o600)
    elif entry["kind"] == "file":
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, entry["mode"] & 0o777)
    elif entry["kind"] == "dir":
        os.mkdir(path)
    else:
        os.symlink(entry["target"], path)
    _set_owner(entry, owner, os.lstat(path) if descriptor is None else os.fstat(descriptor))
    return descriptor


def _set_owner(entry: dict[str, Any], owner: UserAccount | None, status: os.stat_result) -> None:
    """Change the entry's owner if necessary, and record its current mode for `set_attributes`."""
    entry["current_mode"] = stat.S_IMODE(status.st_mode)
    owner_ids = [owner.uid, owner.gid] if owner else entry["owner"]
    if os.getuid() == 0 and owner_ids and owner_ids != [status.st_uid, status.st_gid]:
        os.lchown(entry["path"], *owner_ids)


def set_attributes(entry: dict[str, Any], owner: UserAccount | None) -> None:
    """Apply the entry's extended attributes, mode and times. Writing data afterwards would reset them."""
    path = entry["path"]
    for name, value in entry["xattrs"].items():
        try:
            os.setxattr(path, name, bytes.fromhex(value), follow_symlinks=False)
        except OSError:
            continue  # The attribute belongs to the engine or to a security module.
    mode = entry["mode"] & 0o777 if owner else entry["mode"]
    if os.getuid() != 0:  # An unprivileged supervisor must keep its own access.
        mode |= 0o700 if entry["kind"] == "dir" else 0o400
    if entry["kind"] != "link" and (mode != entry["current_mode"] or entry["xattrs"]):
        os.chmod(path, mode)
    if entry["times_ns"]:
        os.utime(path, ns=tuple(entry["times_ns"]), follow_symlinks=False)
    elif 0 < entry["mtime"] < MAX_MTIME_SEC:
        os.utime(path, (entry["mtime"], entry["mtime"]), follow_symlinks=False)


def remove_paths(paths: Collection[str]) -> None:
    """Remove each of `paths` that is not a directory with other contents, without following symlinks."""
    real_parents = {
        parent for parent in set(map(os.path.dirname, paths)) if os.path.realpath(parent) == parent
    }
    for path in sorted(paths, reverse=True):
        if os.path.dirname(path) not in real_parents or not os.path.lexists(path):
            continue
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
        elif not os.listdir(path) and not os.path.ismount(path):
            os.rmdir(path)


def chown_tree(root: str, owner: UserAccount) -> None:
    """Create the directory `root` and chown it recursively, unless `owner` is uid 0 or already owns it."""
    os.makedirs(root, exist_ok=True)
    if owner.uid not in (0, os.stat(root).st_uid):
        for path, _ in walk_tree(root):
            os.lchown(path, owner.uid, owner.gid)
