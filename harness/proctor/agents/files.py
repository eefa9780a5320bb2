"""Selects the agent's files that enter the sandbox, and builds the image layers that install them."""

import os
import re
import shutil
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from proctor.agents.private_files import is_private_directory, is_private_file
from proctor.errors import UsageError
from proctor.sandbox.base import ImageLayer
from proctor.sandbox.requirements import build_pip_install_command, create_packages_layer
from proctor.utils.digest import hash_tree
from proctor.utils.temp_directories import create_locked_directory

MAX_FILES = 200_000
MAX_TOTAL_BYTES = 4 * 1024**3
_EXCLUDED_NAME_PATTERN = re.compile(
    r".*\.env|\.env[-_.].*|\.envrc|\.git|__pycache__|\..*_cache|\.proctor-spend-.*"
)


class AgentFileSnapshot:
    """A temporary copy of the agent's files, so that an edit during the run affects no trial."""

    def __init__(self, name: str, sources: Mapping[str, Path]) -> None:
        """`sources` maps each path under /agent to the host file or directory to copy there."""
        cleanup = ExitStack()
        self._temp_directory = cleanup.enter_context(create_locked_directory("agent"))
        weakref.finalize(self, cleanup.close)
        self._root = self._temp_directory / name
        self._sources = {destination: source.resolve() for destination, source in sources.items()}
        self._file_count = 0
        self._total_bytes = 0
        self.private_paths: list[Path] = []
        """The credentials and recordings that were not copied."""
        self._root.mkdir()
        try:
            for destination, source in self._sources.items():
                is_listed_as_private = destination != "." and is_private_directory(source)
                self._copy_tree(source, self._root / destination, None if is_listed_as_private else source)
        except OSError as error:
            raise UsageError(
                f"cannot copy the agent's files: {error}; check the path and its permissions"
            ) from None
        self.digest = hash_tree(self._root)

    def build_layers(self, install_commands: Sequence[str] | None) -> list[ImageLayer]:
        """Return the layers that put the files at /agent and run `install_commands` there.

        If `install_commands` is None, install requirements.txt: where possible in a separate layer,
        which stays cached when the code changes.
        """
        requirements = self._root / "requirements.txt"
        if install_commands is None and requirements.is_file():
            packages_layer = create_packages_layer("agent", requirements)
            if packages_layer.source == requirements:
                return [packages_layer, ImageLayer("/agent", self._root)]
            install_commands = [build_pip_install_command(requirements.name)]
        if not self._sources and not install_commands:
            return []
        return [ImageLayer("/agent", self._root, tuple(install_commands or ()))]

    def find_source_containing(self, path: Path) -> Path | None:
        """Return the copied host file or directory that is or contains `path`, or None."""
        real_path = path.resolve()
        return next((source for source in self._sources.values() if real_path.is_relative_to(source)), None)

    def _copy_tree(self, source: Path, destination: Path, filtered_root: Path | None) -> None:
        """Copy `source` recursively, without following links. Skip special files and excluded paths.

        Private files are skipped too, unless `filtered_root`, the source that contains them, is None.
        """
        self._file_count += 1
        self._total_bytes += source.lstat().st_size
        if self._file_count > MAX_FILES or self._total_bytes > MAX_TOTAL_BYTES:
            raise UsageError(
                f"the agent's files exceed {MAX_FILES:,} files or {MAX_TOTAL_BYTES // 1024**3} GB "
                f"at {source}; move the agent to a separate directory"
            )
        if destination.is_symlink():  # It is listed twice. Writing through it would escape the snapshot.
            destination.unlink()
        if source.is_symlink() or source.is_file():
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, destination, follow_symlinks=False)
        elif source.is_dir():
            destination.mkdir(parents=True, exist_ok=True)
            for child in source.iterdir():
                if child == self._temp_directory or _is_excluded(child):
                    continue
                if not (filtered_root and is_private_file(child, filtered_root)):
                    self._copy_tree(child, destination / child.name, filtered_root)
                elif not self._is_listed(child):
                    self.private_paths.append(child)

    def _is_listed(self, path: Path) -> bool:
        """Return True if a source that is itself private, and so is copied whole, is or contains `path`."""
        return any(
            path == source
            or (destination != "." and path.is_relative_to(source) and is_private_directory(source))
            for destination, source in self._sources.items()
        )


def _is_excluded(path: Path) -> bool:
    """Return True for secrets, caches, virtual environments, and sources of answers: git history and runs."""
    return bool(
        _EXCLUDED_NAME_PATTERN.fullmatch(path.name)
        or os.path.exists(path / "pyvenv.cfg")
        or (os.path.exists(path / "run.json") and os.path.exists(path / "trials"))
        or (path.name == "runs" and any(path.glob("*/run.json")))
    )
