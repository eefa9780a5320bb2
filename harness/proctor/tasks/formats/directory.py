"""Loads a task directory: task.md, with optional mocks.yaml, environment/, verifier/ and oracle/."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from proctor.errors import TaskFileError
from proctor.tasks.formats.context import LoadContext
from proctor.tasks.formats.discovery import iter_nested_sources
from proctor.tasks.formats.expected_block import reject_omitted_checks
from proctor.tasks.formats.schema import FrontMatter, MocksFile, OracleFile
from proctor.tasks.formats.settings_layer import SettingsLayer, complete_task_fields
from proctor.tasks.formats.unused_checks import reject_unused_checks
from proctor.tasks.model import Environment, Oracle, Verifier
from proctor.tasks.naming import sanitize_name
from proctor.tasks.parsing.diagnostics import build_file_error
from proctor.tasks.parsing.document import Document, parse_yaml, read_text

_FRONT_MATTER_DELIMITER_PATTERN = re.compile(r"^---[ \t]*$\n?", re.MULTILINE)


class TaskDirectory:
    """Accesses the files of a task directory, and rejects symlinks to other files on the host."""

    def __init__(self, path: Path, context: LoadContext) -> None:
        self.path = path
        self.context = context
        self.suite_directory = path.resolve().parent

    def find_path(self, name: str) -> Path | None:
        """Return the real path of the relative path `name`, or None if it does not exist."""
        if not os.path.lexists(self.path / name):
            return None
        return self.context.resolve_path(Document(self.path / name, None), name, self.path, self.path)

    def read_yaml(self, stem: str) -> Document | None:
        """Parse `stem`.yaml or `stem`.yml. Return None if neither exists, or the file is empty."""
        names = [name for name in (f"{stem}.yaml", f"{stem}.yml") if self.find_path(name)]
        if not names:
            return None
        location = Document(self.path / names[-1], None)
        if len(names) > 1:
            raise location.build_error(f"{names[0]} also exists; keep one of the two")
        document = self.context.read_data_file(location, names[0], self.path, self.suite_directory)
        return None if document.value is None else document


def read_front_matter(directory: TaskDirectory, name: str) -> tuple[Document, str]:
    """Return the front matter of the Markdown file `name` (an empty mapping if it has none) and its body."""
    path = directory.path / name
    text = read_text(directory.find_path(name) or path)
    preamble, *sections = _FRONT_MATTER_DELIMITER_PATTERN.split(text, maxsplit=2)
    if not sections or preamble.strip():
        return Document(path, {}), text.strip()
    if len(sections) == 1:
        raise build_file_error(path, 1, "the front matter is not terminated; close it with a line of `---`")
    yaml_text, body = sections
    front_matter = parse_yaml(yaml_text, path, preamble.count("\n") + 2)
    if front_matter.value is None:
        front_matter = Document(path, {})
    return front_matter, body.strip()


def get_identity_fields(path: Path) -> dict[str, Any]:
    """Return the `id`, `suite`, `source` and `line` fields of the task in the directory `path`."""
    absolute_path = Path(os.path.abspath(path))
    suite = sanitize_name(absolute_path.parent.name or "tasks")
    return {"id": sanitize_name(absolute_path.name), "suite": suite, "source": path, "line": None}


def load_task_directory(path: Path, front_matter: Document, prompt: str, context: LoadContext) -> None:
    """Add the task in the directory `path`, whose task.md has `front_matter` and `prompt`, to `context`."""
    directory = TaskDirectory(path, context)
    settings = front_matter.validate(FrontMatter)
    reject_omitted_checks(front_matter)
    layer = SettingsLayer(context, path, directory.suite_directory).apply_settings(front_matter, settings)
    if mocks_document := directory.read_yaml("mocks"):
        layer = layer.apply_mocks(mocks_document, mocks_document.validate(MocksFile))
    fields: dict[str, Any] = (
        layer.task_fields | get_identity_fields(path) | {"prompt": prompt, "thresholds": settings.thresholds}
    )
    fields["environment"] = _build_environment(
        directory, front_matter, fields.get("environment", Environment())
    )
    fields["oracle"] = _read_oracle(directory)
    if expected_document := directory.read_yaml("verifier/expected"):
        fields["expected"] = layer.parse_expected(expected_document)
    elif layer.expected_defaults:
        fields["expected"] = layer.parse_expected(Document(front_matter.path, {}))
    verifier_directory = directory.find_path("verifier")
    if verifier_directory and (
        directory.find_path("verifier/test.sh") or any(verifier_directory.rglob("test_*.py"))
    ):
        fields["verifier"] = Verifier(
            folder=verifier_directory,
            requirements=directory.find_path("verifier/requirements.txt"),
            **vars(settings.verifier),
        )
    reject_unused_checks(path, context, "verifier", has_script="verifier" in fields, is_native=True)
    for source in iter_nested_sources(path):
        if source.resolve() not in context.data_files:
            raise TaskFileError(
                f"{source}: this is inside the task {path}, so it would never run; move it out"
            )
    context.add_task(front_matter, **complete_task_fields(fields, layer))


def find_environment_directory(directory: TaskDirectory, private_names: Iterable[str]) -> Path | None:
    """Return the real path of environment/, or None if it does not exist.

    The agent receives its contents, so it must not contain the task directory or any of `private_names`.
    """
    environment_directory = directory.find_path("environment")
    if environment_directory is None:
        return None
    location = Document(directory.path / "environment", None)
    private_paths = [directory.path.resolve(), *map(directory.find_path, private_names)]
    has_private_path = any(path and path.is_relative_to(environment_directory) for path in private_paths)
    if has_private_path or not environment_directory.is_dir():
        problem = "contains one of them" if has_private_path else "is not a directory"
        raise location.build_error(
            "environment/ must be a directory that contains neither the verifier nor the oracle; "
            f"replace it ({environment_directory} {problem})"
        )
    for name in ("Dockerfile", "requirements.txt"):
        if (environment_directory / name).is_symlink():
            raise location.build_error(
                f"{name} is a symlink, and symlinks in environment/ are not followed; replace it with a copy"
            )
    return environment_directory


def _build_environment(
    directory: TaskDirectory, front_matter: Document, settings: Environment
) -> Environment:
    """Return `settings` with environment/ as the build context or, without a Dockerfile, as the files."""
    environment_directory = find_environment_directory(directory, ("verifier", "oracle"))
    if environment_directory is None:
        return settings
    if (environment_directory / "Dockerfile").exists():
        if settings.image:
            raise front_matter["environment"]["image"].build_error(
                f"`image: {settings.image}` conflicts with environment/Dockerfile; move it to the FROM line"
            )
        return settings.model_copy(update={"context": environment_directory})
    requirements = environment_directory / "requirements.txt"
    return settings.model_copy(
        update={
            "files": environment_directory,
            "requirements": requirements if requirements.is_file() else None,
        }
    )


def _read_oracle(directory: TaskDirectory) -> Oracle | None:
    calls_document = directory.read_yaml("oracle/calls")
    script_path = directory.find_path("oracle/solve.sh")
    if calls_document and script_path:
        raise calls_document.build_error(
            "oracle/solve.sh also exists; keep one of the two (the script can make calls with `tool`)"
        )
    if calls_document:
        return Oracle(**vars(calls_document.validate(OracleFile)))
    return Oracle(folder=directory.find_path("oracle")) if script_path else None
