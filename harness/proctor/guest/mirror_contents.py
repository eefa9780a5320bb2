"""Keeps the verifier's copy of a regular file equal to the agent's file. The side that changed prevails."""

import contextlib
import os
from collections import Counter

from . import inotify
from .live_files import (
    SQLITE_HEADER,
    Snapshot,
    get_status,
    pin_path,
    read_header,
    read_snapshot,
    write_snapshot,
)
from .mirror_files import MirrorFiles

MAX_FILE_COST = 1000
"""The cost after which a file is linked instead. An update costs 1, and 1 more per BYTES_PER_COST."""
MAX_DATABASE_COST = 20_000
"""SQLite resolves symlinks itself, so it cannot open a database through a link to a descriptor."""
BYTES_PER_COST = 256 * 1024
COPY_MASK = inotify.IN_ATTRIB | inotify.IN_CLOSE_WRITE | inotify.IN_MOVE_SELF
SQLITE_SUFFIXES = ("-wal", "-shm", "-journal")
SQLITE_WRITE_VERSION = slice(18, 19)
SQLITE_WAL_VERSION = b"\2"


class ContentMirror:
    """Mirrors regular files between `copies` and the sandbox at the directory descriptor `agent_root`.

    Unless `is_writable`, the tests' changes stay in the copies.
    """

    def __init__(
        self, agent_root: int, copies: MirrorFiles, events: inotify.PausingInotify, is_writable: bool
    ) -> None:
        self._is_writable = is_writable
        self._agent_root = agent_root
        self._copies = copies
        self._events = events
        self._versions: dict[str, int] = {}
        """The hash of the snapshot that both sides last had."""
        self._wal_versions: dict[str, int | None] = {}
        """The same for the write-ahead log of a database. None if the agent had no log."""
        self._agent_inodes: dict[str, int] = {}
        self._costs: Counter[str] = Counter()

    def get_owner_path(self, path: str) -> str:
        """Return the path of the SQLite database whose log or index is `path`, or else `path` itself."""
        database_path = path.rpartition("-")[0]
        header = read_header(self._agent_root, database_path) if path.endswith(SQLITE_SUFFIXES) else None
        return database_path if header in (SQLITE_HEADER, b"") else path

    def watch_file(self, path: str, status: os.stat_result) -> None:
        """Start mirroring `path`, whose copy is current. `status` is that of the agent's file."""
        self._copies.register_path(path)
        self._agent_inodes[path] = status.st_ino
        if wal_snapshot := read_snapshot(self._copies.root, f"{path}-wal"):
            self._wal_versions[path] = hash(wal_snapshot)
        self._watch_agent_write(path)
        self._watch_copy(path, inotify.IN_MODIFY | inotify.IN_OPEN)

    def pin_file(self, path: str) -> None:
        """Replace the watched copy of `path` with a symlink to the agent's file, unless it is a database."""
        if read_header(self._agent_root, path) != SQLITE_HEADER:
            self._copies.replace_with_pin(path)
            self._watch_copy(path, 0)

    def update_file(self, path: str, status: os.stat_result) -> None:
        """Make both sides of `path` equal. `status` is that of the agent's file."""
        header = read_header(self._agent_root, path)
        is_database = header == SQLITE_HEADER
        is_pinned = self._copies.is_pinned(path)
        if is_pinned and self._is_writable and not get_status(self._copies.root, path):
            self._copies.remove_path(path)
            self._send_changes(path, None, None)
            return
        is_busy = self._costs[path] > (MAX_DATABASE_COST if is_database else MAX_FILE_COST)
        if is_busy and is_database:
            return
        if is_database or not is_pinned or not header:  # An empty file may become a database.
            self._watch_agent_write(path)
        if is_pinned and not is_database:
            self._copies.replace_with_pin(path)
            return
        self._costs[path] += 1 + status.st_size // BYTES_PER_COST
        self._watch_copy(path, 0 if is_busy else inotify.IN_MODIFY)  # IN_OPEN would report the next read.
        copy = None if path in self._copies.mounted_paths else read_snapshot(self._copies.root, path)
        copy_status = get_status(self._copies.root, path)
        if not copy:
            self._versions.pop(path, None)
        elif copy_status and copy_status.st_ctime <= self._copies.start_time:
            self._versions[path] = hash(copy)
            self._copies.register_path(path)
        is_shared = self._is_shared(path, status)
        if not (is_shared and self._send_changes(path, copy, copy_status)):
            # Another name of the copy could be a protected file.
            is_in_place = bool(is_shared and copy_status and copy_status.st_nlink == 1)
            self._receive_changes(path, is_in_place, is_busy)
        self._agent_inodes[path] = status.st_ino
        # A write through a memory map causes no event, so the file is also compared when a test opens it.
        self._watch_copy(path, 0 if is_busy else inotify.IN_MODIFY | inotify.IN_OPEN)

    def _is_shared(self, path: str, status: os.stat_result) -> bool:
        """Return True if the tests' changes to the copy of `path` apply to the agent's file with `status`."""
        return (
            self._agent_inodes.get(path) == status.st_ino
            and self._copies.is_registered(path)
            and not (self._copies.is_pinned(path) or path in self._copies.mounted_paths)
        )

    def _send_changes(self, path: str, copy: Snapshot | None, copy_status: os.stat_result | None) -> bool:
        """Apply the tests' changes to the agent's file. Return False if they have made none."""
        directory, name = os.path.split(path)
        if not copy_status:
            if self._is_writable and get_status(self._copies.root, directory):
                with pin_path(self._agent_root, directory) as agent_directory:
                    os.unlink(f"{agent_directory}/{name}")
                self._copies.register_path(path)
            return True
        if not copy:  # It is too large to send, and must not be replaced if the tests wrote it.
            return copy_status.st_ctime > self._copies.start_time
        # The two sides do not share SQLite's locks, and with a write-ahead log even a reader writes.
        has_wal = self._wal_versions.get(path) or get_status(self._agent_root, f"{path}-shm")
        if has_wal or hash(copy) == self._versions.get(path):
            return False
        if self._is_writable:
            write_snapshot(self._agent_root, path, copy)
            self._versions[path] = hash(copy)
        return True

    def remove_stale_journal(self, path: str) -> None:
        """Remove an outdated copy of the journal of `path`, with which SQLite would undo a transaction."""
        journal_path = f"{path}-journal"
        journal = (
            None if self._copies.is_private(journal_path) else read_snapshot(self._copies.root, journal_path)
        )
        if journal and journal != read_snapshot(self._agent_root, journal_path):
            self._copies.remove_path(journal_path)

    def _receive_changes(self, path: str, is_in_place: bool, is_busy: bool) -> None:
        snapshot = read_snapshot(self._agent_root, path)
        is_database = bool(snapshot and snapshot.content.startswith(SQLITE_HEADER))
        if snapshot and is_database and snapshot.content[SQLITE_WRITE_VERSION] == SQLITE_WAL_VERSION:
            self._receive_wal_database(path, snapshot)
        elif snapshot and hash(snapshot) == self._versions.get(path):
            return
        elif not snapshot or (not is_database and (is_busy or not self._events.can_pause_session())):
            self._copies.replace_with_pin(path)
        else:
            if is_in_place:
                write_snapshot(self._copies.root, path, snapshot)
                self._copies.updated_paths.add(path)
            else:
                self._copies.replace_with_snapshot(path, snapshot)
            self._versions[path] = hash(snapshot)

    def _receive_wal_database(self, path: str, snapshot: Snapshot) -> None:
        """Replace the database and its log. An open connection keeps the old files."""
        wal_snapshot = read_snapshot(self._agent_root, f"{path}-wal")
        versions = hash(snapshot), wal_snapshot and hash(wal_snapshot)
        if versions == (self._versions.get(path), self._wal_versions.get(path)):
            return
        self._copies.remove_path(f"{path}-shm")
        self._copies.remove_path(f"{path}-wal")
        if wal_snapshot:
            self._copies.replace_with_snapshot(f"{path}-wal", wal_snapshot)
        self._copies.replace_with_snapshot(path, snapshot)
        self._versions[path], self._wal_versions[path] = versions

    def _watch_agent_write(self, path: str) -> None:
        """Report one write to the agent's `path`, or to its log. A linked file then causes no more events."""
        for watched_path in path, f"{path}-wal":
            self._watch_file(self._agent_root, watched_path, inotify.IN_MODIFY | inotify.IN_ONESHOT)

    def _watch_copy(self, path: str, mask: int) -> None:
        if self._copies.is_pinned(path) and self._is_writable:
            with pin_path(self._copies.root, path) as link_path:
                self._events.add_watch(link_path, COPY_MASK, path)
        elif path not in self._copies.mounted_paths:
            self._watch_file(self._copies.root, path, COPY_MASK | mask)

    def _watch_file(self, root: int, path: str, mask: int) -> None:
        with contextlib.suppress(OSError), pin_path(root, path) as pinned_path:
            if os.path.isfile(pinned_path):
                self._events.add_watch(pinned_path, mask, path)
