"""Recognizes a program's configuration by its location, and finds the program from the file's name.

A program reads such a file if it exists, although neither the prompt nor the tests name it.
"""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from proctor.trial.verification.task_text import TaskText

UNKNOWN_TOOL = ""
"""The owner of user configuration that is named after none of the verifier's tools."""

_CONFIGURATION_NAME = re.compile(r"\.?(.+?)\d*(rc|_?config|init|env)?(\..*)?")
# The rest of /etc configures services, which is what many tasks are about.
_SYSTEM_CONFIGURATION = re.compile(r"/etc/(?:([^/]+\.conf)|(?:[^/]+/)?([^/]+(?:rc|config))(?:\.d/[^/]+)?)")
_SHELL_STARTUP = re.compile(r"/etc/(profile|bash\.bashrc|environment)(\.d/[^/]+)?")
# A shell's startup files set up all other programs. The other names are too common to identify a tool.
_AMBIGUOUS_TOOLS = ("sh", "bash", "env", "test")


class _Location(NamedTuple):
    entry_name: str
    """The name by which a task would refer to the file."""
    tool_names: Collection[str]
    """The programs that it may be named after."""
    is_always_configuration: bool
    """False if programs also keep data or installations in such a location."""


def _parse_tool_name(file_name: str) -> str:
    """Return the program that `file_name` is named after, such as `git` for `.gitconfig`."""
    match = _CONFIGURATION_NAME.fullmatch(file_name.lower())
    return match[1] if match else file_name


def iter_configured_tools(path: str) -> Iterator[str]:
    """Yield each program that `path` may configure at any level: the system's, a user's or a project's."""
    directory, name = posixpath.split(path)
    if name.startswith(".") or name.endswith(("rc", "config", ".conf")):
        yield from map(_parse_tool_name, (name, posixpath.basename(directory)))
    if match := re.match(r"/etc/([^/]+)|.*/\.config/([^/]+)|(?:/root|/home/[^/]+)/(\.[^/]+)", path):
        yield _parse_tool_name(match[match.lastindex or 0])


def is_git_identity(path: str, content: bytes) -> bool:
    """Return True for a Git configuration file that sets only an identity, safe directories or a branch.

    Git refuses to work without these, and they run no program.
    """
    sections = set(re.findall(rb"\[([^]]*)", content))
    is_inert = sections <= {b"user", b"safe", b"init"} and b"templatedir" not in content.lower()
    return path.endswith(("gitconfig", "/git/config")) and content.startswith(b"[") and is_inert


@dataclass(frozen=True)
class ConfigurationFinder:
    text: TaskText = field(default_factory=TaskText)
    programs: Collection[str] = ()
    """The programs that the image has on PATH, and those that the script installs."""
    env: Mapping[str, str] = field(default_factory=dict)
    """The verifier's environment. If it has no HOME, the verifier sees none of the agent's configuration."""
    workdir: str = "/"

    def find_owner(self, path: str) -> str | None:
        """Return the verifier's tool that the file `path` configures, or UNKNOWN_TOOL.

        Return None if it is not configuration, or if the task names it.
        """
        location = self._find_location(path)
        if location is None or self.text.has_word(location.entry_name):
            return None
        default_owner = UNKNOWN_TOOL if location.is_always_configuration else None
        return next((name for name in location.tool_names if name in self._tools), default_owner)

    def is_user_configuration(self, path: str) -> bool:
        location = self._find_location(path)
        return location is not None and location.is_always_configuration

    def _find_location(self, path: str) -> _Location | None:
        if not self._home or not ("/." in path or path.startswith(self._configuration_prefixes)):
            return None
        directory, name = posixpath.split(path)
        parent, directory_name = posixpath.split(directory)
        is_in_workdir = path.startswith(f"{self.workdir}/")
        if path.startswith(self._xdg_prefix):
            relative_path = path.removeprefix(self._xdg_prefix)
            return _Location(".config", [_parse_tool_name(relative_path.partition("/")[0])], True)
        if directory == self._home and name.startswith("."):
            return _Location(name, [_parse_tool_name(name)], True)
        if parent == self._home and directory_name.startswith("."):
            return _Location(directory_name, [*map(_parse_tool_name, (directory_name, name))], False)
        if is_in_workdir:
            return None
        if variable := self._variables_by_path.get(path):
            return _Location(variable, [_parse_tool_name(variable.partition("_")[0])], True)
        if _SHELL_STARTUP.fullmatch(path):
            return _Location(path.split("/")[2], (), True)
        if match := _SYSTEM_CONFIGURATION.fullmatch(path):
            return _Location(match[1] or match[2], [_parse_tool_name(match[1] or match[2])], False)
        # The tests may run a tool as another user.
        return _Location(name, [_parse_tool_name(name)], False) if name.startswith(".") else None

    @cached_property
    def _home(self) -> str:
        return self.env.get("HOME", "")

    @cached_property
    def _xdg_prefix(self) -> str:
        return posixpath.join(self.env.get("XDG_CONFIG_HOME") or posixpath.join(self._home, ".config"), "")

    @cached_property
    def _variables_by_path(self) -> dict[str, str]:
        return {path: name for name, value in self.env.items() for path in re.findall(r"/[^\s:=]+", value)}

    @cached_property
    def _configuration_prefixes(self) -> tuple[str, ...]:
        return ("/etc/", self._xdg_prefix, *self._variables_by_path)

    @cached_property
    def _tools(self) -> set[str]:
        """The programs that the verifier's files name, without their version numbers."""
        names = filter(self.text.verifier.has_word, self.programs)
        return {name.lower().rstrip("0123456789.") for name in names}.difference(_AMBIGUOUS_TOOLS)
