"""JSON Schemas of the task and agent file formats, for validation and completion in editors."""

import json
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from proctor.agents.command import AgentFile
from proctor.errors import UsageError
from proctor.tasks.formats.schema import FrontMatter, MocksFile, OracleFile, SuiteFile
from proctor.utils.atomic_write import write_atomically
from proctor_verifier.expected import Expected

SCHEMA_MODELS: dict[str, type[BaseModel]] = {
    "suite": SuiteFile,
    "task": FrontMatter,
    "mocks": MocksFile,
    "expected": Expected,
    "oracle": OracleFile,
    "agent": AgentFile,
}
SCHEMA_DIRECTORY = ".schemas"
"""Hidden, so that task discovery ignores it."""


def render_schema(name: str) -> str:
    """Return the JSON Schema of `SCHEMA_MODELS[name]` as a JSON string."""
    if name not in SCHEMA_MODELS:
        raise UsageError(f"unknown schema {name!r}; choose one of {', '.join(SCHEMA_MODELS)}")
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | SCHEMA_MODELS[name].model_json_schema(), indent=1) + "\n"


def write_schemas(directory: Path, names: Iterable[str]) -> list[Path]:
    """Write NAME.json to `directory` for each of `names`, and return the paths."""
    content_by_path = {directory / f"{name}.json": render_schema(name) for name in names}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path, content in content_by_path.items():
            write_atomically(path, content)
    except OSError as error:
        raise UsageError(
            f"cannot write to {directory} ({error.strerror}); choose another directory"
        ) from None
    return list(content_by_path)
