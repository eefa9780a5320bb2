"""Detects whether a sandbox has exceeded its limits on memory, processes or disk.

Docker enforces the first two with cgroups, whose event counters record each enforcement. Bubblewrap
has no cgroup, and neither backend has a disk quota, so the rest is measured. The engine's disk,
which its sandboxes share, can also run out before any of them reaches its limit.
"""

from __future__ import annotations

import os
import time

from .files import walk_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

MB = 1024 * 1024
BLOCK_BYTES = 512
UNLIMITED = 2**62
FILE_CLOCK_LAG_SEC = 0.02
"""File timestamps come from a coarser clock, and can be this far behind time.time()."""

# With less free space than this, a write may fail between two checks.
MIN_FREE_BYTES = 64 * MB
MIN_FREE_INODES = 1000

# Reported instead of an exceeded limit when the engine's disk runs out. They say who used most of it.
DISK_FILLED_BY_OTHERS = "disk-filled-by-others"
DISK_FILLED_BY_SANDBOX = "disk-filled-by-sandbox"
MEMORY_EXHAUSTED_BY_HOST = "memory-exhausted-by-host"
"""Reported when the machine's OOM killer kills a process of a sandbox that is within its limit."""
MIN_PEAK_RATIO_AT_LIMIT = 0.9
"""A cgroup's peak usage is slightly below its limit if the allocation that failed was large."""


class LimitMonitor:
    """Measures a sandbox's resource usage, from the time of construction, against its limits.

    With `has_soft_limits`, a process that the kernel kills at `memory_mb` is no violation, and `storage_mb`
    applies only to what remains at the end, unless the sandbox takes half of the disk's free space.
    """

    def __init__(
        self, memory_mb: int, processes: int, storage_mb: int, has_cgroup: bool, has_soft_limits: bool
    ) -> None:
        self.max_processes = processes
        self.has_cgroup = has_cgroup
        self.start_time = time.time() - FILE_CLOCK_LAG_SEC
        self._has_soft_limits = has_soft_limits
        self._max_memory_bytes = memory_mb * MB
        self._max_storage_bytes = storage_mb * MB
        self._storage_bytes = 0
        self._disk_used_bytes = _get_used_bytes("/")
        self._written_bytes = _count_written_bytes()
        self._initial_written_bytes = self._written_bytes
        self._initial_free_bytes, self._initial_free_inodes = self._get_free_space()
        self._initial_host_kill_count = 0 if has_cgroup else _read_counter("/proc/vmstat", "oom_kill")
        self._max_peak_storage_bytes = self._max_storage_bytes
        if has_soft_limits:
            self._max_peak_storage_bytes = max(self._max_storage_bytes, self._initial_free_bytes // 2)

    def find_exceeded_limit(self, was_command_killed: bool = False) -> str | None:
        """Return a description of the exceeded limit, a *_BY_* constant, or None.

        `was_command_killed` is whether a command has just died of a SIGKILL other than its timeout's.
        """
        if self.has_cgroup:
            has_oom_kill = _has_cgroup_event("oom_kill", "memory.events", "memory/memory.oom_control")
            has_reached_limit = has_oom_kill and self._has_reached_memory_limit()
            is_host_exhausted = has_oom_kill and not has_reached_limit
            exceeds_memory = has_reached_limit and not self._has_soft_limits
            exceeds_processes = _has_cgroup_event("max", "pids.events", "pids/pids.events")
            self._update_storage_estimate(self._max_peak_storage_bytes)
        else:
            process_paths = _list_process_paths()
            thread_count = sum(_read_counter(f"{path}/status", "Threads:") for path in process_paths)
            exceeds_processes = thread_count >= self.max_processes
            # The root is a tmpfs here, but as under Docker, only the files in /dev/shm count as memory.
            self._storage_bytes = _get_used_bytes("/") - self._disk_used_bytes
            non_resident_bytes = _get_used_bytes("/dev") + _count_unmapped_bytes(process_paths)
            max_resident_bytes = self._max_memory_bytes - non_resident_bytes
            exceeds_memory = _exceeds_resident_memory(process_paths, max_resident_bytes)
            is_host_exhausted = (
                was_command_killed
                and _read_counter("/proc/vmstat", "oom_kill") > self._initial_host_kill_count
            )
        if self._storage_bytes > self._max_peak_storage_bytes:
            return self._describe_storage_limit()
        if exceeds_memory:
            return f"{self._max_memory_bytes // MB} MB of memory (environment.memory_mb)"
        if exceeds_processes:
            return f"{self.max_processes} processes (environment.processes)"
        return MEMORY_EXHAUSTED_BY_HOST if is_host_exhausted else self._detect_full_disk()

    def find_exceeded_soft_limit(self) -> str | None:
        """Return a description of the soft limit that the sandbox exceeds now, or None."""
        if not (self._has_soft_limits and self.has_cgroup):
            return None
        self._update_storage_estimate(self._max_storage_bytes)
        return self._describe_storage_limit() if self._storage_bytes > self._max_storage_bytes else None

    def _describe_storage_limit(self) -> str:
        return f"{self._max_storage_bytes // MB} MB of disk (environment.storage_mb)"

    def _has_reached_memory_limit(self) -> bool:
        """Return True if this cgroup has run out of memory. Its `oom_kill` also counts the host's kills."""
        try:
            with open("/sys/fs/cgroup/memory/memory.max_usage_in_bytes", "rb") as file:
                return int(file.read()) >= MIN_PEAK_RATIO_AT_LIMIT * self._max_memory_bytes
        except OSError:  # Only cgroup v1 has that file, and only v2 has this counter.
            return _read_counter("/sys/fs/cgroup/memory.events", "oom") > 0

    def _get_free_space(self) -> tuple[int, int]:
        """Return the free bytes and inodes of `/`. A file system that reports a total of 0 is unlimited."""
        status = os.statvfs("/")
        free_bytes = status.f_bavail * status.f_frsize if status.f_blocks else UNLIMITED
        free_inodes = status.f_favail if status.f_files else UNLIMITED
        if not self.has_cgroup:  # The tmpfs of every sandbox uses the same memory.
            available_bytes = _read_counter("/proc/meminfo", "MemAvailable:") * 1024 or UNLIMITED
            free_bytes = min(free_bytes, available_bytes)
        return free_bytes, free_inodes

    def _update_storage_estimate(self, max_bytes: int) -> None:
        """Update an upper bound on the sandbox's disk usage, and measure it exactly above `max_bytes`.

        The counters overestimate: other sandboxes share the disk, and not every write goes to it.
        """
        disk_used_bytes = _get_used_bytes("/")
        written_bytes = _count_written_bytes()
        self._storage_bytes += max(
            0, disk_used_bytes - self._disk_used_bytes, written_bytes - self._written_bytes
        )
        self._disk_used_bytes = disk_used_bytes
        self._written_bytes = written_bytes
        if self._storage_bytes > max_bytes:
            self._storage_bytes = sum(self._measure_changed_files())

    def _detect_full_disk(self) -> str | None:
        """If the engine's disk is nearly full, return whether this sandbox or others used most of it."""
        free_bytes, free_inodes = self._get_free_space()
        lacks_bytes = free_bytes < MIN_FREE_BYTES
        lacks_inodes = free_inodes < MIN_FREE_INODES
        if not (lacks_bytes or lacks_inodes):
            return None
        file_sizes = self._measure_changed_files()
        # The write counter covers files that the sandbox has since deleted.
        consumed_bytes = max(sum(file_sizes), self._written_bytes - self._initial_written_bytes)
        if lacks_bytes and 2 * consumed_bytes > max(self._initial_free_bytes, MIN_FREE_BYTES):
            return DISK_FILLED_BY_SANDBOX
        if lacks_inodes and 2 * len(file_sizes) > max(self._initial_free_inodes, MIN_FREE_INODES):
            return DISK_FILLED_BY_SANDBOX
        return DISK_FILLED_BY_OTHERS

    def _measure_changed_files(self) -> list[int]:
        """Return the size in bytes of each file that this sandbox has created or modified."""
        # A deleted file occupies disk space for as long as it is open.
        all_files = [*_iter_open_files(_list_process_paths()), *walk_tree("/")]
        written_bytes = _count_written_bytes()
        sizes_by_inode = {}
        for path, status in all_files:
            if status.st_ctime < self.start_time or path.startswith("/memfd:"):
                continue
            size_bytes = status.st_blocks * BLOCK_BYTES
            # Cached data has no blocks yet, so st_size counts too, unless only a sparse file could have it.
            if status.st_size <= written_bytes:
                size_bytes = max(size_bytes, status.st_size)
            sizes_by_inode[status.st_dev, status.st_ino] = size_bytes
        return list(sizes_by_inode.values())


def _read_counter(path: str, label: str) -> int:
    """Return the integer after `label` in a file under /proc or /sys, or 0 if there is none."""
    try:
        with open(path, "rb") as file:
            tokens = file.read().split()
        return int(tokens[tokens.index(label.encode()) + 1])
    except (OSError, ValueError):
        return 0


def _has_cgroup_event(label: str, v2_file: str, v1_file: str) -> bool:
    return any(_read_counter(f"/sys/fs/cgroup/{file}", label) for file in (v2_file, v1_file))


def _get_used_bytes(mount_point: str) -> int:
    status = os.statvfs(mount_point)
    return (status.f_blocks - status.f_bfree) * status.f_frsize


def _list_process_paths() -> list[str]:
    """Return the /proc directory of each process except the supervisor."""
    return [f"/proc/{name}" for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def _count_written_bytes() -> int:
    """Return the bytes that all processes have written anywhere. A reaped process counts for its parent."""
    return sum(_read_counter(f"{path}/io", "wchar:") for path in ("/proc/1", *_list_process_paths()))


def _iter_open_files(process_paths: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    for path in process_paths:
        try:
            for descriptor in os.listdir(f"{path}/fd"):
                yield os.readlink(f"{path}/fd/{descriptor}"), os.stat(f"{path}/fd/{descriptor}")
        except OSError:
            continue


def _count_unmapped_bytes(process_paths: list[str]) -> int:
    """Return the bytes in memfds and System V shared memory, less what the processes report as RssShmem."""
    memfd_sizes = {
        status.st_ino: status.st_blocks * BLOCK_BYTES
        for name, status in _iter_open_files(process_paths)
        if "memfd:" in name
    }
    shared_bytes = sum(memfd_sizes.values())
    if process_paths and os.path.exists("/proc/sysvipc/shm"):
        with open("/proc/sysvipc/shm") as table:
            shared_bytes += sum(int(row.split()[-2]) for row in list(table)[1:])
    if not shared_bytes:
        return 0
    mapped_kb = sum(_read_counter(f"{path}/status", "RssShmem:") for path in process_paths)
    return max(0, shared_bytes - mapped_kb * 1024)


def _exceeds_resident_memory(process_paths: list[str], max_bytes: int) -> bool:
    rss_kb = {
        path: _read_counter(f"{path}/status", "RssAnon:") + _read_counter(f"{path}/status", "RssShmem:")
        for path in process_paths
    }
    if sum(rss_kb.values()) * 1024 <= max_bytes:
        return False
    # RSS counts a page once for each fork that shares it. PSS is exact, but slower to read.
    pss_kb = sum(_read_counter(f"{path}/smaps_rollup", "Pss:") or rss_kb[path] for path in process_paths)
    return pss_kb * 1024 > max_bytes
