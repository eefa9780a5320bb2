"""`proctor init --from-openapi`: writes a suite whose tools come from a specification."""

import os
from pathlib import Path
from typing import Any

from proctor.authoring.init import resolve_suite_path
from proctor.authoring.openapi_rules import draft_rules
from proctor.authoring.yaml_writer import create_file, require_new_yaml_path, to_yaml
from proctor.errors import UsageError
from proctor.tasks.formats.openapi.operations import MockedOperation, convert_operations
from proctor.tasks.formats.openapi.schemas import SchemaReader
from proctor.tasks.formats.schema import OpenApiSource
from proctor.tasks.parsing.document import read_document, read_text


def create_openapi_suite(
    path: Path, specification_path: Path, operation_names: list[str], tags: list[str]
) -> tuple[Path, list[Path]]:
    """Create the suite at `path`. Return the path to run, and the files created.

    A task can read only files in its suite's directory, so a specification from elsewhere is copied there.
    """
    path = resolve_suite_path(path)
    require_new_yaml_path(path)
    document = read_document(specification_path)
    content_by_path = {}
    relative_path = Path(os.path.relpath(specification_path.resolve(), path.parent.resolve()))
    if any(part.startswith(".") for part in relative_path.parts):
        relative_path = Path(f"{path.stem}.openapi{specification_path.suffix}")
        if (path.parent / relative_path).exists():
            raise UsageError(f"{path.parent / relative_path} already exists; pass it to --from-openapi")
        content_by_path[path.parent / relative_path] = read_text(specification_path)
    selection = {"openapi": relative_path.as_posix(), "operations": operation_names, "tags": tags}
    selection = {key: value for key, value in selection.items() if value}
    operations = convert_operations(document, OpenApiSource.model_validate(selection), document)
    draft = draft_rules(operations)
    sections = [
        "# Each operation answers with its example, unless a draft rule below replaces it.\n"
        + to_yaml({"tools": [selection, *filter(None, [draft.overlays])]}),
        "# The initial records. A nested collection has one list for each value of its path parameters.\n"
        + to_yaml({"state": draft.state}),
        "# Replace this case with your own.\n"
        + to_yaml({"cases": [_build_case(operations, draft.read_calls)]}),
    ]
    content_by_path[path] = "\n".join(sections)
    for file, content in content_by_path.items():
        create_file(file, content)
    return path, list(content_by_path)


def _build_case(operations: dict[str, MockedOperation], read_calls: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a case that reads a record or, if there is none, calls the first operation."""
    name, operation = next(iter(operations.items()))
    if read_calls:
        name, operation = read_calls[0]["tool"], operations[read_calls[0]["tool"]]
    parameters = operation.tool.parameters or {}
    example = SchemaReader(parameters).generate_example(parameters)
    arguments = {key: example.get(key) for key in parameters.get("required", ())}
    arguments |= read_calls[0]["args"] if read_calls else {}
    call = {"tool": name, "args": arguments}
    described_arguments = "".join(f", with {key} {value}" for key, value in arguments.items())
    return {
        "id": "first-call",
        "prompt": f"Call {name}{described_arguments}, and report the result.",
        "expected": {"must_call": [call]},
        "oracle": {"calls": [call], "answer": "The call succeeded."},
    }
