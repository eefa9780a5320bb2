"""Queries and starts processes on this machine."""

import asyncio
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def open_process_group(
    argv: Sequence[str], env: Mapping[str, str], cwd: str | None = None
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Start `argv` with piped input and combined output. If it outlasts the block, kill its process group."""
    process = await asyncio.create_subprocess_exec(
        *argv,
        env=env,
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()


def is_process_alive(pid: int) -> bool:
    """Return True if a process with `pid` exists, even if it belongs to another user."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
