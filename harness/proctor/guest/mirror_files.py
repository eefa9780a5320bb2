"""Creates and removes the files in a verifier's sandbox that represent the agent's live files."""

import contextlib
import os
import stat
from collections.abc import Callable, Mapping

from .live_files import Snapshot, get_descriptor_path, get_status, pin_path, write_snapshot
from .peer import AgentConnection

MAX_PINNED_FILES = 512
TEMPORARY_PREFIX = ".proctor-"


class MirrorFiles:
    """The verifier's side of a mirror. It never follows a symlink, which the agent's code could have made.

    A file is the tests' own if it changed after `start_time`, unless it is an inode that was registered here.
    """

    def __init__(self, agent: AgentConnection, start_time: float) -> None:
        self.root = os.open("/", os.O_PATH)
        self.start_time = start_time
        self.mounted_paths: set[str] = set()
        self.updated_paths: set[str] = set()
        """The paths that the agent's processes have changed, or can change without a copy."""
        self._agent = agent
        self._inodes: dict[str, tuple[int, int]] = {}
        self._pinned_descriptors: dict[str, int] = {}

    def register_path(self, path: str) -> None:
        """Record that the inode now at `path` represents the agent's file, even after it changes."""
        if status := get_status(self.root, path):
            self._inodes[path] = _get_identity(status)
        else:
            self._inodes.pop(path, None)

    def is_registered(self, path: str) -> bool:
        return path in self._inodes

    def is_private(self, path: str) -> bool:
        """Return True if the verifier created or wrote `path` for itself."""
        status = get_status(self.root, path)
        if status and path in self._inodes:
            return _get_identity(status) != self._inodes[path]
        return status is not None and status.st_ctime > self.start_time

    def is_pinned(self, path: str) -> bool:
        return path in self._pinned_descriptors

    def attach_mounts(self, staging_paths: Mapping[str, str], accepted_paths: list[str]) -> None:
        """Move the mount of each of `accepted_paths` there from its staging path. Remove the others."""
        for path, staging_path in staging_paths.items():
            self.mounted_paths.add(staging_path)
            with contextlib.suppress(OSError):
                if path in accepted_paths and not self.is_private(path):
                    self._rename_path(staging_path, path)
                    self.mounted_paths.add(path)
                    # The pytest plugin recognizes the agent's files by a recent ctime.
                    os.chmod(path, stat.S_IMODE(os.stat(path).st_mode))
            with contextlib.suppress(OSError):
                self.remove_path(staging_path)
                os.rmdir(os.path.dirname(staging_path))

    def replace_with_snapshot(self, path: str, snapshot: Snapshot) -> None:
        def create_file(temporary_path: str) -> None:
            os.mknod(temporary_path)
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, descriptor := os.open(temporary_path, os.O_PATH | os.O_NOFOLLOW))
                write_snapshot(descriptor, "", snapshot)

        self._replace_path(path, create_file)

    def replace_with_symlink(self, path: str, target: str) -> None:
        self._replace_path(path, lambda temporary_path: os.symlink(target, temporary_path))

    def replace_with_pin(self, path: str) -> None:
        """Link `path` to a descriptor of the agent's file, which the agent cannot redirect by renaming."""
        if len(self._pinned_descriptors) >= MAX_PINNED_FILES and not self.is_pinned(path):
            return
        with pin_path(self._agent.root, path) as pinned_path, contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(pinned_path, os.O_PATH))
            if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFDIR, stat.S_IFLNK):
                return
            if self.is_pinned(path) and os.path.islink(path):
                os.dup2(descriptor, self._pinned_descriptors[path], inheritable=False)
            else:
                descriptor = os.dup(descriptor)
                self.replace_with_symlink(path, get_descriptor_path(descriptor))
                self._pinned_descriptors[path] = descriptor

    def update_directory(self, path: str, status: os.stat_result) -> None:
        """Create the directory `path` if it is missing, and give it the owner and mode in `status`."""
        with pin_path(self.root, os.path.dirname(path)) as directory, contextlib.suppress(FileExistsError):
            os.mkdir(f"{directory}/{os.path.basename(path)}")
        with pin_path(self.root, path) as pinned_path:
            if os.path.isdir(pinned_path):
                os.chown(pinned_path, status.st_uid, status.st_gid)
                os.chmod(pinned_path, stat.S_IMODE(status.st_mode))

    def remove_path(self, path: str) -> None:
        """Remove `path` if it exists. Raise OSError if it is a directory that is not empty."""
        if path in self.mounted_paths:
            self.replace_with_symlink(path, ".")
        status = get_status(self.root, path)
        if status:
            with pin_path(self.root, os.path.dirname(path)) as directory:
                remove = os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink
                remove(f"{directory}/{os.path.basename(path)}")
        self._record_replacement(path)

    def _replace_path(self, path: str, create: Callable[[str], None]) -> None:
        """Atomically replace `path` with what `create` makes at the path that it receives."""
        parent, name = os.path.dirname(path), TEMPORARY_PREFIX + os.urandom(8).hex()
        with pin_path(self.root, parent) as directory:
            try:
                create(f"{directory}/{name}")
                self._rename_path(os.path.join(parent, name), path)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{directory}/{name}")

    def _rename_path(self, source: str, target: str) -> None:
        # Linux renames or replaces a mount point only for a process in another mount namespace.
        rename = self._agent.rename_path if self.mounted_paths & {source, target} else os.rename
        with (
            pin_path(self.root, os.path.dirname(source)) as source_directory,
            pin_path(self.root, os.path.dirname(target)) as target_directory,
        ):
            rename(
                f"{source_directory}/{os.path.basename(source)}",
                f"{target_directory}/{os.path.basename(target)}",
            )
        self.mounted_paths.discard(source)
        self._record_replacement(target)

    def _record_replacement(self, path: str) -> None:
        self.updated_paths.add(path)
        self.mounted_paths.discard(path)
        if self.is_pinned(path):
            os.close(self._pinned_descriptors.pop(path))
        self.register_path(path)


def _get_identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, stat.S_IFMT(status.st_mode)
