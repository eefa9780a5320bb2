"""Shared by `shell`, `serve` and `record`: task selection and standard streams."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from proctor.errors import UsageError
from proctor.options import Options
from proctor.tasks import loader
from proctor.tasks.model import Task

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
READ_CHUNK_BYTES = 65536
MAX_LISTED_TASKS = 20
STDIN_FD = 0
STDOUT_FD = 1
STDERR_FD = 2


def load_single_task(path: Path, name: str | None, options: Options) -> Task:
    """Return the task in `path` whose id or key is `name`, or its only task if `name` is None."""
    tasks = loader.load([path], allow_env=options.allow_env, allow_mount=options.allow_mount)
    matches = [task for task in tasks if name in (None, task.id, task.key)]
    if len(matches) == 1:
        return matches[0]
    has_multiple_suites = len({task.suite for task in tasks}) > 1
    choices = [task.key if has_multiple_suites else task.id for task in matches or tasks]
    if len(choices) > MAX_LISTED_TASKS:
        choices[MAX_LISTED_TASKS:] = ["..."]
    problem = f"contains {len(matches)} tasks" if matches else f"has no task {name!r}"
    raise UsageError(f"{path} {problem}; after the path, name one of: {', '.join(choices)}")


async def read_stdin() -> bytes:
    """Return the next chunk of stdin, or b"" at EOF.

    Unlike asyncio's pipe transport, this supports regular files, and leaves a terminal in blocking mode.
    """
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    try:
        loop.add_reader(STDIN_FD, readable.set)
        await readable.wait()
    except PermissionError:  # epoll rejects regular files, which are always readable.
        await asyncio.sleep(0)
    finally:
        loop.remove_reader(STDIN_FD)
    return os.read(STDIN_FD, READ_CHUNK_BYTES)


def write_output(data: bytes, descriptor: int = STDOUT_FD) -> None:
    """Write all of `data` to `descriptor`, unbuffered."""
    with suppress(BrokenPipeError):  # The reader has exited, so stdin reaches EOF next.
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[os.write(descriptor, remaining) :]


async def iter_lines(read_chunk: Callable[[], Awaitable[bytes]]) -> AsyncIterator[bytes]:
    """Yield the lines from `read_chunk`. An MCP message is one line, and can exceed asyncio's line limit."""
    buffer = bytearray()
    while chunk := await read_chunk():
        *line_tails, remainder = chunk.split(b"\n")
        for line_tail in line_tails:
            yield bytes(buffer + line_tail)
            buffer.clear()
        buffer += remainder
        if len(buffer) > MAX_MESSAGE_BYTES:
            raise UsageError(
                f"a message exceeds {MAX_MESSAGE_BYTES >> 20} MB; send one JSON-RPC message per line"
            )
    if buffer:
        yield bytes(buffer)
