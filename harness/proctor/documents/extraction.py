"""Extracts a document in a worker process, so that no file can stall or exhaust the calling process."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from proctor.errors import MachineError

MAX_FILE_BYTES = 16 * 1024**2
MAX_CPU_SEC = 10.0
"""The limit is on CPU time, so that the load on the machine does not decide a check."""
MAX_ARCHIVE_CPU_SEC = 60.0
MAX_WORKER_COUNT = 4

BINARY_FORMATS = ("docx", "pptx", "xlsx", "pdf")
"""The formats that have no text other than the extracted text."""
_FORMAT_BY_SUFFIX = {
    **{f".{document_format}": document_format for document_format in BINARY_FORMATS},
    ".xlsm": "xlsx",
    ".ipynb": "notebook",
    ".md": "markdown",
    ".markdown": "markdown",
}


class UnreadableDocumentError(Exception):
    """The file is corrupt or exceeds a limit. The message is a clause, such as "it is larger than 16 MB"."""


@dataclass(frozen=True)
class ExtractedDocument:
    text: str
    preview: list[Any] | None
    """Strings and [tag, attributes, children] elements. None if it was not requested, or is too large."""
    headings: list[list[Any]]
    """The line number in `text`, the level and the title of each heading."""
    sheets: list[dict[str, Any]] | None = None
    """A workbook's preview: each sheet's `name`, and `cells` of [row, column, value, formula, is numeric]."""


def get_document_format(path: str) -> str | None:
    """Return the format that the suffix of `path` names, or None if it has no reader."""
    return _FORMAT_BY_SUFFIX.get(os.path.splitext(path)[1].lower())


def extract_document(
    content: bytes, document_format: str, *, with_preview: bool = False, max_cpu_sec: float | None = None
) -> ExtractedDocument:
    """Return the text of `content`. This blocks, and is thread-safe.

    Raise UnreadableDocumentError if `content` is at fault, and MachineError if the worker cannot run.
    """
    reply = _send_document(content, document_format, max_cpu_sec or MAX_CPU_SEC, with_preview=with_preview)
    return ExtractedDocument(**reply)


def find_document_secrets(content: bytes, document_format: str, secrets: Mapping[str, str]) -> list[str]:
    """Return the names of the `secrets` in `content`. Raise as `extract_document` does.

    `document_format` is one of BINARY_FORMATS, or the result of `detect_archive_format`.
    """
    max_cpu_sec = MAX_CPU_SEC if document_format in BINARY_FORMATS else MAX_ARCHIVE_CPU_SEC
    return list(_send_document(content, document_format, max_cpu_sec, secrets=secrets)["secret_names"])


def _send_document(
    content: bytes, document_format: str, max_cpu_sec: float, **fields: object
) -> dict[str, Any]:
    """Return a worker's reply for `content`. `fields` are added to the request's header."""
    if len(content) > MAX_FILE_BYTES and document_format in _FORMAT_BY_SUFFIX.values():
        raise UnreadableDocumentError(f"it is larger than {MAX_FILE_BYTES >> 20} MB")
    header = {"format": document_format, "size": len(content), "max_cpu_sec": max_cpu_sec, **fields}
    reply = _pool.send_request(json.dumps(header).encode() + b"\n" + content, max_cpu_sec)
    if "error" in reply:
        raise UnreadableDocumentError(reply["error"])
    return reply


class _WorkerPool:
    """Starts workers on demand and reuses them, because importing a parser costs more than most files."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self._idle_workers: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(MAX_WORKER_COUNT)

    def send_request(self, request: bytes, max_cpu_sec: float) -> dict[str, Any]:
        with self._slots:
            worker = self._acquire_worker()
            assert worker.stdin and worker.stdout
            try:
                with suppress(BrokenPipeError):
                    worker.stdin.write(request)
                    worker.stdin.flush()
                line = worker.stdout.readline()
                reply = (
                    json.loads(line) if line.endswith(b"\n") else _diagnose_exit(worker.wait(), max_cpu_sec)
                )
            except BaseException:
                _stop_worker(worker)
                raise
            if "error" in reply:  # It may be near its memory limit, which must not affect the next file.
                _stop_worker(worker)
            else:
                self._idle_workers.append(worker)
            return reply

    def stop_idle_workers(self) -> None:
        with self._lock:
            while self._idle_workers:
                _stop_worker(self._idle_workers.pop())

    def _acquire_worker(self) -> subprocess.Popen[bytes]:
        with self._lock:
            while self._idle_workers:
                worker = self._idle_workers.pop()
                if worker.poll() is None:
                    return worker
                _stop_worker(worker)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "proctor.documents.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # openpyxl imports NumPy if it is installed, whose threads would count towards the memory limit.
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C must not look like a crash that the file caused.
        )


def _diagnose_exit(exit_code: int, max_cpu_sec: float) -> dict[str, Any]:
    """Return the reply for a worker that exited without one. Raise MachineError unless the file caused it."""
    if exit_code == -signal.SIGPROF:
        return {"error": f"reading it takes more than {max_cpu_sec:g} seconds of CPU time"}
    if -exit_code in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return {"error": "it crashes the parser"}
    raise MachineError(
        f"the document reader exited with code {exit_code}; check the free memory, or reinstall Proctor"
    )


def _stop_worker(worker: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()


_pool = _WorkerPool()
atexit.register(_pool.stop_idle_workers)
os.register_at_fork(after_in_child=_pool.reset_state)
