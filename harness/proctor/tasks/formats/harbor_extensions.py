"""Reads the files that Proctor adds to a Harbor or BenchFlow task: mocks.yaml and expected.yaml."""

import re
from typing import Any

from proctor.tasks.formats.directory import TaskDirectory
from proctor.tasks.formats.schema import MocksFile
from proctor.tasks.formats.settings_layer import SettingsLayer
from proctor.tasks.parsing.document import read_text

_CALL_CHECK_PATTERN = re.compile(r"^(must_\w+|call_order|call_counts|max_tool_calls):", re.MULTILINE)


def read_mocks_and_checks(directory: TaskDirectory) -> dict[str, Any]:
    """Return the `Task` fields from mocks.yaml and expected.yaml, where they exist."""
    layer = SettingsLayer(directory.context, directory.path, directory.suite_directory)
    if mocks_document := directory.read_yaml("mocks"):
        layer = layer.apply_mocks(mocks_document, mocks_document.validate(MocksFile))
    expected_documents = [
        document
        for stem in ("expected", "verifier/expected", "tests/expected")
        if not _is_test_data(directory, stem) and (document := directory.read_yaml(stem))
    ]
    if not expected_documents:
        return layer.task_fields
    if len(expected_documents) > 1:
        raise expected_documents[1].build_error(
            f"{expected_documents[0].path} also defines checks; keep one of the two"
        )
    return layer.task_fields | {"expected": layer.parse_expected(expected_documents[0])}


def _is_test_data(directory: TaskDirectory, stem: str) -> bool:
    """Return True if the YAML file `stem` is input to the task's test scripts, and has no call checks."""
    path = directory.find_path(f"{stem}.yaml") or directory.find_path(f"{stem}.yml")
    if not path or "/" not in stem or _CALL_CHECK_PATTERN.search(read_text(path)):
        return False
    scripts = (file for glob in ("*.py", "*.sh") for file in path.parent.rglob(glob) if file.is_file())
    return any(path.name.encode() in script.read_bytes() for script in scripts)
