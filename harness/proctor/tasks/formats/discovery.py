"""Distinguishes tasks from a project's other files, and invalid suites from files that are not suites."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from proctor.errors import TaskFileError
from proctor.tasks.formats.schema import SuiteFile
from proctor.tasks.parsing.diagnostics import MAX_DOCUMENT_BYTES
from proctor.tasks.parsing.document import Document, read_document

SUITE_SUFFIXES = (".yaml", ".yml", ".json")
_TASK_FILES = ("task.md", "task.toml")
_TASK_PART_NAMES = ("environment", "verifier", "oracle", "tests", "solution")
_GRADING_FILES = (
    "verifier/expected.yaml",
    "verifier/expected.yml",
    "verifier/test.sh",
    "verifier/test_outputs.py",
    "oracle/solve.sh",
    "oracle/calls.yaml",
)
_HARBOR_FILES = (
    "instruction.md",
    "tests/test.sh",
    "tests/test_outputs.py",
    "solution/solve.sh",
    "environment/Dockerfile",
)
_PROMPT_FILE_PATTERN = re.compile(r"(?i)(tasks?|prompt|instructions?)\.(md|markdown|txt)(\.txt)?")
_DATASET_CASE_PATTERN = re.compile(
    rb'(?=.*"expected": *\{)(?=.*"input": *\{[^{}]*"(query|text|instruction|task)":)'
    rb'(?=.*"(ground_truth|label|rubric|answer|must_call)":)'
)
_MAX_FIRST_LINE_BYTES = 1 << 16
_EXCLUDED_NAMES = ("__pycache__", "node_modules")
_SUITE_KEY_PATTERN = re.compile(rb"""(cases|prompt|expected|expected_substring|checks)["']?\s*:""")


def find_task_sources(path: Path) -> Iterator[Path]:
    """Yield the task directories and candidate suite files at or under `path`."""
    path.stat()  # Raises OSError if the path does not exist.
    if path.is_dir():
        yield from _walk_directory(path, set())
    elif path.name in _TASK_FILES or (
        path.name in ("task.yaml", "instruction.md") and describe_incomplete_task(path.parent)
    ):
        yield path.parent
    elif path.name == "dataset.json" and _is_supereval_dataset(path):
        yield path.with_name("cases.jsonl")
    else:
        yield path


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the sources under `directory`. `visited` holds real paths, to prevent symlink cycles."""
    real_path = directory.resolve()
    if real_path in visited:
        return
    visited.add(real_path)
    names = sorted(os.listdir(directory))
    if any(name in names for name in _TASK_FILES) or describe_incomplete_task(directory):
        yield directory
        return
    if "pyvenv.cfg" in names or ("run.json" in names and _is_run_directory(directory)):
        return
    is_dataset = "cases.jsonl" in names or (
        "dataset.json" in names and _is_supereval_dataset(directory / "dataset.json")
    )
    if is_dataset:
        yield directory / "cases.jsonl"
    for name in names:
        # supereval stores earlier copies of a dataset in versions/.
        if name.startswith(".") or name in _EXCLUDED_NAMES or (is_dataset and name == "versions"):
            continue
        path = directory / name
        if path.is_dir():
            yield from _walk_directory(path, visited)
        elif (path.suffix.lower() in SUITE_SUFFIXES and _is_suite_candidate(path)) or (
            path.suffix.lower() == ".jsonl" and not is_dataset and _starts_with_dataset_case(path)
        ):
            yield path


def describe_incomplete_task(directory: Path) -> str | None:
    """Return the problem and remedy if `directory`, which has no task.md or task.toml, is meant as a task."""
    names = os.listdir(directory)
    has_prompt = any(map(_PROMPT_FILE_PATTERN.fullmatch, names))
    if (
        "task.yaml" in names
        and not {"run-tests.sh", "solution.sh", "solution.yaml", "tests"}.isdisjoint(names)
        and re.search(rb"(?m)^(instruction|descriptions):", _read_searchable_bytes(directory / "task.yaml"))
    ):
        return "this is a Terminal-Bench 1 task; convert it with `harbor task migrate`"
    if any(os.path.exists(directory / name) for name in _GRADING_FILES) or (
        has_prompt and ("expected.yaml" in names or any(directory.glob("verifier/test_*.py")))
    ):
        return "the directory has a verifier but no task.md; add one with the prompt"
    # No one of these files is specific to Harbor, but two together are.
    harbor_parts = {Path(name).parts[0] for name in _HARBOR_FILES if os.path.exists(directory / name)}
    has_steps = "steps" in names and any(directory.glob("steps/*/instruction.md"))
    if has_steps or len(harbor_parts) >= 2:
        return "the directory has the files of a Harbor task, but no task.toml; add one, which may be empty"
    return None


def iter_nested_sources(task_directory: Path) -> Iterator[Path]:
    """Yield the tasks and suites directly inside `task_directory`, which a search does not enter."""
    for path in sorted(task_directory.iterdir()):
        if path.name.startswith(".") or path.name in _TASK_PART_NAMES:
            continue
        if any(os.path.isfile(path / name) for name in _TASK_FILES):
            yield path
        elif path.suffix.lower() in SUITE_SUFFIXES and _is_suite_candidate(path):
            with suppress(TaskFileError):
                root = read_document(path).value
                if isinstance(root, dict) and any(map(_is_complete_case, _list_mappings(root.get("cases")))):
                    yield path


def _is_run_directory(directory: Path) -> bool:
    return (directory / "trials").is_dir() or b'"started_at"' in _read_searchable_bytes(
        directory / "run.json"
    )


def _starts_with_dataset_case(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_DATASET_CASE_PATTERN.match(file.readline(_MAX_FIRST_LINE_BYTES)))


def _is_supereval_dataset(path: Path) -> bool:
    content = _read_searchable_bytes(path)
    return path.with_name("cases.jsonl").exists() or (
        b'"thresholds"' in content and b'"cases"' not in content
    )


def _read_searchable_bytes(path: Path) -> bytes:
    """Read `path` without its NUL bytes, so that a UTF-16 suite is detected and gets an encoding error."""
    if path.exists() and not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(min(MAX_DOCUMENT_BYTES, path.stat().st_size)).replace(b"\0", b"")


def _is_suite_candidate(path: Path) -> bool:
    """Search the raw bytes of `path` for suite keys, because a file with a syntax error may be a suite."""
    keys = set(_SUITE_KEY_PATTERN.findall(_read_searchable_bytes(path)))
    return b"cases" in keys or (b"prompt" in keys and len(keys) > 1) or path.name == "test_cases.json"


def is_suite_document(document: Document) -> bool:
    """Return True if `document`, found by a directory search, is intended as a suite, valid or not."""
    root = document.value
    if isinstance(root, list):
        return document.path.name == "test_cases.json" or any(map(_is_complete_case, root))
    if not isinstance(root, dict) or "run_id" in root:
        return False
    if "cases" not in root:
        return _is_complete_case(root) or any(
            _is_complete_case(mapping) for value in root.values() for mapping in _list_mappings(value)
        )
    cases = _list_mappings(root["cases"])
    if not cases:
        return set(root) <= set(SuiteFile.model_fields)
    return any(
        {"prompt", "messages", "checks"} & set(case)
        or (isinstance(case.get("expected"), dict) and "id" in case)
        for case in cases
    )


def _list_mappings(value: Any) -> list[dict[str, Any]]:
    """Return the mappings among `value` and its direct children."""
    if isinstance(value, dict):
        return [value, *(child for child in value.values() if isinstance(child, dict))]
    if isinstance(value, list):
        return [child for child in value if isinstance(child, dict)]
    return []


def _is_complete_case(value: Any) -> bool:
    """Return True if `value` is a mapping with a prompt and checks."""
    if not isinstance(value, dict) or "prompt" not in value:
        return False
    return "expected_substring" in value or "checks" in value or isinstance(value.get("expected"), dict)
