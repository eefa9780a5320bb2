"""Imports reviewed cases from a staged suite into another suite, atomically and only if the result loads."""

import codecs
import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from proctor.authoring.case_insertion import append_cases
from proctor.authoring.drafts import PROMPT_PLACEHOLDER
from proctor.authoring.yaml_writer import YAML_SUFFIXES
from proctor.errors import TaskFileError, UsageError
from proctor.tasks import loader
from proctor.tasks.parsing.document import Document, read_document
from proctor_mocks.values import is_json_equal

_FILE_LEVEL_KEYS = {"$schema", "id", "name", "description", "definitions", "thresholds", "cases"}
"""The top-level keys of a suite that are not defaults for its cases."""


def import_cases(
    staged_path: Path, suite_path: Path, selected_ids: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Append the cases of `staged_path` to `suite_path`: those in `selected_ids`, or all if it is empty.

    Return the ids that were added, and the ids that the suite already had.
    """
    staged = _read_suite(staged_path)
    _read_suite(suite_path)  # Reports a missing or invalid suite before its directory is opened.
    resolved_path = Path(os.path.realpath(suite_path))
    lock_fd = os.open(resolved_path.parent, os.O_RDONLY)
    try:
        fcntl.flock(lock_fd, fcntl.LOCK_EX)
        suite = _read_suite(suite_path)
        _require_same_defaults(staged, suite)
        new_cases, existing_ids = _select_cases(staged, suite, selected_ids)
        if new_cases:
            _rewrite_suite(suite, resolved_path, list(new_cases.values()))
    finally:
        os.close(lock_fd)
    return list(new_cases), existing_ids


def _read_suite(path: Path) -> Document:
    if path.suffix.lower() not in (*YAML_SUFFIXES, ".json"):
        raise UsageError(f"{path} is not a suite file; name a .yaml or .json file")
    suite = read_document(path)
    has_cases_key = isinstance(suite.value, dict) and "cases" in suite.value
    if not has_cases_key or not isinstance(suite.value["cases"], list | None):
        raise suite.build_error("this file is not a suite; it needs a list under `cases:`")
    return suite


def _iter_cases(suite: Document) -> Iterator[tuple[str, Document]]:
    """Yield the id and document of each case in `suite`."""
    if not suite.value["cases"]:
        return
    for case in suite["cases"]:
        case_id = case.find_nearest("id").get_literal_value() if isinstance(case.value, dict) else None
        if not isinstance(case_id, str):
            raise case.build_error("this case has no id; start it with `- id:`")
        yield case_id, case


def _require_same_defaults(staged: Document, suite: Document) -> None:
    for key, value in staged.value.items():
        if key not in _FILE_LEVEL_KEYS and not is_json_equal(value, suite.value.get(key)):
            raise staged[key].build_error(
                f"the top-level key `{key}` would not be imported; move it into the cases, or to {suite.path}"
            )


def _select_cases(
    staged: Document, suite: Document, selected_ids: Sequence[str]
) -> tuple[dict[str, Document], list[str]]:
    """Return the selected cases that are new, by id, and the ids of those that `suite` already has."""
    staged_cases = list(_iter_cases(staged))
    suite_cases = dict(_iter_cases(suite))
    if not staged_cases:
        raise staged.build_error("`cases` is empty, so there is nothing to import")
    if unknown_ids := set(selected_ids) - dict(staged_cases).keys():
        raise UsageError(
            f"{staged.path} has no case {min(unknown_ids)!r}; give --only the id of a staged case"
        )
    new_cases = {}
    existing_ids = []
    for case_id, case in staged_cases:
        if selected_ids and case_id not in selected_ids:
            continue
        if case.value.get("prompt") == PROMPT_PLACEHOLDER:
            raise case["prompt"].build_error(
                "`prompt` is still a placeholder; replace it with the agent's prompt"
            )
        existing = suite_cases.get(case_id)
        if existing is None:
            suite_cases[case_id] = case
            new_cases[case_id] = case
        elif is_json_equal(existing.value, case.value):
            existing_ids.append(case_id)
        else:
            raise case.build_error(
                f"{existing.path}:{existing.line} has another case with the id {case_id!r}; rename one"
            )
    return new_cases, existing_ids


def _rewrite_suite(suite: Document, resolved_path: Path, new_cases: list[Document]) -> None:
    """Replace `resolved_path`, the file of `suite`, with a validated copy that has `new_cases` appended."""
    if not os.access(resolved_path, os.W_OK):
        raise UsageError(f"{suite.path} is read-only; make it writable")
    original_content = resolved_path.read_bytes()
    bom = codecs.BOM_UTF8 if original_content.startswith(codecs.BOM_UTF8) else b""
    is_json = suite.path.suffix.lower() == ".json"
    new_source = append_cases(original_content.decode("utf-8-sig"), new_cases, is_json=is_json)
    # The copy is in the suite's directory, so that its relative paths resolve to the same files.
    temp_path = suite.path.with_name(f".import-{os.getpid()}{suite.path.suffix}")
    try:
        temp_path.write_bytes(bom + new_source.encode())
        _validate_new_suite(temp_path, suite, new_cases)
        shutil.copymode(resolved_path, temp_path)
        temp_path.replace(resolved_path)
    finally:
        temp_path.unlink(missing_ok=True)


def _validate_new_suite(temp_path: Path, suite: Document, new_cases: list[Document]) -> None:
    """Raise TaskFileError unless `temp_path` loads, and has only the content of `suite` and `new_cases`."""
    all_cases = [*(suite.value["cases"] or ()), *(case.value for case in new_cases)]
    try:
        is_intact = is_json_equal(read_document(temp_path).value, suite.value | {"cases": all_cases})
    except TaskFileError:
        is_intact = False
    if not is_intact:
        raise suite["cases"].build_error(
            "cannot append to this list without changing existing values;"
            " end the file with a newline, and write the list directly under `cases:`"
        )
    try:
        loader.load([temp_path])
    except TaskFileError as error:
        message = _remap_error_locations(str(error), temp_path, suite, new_cases)
        raise TaskFileError(f"{message}\nNothing was imported.") from None


def _remap_error_locations(message: str, temp_path: Path, suite: Document, new_cases: list[Document]) -> str:
    """Replace each `temp_path:LINE` in `message` with its location in the staged file or in `suite`."""
    start_lines = [case.line for case in read_document(temp_path)["cases"]][-len(new_cases) :]

    def remap_location(match: re.Match[str]) -> str:
        line = int(match[1])
        for start_line, case in zip(reversed(start_lines), reversed(new_cases), strict=True):
            if start_line <= line:
                return f"{case.path}:{case.line}"
        return f"{suite.path}:{line}"

    return re.sub(re.escape(str(temp_path)) + r":(\d+)", remap_location, message)
