"""Cache keys, the on-disk cache directory, and an in-memory cache of asynchronous results."""

import asyncio
import fcntl
import hashlib
import os
from collections.abc import Awaitable, Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from proctor.errors import SandboxError
from proctor.sandbox.base import ImageLayer
from proctor.utils.digest import hash_tree

T = TypeVar("T")


def compute_cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def get_cache_directory() -> Path:
    """Return $PROCTOR_CACHE, or the default. Root's is outside its home, as bubblewrap runs as `nobody`."""
    if configured_directory := os.environ.get("PROCTOR_CACHE"):
        return Path(configured_directory).absolute()
    if os.getuid() == 0:
        return Path("/var/cache/proctor")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "proctor").absolute()


def lock_cache_directory() -> int:
    """Take a shared lock that blocks `proctor clean --cache`. Return the descriptor that holds it."""
    directory = get_cache_directory()
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


class AsyncCache:
    """Runs one computation per key, and shares its result or exception among all callers."""

    def __init__(self) -> None:
        self._futures: dict[Hashable, asyncio.Future[Any]] = {}

    async def get_or_compute(self, key: Hashable, compute: Callable[[], Awaitable[T]]) -> T:
        """Return the result for `key`, calling `compute` on a miss. A SandboxError is not cached."""
        if key not in self._futures:
            self._futures[key] = asyncio.ensure_future(compute())
        future = self._futures[key]
        try:
            result: T = await asyncio.shield(future)
        except SandboxError:  # Unlike an invalid Dockerfile, this may be transient.
            if self._futures.get(key) is future:
                del self._futures[key]
            raise
        return result

    async def get_tree_digest(self, path: Path | None) -> str | None:
        if path is None:
            return None
        return await self.get_or_compute(path, lambda: asyncio.to_thread(hash_tree, path))

    async def compute_layer_key(self, base_image_id: str, layer: ImageLayer) -> str:
        source_digest = await self.get_tree_digest(layer.source)
        return compute_cache_key(base_image_id, layer.path, layer.steps, source_digest)

    async def cancel_pending(self) -> None:
        """Cancel the unfinished computations, and wait for them."""
        for future in self._futures.values():
            future.cancel()
        await asyncio.gather(*self._futures.values(), return_exceptions=True)
