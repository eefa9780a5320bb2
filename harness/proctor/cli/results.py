"""`proctor results`, `compare`, `baseline`, `regrade`, `merge`, `view` and `export`, on stored runs."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from proctor.cli import parameters
from proctor.cli.parameters import build_options, declare_option, declare_path_argument, parse_thresholds
from proctor.errors import UsageError

RunArgument = Annotated[str, Argument(help="A run directory, a run's name or id in runs/, or `latest`.")]
FormatOption = Annotated[
    Literal["text", "markdown", "json", "csv", "junit"], Option("--format", help="The output format.")
]
ReviewerOption = Annotated[
    str | None, declare_option("The name on your reviews; your user name by default.", "NAME")
]


def results(
    run: Annotated[str | None, Argument(help="A run, `latest`, a suite id or a directory of runs.")] = None,
    task: Annotated[str | None, Argument(help="A task's id, or SUITE/ID.")] = None,
    attempt: Annotated[int | None, declare_option("The attempt whose calls to show.", "N")] = None,
    agent: Annotated[str | None, declare_option("Show only this agent of the run.", "NAME")] = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Do not truncate the output.")] = False,
    output_format: FormatOption = "text",
    runs: Annotated[Path, declare_option("The directory that contains the runs.", "DIR")] = Path("runs"),
    limit: Annotated[int, declare_option("The maximum number of runs to list.", "N", min=1)] = 20,
) -> None:
    """List runs, or show a run, a task or a trial's calls."""
    if not task and (agent or attempt is not None):
        option = f"--agent {agent}" if agent else f"--attempt {attempt}"
        raise UsageError(f"{option} requires a TASK argument: proctor results RUN TASK")
    if task and output_format != "text":
        raise UsageError(
            f"--format {output_format} cannot be used with a TASK; for a trial's JSON, read its result.json"
        )

    from proctor.cli import browse
    from proctor.results.store import Run, resolve_run_directory

    if run and task:
        browse.print_matching_tasks(
            Run.open(resolve_run_directory(run, runs)), task, agent, attempt, verbose=verbose
        )
    elif stored_run := browse.open_or_list_runs(run, runs, output_format, limit):
        browse.print_stored_run(stored_run, output_format, verbose=verbose)


def compare(
    before: Annotated[str, Argument(help="The earlier run, or a baseline.json.")],
    after: Annotated[str, Argument(help="The later run.")],
    threshold: parameters.ThresholdOption = None,
    output_format: FormatOption = "text",
) -> None:
    """Show fixes and regressions, and their statistical significance."""
    from proctor.cli import browse
    from proctor.results.store import Run, resolve_run_directory
    from proctor.runner.compare import compare as compare_runs

    run = compare_runs(before, Run.open(resolve_run_directory(after)), parse_thresholds(threshold))
    browse.print_comparison(run, output_format)
    raise typer.Exit(run.exit_code)


def baseline(
    run: RunArgument,
    file: Annotated[Path, declare_path_argument("The file to create or update.")] = Path("baseline.json"),
) -> None:
    """Write a run's outcomes to a baseline file."""
    from proctor.report.terminal import print_text
    from proctor.results.baseline import update_baseline_file
    from proctor.results.store import Run, resolve_run_directory
    from proctor.results.thresholds import EXIT_CODE_UNGRADED

    stored_run = Run.open(resolve_run_directory(run))
    print_text(update_baseline_file(file, stored_run))
    has_graded_task = any(outcome.is_graded for outcome in stored_run.summary.outcomes)
    raise typer.Exit(0 if has_graded_task else EXIT_CODE_UNGRADED)


def regrade(
    run: RunArgument,
    paths: Annotated[
        list[Path] | None, declare_path_argument("The task paths, if they have changed since the run.")
    ] = None,
    judge_model: parameters.JudgeModelOption = None,
    judge_base_url: parameters.JudgeBaseUrlOption = None,
    max_cost: Annotated[float | None, declare_option("The cost limit for judge calls.", "USD")] = None,
    prices: parameters.PricesOption = None,
    threshold: parameters.ThresholdOption = None,
    allow_python: parameters.AllowPythonOption = None,
) -> None:
    """Apply edited checks to a run, without running the agent."""
    from proctor.cli import progress

    raise typer.Exit(progress.regrade_and_report(run, paths or [], build_options(locals())))


def merge(
    shards: Annotated[
        list[Path], declare_path_argument("The shards' run directories, or their parent directory.")
    ],
    out: parameters.OutOption = None,
) -> None:
    """Merge the shards of a run, and apply the thresholds."""
    from proctor.report.terminal import print_warning
    from proctor.report.terminal.run import print_run
    from proctor.runner.merge import merge as merge_shards

    run = merge_shards(shards, out, print_warning)
    print_run(run)
    raise typer.Exit(run.exit_code)


def view(
    paths: Annotated[
        list[Path] | None, declare_path_argument("Runs, or directories of runs; runs/ by default.")
    ] = None,
    port: Annotated[
        int,
        declare_option("The port on 127.0.0.1; 0 selects a free port.", "N", min=0, max=parameters.MAX_PORT),
    ] = 0,
    browser: Annotated[
        bool, Option("--open/--no-open", help="Open a browser if stdout is a terminal.")
    ] = True,
    reviewer: ReviewerOption = None,
) -> None:
    """Serve a report of runs and their history on localhost."""
    import getpass
    import threading
    import webbrowser

    from proctor.report.html.server import ReportServer
    from proctor.results.store import resolve_run_directory

    directories = [path if path.is_dir() else resolve_run_directory(path) for path in paths or ()]
    server = ReportServer(directories or [Path("runs")], port, (reviewer or getpass.getuser()).strip())
    with server, suppress(KeyboardInterrupt):
        print(f"Viewing at {server.url} (Ctrl-C stops)", flush=True)
        if browser and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.serve_forever()


def export(
    run: Annotated[
        Path, declare_path_argument("A run directory, a run's name, `latest`, or a trial directory.")
    ],
    out: Annotated[
        Path | None, declare_option("The output directory; the run directory by default.", "DIR")
    ] = None,
) -> None:
    """Export a run, or one trial, as ATIF trajectories."""
    from proctor.report import atif
    from proctor.report.terminal import print_text
    from proctor.results import store
    from proctor.utils.phrases import format_count

    if (run / "result.json").is_file():
        if out:
            raise UsageError(
                f"--out {out} cannot be used with a single trial; omit it, and redirect stdout to a file"
            )
        print(atif.render_trial_trajectory(run), end="")
        return
    stored_run = store.Run.open(store.resolve_run_directory(run))
    written_paths = atif.write_trajectories(stored_run, out)
    trials_directory = (out or stored_run.folder) / "trials"
    trial_count = format_count(len(written_paths), "trial")
    print_text(f"Wrote {atif.TRAJECTORY_FILENAME} for {trial_count} under {trials_directory}")
