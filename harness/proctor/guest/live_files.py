"""Finds, reads and writes the files that the agent's processes use, which they can change at any time."""

import contextlib
import glob
import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .process import list_own_pids
from .users import PR_SET_DUMPABLE, libc, set_process_option

MAX_COPIED_BYTES = 32 * 1024**2
SQLITE_HEADER = b"SQLite format 3\0"
PATH_ARGUMENT_INDEXES = {"x86_64": {"2": 0, "257": 1}, "aarch64": {"56": 1}}
"""Of open() and openat(), by architecture and system call number."""


class Snapshot(NamedTuple):
    """The state of a regular file."""

    content: bytes
    mode: int
    owner: tuple[int, int]
    mtime_ns: int


def get_descriptor_path(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


@contextlib.contextmanager
def pin_path(root: int, path: str) -> Iterator[str]:
    """Yield a name for `path` below the directory descriptor `root`. No symlink is followed."""
    descriptor = os.dup(root)
    try:
        for name in filter(None, path.split("/")):
            parent_descriptor = descriptor
            descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent_descriptor)
            os.close(parent_descriptor)
        yield get_descriptor_path(descriptor)
    finally:
        os.close(descriptor)


def get_status(root: int, path: str) -> os.stat_result | None:
    """Return the lstat of `path` below `root`, or None if it does not exist or is being deleted."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), pin_path(root, path) as pinned_path:
        status = os.stat(pinned_path)
        return status if status.st_nlink else None
    return None


@contextlib.contextmanager
def _open_regular_file(root: int, path: str, flags: int) -> Iterator[int]:
    with pin_path(root, path) as pinned_path:
        if not os.path.isfile(pinned_path):
            raise FileNotFoundError(f"{path} is not a regular file")
        # Without O_NONBLOCK, a lease of the agent's would block the supervisor.
        descriptor = os.open(pinned_path, flags | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read_snapshot(root: int, path: str, byte_count: int | None = None) -> Snapshot | None:
    """Return the state of `path`, with the first `byte_count` bytes or all of them.

    Return None if it is not a regular file, or if that is more than MAX_COPIED_BYTES.
    """
    with (
        contextlib.suppress(FileNotFoundError, NotADirectoryError),
        _open_regular_file(root, path, os.O_RDONLY) as descriptor,
    ):
        status = os.fstat(descriptor)
        if (byte_count := byte_count or status.st_size) <= MAX_COPIED_BYTES:
            content, owner = os.read(descriptor, byte_count), (status.st_uid, status.st_gid)
            return Snapshot(content, stat.S_IMODE(status.st_mode), owner, status.st_mtime_ns)
    return None


def write_snapshot(root: int, path: str, snapshot: Snapshot) -> None:
    """Overwrite the regular file `path` in place, so that open descriptors and memory maps see `snapshot`."""
    with _open_regular_file(root, path, os.O_WRONLY) as descriptor:
        os.write(descriptor, snapshot.content)
        os.ftruncate(descriptor, len(snapshot.content))
        os.fchown(descriptor, *snapshot.owner)
        os.fchmod(descriptor, snapshot.mode)
        os.utime(descriptor, ns=(snapshot.mtime_ns, snapshot.mtime_ns))


def read_header(root: int, path: str) -> bytes | None:
    """Return enough of `path` to compare with SQLITE_HEADER, or None if it is not a readable regular file."""
    with contextlib.suppress(OSError):
        snapshot = read_snapshot(root, path, len(SQLITE_HEADER))
        return snapshot.content if snapshot else None
    return None


def find_open_paths(root: int) -> dict[str, bool]:
    """Return the FIFOs that the processes of the sandbox at `root` have open, and their writable files.

    The value is True if the file is locked or memory-mapped.
    """
    paths: defaultdict[str, bool] = defaultdict(bool)
    for directory in _list_process_directories(root):
        with contextlib.suppress(OSError), _assume_owner(f"{directory}/fd"):
            for entry in os.scandir(f"{directory}/fd"):
                with contextlib.suppress(OSError):
                    mode = entry.stat().st_mode
                    # The mode of the link is the descriptor's access mode.
                    is_writable = entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                    if stat.S_ISFIFO(mode) or (is_writable and stat.S_ISREG(mode)):
                        with open(f"{directory}/fdinfo/{entry.name}") as description:
                            paths[os.readlink(entry.path)] |= "\nlock:" in description.read()
            with open(f"{directory}/maps", errors="surrogateescape") as maps:
                rows = (line.rstrip("\n").split(maxsplit=5) for line in maps)
                paths |= {row[-1]: True for row in rows if row[1] == "rw-s"}
    return {path: paths[path] for path in paths if path.startswith("/") and not path.endswith(" (deleted)")}


def find_mountable_paths() -> dict[str, bool]:
    """Return the regular files that the processes of this sandbox can write.

    The value is True if a copy would not be equivalent: for a locked or mapped file, or one of SQLite's.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, root := os.open("/", os.O_PATH))
        return {
            path: is_locked_or_mapped or read_header(root, path.removesuffix("-wal")) == SQLITE_HEADER
            for path, is_locked_or_mapped in find_open_paths(root).items()
            if os.path.isfile(path)
        }


def list_live_paths(root: int, special_paths: list[str]) -> list[str]:
    """Return `find_open_paths`, and those of `special_paths` that are not FIFOs which nobody is opening."""
    # A thread that blocks in open() of a FIFO has no descriptor for it yet.
    opening_names = {
        _read_opening_name(thread_directory)
        for directory in _list_process_directories(root)
        for thread_directory in glob.glob(f"{directory}/task/*")
    }
    paths = list(find_open_paths(root))
    for path in special_paths:
        with contextlib.suppress(OSError):
            status = get_status(root, path)
            if status and (not stat.S_ISFIFO(status.st_mode) or os.path.basename(path) in opening_names):
                paths.append(path)
    return paths


def _list_process_directories(root: int) -> list[str]:
    proc_directory = f"{get_descriptor_path(root)}/proc"
    own_pids = set() if os.getpid() == 1 else {os.getpid(), *list_own_pids()}
    pids = {int(name) for name in os.listdir(proc_directory) if name.isdigit()} - {1, *own_pids}
    return [f"{proc_directory}/{pid}" for pid in sorted(pids)]


@contextlib.contextmanager
def _assume_owner(path: str) -> Iterator[None]:
    """Access files as the owner of `path`. Without CAP_SYS_PTRACE, /proc hides other users' files."""
    status = os.stat(path)
    libc.setfsgid(status.st_gid)
    libc.setfsuid(status.st_uid)
    try:
        yield
    finally:
        libc.setfsuid(0)
        libc.setfsgid(0)
        set_process_option(PR_SET_DUMPABLE, 0)  # A change of user resets this to fs.suid_dumpable.


def _read_opening_name(thread_directory: str) -> str:
    """Return the file name in the open() call in which a thread was suspended, or "" if there is none."""
    with (
        contextlib.suppress(OSError, LookupError, OverflowError),
        open(f"{thread_directory}/syscall") as file,
    ):
        number, *arguments = file.read().split()
        address = int(arguments[PATH_ARGUMENT_INDEXES[os.uname().machine][number]], 16)
        with open(f"{thread_directory}/mem", "rb", buffering=0) as memory:
            return os.path.basename(os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0]))
    return ""
