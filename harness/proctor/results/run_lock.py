"""The lock on a run directory, which also shows whether a run is in progress.

A command that writes results holds an exclusive `flock`, which the kernel releases even after a SIGKILL.
A reader that needs the results to stay unchanged holds a shared one, briefly.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_RETRY_INTERVAL_SEC = 0.02


def acquire_write_lock(descriptor: int) -> None:
    """Lock `descriptor` exclusively, waiting for readers. Raise BlockingIOError if a writer has the lock."""
    while not _try_lock(descriptor, fcntl.LOCK_EX):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        time.sleep(_RETRY_INTERVAL_SEC)


@contextmanager
def try_read_lock(run_directory: Path) -> Iterator[bool]:
    """Yield False if a writer has locked `run_directory`. Otherwise yield True, and exclude writers."""
    descriptor = os.open(run_directory, os.O_RDONLY)
    try:
        yield _try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
