"""Compose's variable interpolation, restricted to the task's variables and the allowed host variables."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from proctor.tasks.parsing.document import read_text

_VARIABLE_PATTERN = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)(?:(:?[-?+])((?:[^{}]|\{[^{}]*\})*))?\})")
_ASSIGNMENT_PATTERN = re.compile(r"(?m)^\s*(?:export )?([\w.]+) *= *(.*)")


class ComposeInterpolator:
    """Resolves each variable from `variables`, or else from the host if it is in `allowed_host_names`."""

    def __init__(self, allowed_host_names: Collection[str]) -> None:
        self._allowed_host_names = allowed_host_names
        self.variables: dict[str, str] = {}
        self.missing_names: list[str] = []
        """The required variables that could not be resolved."""

    def interpolate_value(self, value: Any) -> Any:
        """Return `value` with the variables in its strings substituted, and its `x-` keys removed."""
        if isinstance(value, dict):
            return {
                key: self.interpolate_value(item) for key, item in value.items() if not key.startswith("x-")
            }
        if isinstance(value, list):
            return [self.interpolate_value(item) for item in value]
        if isinstance(value, str):
            return _VARIABLE_PATTERN.sub(self._substitute_match, value)
        return value

    def resolve_assignments(self, assignments: list[str] | dict[str, Any]) -> dict[str, str]:
        """Convert `environment` or `args`, in list or mapping form, to strings by name.

        A name without a value is resolved as a variable, and is omitted if that is unset.
        """
        if isinstance(assignments, list):
            partitions = (assignment.partition("=") for assignment in assignments)
            assignments = {name: value if separator else None for name, separator, value in partitions}
        resolved = {}
        for name, value in assignments.items():
            if value is None:
                value = self._resolve_variable(name, is_required=True)
            if isinstance(value, bool):
                resolved[name] = str(value).lower()
            elif value is not None:
                resolved[name] = str(value)
        return resolved

    def read_env_file(self, path: Path) -> dict[str, str]:
        """Parse the `NAME=value` lines of `path`. Values are interpolated unless they are single-quoted."""
        variables = {}
        for name, raw_value in _ASSIGNMENT_PATTERN.findall(read_text(path)):
            quoted = re.match(r"""(["'])(.*?)\1""", raw_value)
            if not quoted:
                variables[name] = self.interpolate_value(raw_value.partition(" #")[0].strip())
            elif quoted[1] == '"':
                variables[name] = self.interpolate_value(quoted[2])
            else:
                variables[name] = quoted[2]
        return variables

    def _resolve_variable(self, name: str, *, is_required: bool) -> str | None:
        if name in self.variables:
            return self.variables[name]
        if name in self._allowed_host_names:
            return os.environ.get(name)
        if is_required:
            self.missing_names.append(name)
        return None

    def _substitute_match(self, match: re.Match[str]) -> str:
        """Evaluate `$$`, `$NAME` or `${NAME}`, with an optional operator: `-`, `?`, `+`, `:-`, `:?`, `:+`."""
        escaped_dollar, bare_name, braced_name, operator, operand = match.groups(default="")
        if escaped_dollar:
            return "$"
        value = self._resolve_variable(
            bare_name or braced_name, is_required=not operator.endswith(("-", "+"))
        )
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+" if is_set else "-"):
            return str(self.interpolate_value(operand))
        if operator.endswith("?") and not is_set:
            self.missing_names.append(braced_name)
        return value or ""
