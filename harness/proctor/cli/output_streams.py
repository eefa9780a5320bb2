"""Standard output and error that never fail, so that a closed pipe or terminal does not end a run."""

import errno
import io
import sys
from typing import Any, TextIO


class _LossyFile(io.FileIO):
    """Discards its data once the reader is gone."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                raise
            return len(data)


def install_output_streams() -> None:
    """Replace `sys.stdout` and `sys.stderr`, unless the program that embeds the command has done so."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _wrap_stream(sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _wrap_stream(sys.stderr)


def _wrap_stream(stream: io.TextIOWrapper | None) -> TextIO:
    if stream is None:  # The descriptor was closed before the process started.
        return io.StringIO()
    buffer = io.BufferedWriter(_LossyFile(stream.fileno(), "w", closefd=False))
    is_line_buffered = stream.line_buffering or stream.write_through
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=is_line_buffered)
