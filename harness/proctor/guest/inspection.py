"""Reports the facts that decide whether a changed file is restored: its content, and its package."""

from __future__ import annotations

import base64
import csv
import glob
import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress

from . import files

PackageRecord = tuple[str, str, str, str]
"""The installer's location (a site directory, or empty for the system's), name, version and file hash."""


def describe_files(paths: list[str], with_digest: bool) -> dict[str, tuple[str, bool, str]]:
    """Map each of `paths` that exists without traversing a symlink to its kind, `is_program` and digest.

    The digest covers the kind, the content or link target, and whether the file is executable.
    """
    parents = {os.path.dirname(path) for path in paths}
    real_parents = {parent for parent in parents if os.path.realpath(parent) == parent}
    descriptions = {}
    for path in paths:
        if os.path.dirname(path) not in real_parents:
            continue
        with suppress(OSError):
            status = os.lstat(path)
            kind = files.get_kind(status)
            digest = kind
            if kind == "link":
                digest += f":{os.readlink(path)}"
            elif kind == "file" and with_digest:
                digest += f":{status.st_mode & 0o111}:{_hash_file(path, 'sha256').hex()}"
            descriptions[path] = kind, _is_program(path), digest
    return descriptions


def _is_program(path: str) -> bool:
    """Return True if `path` leads to a script with a #! line, an ELF file, or another executable text."""
    if not os.path.isfile(path):
        return False
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if (file.read(4) or b"").startswith((b"#!", b"\x7fELF")):
            return True
    return bool(os.stat(path).st_mode & stat.S_IXUSR) and "." not in os.path.basename(path)


def is_text_file(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.read(1024)


def _hash_file(path: str, algorithm: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).digest()


def find_packages(paths: list[str]) -> dict[str, tuple[str, str, str, bool]]:
    """Map each of `paths` that dpkg or pip lists to its package's location, name and version.

    The last value is whether the file is as the record describes it.
    """
    requested_paths = set(paths)
    records = {**dict(_iter_dpkg_records(requested_paths)), **dict(_iter_pip_records(requested_paths))}
    return {path: (*record[:3], _matches_hash(path, record[3])) for path, record in records.items()}


def _matches_hash(path: str, recorded_hash: str) -> bool:
    if not recorded_hash:
        return os.path.lexists(path)
    if not os.path.isfile(path):
        return False
    if recorded_hash.startswith("sha256="):
        return recorded_hash[7:] == base64.urlsafe_b64encode(_hash_file(path, "sha256")).decode().rstrip("=")
    return recorded_hash == _hash_file(path, "md5").hex()


def _read_text(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, errors="surrogateescape") as file:
        return file.read(64 * 1024**2)


def _resolve_parent(path: str) -> str:
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _iter_dpkg_records(paths: Collection[str]) -> Iterator[tuple[str, PackageRecord]]:
    names = {os.path.basename(path) for path in paths}
    for stanza in _read_text("/var/lib/dpkg/status").split("\n\n"):
        fields = dict(re.findall(r"(?m)^(Package|Version|Architecture): (\S+)$", stanza))
        name = fields.get("Package", "")
        for stem in name, f"{name}:{fields.get('Architecture')}":
            listed_paths = _read_text(f"/var/lib/dpkg/info/{stem}.list").splitlines()
            matches = [path for path in listed_paths if path.rpartition("/")[2] in names]
            if not matches:
                continue
            hashes = dict(re.findall(r"(?m)^ (/.*) ([0-9a-f]{32})", stanza))  # Configuration files.
            for line in _read_text(f"/var/lib/dpkg/info/{stem}.md5sums").splitlines():
                hashes[f"/{line[34:]}"] = line[:32]
            for path in matches:
                if (real_path := _resolve_parent(path)) in paths and not os.path.isdir(real_path):
                    yield real_path, ("", name, fields.get("Version", ""), hashes.get(path, ""))


def _iter_pip_records(paths: Collection[str]) -> Iterator[tuple[str, PackageRecord]]:
    directories = {glob.escape(parent) for path in paths for parent in files.iter_parents(path)}
    record_paths = {
        _resolve_parent(record_path)
        for directory in directories
        for pattern in ("*.dist-info/RECORD", "lib*/python*/*-packages/*.dist-info/RECORD")
        for record_path in glob.glob(f"{directory}/{pattern}")
    }
    for record_path in sorted(record_paths):
        site_directory, metadata_name = os.path.split(os.path.dirname(record_path))
        name, _, version = metadata_name.removesuffix(".dist-info").partition("-")
        with suppress(csv.Error):
            for row in csv.reader(_read_text(record_path).splitlines()):
                if len(row) > 1 and (path := os.path.normpath(os.path.join(site_directory, row[0]))) in paths:
                    yield path, (site_directory, name, version, row[1])
