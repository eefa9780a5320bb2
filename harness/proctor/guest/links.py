"""Resolves symlinks, and removes those that would make the verifier read files hidden from the agent."""

from __future__ import annotations

import os
import stat

from . import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from .users import UserAccount

MAX_SYMLINK_HOPS = 40
MAX_PATH_BYTES = 4000


def trace_path(path: str, assumed_targets: Mapping[str, str | None] | None = None) -> list[str]:
    """Return every directory and symlink that resolving `path` traverses, followed by its real path.

    `assumed_targets` overrides the target of a symlink. None there means that the path is not a symlink.
    """
    visited_paths = []
    current_path = "/"
    pending_components = path.split("/")[::-1]
    hop_count = 0
    while pending_components:
        current_path = os.path.normpath(os.path.join(current_path, pending_components.pop()))
        visited_paths.append(current_path)
        if assumed_targets and current_path in assumed_targets:
            target = assumed_targets[current_path]
        else:
            is_link = os.path.islink(current_path) and not files.is_within(current_path, ["/proc"])
            target = os.readlink(current_path) if is_link else None
        if target and hop_count < MAX_SYMLINK_HOPS:
            hop_count += 1
            current_path = "/" if target.startswith("/") else os.path.dirname(current_path)
            pending_components += target.split("/")[::-1]
    return [*dict.fromkeys(visited_paths), current_path]


def remove_unsafe_links(
    paths: Iterable[str], hidden_paths: Sequence[str], user: UserAccount | None
) -> list[str]:
    """Remove and return the symlinks in `paths` to `hidden_paths` or to files that a `user` cannot read."""
    unsafe_paths = {path for path in paths if os.path.islink(path) and _is_unsafe(path, hidden_paths, user)}
    for path in unsafe_paths:
        parent = os.path.dirname(path)
        files.ensure_permissions(parent, os.lstat(parent), 0o700)
        os.unlink(path)
    return sorted(unsafe_paths)


def is_hidden(traversed_paths: Sequence[str], hidden_paths: Sequence[str]) -> bool:
    """Return True if a symlink whose `trace_path` is `traversed_paths` may lead to one of `hidden_paths`."""
    return any(
        # The target of /proc/self depends on the reader.
        files.is_within(traversed, [*hidden_paths, "/proc"])
        # The kernel follows symlinks to paths that are too long to inspect with lstat.
        or len(os.fsencode(traversed)) > MAX_PATH_BYTES
        for traversed in traversed_paths
    )


def _is_unsafe(path: str, hidden_paths: Sequence[str], user: UserAccount | None) -> bool:
    traversed_paths = trace_path(path)
    if is_hidden(traversed_paths, hidden_paths):
        return True
    if user is None or user.uid == 0:
        return False
    return not all(_is_readable_by(traversed, user) for traversed in traversed_paths)


def _is_readable_by(path: str, user: UserAccount) -> bool:
    if not os.path.lexists(path):  # The verifier may create it later, unless `user` owns the directory.
        parent = os.path.dirname(path)
        return not os.path.isdir(parent) or (parent != "/tmp" and os.stat(parent).st_uid == user.uid)
    status = os.lstat(path)
    return status.st_uid == user.uid or bool(status.st_mode & stat.S_IROTH)
