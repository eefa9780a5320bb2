"""A tool's Python function, and the interface through which the engine has it executed elsewhere."""

import re
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, Field, model_validator

from proctor_mocks.values import format_json_preview


class PythonFunction(BaseModel, json_schema_extra={"type": "string"}):
    """A function in a file of the task, written as FILE.py:FUNCTION."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    file: str
    name: str
    sources: dict[str, str] = {}
    """The content of `file` and of the files that it needs, by path relative to its directory."""
    host_path: str = Field("", exclude=True)
    """The real path of `file`. It is not part of a digest."""

    @model_validator(mode="before")
    @classmethod
    def _parse_reference(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        match = re.fullmatch(r"(.+\.py):(\w+)", value) if isinstance(value, str) else None
        if not match:
            raise ValueError(
                f"write FILE.py:FUNCTION, as in tools.py:transfer, got {format_json_preview(value)}"
            )
        return {"file": match[1], "name": match[2]}

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"


@dataclass(frozen=True)
class FunctionResult:
    state: Any
    """The state after the call. It shares its unchanged parts with the state before."""
    result: Any = None
    error: Any = None
    """The ToolError that the function raised, in one of the forms of a reply's `error`."""
    exception: str | None = None
    """The traceback of any other exception, or how the process ended."""
    is_over_limit: bool = False


class FunctionExecutor(Protocol):
    def open_session(self) -> "FunctionExecutor":
        """Return an executor for one trial. Its calls share module globals only with each other."""

    def submit_call(
        self, function: PythonFunction, state: Any, arguments: dict[str, Any] | None, seed: str
    ) -> Future[FunctionResult]:
        """Start a call, which does not modify `state`. With `arguments` as None, only load `function`."""
