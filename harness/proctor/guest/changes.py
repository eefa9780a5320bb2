"""Detects changes under a directory by ctime, which no process in a sandbox can set back."""

from __future__ import annotations

import ctypes
import os
import time

from . import files
from .users import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

AT_FDCWD = -100
STATX_UNCACHED_LSTAT_FLAGS = 0x2100  # AT_STATX_FORCE_SYNC | AT_SYMLINK_NOFOLLOW
STATX_BASIC_STATS = 0x7FF
STATX_STRUCT_BYTES = 256
CLOCK_REALTIME_COARSE = 5
UNTRACKED_PATHS = {*files.SPECIAL_MOUNTS, "/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/mtab"}
SHARED_MEMORY_DIRECTORY = "/dev/shm"


def wait_for_clock_tick() -> float:
    """Return a time that is after the ctime of every earlier change, and before that of every later one."""
    now = time.time()
    while time.clock_gettime(CLOCK_REALTIME_COARSE) <= now:
        time.sleep(0.001)
    return now


class ChangeTracker:
    """Compares every file under `root` with a snapshot taken at construction.

    An overlay that is tracked from `/` needs no snapshot. Changing a file there copies up each of its
    parent directories, so a directory older than the sandbox contains no change and can be pruned.
    The cost is then proportional to the changes, not to the image.
    """

    def __init__(self, root: str, sandbox_start_time: float, listed_directories: list[str]) -> None:
        """A path below one of `listed_directories`, or at most two levels deep, is known to be new or not."""
        with open("/proc/mounts") as file:
            filesystem_types = {row[1].replace("\\040", " "): row[2] for row in map(str.split, file)}
        self._sandbox_start_time = sandbox_start_time
        self._can_prune = root == "/" and _has_reliable_copy_up(filesystem_types["/"])
        self._snapshot_roots = [root]
        self._listings: dict[str, set[str]] = {}
        if self._can_prune:  # Volumes are outside the overlay, so they still need a snapshot.
            self._snapshot_roots = [
                path
                for path in filesystem_types
                if path != "/" and not files.is_within(path, files.SPECIAL_MOUNTS) and os.path.isdir(path)
            ]
            top_level_paths = [entry.path for entry in os.scandir("/") if _get_kind(entry) == "dir"]
            for directory in filter(os.path.isdir, {"/", *top_level_paths, *listed_directories}):
                if _is_tracked(directory):
                    self._listings[directory] = set(os.listdir(directory))
        if root == "/":
            self._snapshot_roots.append(SHARED_MEMORY_DIRECTORY)
        # The engine copied up the parents of each mount point before the sandbox started.
        self._mount_parents = {
            parent for path in (*filesystem_types, "/etc/mtab") for parent in files.iter_parents(path)
        }
        self._snapshot: dict[str, tuple[int, ...]] = {}
        self._setup_paths = set()
        for path, status in self._walk_snapshot_roots("/"):
            self._snapshot[path] = _get_fingerprint(status)
            if root == "/" and status.st_ctime >= sandbox_start_time:
                self._setup_paths.add(path)

    def iter_changed_entries(self, start: str) -> Iterator[dict[str, Any]]:
        """Yield the path, kind and `is_new` of each difference from the image under `start`, parents first.

        That includes changes by the task's setup. A deletion from a pruned overlay may appear only as
        a change to the parent directory.
        """
        for path, kind, is_new in self._iter_changes(start, None):
            yield {"path": path, "kind": kind, "is_new": is_new}

    def list_changes(self, since: float) -> list[tuple[str, str, bool]]:
        """Return the path, kind and `is_new` of each change after the time `since`.

        `is_new` is False if that is unknown. An old directory is listed only if it may have lost a child
        that is not listed itself.
        """
        return list(self._iter_changes("/", since))

    def _iter_changes(self, start: str, since: float | None) -> Iterator[tuple[str, str, bool]]:
        if self._can_prune and not files.is_within(start, self._snapshot_roots):
            yield from self._iter_overlay_changes(start, since)
        unvisited = {path: value for path, value in self._snapshot.items() if files.is_within(path, [start])}
        for path, status in self._walk_snapshot_roots(start):
            fingerprint = unvisited.pop(path, None)
            if fingerprint != _get_fingerprint(status) or (since is None and path in self._setup_paths):
                kind = files.get_kind(status)
                if since is None or kind != "dir" or not fingerprint or not fingerprint[-1]:
                    yield path, kind, fingerprint is None
        for path in unvisited:
            yield path, "gone", False

    def _iter_overlay_changes(self, start: str, since: float | None) -> Iterator[tuple[str, str, bool]]:
        if os.path.realpath(start) != start or not os.path.isdir(start):
            return
        pending = [(start, False)]
        while pending:
            directory, is_directory_new = pending.pop()
            old_names = self._listings.get(directory)
            try:
                children = sorted(os.scandir(directory), key=lambda child: child.name)
            except OSError:
                continue  # The path was deleted, or is too long for any program to open.
            for name in sorted((old_names or set()) - {child.name for child in children}):
                yield os.path.join(directory, name), "gone", False
            for child in children:
                path = child.path
                if path in UNTRACKED_PATHS or path in self._snapshot_roots:
                    continue
                is_new = is_directory_new or (old_names is not None and child.name not in old_names)
                ctime = float("inf") if is_new else _read_ctime(path)
                if ctime < self._sandbox_start_time and path not in self._mount_parents:
                    continue
                kind = _get_kind(child)
                if since is None or (ctime > since and (kind != "dir" or path not in self._listings)):
                    yield path, kind, is_new
                if kind == "dir":
                    pending.append((path, is_new))

    def _walk_snapshot_roots(self, start: str) -> Iterator[tuple[str, os.stat_result]]:
        for root in self._snapshot_roots:
            if files.is_within(root, [start]):
                yield from files.walk_tree(root, _is_tracked)
            elif files.is_within(start, [root]):
                yield from files.walk_tree(start, _is_tracked)


def describe_devices() -> dict[str, tuple[int, int]]:
    """Return the inode number and mode of each entry of /dev. Their ctime changes with normal use."""
    statuses = {entry.name: entry.stat(follow_symlinks=False) for entry in os.scandir("/dev")}
    return {name: (status.st_ino, status.st_mode) for name, status in statuses.items()}


def _get_kind(entry: os.DirEntry[str]) -> str:
    """Return the kind of `entry`, without a system call on most file systems."""
    if entry.is_symlink():
        return "link"
    return "file" if entry.is_file() else "dir" if entry.is_dir() else "other"


def _read_ctime(path: str) -> float:
    """Return the ctime of `path`, or 0 if it cannot be read."""
    # fuse-overlayfs answers lstat from a cache that predates the copy-up. This call refreshes it.
    statx_buffer = ctypes.create_string_buffer(STATX_STRUCT_BYTES)
    libc.statx(AT_FDCWD, os.fsencode(path), STATX_UNCACHED_LSTAT_FLAGS, STATX_BASIC_STATS, statx_buffer)
    try:
        return os.lstat(path).st_ctime
    except OSError:
        return 0


def _is_tracked(path: str) -> bool:
    return path not in UNTRACKED_PATHS


def _get_fingerprint(status: os.stat_result) -> tuple[int, ...]:
    """Return values that change with the file. The last is whether it is a directory."""
    is_directory = files.get_kind(status) == "dir"
    return status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns, is_directory


def _has_reliable_copy_up(filesystem_type: str) -> bool:
    """Return True if every change on this file system copies up the path and its parent directories."""
    if filesystem_type == "overlay":  # With redirect_dir, a rename does not copy up the directory's contents.
        try:
            with open("/sys/module/overlay/parameters/redirect_dir") as file:
                return file.read().strip() == "N"
        except OSError:
            return False
    return filesystem_type == "fuse.fuse-overlayfs"
