"""Transfers files, and objects that refer to files, between machines that share no file system."""

import io
import os
import pickle
import re
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from ray.cloudpickle import CloudPickler

from proctor.agents.base import Agent
from proctor.guest.files import is_within
from proctor.sandbox.cache import compute_cache_key
from proctor.tasks.model import Task

CHUNK_BYTES = 8 * 1024 * 1024


def iter_tar_chunks(path: Path) -> Iterator[bytes]:
    """Yield a tar archive of `path` in chunks. The archive is empty if `path` does not exist.

    Only the last chunk is shorter than CHUNK_BYTES.
    """
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            if path.exists():
                archive.add(path.resolve(), os.path.basename(os.path.abspath(path)))
        file.seek(0)
        while len(chunk := file.read(CHUNK_BYTES)) == CHUNK_BYTES:
            yield chunk
    yield chunk


class TarReceiver:
    """Buffers the chunks of `iter_tar_chunks`, and extracts the archive into the parent of `destination`."""

    def __init__(self, destination: Path, extraction_filter: Literal["data", "fully_trusted"]) -> None:
        self._destination = destination
        self._extraction_filter = extraction_filter
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115  # Closed after the last chunk.

    def add_chunk(self, chunk: bytes) -> bool:
        """Append `chunk`. If it is the last one, extract the archive and return True."""
        self._file.write(chunk)
        if len(chunk) == CHUNK_BYTES:
            return False
        self._file.seek(0)
        with self._file, tarfile.open(fileobj=self._file) as archive:
            # tarfile fails if a concurrent extraction creates the same parent directory.
            self._destination.parent.mkdir(parents=True, exist_ok=True)
            archive.extractall(self._destination.parent, filter=self._extraction_filter)
        return True


def get_worker_path(path: Path) -> Path:
    """Return the location of a worker's copy of `path`, relative to the worker's directory.

    Each path has its own prefix, because one transferred path may contain another.
    """
    return Path(f"files/{compute_cache_key(path)}{os.path.abspath(path)}")


def restore_original_paths(message: str) -> str:
    """Replace each path of a worker's copy in `message` with the path of the original."""
    return re.sub(r"\S*/proctor-worker-[\w.]+/files/\w+", "", message)


@dataclass(frozen=True)
class PortablePickle:
    """A pickled object whose references to `paths` resolve to a worker's copies when it is loaded."""

    data: bytes
    paths: frozenset[Path]
    """The files and directories to upload before the object is loaded."""

    @classmethod
    def from_agent(cls, agent: Agent) -> "PortablePickle":
        """Pickle `agent`. Only its layers are uploaded: their original directories may contain secrets."""
        layer_sources = {layer.source for layer in agent.layers}

        def get_upload_root(value: object) -> Path | None:
            return value if isinstance(value, Path) and value in layer_sources else None

        return cls._from_object(agent, get_upload_root)

    @classmethod
    def from_task(cls, task: Task) -> "PortablePickle":
        """Pickle `task`. Every path in it is uploaded, except `task.source`."""
        compose = task.environment.compose

        def get_upload_root(value: object) -> Path | None:
            # A Compose project refers to its files by strings and relative paths, so it is uploaded whole.
            if compose and isinstance(value, str | Path) and is_within(str(value), [str(compose.folder)]):
                return compose.folder
            return value if isinstance(value, Path) and value is not task.source else None

        return cls._from_object(task, get_upload_root)

    @classmethod
    def _from_object(
        cls, instance: object, get_upload_root: Callable[[Any], Path | None]
    ) -> "PortablePickle":
        """Pickle `instance`. `get_upload_root` maps a nested value to the path to upload for it, if any."""
        upload_roots: set[Path] = set()

        class PathRemappingPickler(CloudPickler):
            def persistent_id(self, value: Any) -> bytes | None:
                root = get_upload_root(value)
                if root is None:
                    return None
                upload_roots.add(root)
                return pickle.dumps((type(value), get_worker_path(root) / Path(value).relative_to(root)))

        buffer = io.BytesIO()
        PathRemappingPickler(buffer).dump(instance)  # type: ignore[no-untyped-call]
        return cls(buffer.getvalue(), frozenset(upload_roots))

    def load_object(self, worker_directory: Path) -> Any:
        """Unpickle the object, with its paths resolved below `worker_directory`."""

        class PathRemappingUnpickler(pickle.Unpickler):
            def persistent_load(self, persistent_id: bytes) -> Any:
                value_type, relative_path = pickle.loads(persistent_id)
                return value_type(worker_directory / relative_path)

        return PathRemappingUnpickler(io.BytesIO(self.data)).load()
