"""Saved versions of a suite, stored in `.proctor` beside the suite file or inside the suite directory."""

import difflib
import fcntl
import getpass
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from proctor.errors import UsageError
from proctor.tasks import loader
from proctor.tasks.model import Task
from proctor.utils.atomic_write import write_atomically
from proctor.utils.digest import hash_value
from proctor.utils.stored_models import SCHEMA_VERSION, StoredModel, load_stored_model

MAX_VERSION_BYTES = 1024**3
MAX_VERSION_FILES = 100_000
_EXCLUDED_NAMES = (".git", ".proctor", "__pycache__", "node_modules", "baseline.json")
_EXCLUDED_DIRECTORY_MARKERS = ("run.json", "pyvenv.cfg")
"""Files that identify a run directory and a virtual environment."""


def _validate_relative_path(path: str) -> str:
    if path.startswith("/") or {"..", ".git", ".proctor"} & set(path.split("/")):
        raise ValueError(
            f"the saved path {path!r} must stay inside the suite directory, and outside .git and .proctor"
        )
    return path


RelativePath = Annotated[str, AfterValidator(_validate_relative_path)]
EntryKind = Literal["file", "program", "link", "folder"]
FileManifest = dict[RelativePath, tuple[EntryKind, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]]]
"""Maps each path to its kind and the SHA-256 digest of its content."""


class Version(StoredModel):
    schema_version: int = SCHEMA_VERSION
    number: int
    saved_at: datetime
    author: str = ""
    message: str = ""
    tags: list[str]
    suites: dict[str, str]
    """Maps each suite id to a digest of its tasks."""
    roots: list[RelativePath]
    """The files and directories that were saved recursively."""
    files: FileManifest

    @property
    def name(self) -> str:
        return f"{self.number} ({', '.join(self.tags)})" if self.tags else str(self.number)


class VersionStore:
    """The versions of the suite file or directory at `path`. File contents are stored by digest."""

    def __init__(self, path: Path) -> None:
        if path.is_symlink():
            path = path.resolve()
        if path.name in ("task.md", "task.toml", "dataset.json"):
            path = path.parent
        is_directory = path.is_dir()
        self.path = path
        self._base_directory = path if is_directory else path.parent
        self._suite_root = "." if is_directory else path.name
        self._objects_directory = self._base_directory / ".proctor/objects"
        store_name = "folder" if is_directory else path.name
        self._versions_directory = self._base_directory / ".proctor/versions" / store_name

    def list_versions(self) -> list[Version]:
        """Return all versions, oldest first."""
        versions = [load_stored_model(Version, path) for path in self._versions_directory.glob("[0-9]*.json")]
        return sorted(versions, key=lambda version: version.number)

    def get_version(self, reference: str) -> Version:
        """Return the version for `reference`: a number, a tag or `latest`."""
        versions = self.list_versions()
        for version in reversed(versions):
            if reference in (str(version.number), "latest", *version.tags):
                return version
        recent_names = ", ".join(version.name for version in versions[-10:])
        hint = recent_names or "none; use `proctor versions save`"
        raise UsageError(f"{self.path} has no version {reference!r}; it has {hint}")

    def save_version(self, message: str = "", tag: str | None = None) -> tuple[Version, bool]:
        """Save the current files. Return the version, and whether it is new.

        If the files equal the latest version, `tag` is added to that version instead.
        """
        if tag is not None:
            _validate_tag(tag)
        roots, suite_digests = self._load_suite()
        with self._lock_store():
            versions = self.list_versions()
            manifest = self._build_manifest(roots, store_contents=True)
            is_new = not versions or versions[-1].files != manifest
            if is_new:
                version = _create_next_version(versions, message, roots, manifest, suite_digests)
            else:
                version = versions[-1]
            for other_version in versions:
                if tag in other_version.tags and other_version is not version:
                    raise UsageError(
                        f"the tag {tag!r} is already on version {other_version.number}; choose another tag"
                    )
            if tag and tag not in version.tags:
                version.tags.append(tag)
            self._write_version(version)
        return version, is_new

    def restore_version(self, reference: str) -> tuple[Version, Version | None]:
        """Restore the version for `reference`. Return it, and the backup of any unsaved edits."""
        version = self.get_version(reference)
        for _, digest in version.files.values():
            self._read_object(digest)  # Verify every object before any file is modified.
        with self._lock_store():
            backup_version = self._back_up_unsaved_edits(version)
            self._replace_files(version)
        return version, backup_version

    def iter_file_contents(self, version: Version) -> Iterator[tuple[str, str]]:
        """Yield the relative path and decoded content of each file in `version`."""
        for relative_path, (kind, digest) in sorted(version.files.items()):
            if kind != "folder":
                yield relative_path, _decode_for_display(self._read_object(digest))

    def iter_diff_lines(self, version: Version) -> Iterator[str]:
        """Yield a unified diff from `version` to the current files."""
        roots, _ = self._load_suite_leniently(version)
        old_manifest = version.files
        new_manifest = self._build_manifest(roots)
        for relative_path in sorted(old_manifest | new_manifest):
            if old_manifest.get(relative_path) == new_manifest.get(relative_path):
                continue
            old_content = b""
            new_content = b""
            if relative_path in old_manifest:
                _, digest = old_manifest[relative_path]
                old_content = self._read_object(digest)
            if relative_path in new_manifest:
                _, new_content = _read_entry(self._base_directory / relative_path)
            diff_lines = difflib.unified_diff(
                _decode_for_display(old_content).splitlines(),
                _decode_for_display(new_content).splitlines(),
                f"{relative_path} (version {version.number})",
                f"{relative_path} (now)",
                lineterm="",
            )
            yield from list(diff_lines) or [f"{relative_path} differs"]

    def _back_up_unsaved_edits(self, restored_version: Version) -> Version | None:
        """Save the current files as a new version, unless an existing version contains all of them."""
        roots, suite_digests = self._load_suite_leniently(restored_version)
        versions = self.list_versions()
        manifest = self._build_manifest(roots, store_contents=True)
        if not manifest or any(manifest.items() <= version.files.items() for version in versions):
            return None
        message = f"Unsaved edits, before restoring {restored_version.number}"
        backup_version = _create_next_version(versions, message, roots, manifest, suite_digests)
        self._write_version(backup_version)
        return backup_version

    def _replace_files(self, version: Version) -> None:
        """Make the files below `version.roots` equal to `version.files`."""
        current_manifest = self._build_manifest(version.roots)
        for relative_path, (kind, digest) in sorted(current_manifest.items(), reverse=True):
            path = self._resolve_path(relative_path)
            if version.files.get(relative_path) == (kind, digest):
                continue
            if kind == "folder":
                with suppress(OSError):  # The directory contains excluded files.
                    path.rmdir()
            else:
                path.unlink()
        for relative_path, (kind, digest) in sorted(version.files.items()):
            if current_manifest.get(relative_path) != (kind, digest):
                _write_entry(self._resolve_path(relative_path), kind, self._read_object(digest))

    def _load_suite(self) -> tuple[list[str], dict[str, str]]:
        """Return the roots to save (the suite and the files that it references) and the suite digests."""
        referenced_paths: set[Path] = set()
        tasks = loader.load([self.path], allow_env=os.environ, data_files=referenced_paths)
        roots = {self._suite_root}
        if self._suite_root != ".":
            referenced_paths.update(_iter_nested_paths(tasks))
            if self._suite_root == "cases.jsonl":
                referenced_paths.add(self.path.with_name("dataset.json"))
            base_directory = self._base_directory.resolve()
            for path in map(Path.resolve, referenced_paths):
                if path.is_relative_to(base_directory):
                    roots.add(path.relative_to(base_directory).as_posix())
        return sorted(roots), _compute_suite_digests(tasks)

    def _load_suite_leniently(self, version: Version) -> tuple[list[str], dict[str, str]]:
        """Like `_load_suite`, but add `version.roots`, and tolerate a suite that does not load."""
        try:
            roots, suite_digests = self._load_suite()
        except (UsageError, OSError):  # An invalid edit is the most likely reason for a restore.
            return sorted(set(version.roots)), {}
        return sorted({*roots, *version.roots}), suite_digests

    def _build_manifest(self, roots: Iterable[str], *, store_contents: bool = False) -> FileManifest:
        """Hash every entry below `roots`. With `store_contents`, also write each content as an object."""
        paths = list(dict.fromkeys(path for root in roots for path in _walk_tree(self._resolve_path(root))))
        if len(paths) > MAX_VERSION_FILES or sum(path.lstat().st_size for path in paths) > MAX_VERSION_BYTES:
            size = (
                f"{len(paths):,} files"
                if len(paths) > MAX_VERSION_FILES
                else f"{sum(path.lstat().st_size for path in paths):,} bytes"
            )
            raise UsageError(
                f"{self.path} exceeds the version limit of 1 GiB or {MAX_VERSION_FILES:,} files: "
                f"it has {size}"
            )
        manifest = {}
        for path in paths:
            kind, content = _read_entry(path)
            digest = hashlib.sha256(content).hexdigest()
            manifest[path.relative_to(self._base_directory).as_posix()] = (kind, digest)
            if store_contents:
                write_atomically(self._objects_directory / digest, content)
        return manifest

    def _read_object(self, digest: str) -> bytes:
        """Return the stored content for `digest`. Raise UsageError if it is missing or does not match."""
        path = self._objects_directory / digest
        if path.is_file():
            content = path.read_bytes()
            if hashlib.sha256(content).hexdigest() == digest:
                return content
        raise UsageError(f"{path} is missing or corrupt, so this version cannot be read")

    def _resolve_path(self, relative_path: str) -> Path:
        """Join `relative_path` to the base directory. Raise UsageError if a symlink leads outside it."""
        path = self._base_directory / relative_path
        if relative_path != "." and not path.parent.resolve().is_relative_to(self._base_directory.resolve()):
            raise UsageError(
                f"{path} resolves outside {self._base_directory} through a symlink; remove the symlink"
            )
        return path

    def _write_version(self, version: Version) -> None:
        path = self._versions_directory / f"{version.number}.json"
        write_atomically(path, version.model_dump_json(indent=1))

    @contextmanager
    def _lock_store(self) -> Iterator[None]:
        """Create the store's directories, and hold an exclusive lock on them."""
        self._versions_directory.mkdir(parents=True, exist_ok=True)
        self._objects_directory.mkdir(parents=True, exist_ok=True)
        # Git must not convert line endings in objects, because that would invalidate their digests.
        with (self._objects_directory / ".gitattributes").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write("* -text\n")
            yield


def find_matching_versions(paths: Sequence[Path], tasks: Sequence[Task]) -> dict[str, str]:
    """Map each suite of `tasks`, loaded from `paths`, to the name of the latest version that equals it."""
    if not paths:
        return {}
    versions = []
    for path in {*paths, *(task.source for task in tasks)}:
        with suppress(UsageError):  # A corrupt version must not prevent a run.
            versions += VersionStore(path).list_versions()
    if not versions:
        return {}
    current_digests = _compute_suite_digests(tasks)
    return {
        suite: version.name
        for version in sorted(versions, key=lambda version: version.saved_at)
        for suite, digest in version.suites.items()
        if digest == current_digests.get(suite)
    }


def _compute_suite_digests(tasks: Sequence[Task]) -> dict[str, str]:
    task_digests_by_suite: dict[str, dict[str, str]] = {}
    for task in tasks:
        task_digests_by_suite.setdefault(task.suite, {})[task.id] = task.digest
    return {suite: hash_value(task_digests) for suite, task_digests in task_digests_by_suite.items()}


def _validate_tag(tag: str) -> None:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", tag) or tag.isdigit() or tag == "latest":
        raise UsageError(
            f"invalid tag {tag!r}; use letters, digits, '.' and '-', such as v1.0, "
            "but not a number or `latest`"
        )


def _create_next_version(
    versions: list[Version],
    message: str,
    roots: list[str],
    manifest: FileManifest,
    suite_digests: dict[str, str],
) -> Version:
    author = ""
    with suppress(KeyError, OSError):
        author = getpass.getuser()
    return Version(
        number=versions[-1].number + 1 if versions else 1,
        saved_at=datetime.now(UTC),
        author=author,
        message=message.encode(errors="replace").decode(),
        tags=[],
        suites=suite_digests,
        roots=roots,
        files=manifest,
    )


def _iter_nested_paths(value: object) -> Iterator[Path]:
    """Yield every Path in `value`, recursing into lists and models."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _iter_nested_paths(item)
    elif isinstance(value, BaseModel):
        for field_value in vars(value).values():
            yield from _iter_nested_paths(field_value)


def _walk_tree(path: Path) -> Iterator[Path]:
    """Yield `path` and its descendants that are not excluded. Symlinks are not followed."""
    if path.is_symlink() or path.is_file():
        yield path
    elif path.is_dir():
        yield path
        for child in sorted(path.iterdir()):
            if not _is_excluded(child):
                yield from _walk_tree(child)


def _is_excluded(path: Path) -> bool:
    return path.name in _EXCLUDED_NAMES or any(
        os.path.exists(path / marker) for marker in _EXCLUDED_DIRECTORY_MARKERS
    )


def _read_entry(path: Path) -> tuple[EntryKind, bytes]:
    """Return the kind and content of `path`. The content of a symlink is its target."""
    if path.is_symlink():
        return "link", os.fsencode(os.readlink(path))
    if path.is_dir():
        return "folder", b""
    kind: EntryKind = "program" if path.stat().st_mode & stat.S_IXUSR else "file"
    return kind, path.read_bytes()


def _write_entry(path: Path, kind: EntryKind, content: bytes) -> None:
    if kind == "folder":
        path.mkdir(parents=True, exist_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "link":
        path.symlink_to(os.fsdecode(content))
        return
    write_atomically(path, content)
    if kind == "program":
        path.chmod(path.stat().st_mode | 0o111)


def _decode_for_display(content: bytes) -> str:
    if b"\0" in content:
        return f"({len(content):,} bytes of binary data)"
    return content.decode("utf-8-sig", "replace").replace("\r\n", "\n")
