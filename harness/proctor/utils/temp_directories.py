"""Temporary directories that a later process removes if their owner is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DIRECTORY_SUFFIX = ".held"
_LOCK_FILE_NAME = ".lock"


def remove_orphaned_directories() -> None:
    """Remove each directory from `create_locked_directory` whose lock is no longer held.

    A process id cannot identify the owner: containers may share a temporary directory but not a PID
    namespace.
    """
    for directory in Path(tempfile.gettempdir()).glob(f"proctor-*{_DIRECTORY_SUFFIX}"):
        with suppress(OSError), (directory / _LOCK_FILE_NAME).open("r+") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(directory)


@contextmanager
def create_locked_directory(label: str) -> Iterator[Path]:
    """Yield a temporary directory with `label` in its name, and hold its lock until it is removed."""
    remove_orphaned_directories()
    with tempfile.TemporaryDirectory(
        suffix=_DIRECTORY_SUFFIX, prefix=f"proctor-{label}-", ignore_cleanup_errors=True
    ) as directory:
        # The file is locked before it is renamed, so no other process can see an unlocked lock file.
        lock_descriptor, initial_path = tempfile.mkstemp(dir=directory)
        with open(lock_descriptor):
            fcntl.flock(lock_descriptor, fcntl.LOCK_EX)
            os.rename(initial_path, Path(directory, _LOCK_FILE_NAME))
            yield Path(directory).resolve()
