"""Errors from evaluating a mock's expressions and state changes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from proctor_mocks.templates import Template


@dataclass
class EvaluationError(Exception):
    """An expression or a state change failed. The engine attributes it to the agent or to the task."""

    reason: str
    variable_names: set[str]
    """The variables that the failed expression reads, directly or through `let` definitions."""
    is_not_found: bool
    """Whether the cause is a change to a state path that does not exist."""
    template: "Template"
    """The expression that failed, or the target of the change that failed."""
    mistyped_path: tuple[Any, ...] | None = None
    """The state path that a change targets, if the value there has the wrong type for that change."""
