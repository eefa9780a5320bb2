"""Runs one object's coroutines for callers in any thread or event loop."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class CoroutineExecutor:
    """Runs coroutines on `loop`. With no loop, it runs them in the caller's thread, and none may suspend."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop
        self._lock = threading.Lock()

    def run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Block until `coroutine` returns. The caller must not be in the thread of `loop`."""
        if self._loop:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        with self._lock:
            try:
                coroutine.send(None)
            except StopIteration as stop:
                result: T = stop.value
                return result
        coroutine.close()
        raise RuntimeError(f"{coroutine!r} suspended without an event loop")

    async def await_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if not self._loop:
            return self.run_coroutine(coroutine)
        if self._loop is asyncio.get_running_loop():
            return await coroutine
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))
