"""The fixtures that a verifier's tests can use."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Iterator, Sequence  # noqa: UP035

import pytest

from .agent_code import read_agent_config
from .module_client import ModuleProcess


class TraceCall(SimpleNamespace):
    """A recorded call, whose fields can be read as attributes or by key."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


@pytest.fixture(scope="session")
def answer() -> str:
    """The agent's answer."""
    return Path("/logs/agent/answer.txt").read_text(encoding="utf-8")


@pytest.fixture(scope="session")
def trace() -> list[SimpleNamespace]:
    """The recorded calls, in order of arrival, each with `tool`, `args`, `result` and `error`."""
    return [TraceCall(**call) for call in json.loads(Path("/logs/calls.json").read_bytes())]


@pytest.fixture(scope="session")
def final_state() -> Any:
    """The mock tools' state after the agent's last call."""
    return json.loads(Path("/run/verifier/state.json").read_bytes())


@pytest.fixture(scope="session")
def workdir() -> Path:
    """The agent's working directory."""
    return Path(read_agent_config()["roots"][0])


@pytest.fixture(scope="session")
def run_as_agent() -> Callable[..., subprocess.CompletedProcess[str]]:
    """A function that runs a command as a user who can read neither the tests nor the reward."""
    return _run_as_agent


@pytest.fixture(scope="session")
def import_as_agent() -> Iterator[Callable[..., Any]]:
    """A function that imports the agent's module in a separate, unprivileged process, and returns a proxy."""
    processes: dict[tuple[str, Path], ModuleProcess] = {}

    def import_module(name: str, timeout: float = 30, cwd: Any = ".") -> Any:
        __tracebackhide__ = True
        directory = Path(read_agent_config()["roots"][0], cwd)
        if (name, directory) not in processes:
            processes[name, directory] = ModuleProcess(name, directory)
        return processes[name, directory].import_module(timeout)

    yield import_module
    for process in processes.values():
        process.stop_process()


def _run_as_agent(
    argv: str | Sequence[Any], input: str | None = None, timeout: float = 30, cwd: Any = None
) -> subprocess.CompletedProcess[str]:
    """Run `argv`, or a shell command if it is a string, under `as-agent`. Fail the test on a timeout."""
    command = ["sh", "-c", argv] if isinstance(argv, str) else [str(argument) for argument in argv]
    with subprocess.Popen(
        ["as-agent", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=cwd,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            stdout, stderr = process.communicate(input or "", timeout)
        except subprocess.TimeoutExpired:
            process.terminate()
            process.communicate()
            pytest.fail(f"{argv} timed out after {timeout:g} s", pytrace=False)
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)
