"""Lists and reads the files of a task directory."""

from collections.abc import Iterator
from pathlib import Path

from proctor.tasks.model import Task

MAX_SOURCE_BYTES = 2 * 1024 * 1024


def list_private_files(task: Task) -> dict[str, Path]:
    """Return the files that the agent must not be able to read, by their paths in the task directory."""
    if task.line is not None:  # A case of a suite has no directory.
        return {}
    root = task.source.resolve()
    if task.steps:
        components = [component for step in task.steps for component in (step.verifier, step.oracle)]
    else:
        components = [task.verifier, task.oracle]
    directories = {root / "verifier", root / "oracle"}
    directories |= {component.folder for component in components if component and component.folder}
    paths = list(root.glob("mocks.y*ml"))
    for directory in directories:
        paths += iter_regular_files(directory)
    names = sorted({path.relative_to(root).as_posix() for path in paths if path.is_relative_to(root)})
    return {name: task.source / name for name in names}


def iter_regular_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`. Symlinks are skipped, because they can point to any host file."""
    if directory.is_symlink():
        return
    for path in sorted(directory.rglob("*")):
        if path.is_file() and not path.is_symlink() and "__pycache__" not in path.parts:
            yield path


def read_source_file(path: Path, max_bytes: int | None = MAX_SOURCE_BYTES) -> str:
    """Return the content of `path`, or "" if it is not a file or is larger than `max_bytes`."""
    if not path.is_file() or (max_bytes is not None and path.stat().st_size > max_bytes):
        return ""
    return path.read_text(encoding="utf-8-sig", errors="replace")
