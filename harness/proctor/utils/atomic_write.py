"""Atomic file replacement."""

import os
from pathlib import Path


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` with `content`. A reader sees the old or the new content, even after a SIGKILL."""
    directory, name = os.path.split(path)  # pathlib would take as long as the write itself.
    temporary_path = os.path.join(directory, f".{name}.{os.getpid()}")
    with open(temporary_path, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    os.replace(temporary_path, path)
