"""`proctor init`, `schema` and `profile`, which help an author start a task."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from proctor.cli import parameters
from proctor.cli.parameters import declare_option, declare_path_argument
from proctor.errors import UsageError
from proctor.utils.escaping import escape_for_terminal, escape_json_for_terminal

TemplateType = Literal["task", "qa", "classification", "instruction", "rag", "agent"]


def init(
    path: Annotated[Path, declare_path_argument("The task directory, or the suite's .yaml file, to create.")],
    kind: Annotated[
        TemplateType | None, Option("--type", help="By default, task for a directory and agent for a file.")
    ] = None,
    labels: parameters.LabelsOption = None,
    from_openapi: Annotated[
        Path | None, declare_option("Draft a suite with stateful tools from this OpenAPI file.", "FILE")
    ] = None,
    operation: Annotated[
        list[str] | None, declare_option("Mock only this operation. Repeatable.", "ID")
    ] = None,
    tag: Annotated[
        list[str] | None, declare_option("Mock only the operations with this tag. Repeatable.", "TAG")
    ] = None,
) -> None:
    """Create a task or suite from a commented template."""
    if from_openapi:
        from proctor.authoring.openapi_init import create_openapi_suite

        if labels or kind not in (None, "agent"):
            option = f"--labels {labels!r:.60}" if labels else f"--type {kind}"
            raise UsageError(f"--from-openapi writes an agent suite; remove {option}")
        created_path, written_files = create_openapi_suite(path, from_openapi, operation or [], tag or [])
    else:
        from proctor.authoring.init import create_scaffold

        if operation or tag:
            option = f"--operation {operation!r:.60}" if operation else f"--tag {tag!r:.60}"
            raise UsageError(f"{option} selects from a specification; add --from-openapi FILE")
        created_path, written_files = create_scaffold(path, kind, labels)
    print(escape_for_terminal("".join(f"Wrote {file}\n" for file in written_files)))
    print(escape_for_terminal(f"Next: proctor check {shlex.quote(str(created_path))}"))


def schema(
    name: Annotated[
        str | None, Argument(help="suite (the default), task, mocks, expected, oracle or agent.")
    ] = None,
    out: Annotated[
        Path | None,
        declare_option("Write the schema to this directory; all schemas if no name is given.", "DIR"),
    ] = None,
) -> None:
    """Print the JSON Schema of a file type, for editors."""
    from proctor.authoring import schemas

    if out is None:
        print(schemas.render_schema(name or "suite"), end="")
        return
    for file in schemas.write_schemas(out, [name] if name else schemas.SCHEMA_MODELS):
        print(escape_for_terminal(f"Wrote {file}"))


def profile(
    file: Annotated[Path, declare_path_argument("JSON, JSON Lines, YAML, CSV, a document or text.")],
    as_json: Annotated[bool, Option("--json", help="Print the complete profile as JSON.")] = False,
) -> None:
    """Profile an expected artifact, to help choose thresholds."""
    from proctor.authoring.profile.artifact import profile_artifact
    from proctor.authoring.profile.formatting import format_profile

    artifact_profile = profile_artifact(file)
    if as_json:
        print(escape_json_for_terminal(json.dumps(artifact_profile, indent=1)))
    else:
        print(escape_for_terminal("\n".join(format_profile(artifact_profile))))
