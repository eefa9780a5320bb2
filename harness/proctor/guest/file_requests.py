"""The host's requests to inspect or modify files that need none of the supervisor's state."""

from __future__ import annotations

import os

from . import aliases, files, links

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class FileRequests:
    """Request handlers; see `Supervisor`."""

    def query_symlink_chains(self, paths: list[str]) -> Any:
        return {path: links.trace_path(path) for path in paths if os.path.exists(path)}

    def query_listings(self, paths: list[str]) -> Any:
        return {path: os.listdir(path) for path in paths if os.path.isdir(path)}

    def query_descendants(self, paths: list[str]) -> Any:
        return {root: [path for path, _ in files.walk_tree(root)] for root in paths}

    def query_descriptions(self, paths: list[str], with_digest: bool) -> Any:
        from .inspection import describe_files

        return describe_files(paths, with_digest)

    def query_packages(self, paths: list[str]) -> Any:
        from .inspection import find_packages

        return find_packages(paths)

    def query_scripts(self, paths: list[str]) -> Any:
        from .inspection import is_text_file

        return dict.fromkeys(filter(is_text_file, paths))

    def query_aliases(self, paths: list[str]) -> Any:
        return aliases.describe_aliases(paths)

    def query_versions(self, paths: list[str]) -> Any:
        return {path: aliases.read_version(path) for path in paths}

    def do_remove_paths(self, _: int, paths: list[str]) -> Any:
        files.remove_paths(paths)
        return {}

    def do_update_ctimes(self, _: int, paths: list[str]) -> Any:
        for path in filter(os.path.lexists, paths):
            status = os.lstat(path)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
        return {}
