"""`proctor check` and `proctor lint`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from proctor.cli import parameters
from proctor.cli.parameters import build_options, declare_option

IgnoreOption = Annotated[list[str] | None, declare_option("Rules to suppress in every task.", "RULE,...")]
StrictOption = Annotated[bool, Option("--strict", help="Also exit with code 1 on `advice` findings.")]
AllFindingsOption = Annotated[bool, Option("--all", help="Also list `note` findings.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]


def check(
    paths: parameters.PathsArgument,
    task: parameters.TaskOption = None,
    attempts: Annotated[
        int, declare_option("The number of oracle trials, all of which must pass.", "N", min=1)
    ] = 3,
    ignore: IgnoreOption = None,
    strict: StrictOption = False,
    notes: AllFindingsOption = False,
    json: JsonOption = False,
    judge_model: parameters.JudgeModelOption = None,
    judge_base_url: parameters.JudgeBaseUrlOption = None,
    sandbox: parameters.SandboxOption = "auto",
    image: parameters.ImageOption = None,
    allow_env: parameters.AllowEnvOption = None,
    allow_mount: parameters.AllowMountOption = None,
    allow_host: parameters.AllowHostOption = None,
    allow_python: parameters.AllowPythonOption = None,
    jobs: parameters.JobsOption = None,
    latency_scale: parameters.LatencyScaleOption = 1.0,
    out: Annotated[
        Path | None, declare_option("Store the trials and their logs in this directory.", "DIR")
    ] = None,
) -> None:
    """Validate tasks by running them.

    Verifies that the oracle passes, incorrect solutions fail, no answer leaks, and lint finds no defect.
    """
    from proctor.authoring.check import commands, report
    from proctor.cli import progress

    options = build_options(locals())
    reports = progress.run_until_signal(commands.check_paths(paths, options, ignore or (), notes))
    if reports is None:
        raise typer.Exit(progress.INTERRUPTED_EXIT_CODE)
    report.print_reports(reports, validated=True, as_json=json)
    raise typer.Exit(report.compute_exit_code(reports, strict=strict))


def lint(
    paths: parameters.PathsArgument,
    task: parameters.TaskOption = None,
    ignore: IgnoreOption = None,
    strict: StrictOption = False,
    notes: AllFindingsOption = False,
    json: JsonOption = False,
    allow_env: parameters.AllowEnvOption = None,
    allow_mount: parameters.AllowMountOption = None,
) -> None:
    """Find defects in tasks by static analysis."""
    from proctor.authoring.check import commands, report

    reports = commands.lint_paths(paths, build_options(locals()), ignore or (), notes)
    report.print_reports(reports, validated=False, as_json=json)
    raise typer.Exit(report.compute_exit_code(reports, strict=strict))
