"""Sends records to the host, which parses them in `trial/verification/pytest_records.py`.

The channel is a pipe, so no process in the sandbox can change or remove a record after it is sent.
"""

from __future__ import annotations

import json
import os
from binascii import crc32
from functools import lru_cache
from io import FileIO
from select import PIPE_BUF
from typing import Any

CHANNEL_PATH = os.environ.get("PROCTOR_REPORT_CHANNEL", "")
MAX_STRING_CHARS = 2000


class ReportChannel:
    """The channel of one pytest session. Raise OSError if this process's user cannot open it."""

    def __init__(self) -> None:
        self._pipe = _open_pipe()
        self._session_id = os.urandom(8).hex()
        self._encode_json = json.JSONEncoder().encode  # A test may replace `json.dumps`.

    def send_record(self, kind: str, **fields: Any) -> None:
        """Write one line of JSON. Its longest strings are shortened until the write is atomic."""
        max_chars = MAX_STRING_CHARS
        while True:
            record = {name: _shorten_value(value, max_chars) for name, value in fields.items()}
            line = self._encode_json({"session": self._session_id, "kind": kind, **record}) + "\n"
            if len(line) < PIPE_BUF:
                self._pipe.write(b"\n" + line.encode())  # The newline ends any other writer's partial line.
                return
            max_chars //= 2


@lru_cache(maxsize=1)
def _open_pipe() -> FileIO:
    """Open the pipe once, for the life of the process."""
    return FileIO(os.open(CHANNEL_PATH, os.O_WRONLY), "wb", closefd=False)


def _shorten_value(value: Any, max_chars: int) -> Any:
    """Return a string without lone surrogates, and without its middle if it exceeds `max_chars`."""
    if not isinstance(value, str):
        return value
    if len(value) > max_chars:
        checksum = crc32(value.encode(errors="replace"))  # Long test ids must stay distinct.
        value = f"{value[: max_chars // 2]}...{checksum:x}...{value[-max_chars // 2 :]}"
    return value.encode(errors="replace").decode()
