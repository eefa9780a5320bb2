"""Embeds a trial's artifacts and logs in the page data: complete, truncated or by name only, by size."""

import filecmp
import os
from base64 import b64encode
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from posixpath import normpath
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import quote

if TYPE_CHECKING:
    from proctor.report.html.documents import DocumentPreviewer

MAX_ARTIFACT_BYTES = 4 * 1024**2
MAX_LOG_BYTES = 128 * 1024
"""Also the size to which an oversized artifact is truncated."""
MAX_TRIAL_BYTES = 12 * 1024**2
MAX_RUN_BYTES = 100 * 1024**2

_LOG_NAMES = ("verifier/test-stdout.txt", "agent/stderr.txt", "agent/stdout.txt")


def resolve_contained_file(root: str, relative_path: str) -> str | None:
    """Return the real path of `relative_path` if it is a regular file under `root`, or else None.

    `root` must be a real path. A run directory from another machine can contain any symlink or path.
    """
    if "\0" in relative_path:
        return None
    real_path = os.path.realpath(os.path.join(root, relative_path))
    return real_path if real_path.startswith(root + os.sep) and os.path.isfile(real_path) else None


class FileEmbedder:
    """Reads the files of one run, within MAX_TRIAL_BYTES for each trial and MAX_RUN_BYTES in total."""

    def __init__(self, run_directory: Path, run_duration_sec: float | None = None) -> None:
        """With `run_duration_sec`, the time for previews is limited to a fraction of it."""
        self._run_duration_sec = run_duration_sec
        self._root = os.path.realpath(run_directory)
        self._remaining_run_bytes = MAX_RUN_BYTES
        self._remaining_trial_bytes = 0

    @cached_property
    def _previewer(self) -> "DocumentPreviewer":
        from proctor.report.html.documents import DocumentPreviewer, compute_report_timeout

        if self._run_duration_sec is None:
            return DocumentPreviewer()
        return DocumentPreviewer(compute_report_timeout(self._run_duration_sec))

    def embed_trial_files(
        self, trial_directory: str, manifest: Any, expected_files: Mapping[str, str]
    ) -> dict[str, Any]:
        """Return the artifacts, logs and excluded files of the trial in `trial_directory`.

        `expected_files` maps an artifact's source path to the file that it is compared with. Those files and
        `trial_directory` are relative to the run directory.
        """
        self._remaining_trial_bytes = MAX_TRIAL_BYTES
        logs = self._embed_logs(trial_directory)
        stored_paths = {entry["source"]: entry["path"] for entry in manifest["files"]}
        exclusion_reasons = {entry["source"]: entry["reason"] for entry in manifest["left_out"]}
        artifacts = []
        for source, expected_path in expected_files.items():
            sandbox_path = _find_sandbox_path(source, stored_paths | exclusion_reasons)
            actual_path = None
            if sandbox_path in stored_paths:
                actual_path = f"{trial_directory}/{stored_paths.pop(sandbox_path)}"
            artifacts.append(self._embed_comparison(sandbox_path or source, actual_path, expected_path))
        for source, stored_path in stored_paths.items():
            if stored_path.startswith("artifacts/"):
                artifacts.append(self._embed_file(source, f"{trial_directory}/{stored_path}"))
            else:
                logs.append(self._embed_file(stored_path, f"{trial_directory}/{stored_path}"))
        return {
            "artifacts": artifacts,
            "logs": logs,
            "excluded": list(exclusion_reasons.items()),
            "unlisted_count": manifest["left_out_unlisted"],
        }

    def _embed_logs(self, trial_directory: str) -> list[dict[str, Any]]:
        """Embed each of the standard logs in `trial_directory` that is not empty."""
        logs = []
        for name in _LOG_NAMES:
            absolute_path = f"{self._root}/{trial_directory}/{name}"
            if os.access(absolute_path, os.F_OK) and os.path.getsize(absolute_path):
                logs.append(self._embed_file(name, f"{trial_directory}/{name}", MAX_LOG_BYTES))
        return logs

    def _embed_comparison(self, name: str, actual_path: str | None, expected_path: str) -> dict[str, Any]:
        """Embed the artifact at `actual_path`, and also the file at `expected_path` if the two differ."""
        entry = self._embed_file(name, actual_path) if actual_path else {"name": name, "missing": True}
        expected_file = resolve_contained_file(self._root, expected_path)
        if not expected_file:
            return entry
        actual_file = resolve_contained_file(self._root, actual_path) if actual_path else None
        is_same = actual_file is not None and filecmp.cmp(actual_file, expected_file, shallow=False)
        return entry | {"same": is_same, "expected": {} if is_same else self._embed_file(name, expected_path)}

    def _embed_file(self, name: str, path: str, max_bytes: int = MAX_ARTIFACT_BYTES) -> dict[str, Any]:
        """Return the page entry for `path`. It has no `data` if the trial or run limit is reached."""
        real_path = resolve_contained_file(self._root, path)
        if not real_path:
            return {"name": name, "missing": True}
        size = os.path.getsize(real_path)
        remaining_bytes = min(self._remaining_run_bytes, self._remaining_trial_bytes)
        entry = {"name": name, "path": path, "url": quote(os.fsencode(path)), "size": size}
        if min(size, MAX_LOG_BYTES) > remaining_bytes:
            return entry
        is_truncated = size > min(max_bytes, remaining_bytes)
        with open(real_path, "rb") as file:
            content = _read_head_and_tail(file, size) if is_truncated else file.read(size)
        document, document_size = self._previewer.build_preview(
            name, real_path, remaining_bytes - len(content)
        )
        if document:
            entry["document"] = document
        self._remaining_run_bytes -= len(content) + document_size
        self._remaining_trial_bytes -= len(content) + document_size
        return entry | {"data": b64encode(content).decode(), "truncated": is_truncated}


def _read_head_and_tail(file: BinaryIO, size: int) -> bytes:
    """Read MAX_LOG_BYTES from the start and end of `file`, with a marker in place of the middle."""
    half_size = MAX_LOG_BYTES // 2
    head = file.read(half_size)
    file.seek(-half_size, os.SEEK_END)
    return head + f"\n[... {size - MAX_LOG_BYTES:,} bytes omitted ...]\n".encode() + file.read(half_size)


def _find_sandbox_path(source: str, sandbox_paths: Iterable[str]) -> str | None:
    """Return the shortest of `sandbox_paths` that matches `source`, which can be relative to the workdir."""
    source = normpath(source)
    suffix = "/" + source.replace("../", "")
    matches = (path for path in sandbox_paths if path == source or path.endswith(suffix))
    return min(matches, key=len, default=None)
