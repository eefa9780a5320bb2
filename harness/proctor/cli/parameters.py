"""The arguments and options that several commands share, and the layout of their help."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option
from typer.core import TyperCommand

from proctor.errors import UsageError
from proctor.options import Options, SandboxKind

MAX_PORT = 65535
_PATH_METAVARS = ("DIR", "FILE", "PATH")


class PlainHelpCommand(TyperCommand):
    """A command whose help omits the Python type that Typer appends to each argument's name."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        argument_rows = []
        option_rows = []
        for parameter in self.get_params(ctx):
            help_record = parameter.get_help_record(ctx)
            if not help_record:
                continue
            if parameter.param_type_name == "argument":
                name_and_type, help_text = help_record
                argument_rows.append((name_and_type.split()[0], help_text))
            elif parameter.param_type_name == "option":
                option_rows.append(help_record)
        if argument_rows:
            with formatter.section("Arguments"):
                formatter.write_dl(argument_rows)
        with formatter.section("Options"):
            formatter.write_dl(option_rows)


def _parse_path(value: str) -> Path:
    if not value:  # Typically an unset shell variable. Path would treat it as the current directory.
        raise BadParameter("the path is empty; pass a file or directory")
    if os.path.exists(value) and not os.access(value, os.R_OK):
        raise BadParameter(f"{value} is not readable; check its permissions")
    return Path(value)


def declare_path_argument(help_text: str) -> Any:
    """Declare a positional argument that is a path. An empty or unreadable path is rejected."""
    return Argument(help=help_text, parser=_parse_path)


def declare_option(help_text: str, metavar: str, *flags: str, **limits: Any) -> Any:
    """Declare an option that takes a value, which is validated as a path if `metavar` is DIR, FILE or PATH.

    `flags` replaces the flag derived from the parameter's name, and `limits` are Typer's `min` and `max`.
    """
    parser = _parse_path if metavar in _PATH_METAVARS else None
    return Option(*flags, help=help_text, metavar=metavar, parser=parser, **limits)


PathsArgument = Annotated[
    list[Path], declare_path_argument("Suite files, task directories, or directories that contain either.")
]
TaskOption = Annotated[list[str] | None, declare_option("Select tasks by id, SUITE/ID or glob.", "ID")]
SandboxOption = Annotated[SandboxKind, Option(help="auto selects Docker if available, else bubblewrap.")]
ImageOption = Annotated[
    str | None, declare_option("The image to use instead of the default.", "IMAGE", "--image")
]
AllowEnvOption = Annotated[
    list[str] | None, declare_option("A host environment variable that tasks may read.", "NAME")
]
AllowMountOption = Annotated[list[Path] | None, declare_option("A host path that tasks may mount.", "PATH")]
AllowHostOption = Annotated[
    list[str] | None, declare_option("A local or private address that tasks may reach.", "HOST")
]
AllowPythonOption = Annotated[
    list[Path] | None, declare_option("A file of Python tools to run on this machine, unsandboxed.", "FILE")
]
JudgeModelOption = Annotated[str | None, declare_option("The model that grades judge checks.", "NAME")]
UserModelOption = Annotated[str | None, declare_option("The model that simulates the user.", "NAME")]
JudgeBaseUrlOption = Annotated[str | None, declare_option("The base URL of the judge's provider.", "URL")]
UserBaseUrlOption = Annotated[
    str | None, declare_option("The base URL of the simulated user's provider.", "URL")
]
PricesOption = Annotated[Path | None, declare_option("A file of custom model prices.", "FILE")]
JobsOption = Annotated[
    int | None,
    declare_option(
        "Concurrent trials; by default twice the CPU count, 4 to 16, if memory allows.", "N", min=1
    ),
]
SeedOption = Annotated[
    int | None, declare_option("The seed for injected mock faults; random by default.", "N")
]
LatencyScaleOption = Annotated[
    float, declare_option("The multiplier for mock latency; 0 disables it.", "X", min=0, max=999_999)
]
ThresholdOption = Annotated[list[str] | None, declare_option("Override a suite's threshold.", "KEY=VALUE")]
BaselineOption = Annotated[str | None, declare_option("A run or a baseline.json to compare with.", "RUN")]
OutOption = Annotated[Path | None, declare_option("The run directory; by default a new one in runs/.", "DIR")]
LabelsOption = Annotated[str | None, declare_option("The labels of a classification suite.", "A,B,...")]


def parse_thresholds(assignments: list[str] | None) -> dict[str, str]:
    """Convert the `KEY=VALUE` values of `--threshold` to a mapping."""
    thresholds = {}
    for assignment in assignments or ():
        key, separator, value = assignment.partition("=")
        if not separator:
            raise UsageError(f"--threshold takes KEY=VALUE, such as pass_rate=0.9; got {assignment!r}")
        thresholds[key] = value
    return thresholds


def parse_extra_body(source: str | None) -> Any:
    """Parse the JSON value of `--extra-body`."""
    try:
        return None if source is None else json.loads(source)
    except (ValueError, RecursionError) as error:
        raise UsageError(f'--extra-body must be a JSON object, such as {{"top_k": 20}} ({error})') from None


def build_options(arguments: dict[str, Any]) -> Options:
    """Build `Options` from a command's `locals()`: each of `arguments` that names a field and is not None."""
    values = {
        field.name: arguments[field.name]
        for field in fields(Options)
        if arguments.get(field.name) is not None
    }
    return Options(**values, thresholds=parse_thresholds(arguments.get("threshold")))
