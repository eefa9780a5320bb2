"""Tuning of Python's cyclic garbage collector."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

ALLOCATION_THRESHOLD = 20_000
"""At the default, collection takes 10% of start-up, and a quarter of a run with 512 concurrent trials."""


@contextmanager
def freeze_allocations() -> Iterator[None]:
    """Exclude every object that exists at the end of the block from collection. Use it for imports."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _RaisedThreshold:
    """Raises the threshold to ALLOCATION_THRESHOLD while any thread or task is inside its `with` block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._block_count = 0
        self._original_threshold = 0

    def __enter__(self) -> None:
        with self._lock:
            self._block_count += 1
            if self._block_count == 1:
                self._original_threshold = gc.get_threshold()[0]
                if 0 < self._original_threshold < ALLOCATION_THRESHOLD:  # 0 disables collection.
                    gc.set_threshold(ALLOCATION_THRESHOLD)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._block_count -= 1
            if not self._block_count:
                gc.set_threshold(self._original_threshold)


raised_collection_threshold = _RaisedThreshold()
