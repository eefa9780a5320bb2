"""Properties that hold for every command."""

import re
import subprocess
import sys
from inspect import signature
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from proctor.cli.app import create_app


def iter_commands(group, arguments=()):
    """Yield the full name and the command object of each subcommand of `group`, recursively."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from iter_commands(command, (*arguments, name))
        else:
            yield " ".join([*arguments, name]), command


COMMANDS = dict(iter_commands(typer.main.get_command(create_app())))
PATH_PARAMETERS = [
    (name, parameter.name)
    for name, command in COMMANDS.items()
    for parameter in signature(command.callback).parameters.values()
    if f"{Path.__module__}.Path" in str(parameter.annotation)
]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_describes_each_parameter_without_python_types(name):
    help_text = "".join(CliRunner().invoke(create_app(), [*name.split(), "--help"]).output.split())
    assert not re.search(r"<(str|int|float|path|list\[\w+\])>", help_text, re.IGNORECASE)
    for parameter in COMMANDS[name].params:
        assert "".join(parameter.help.split()) in help_text


@pytest.mark.parametrize("name", ["run", "import", "versions", "rnu", "--version"])
def test_selecting_a_command_does_not_change_the_output(name):
    selected, complete = (
        CliRunner().invoke(app, [name, "--help"]) for app in (create_app(name), create_app())
    )
    assert (selected.exit_code, selected.output) == (complete.exit_code, complete.output)


def test_only_the_selected_command_is_built():
    assert list(typer.main.get_command(create_app("import")).commands) == ["import"]


def test_path_parameters_are_discovered():
    assert {("generate", "documents"), ("versions restore", "path"), ("run", "out")} <= set(PATH_PARAMETERS)


@pytest.mark.parametrize(("name", "empty_parameter"), PATH_PARAMETERS)
def test_empty_path_is_rejected(name, empty_parameter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = name.split()
    for parameter in COMMANDS[name].params:
        if parameter.required or parameter.name == empty_parameter:
            if parameter.param_type_name == "option":
                arguments.append(parameter.opts[0])
            arguments.append("" if parameter.name == empty_parameter else "x")
    result = CliRunner().invoke(create_app(), arguments)
    assert result.exit_code == 2 and "the path is empty" in result.output


def test_importing_cli_does_not_import_slow_libraries():
    code = "import sys, proctor.cli.app; print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert not {"pydantic", "aiohttp", "docker", "httpx", "rich", "yaml"} & set(module_names.split())
