"""Runs an interactive shell as the agent of a trial, which is graded when the shell exits."""

import asyncio
import codecs
import fcntl
import os
import signal
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import cast

from proctor.agents.base import Agent, AgentContext, AgentResult
from proctor.authoring.local_io import STDERR_FD, STDIN_FD, STDOUT_FD, read_stdin, write_output
from proctor.errors import AgentViolationError
from proctor.guest import assemble
from proctor.options import Options
from proctor.report.terminal import print_warning
from proctor.results.store import Run
from proctor.runner.run import Observer, run_tasks
from proctor.tasks.model import Task
from proctor.trial.outputs import ANSWER_PATH
from proctor.utils.escaping import escape_for_terminal

SHELL_TIMEOUT_SEC = 24 * 3600
HELP_TEXT = """\
The prompt is in /instruction.md, and the rest of the task in /task.json.
  tool --list              lists the tools
  tool NAME 'JSON'         calls a tool
  echo TEXT > $ANSWER      sets your answer
  exit                     ends and grades the trial
"""


class _TerminalRelay(asyncio.Protocol):
    """Forwards stdin to the sandbox's shell and, if stdin is a terminal, the shell's output to stdout."""

    def __init__(self) -> None:
        self._transport: asyncio.Future[asyncio.Transport] = asyncio.get_running_loop().create_future()
        self._writable = asyncio.Event()
        self._writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if self._transport.done():  # Only the first connection is accepted.
            transport.close()
        else:
            self._transport.set_result(cast(asyncio.Transport, transport))

    def data_received(self, data: bytes) -> None:
        if os.isatty(STDIN_FD):
            write_output(data)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def forward_stdin(self) -> None:
        transport = await self._transport
        try:
            while data := await read_stdin():
                transport.write(data)
                await self._writable.wait()
        finally:
            transport.close()


class _WindowSizeSender(asyncio.Protocol):
    """Sends the terminal's `struct winsize` on connection and on each SIGWINCH."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        def send_window_size() -> None:
            cast(asyncio.Transport, transport).write(fcntl.ioctl(STDIN_FD, termios.TIOCGWINSZ, bytes(8)))

        asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, send_window_size)
        send_window_size()


@contextmanager
def _enable_raw_mode() -> Iterator[None]:
    original_attributes = termios.tcgetattr(STDIN_FD)
    tty.setraw(STDIN_FD, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(STDIN_FD, termios.TCSADRAIN, original_attributes)


def _make_tee_sink(write_log: Callable[[bytes], object], descriptor: int) -> Callable[[bytes], None]:
    """Return a sink that writes to `write_log` and, with control characters escaped, to `descriptor`."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write_chunk(data: bytes) -> None:
        write_log(data)
        write_output(escape_for_terminal(decoder.decode(data)).encode(), descriptor)

    return write_chunk


def _choose_terminal_type() -> str:
    """Return TERM for the sandbox. Images have few terminfo entries, and line editing fails without one."""
    return "dumb" if os.environ.get("TERM") == "dumb" else "xterm"


class ShellAgent(Agent):
    """Connects the user's standard streams to a shell in the sandbox."""

    name = "shell"

    async def run_task(self, context: AgentContext) -> AgentResult:
        sandbox = context.sandbox
        assert sandbox
        relay = _TerminalRelay()
        ports = [await sandbox.connection.open_listener(lambda: relay)]
        env = context.env | {"ANSWER": ANSWER_PATH}
        with ExitStack() as stack:
            if os.isatty(STDIN_FD):
                print_warning(f"\n{context.task.prompt.strip()}\n\n{HELP_TEXT}")
                ports.append(await sandbox.connection.open_listener(_WindowSizeSender))
                env |= {"TERM": _choose_terminal_type(), "PS1": "sandbox:$PWD$ "}
                stack.enter_context(_enable_raw_mode())
            stack.callback(asyncio.ensure_future(relay.forward_stdin()).cancel)
            stdout_log, stderr_log = stack.enter_context(context.open_logs())
            sandbox.is_untrusted = True
            status = await sandbox.run_command(
                [*assemble.build_module_command("terminal"), *map(str, ports)],
                user=context.user,
                timeout=SHELL_TIMEOUT_SEC,
                stdout=_make_tee_sink(stdout_log, STDOUT_FD),
                stderr=_make_tee_sink(stderr_log, STDERR_FD),
                env=env,
            )
        if status.exceeded_limit:
            raise AgentViolationError(f"the shell exceeded its limit of {status.exceeded_limit}")
        if status.timed_out:
            return AgentResult(failure=f"the shell timed out after {SHELL_TIMEOUT_SEC} seconds")
        # A shell exits with the status of its last command, so a nonzero status is not a failure.
        return AgentResult()


class _WarningObserver(Observer):
    def note(self, message: str) -> None:
        print_warning(message)


async def run_shell_trial(task: Task, options: Options) -> Run:
    """Run one trial of `task` with `ShellAgent`, and SHELL_TIMEOUT_SEC instead of the task's timeout."""
    agent_settings = task.agent.model_copy(update={"timeout_sec": SHELL_TIMEOUT_SEC})
    shell_task = task.model_copy(update={"agent": agent_settings})
    return await run_tasks([shell_task], [ShellAgent()], replace(options, attempts=1), _WarningObserver())
