"""The interface between a trial and an agent."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from proctor.errors import AgentViolationError
from proctor.gateway.session import GatewaySession
from proctor.sandbox.base import ExitStatus, ImageLayer, OutputSink, Sandbox
from proctor.tasks.model import Task

NO_LOG_DIRECTORY = Path(os.devnull)
"""The `log_directory` of a trial that has no directory, and so no sandbox."""


@dataclass(frozen=True)
class AgentResult:
    answer: str | None = None
    """If None, the answer is read from /logs/agent/answer.txt, or else from the command's stdout."""
    failure: str | None = None
    """A description of the agent's crash, timeout or violation."""
    timed_out: bool = False
    violation: AgentViolationError | None = None
    """Set by the trial if the agent raised this error, or was aborted with it."""
    stdout: bytes = b""
    """Set by the trial to `AgentContext.stdout`."""


@dataclass
class AgentContext:
    """What an agent may use during one step."""

    task: Task
    gateway_session: GatewaySession
    log_directory: Path
    """The step's `agent` directory on the host, or NO_LOG_DIRECTORY."""
    sandbox: Sandbox | None = None
    user: str = ""
    """The sandbox user that runs the agent's commands."""
    env: dict[str, str] = field(default_factory=dict)
    stdout: bytearray = field(default_factory=bytearray)
    """The output of the last command. Unlike stdout.txt, it is not redacted."""

    @property
    def timeout_message(self) -> str:
        return f"the agent timed out after {self.task.agent.timeout_sec:g} s (agent.timeout_sec)"

    def build_timeout_result(self, answer: str | None = "") -> AgentResult:
        return AgentResult(answer, self.timeout_message, timed_out=True)

    @contextmanager
    def open_logs(self) -> Iterator[tuple[OutputSink, OutputSink]]:
        """Yield the sinks for a command's stdout and stderr, which write the redacted log files."""
        redactor = self.gateway_session.trace.redactor
        self.stdout.clear()
        with (
            redactor.open_log(self.log_directory / "stdout.txt") as log_stdout,
            redactor.open_log(self.log_directory / "stderr.txt") as log_stderr,
        ):

            def write_stdout(chunk: bytes) -> None:
                self.stdout += chunk
                log_stdout(chunk)

            yield write_stdout, log_stderr

    async def run_command(self, argv: Sequence[str], env: Mapping[str, str] | None = None) -> AgentResult:
        """Run `argv` in the sandbox with the prompt on stdin and `env` added, and log its output.

        Raise AgentViolationError if it exceeds a resource limit.
        """
        assert self.sandbox
        self.sandbox.is_untrusted = True
        with self.open_logs() as (stdout, stderr):
            exit_status = await self.sandbox.run_command(
                argv,
                user=self.user,
                timeout=self.task.agent.timeout_sec,
                stdout=stdout,
                stderr=stderr,
                env={**self.env, **(env or {})},
                stdin="/instruction.md",
            )
        raise_if_limit_exceeded(exit_status)
        if exit_status.timed_out:
            return self.build_timeout_result(answer=None)
        if exit_status.code == 0:
            return AgentResult()
        failure = f"the agent {exit_status.describe_exit(0)}"
        if last_line := _read_last_line(self.log_directory / "stderr.txt"):
            failure += f": {last_line}"
        return AgentResult(failure=failure)


class Agent(ABC):
    name: str
    digest: str = ""
    """A hash of the agent's definition, which prevents resuming a run with a different agent."""
    model: str | None = None
    imported_from: str | None = None
    """The trace file or directory, if the agent only reports runs that were recorded elsewhere."""
    layers: Sequence[ImageLayer] = ()
    """What to install on top of each task's image."""
    warning: str | None = None
    """A message for the user, which is logged when a run starts."""
    secrets: Mapping[str, str] = {}
    """The host variables that the agent receives, whose values are redacted from all that a trial writes."""
    runs_on_host = False
    """Whether the agent executes no code of its own, so that a sandbox that it does not need is unused."""
    removes_reasoning = False
    """Whether `AgentResult.answer` already lacks inline reasoning. Otherwise the trial removes it."""
    is_repeatable = True
    """Whether a trial may be retried after a fault of its sandbox or provider."""

    def get_skip_reason(self, task: Task) -> str | None:
        """Return why the agent cannot run `task`, or None if it can."""
        return None

    def needs_sandbox(self, task: Task) -> bool:
        """Return False if the agent can run `task` when `AgentContext.sandbox` is None."""
        return True

    @abstractmethod
    async def run_task(self, context: AgentContext) -> AgentResult:
        """Work on `context.task`. The agent itself enforces `task.agent.timeout_sec`."""


def raise_if_limit_exceeded(exit_status: ExitStatus) -> None:
    """Raise AgentViolationError if the agent's command exceeded a resource limit of its sandbox."""
    if exit_status.exceeded_limit:
        raise AgentViolationError(f"the agent exceeded its limit of {exit_status.exceeded_limit}")


def _read_last_line(path: Path) -> str:
    return path.read_bytes()[-300:].decode(errors="replace").strip().rpartition("\n")[2]
