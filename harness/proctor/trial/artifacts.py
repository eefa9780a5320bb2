"""Stores files from a sandbox for review: regular files only, within limits, with a manifest."""

import errno
import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from proctor.errors import MachineError
from proctor.guest.priority import build_priority_key
from proctor.sandbox.bundle import FileBundle, FileEntry, TransferLimits
from proctor.utils.redaction import Redactor

MB = 1024 * 1024
ARTIFACT_LIMITS = TransferLimits(
    max_file_bytes=100 * MB, max_total_bytes=250 * MB, max_entries=10_000, by_priority=True
)
MAX_FILES = 2_000
MAX_DIRECTORY_DEPTH = 100
MAX_PATH_BYTES = 2_000
"""Well below PATH_MAX, since a trial may move to a longer --out when it returns from a node or is merged."""

# The first matching prefix applies: logs have their own directories, and all else goes under artifacts/.
_DESTINATION_PREFIXES = {"/logs/agent/": "agent/", "/logs/verifier/": "verifier/", "/": "artifacts/"}
_RENAMED_PATHS = {
    "verifier/reward.txt": "verifier/script-reward.txt",
    "verifier/reward.json": "verifier/script-reward.json",
}
_RESERVED_PATHS = ("artifacts/manifest.json", "verifier/reward.txt")
REDACTED_TEXT_SUFFIX = ".redacted.txt"
_CONTAINER_SIGNATURES = (b"PK\x03\x04", b"%PDF-")
"""A file with neither is not a binary document, whatever its suffix."""


class ArtifactStore:
    """Copies files into a trial's `directory`, and lists those that it copied and omitted."""

    def __init__(self, directory: Path, redactor: Redactor) -> None:
        self._directory = directory
        self._redactor = redactor
        self._copied_files: list[dict[str, Any]] = []
        self._omitted_files: list[dict[str, Any]] = []
        self._unlisted_count = 0

    def copy_files(self, bundle: FileBundle, entries: Sequence[FileEntry], path_prefix: str) -> None:
        """Copy `entries` of `bundle` to paths that start with `path_prefix`. The limits apply per call."""
        remaining_bytes = ARTIFACT_LIMITS.max_total_bytes
        file_count = 0
        self._unlisted_count += bundle.omitted_count
        compute_key = build_priority_key(entry.path for entry in entries)
        for entry in sorted(entries, key=lambda entry: compute_key(entry.path)):
            if entry.kind in ("dir", "gone"):
                continue
            omission_reason = _get_omission_reason(entry, remaining_bytes, file_count)
            if not omission_reason:
                omission_reason = self._copy_file(bundle, entry, path_prefix)
            if omission_reason:
                self.record_omission(entry.path, omission_reason, entry.size)
            else:
                remaining_bytes -= entry.size
                file_count += 1

    def remove_files(self, source_directory: str, path_prefix: str) -> None:
        """Delete the files that were copied from `source_directory` with `path_prefix`."""
        destination_prefix = path_prefix + _get_destination_path(source_directory + "/")
        retained_files = []
        for file in self._copied_files:
            if file["path"].startswith(destination_prefix):
                (self._directory / file["path"]).unlink()
            else:
                retained_files.append(file)
        self._copied_files = retained_files

    def record_omission(self, source_path: str, reason: str, size: int = 0) -> None:
        """List `source_path` in the manifest as not copied. Past MAX_FILES omissions, only count it."""
        if len(self._omitted_files) < MAX_FILES:
            source, reason = self._redactor.redact_value((source_path, reason), is_truncated=True)
            self._omitted_files.append({"source": source, "size": size, "reason": reason})
        else:
            self._unlisted_count += 1

    def write_manifest(self) -> None:
        manifest = {
            "schema_version": 1,
            "files": self._copied_files,
            "left_out": self._omitted_files,
            "left_out_unlisted": self._unlisted_count,
        }
        (self._directory / "artifacts/manifest.json").write_text(json.dumps(manifest, indent=1))

    def _copy_file(self, bundle: FileBundle, entry: FileEntry, path_prefix: str) -> str | None:
        """Store `entry` with secrets redacted. Return the reason if it is omitted."""
        if self._redactor.secrets and (reason := self._screen_container(bundle, entry, path_prefix)):
            return reason
        return self._write_file(entry.path, bundle.read_chunks(entry), path_prefix)

    def _screen_container(self, bundle: FileBundle, entry: FileEntry, path_prefix: str) -> str | None:
        """Return the reason to omit `entry` if it is a document or an archive that may contain a secret.

        Such a file cannot be redacted in place. A document's extracted text is stored instead.
        """
        from proctor.documents import extraction, unpacking

        file_format = extraction.get_document_format(entry.path)
        if file_format not in extraction.BINARY_FORMATS or not _has_container_signature(bundle, entry):
            file_format = unpacking.detect_archive_format(next(iter(bundle.read_chunks(entry)), b""))
        if not file_format:
            return None
        is_document = file_format in extraction.BINARY_FORMATS
        noun = "document" if is_document else "archive"
        content = b"".join(bundle.read_chunks(entry))
        try:
            names = extraction.find_document_secrets(content, file_format, self._redactor.secrets)
            if names and is_document:
                text = extraction.extract_document(content, file_format).text
                self._write_file(entry.path + REDACTED_TEXT_SUFFIX, [text.encode()], path_prefix)
        except (extraction.UnreadableDocumentError, MachineError) as error:
            return f"the {noun} cannot be scanned for secrets: {error}"
        return f"the {noun} contains the value of {', '.join(names)}" if names else None

    def _write_file(self, sandbox_path: str, chunks: Iterable[bytes], path_prefix: str) -> str | None:
        """Write `chunks` without overwriting any file. Return the reason if `sandbox_path` is unusable."""
        source = self._redactor.redact_value(sandbox_path)
        relative_path = _get_destination_path(source)
        if relative_path.casefold().startswith(_RESERVED_PATHS):
            return "the path is reserved by Proctor"
        if relative_path.count("/") > MAX_DIRECTORY_DEPTH:
            return f"the path is more than {MAX_DIRECTORY_DEPTH} directories deep"
        if len(relative_path.encode(errors="replace")) > MAX_PATH_BYTES:
            return f"the path exceeds {MAX_PATH_BYTES:,} bytes"
        relative_path = path_prefix + relative_path
        destination = self._directory / relative_path
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            with destination.open("x+b") as file:
                with self._redactor.wrap_sink(file.write) as write_chunk:
                    for chunk in chunks:
                        write_chunk(chunk)
                size = file.tell()
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256")
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise
            return f"the path cannot be created on the host: {error.strerror}"
        self._copied_files.append(
            {"source": source, "path": relative_path, "size": size, "sha256": digest.hexdigest()}
        )
        return None


def _has_container_signature(bundle: FileBundle, entry: FileEntry) -> bool:
    content = b"".join(bundle.read_chunks(entry))
    return any(signature in content for signature in _CONTAINER_SIGNATURES)


def _get_omission_reason(entry: FileEntry, remaining_bytes: int, file_count: int) -> str | None:
    """Return why the kind or size of `entry` prevents copying it after `file_count` files, or None."""
    if entry.kind == "link":
        return "the file is a symbolic link"
    if entry.kind != "file":
        return "the file is not a regular file"
    if entry.size > ARTIFACT_LIMITS.max_file_bytes:
        return f"the file size exceeds {ARTIFACT_LIMITS.max_file_bytes // MB} MB"
    if entry.size > remaining_bytes or not entry.has_data:
        return f"the total size exceeds {ARTIFACT_LIMITS.max_total_bytes // MB} MB"
    if file_count >= MAX_FILES:
        return f"the file count exceeds {MAX_FILES:,}"
    return None


def _get_destination_path(sandbox_path: str) -> str:
    """Return where the file at `sandbox_path` is stored, relative to its step's directory."""
    prefix = next(prefix for prefix in _DESTINATION_PREFIXES if sandbox_path.startswith(prefix))
    path = _DESTINATION_PREFIXES[prefix] + sandbox_path.removeprefix(prefix)
    return _RENAMED_PATHS.get(path, path)
