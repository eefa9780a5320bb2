"""Keeps a path in a verifier's sandbox equal to the same path in the sandbox of the agent's processes.

| The agent's file | In the verifier's sandbox |
|---|---|
| Was open for writing when the agent exited, and still is | A bind mount of it, if the host made one |
| Is any other regular file, a directory or a symlink | A copy |
| Is a socket or FIFO, or cannot be copied in time | A symlink to a descriptor of it |

A file that the tests create is neither sent to the agent nor replaced, except by `_release_rotated_log`.
"""

import contextlib
import os
import stat
from collections import deque
from collections.abc import Iterator

from . import files, inotify, links
from .live_files import find_open_paths, get_status, pin_path, read_header
from .mirror_contents import ContentMirror
from .mirror_files import MirrorFiles
from .peer import AgentConnection

MAX_WATCHED_DIRECTORIES = 2000
"""At the start. As many new ones are watched."""
DIRECTORY_MASK = (
    inotify.IN_ATTRIB | inotify.IN_CLOSE_WRITE | inotify.IN_MOVE | inotify.IN_CREATE | inotify.IN_DELETE
)


class Mirror:
    """Mirrors the agent's files as of `start_time`. `excluded_paths` are not watched.

    No symlink is made to lead to `hidden_paths`. With `is_writable`, the tests can change the agent's files.
    `can_pause` is False if the tests will run in a process group that an event does not stop.
    """

    def __init__(
        self,
        agent: AgentConnection,
        start_time: float,
        excluded_paths: list[str],
        hidden_paths: list[str],
        is_writable: bool,
        can_pause: bool,
    ) -> None:
        self.events = inotify.PausingInotify()
        self.copies = MirrorFiles(agent, start_time)
        self.contents = ContentMirror(agent.root, self.copies, self.events, is_writable)
        self.excluded_paths = set(excluded_paths)
        self.link_paths: set[str] = set()
        """The symlinks that the agent made before the tests."""
        self._agent_root = agent.root
        self._can_update_in_time = can_pause and self.events.descriptor >= 0
        self._hidden_paths = hidden_paths
        self._directory_inodes: dict[str, int] = {}
        """The inode of each of the agent's directories that is watched."""
        pending_directories = deque(["/"])
        while pending_directories and len(self._directory_inodes) < MAX_WATCHED_DIRECTORIES:
            with contextlib.suppress(OSError):
                pending_directories += self._watch_directory(
                    pending_directories.popleft(), only_directories=True
                )

    def add_paths(self, paths: list[str]) -> None:
        """Start mirroring the files, sockets and FIFOs in `paths`, even outside the watched directories."""
        pinned_paths = () if self._can_update_in_time else find_open_paths(self._agent_root)
        for path in paths:
            with contextlib.suppress(OSError):
                status = get_status(self._agent_root, path)
                if not status or path in self.copies.mounted_paths or self.copies.is_private(path):
                    continue
                if not stat.S_ISREG(status.st_mode):
                    self.copies.replace_with_pin(path)
                elif self.contents.get_owner_path(path) == path:
                    self.contents.watch_file(path, status)
                    if path in pinned_paths:
                        self.contents.pin_file(path)

    def is_agent_symlink(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return _get_file_type(get_status(self._agent_root, path)) == stat.S_IFLNK
        return False

    def update_path(self, path: str, may_be_symlink: bool) -> list[str]:
        """Make both sides of `path` equal. Return the paths that must be updated next."""
        copies, parent = self.copies, os.path.dirname(path)
        self._release_rotated_log(path)
        if copies.is_private(path) or (copies.is_registered(parent) and copies.is_private(parent)):
            return []
        status = get_status(self._agent_root, path)
        file_type, copy_type = _get_file_type(status), _get_file_type(get_status(copies.root, path))
        if file_type == stat.S_IFREG:
            self.contents.remove_stale_journal(path)
        if status and path in copies.mounted_paths and self._is_mount_current(path, status):
            return []
        if copy_type == stat.S_IFDIR != file_type:
            if os.listdir(path):
                return self._list_entries(path, path)
            copies.remove_path(path)
        if file_type == stat.S_IFLNK:
            if may_be_symlink:
                self._update_symlink(path)
            return []
        if copy_type == stat.S_IFLNK and not copies.is_pinned(path) and not self._is_safe_change(path, None):
            return []
        if not status:
            copies.remove_path(path)
            is_last_entry = copy_type and not os.listdir(parent)
            return [parent] if is_last_entry else []  # The agent may have renamed the directory.
        if file_type == stat.S_IFDIR:
            return self._update_directory(path, status, is_new=copy_type != stat.S_IFDIR)
        if file_type == stat.S_IFREG:
            self.contents.update_file(path, status)
        else:
            copies.replace_with_pin(path)
        return []

    def _release_rotated_log(self, path: str) -> None:
        """Remove the empty file that the tests created after renaming `path`, if the agent has one there."""
        if (
            path in self.events.renamed_paths
            and self.copies.is_private(path)
            and read_header(self.copies.root, path) == b""
            and get_status(self._agent_root, path)
        ):
            self.events.renamed_paths.remove(path)
            self.copies.remove_path(path)

    def _watch_directory(self, path: str, only_directories: bool = False) -> list[str]:
        """Watch the agent's directory `path` if the verifier has it too. Return the agent's entries."""
        if _get_file_type(get_status(self.copies.root, path)) != stat.S_IFDIR:
            return []
        with pin_path(self._agent_root, path) as source:
            self._directory_inodes[path] = os.stat(source).st_ino
            self.events.add_watch(source, DIRECTORY_MASK | inotify.IN_ONLYDIR, path)
            self.copies.register_path(path)
            return self._list_entries(path, source, only_directories)

    def _list_entries(self, path: str, source: str, only_directories: bool = False) -> list[str]:
        names = [entry.name for entry in os.scandir(source) if not only_directories or entry.is_dir()]
        return sorted({os.path.join(path, name) for name in names} - self.excluded_paths)

    def _update_directory(self, path: str, status: os.stat_result, is_new: bool) -> list[str]:
        if is_new:
            self.copies.remove_path(path)
        self.copies.update_directory(path, status)
        is_watched = not is_new and self._directory_inodes.get(path) == status.st_ino
        if is_watched or len(self._directory_inodes) >= 2 * MAX_WATCHED_DIRECTORIES:
            return []
        return [*self._watch_directory(path), *self._list_entries(path, path)]

    def _is_mount_current(self, path: str, status: os.stat_result) -> bool:
        """A mount ends when the agent closes the file, because the tests cannot delete or rename it."""
        wal_path = f"{path}-wal"
        return (
            os.path.samestat(status, os.lstat(path))
            and (wal_path in self.copies.mounted_paths or not get_status(self._agent_root, wal_path))
            and path in find_open_paths(self._agent_root)
        )

    def _update_symlink(self, path: str) -> None:
        with pin_path(self._agent_root, os.path.dirname(path)) as directory:
            target = os.readlink(f"{directory}/{os.path.basename(path)}")
        if self._is_safe_change(path, target):
            self.copies.replace_with_symlink(path, target)

    def _is_safe_change(self, path: str, target: str | None) -> bool:
        """Return True if `path` may become a symlink to `target`, or cease to be one if that is None.

        That also redirects other symlinks. None may lead to a hidden path, or to one that the tests may own.
        """
        for link_path in {path, *self._iter_link_paths()}:
            traversed_paths = links.trace_path(link_path, {path: target})
            if path not in traversed_paths:
                continue
            if links.is_hidden(traversed_paths, self._hidden_paths):
                return False
            real_path = traversed_paths[-1]
            if target and (not get_status(self._agent_root, real_path) or self.copies.is_private(real_path)):
                return False
        return True

    def _iter_link_paths(self) -> Iterator[str]:
        """Yield each symlink that the agent, or its code in the verifier's sandbox, may have made."""
        yield from self.link_paths
        for path, status in files.walk_tree("/", lambda path: path not in self.excluded_paths):
            if stat.S_ISLNK(status.st_mode) and not self.copies.is_pinned(path):
                yield path


def _get_file_type(status: os.stat_result | None) -> int | None:
    return stat.S_IFMT(status.st_mode) if status else None
