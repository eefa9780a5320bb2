"""The entry point of the `proctor` command, and the registration of its subcommands."""

import gc
import sys
from collections.abc import Callable, Iterable

import typer

from proctor.cli import (
    check,
    drafting,
    interactive,
    maintenance,
    results,
    review,
    run,
    scaffolding,
    triage,
    versions,
)
from proctor.cli.output_streams import install_output_streams
from proctor.cli.parameters import PlainHelpCommand
from proctor.errors import ProctorError, UsageError
from proctor.utils.escaping import escape_for_terminal
from proctor.utils.garbage_collection import ALLOCATION_THRESHOLD

USAGE_ERROR_EXIT_CODE = 2
RUNTIME_ERROR_EXIT_CODE = 3

_COMMANDS: tuple[Callable[..., None], ...] = (
    *(run.run, run.grade, scaffolding.init, scaffolding.schema, scaffolding.profile),
    *(check.check, check.lint, interactive.shell, interactive.serve),
    *(drafting.record, drafting.draft, drafting.generate, drafting.import_),
    *(results.results, results.compare, results.baseline, results.regrade, results.merge),
    *(triage.failures, triage.search, triage.diff),
    *(results.view, review.review, results.export, maintenance.doctor, maintenance.clean),
)
"""In the order of the help."""
_VERSIONS_COMMANDS = (versions.save, versions.list_, versions.show, versions.restore)


def handle_global_options(version: bool = typer.Option(False, "--version", help="Show the version.")) -> None:
    if version:
        from importlib import metadata

        print(f"proctor {metadata.version('proctor-evals')}")
        raise typer.Exit


def create_app(command_name: str | None = None) -> typer.Typer:
    """Return the application, with only the command `command_name` if there is one of that name.

    Typer inspects the signature of every registered command before it runs any.
    """
    app = typer.Typer(
        help="Run agents in sandboxes against mock tools, for a reward that cannot be faked or lost.",
        no_args_is_help=True,
        add_completion=False,
        context_settings={"max_content_width": 110},
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback(invoke_without_command=True)(handle_global_options)
    selected_commands = [command for command in _COMMANDS if _get_command_name(command) == command_name]
    _register_commands(app, selected_commands or _COMMANDS)
    if not selected_commands:
        group = typer.Typer(help="Save, list, show and restore versions of a suite.", no_args_is_help=True)
        _register_commands(group, _VERSIONS_COMMANDS)
        app.add_typer(group, name="versions")
    return app


def _register_commands(group: typer.Typer, commands: Iterable[Callable[..., None]]) -> None:
    for command in commands:
        group.command(_get_command_name(command), cls=PlainHelpCommand)(command)


def _get_command_name(command: Callable[..., None]) -> str:
    return command.__name__.removesuffix("_")


def main() -> None:
    """Run the command in `sys.argv`. A `ProctorError` or `OSError` is printed without a traceback."""
    gc.set_threshold(ALLOCATION_THRESHOLD)
    install_output_streams()
    try:
        create_app(*sys.argv[1:2])()
    except (ProctorError, OSError) as error:
        print(escape_for_terminal(f"error: {error}"), file=sys.stderr)
        sys.exit(USAGE_ERROR_EXIT_CODE if isinstance(error, UsageError) else RUNTIME_ERROR_EXIT_CODE)
    finally:
        gc.freeze()  # Otherwise, freeing objects at exit takes 5% of a short run.
