"""Every released command and flag keeps its spelling, type and default. New ones may be added."""

import json
import re
from pathlib import Path

import pytest
import typer.main

from proctor.cli.app import create_app

RELEASED_COMMANDS = json.loads(Path(__file__).with_name("command_line.json").read_text())


def format_generic_type(annotation):
    """Omit module names, which differ between Python versions."""
    return re.sub(r"\w+\.", "", str(annotation))


def describe_parameter(parameter):
    annotation = parameter.type_descriptor.annotation
    return {
        "type": annotation.__name__ if isinstance(annotation, type) else format_generic_type(annotation),
        "required": parameter.required,
        "default": repr(parameter.default),
    }


def describe_commands(command, name="proctor"):
    """Map each command's full name to its parameters, keyed by flag or by argument position."""
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    parameters = {f"argument {index}": describe_parameter(value) for index, value in enumerate(arguments)}
    for parameter in command.params:
        if parameter not in arguments:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                parameters[flag] = describe_parameter(parameter)
    commands = {name: parameters}
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        commands |= describe_commands(subcommand, f"{name} {subcommand_name}")
    return commands


@pytest.mark.parametrize("name", RELEASED_COMMANDS)
def test_released_command_keeps_its_parameters(name):
    parameters = describe_commands(typer.main.get_command(create_app()))[name]
    released_parameters = RELEASED_COMMANDS[name]
    assert {key: parameters.get(key) for key in released_parameters} == released_parameters
    new_parameters = parameters.keys() - released_parameters.keys()
    assert not [key for key in new_parameters if parameters[key]["required"]]
