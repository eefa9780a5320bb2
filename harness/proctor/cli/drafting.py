"""`proctor record`, `draft`, `generate` and `import`, which create and add cases."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from proctor.cli import parameters
from proctor.cli.parameters import declare_option, declare_path_argument
from proctor.errors import UsageError
from proctor.options import Options
from proctor.utils.escaping import escape_for_terminal

GeneratedCaseType = Literal["qa", "classification", "instruction", "rag"]


def record(
    out: Annotated[
        Path, declare_path_argument("The .yaml file to write. If it exists, a numeric suffix is added.")
    ],
    command: Annotated[list[str] | None, Argument(help="After --, the command of a stdio server.")] = None,
    url: Annotated[str | None, declare_option("The URL of a streamable HTTP server.", "URL", "--url")] = None,
    port: Annotated[
        int,
        declare_option(
            "With --url, the port to listen on; 0 selects a free port.", "N", min=0, max=parameters.MAX_PORT
        ),
    ] = 0,
    prompt: Annotated[str | None, declare_option("The case's prompt.", "TEXT")] = None,
) -> None:
    """Draft a case from an agent's calls to a real MCP server."""
    from proctor.authoring.mcp_recording import McpRecording
    from proctor.authoring.record import record_over_http, record_over_stdio
    from proctor.cli.progress import run_until_signal

    if bool(command) == bool(url) or (command and port):
        # The command and the URL are not quoted, because they may contain credentials.
        conflicting_option = "--url" if url else f"--port {port}"
        arguments = f"a command and {conflicting_option}" if command else "neither"
        raise UsageError(
            f"specify one server: `-- COMMAND ...` for stdio, or `--url URL [--port N]`; got {arguments}"
        )
    recording = McpRecording(out, prompt)
    if url:
        run_until_signal(record_over_http(recording, url, port))
    elif return_code := run_until_signal(record_over_stdio(recording, command or ())):
        # A negative return code is a signal number, which a shell reports as 128 plus that number.
        raise typer.Exit(return_code if return_code > 0 else 128 - return_code)


def draft(
    trial: Annotated[Path, declare_path_argument("A trial, a run with one trial, or a trace file.")],
    out: Annotated[
        Path | None, declare_option("The .yaml file to create; stdout by default.", "FILE")
    ] = None,
    name: Annotated[str | None, declare_option("The case's id.", "ID", "--id")] = None,
) -> None:
    """Draft a case that replays a finished trial or a recorded trace."""
    from proctor.authoring import drafts, yaml_writer

    suite_yaml = drafts.draft_suite(trial, name)
    if out is None:
        print(escape_for_terminal(suite_yaml), end="")
        return
    yaml_writer.require_new_yaml_path(out)
    yaml_writer.create_file(out, suite_yaml)
    print(escape_for_terminal(f"Wrote {out}. Review, then: proctor import {out} SUITE"))


def generate(
    documents: Annotated[list[Path], declare_path_argument("Text files, or directories that contain them.")],
    model: Annotated[str, declare_option("The model that generates the cases.", "NAME")],
    kind: Annotated[GeneratedCaseType, Option("--type", help="The type of case.")] = "qa",
    labels: parameters.LabelsOption = None,
    count: Annotated[int, declare_option("The number of cases to request.", "N")] = 20,
    out: Annotated[Path, declare_option("The file to create, for review.", "FILE")] = Path("staged.yaml"),
    max_cost: Annotated[float | None, declare_option("The cost limit for model calls.", "USD", min=0)] = None,
    prices: parameters.PricesOption = None,
) -> None:
    """Generate draft cases from documents with a model."""
    from proctor.authoring.generate import generate_cases
    from proctor.authoring.init import parse_labels
    from proctor.cli.progress import INTERRUPTED_EXIT_CODE, run_until_signal

    options = Options(model=[model], max_cost=max_cost, prices=prices)
    if not run_until_signal(generate_cases(documents, out, kind, parse_labels(labels, kind), count, options)):
        raise typer.Exit(INTERRUPTED_EXIT_CODE)


def import_(
    staged: Annotated[Path, declare_path_argument("The reviewed file, from generate, record or draft.")],
    suite: Annotated[Path, declare_path_argument("The suite file to add its cases to.")],
    only: Annotated[list[str] | None, declare_option("Import only this case; may be repeated.", "ID")] = None,
) -> None:
    """Add reviewed cases to a suite, preserving its comments and layout."""
    from proctor.authoring.importing import import_cases
    from proctor.utils.phrases import format_count

    added_cases, existing_cases = import_cases(staged, suite, only or ())
    message = f"Added {format_count(len(added_cases), 'case')} to {suite}"
    if existing_cases:
        message += f"; {len(existing_cases)} already present"
    print(escape_for_terminal(message))
