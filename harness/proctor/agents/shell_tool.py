"""The shell tool, through which an agent that runs on the host reaches its sandbox."""

from collections.abc import Container
from typing import Any

from proctor.agents.base import Agent, AgentContext, raise_if_limit_exceeded
from proctor.guest.assemble import build_shell_command
from proctor.tasks.model import Task
from proctor_verifier.evidence import truncate_middle

# Recordings are keyed by request, so changing any string that is sent to the model invalidates them.
DEFAULT_COMMAND_TIMEOUT_SEC = 120
MAX_COMMAND_OUTPUT_CHARS = 30_000
SHELL_TOOL_DEFINITION = {
    "description": "Run a shell command in the task's working directory, and get its output. "
    "Each command starts in a new shell; files and background processes stay.",
    "parameters": {
        "type": "object",
        "properties": {
            "command": {"type": "string"},
            "timeout_sec": {"type": "number", "description": f"By default {DEFAULT_COMMAND_TIMEOUT_SEC}."},
        },
        "required": ["command"],
    },
}


class HostAgent(Agent):
    """An agent that runs in Proctor's process, and has a sandbox only for its shell tool."""

    runs_on_host = True
    removes_reasoning = True

    def needs_sandbox(self, task: Task) -> bool:
        return needs_shell(task)


def needs_shell(task: Task) -> bool:
    """Return True if `task` provides files or is graded on files."""
    environment = task.environment
    provides_files = (
        environment.files
        or environment.context
        or environment.image
        or environment.requirements
        or environment.skills
    )
    checks_files = task.expected and task.expected.list_file_paths()
    return bool(provides_files or checks_files or task.verifier or task.artifacts)


def choose_shell_name(tool_names: Container[str]) -> str:
    return "sandbox_shell" if "shell" in tool_names else "shell"


async def run_shell_tool(context: AgentContext, arguments: Any) -> tuple[str, bool]:
    """Run the command in `arguments`. Return the text for the model, and whether the command failed."""
    if not isinstance(arguments, dict):
        arguments = {}
    command = arguments.get("command")
    timeout_sec = arguments.get("timeout_sec") or DEFAULT_COMMAND_TIMEOUT_SEC
    if not isinstance(command, str) or not isinstance(timeout_sec, int | float):
        return 'The arguments must be JSON such as {"command": "ls"}.', True
    timeout_sec = min(max(timeout_sec, 0), context.task.agent.timeout_sec)
    assert context.sandbox
    context.sandbox.is_untrusted = True
    exit_status, output = await context.sandbox.capture_output(
        build_shell_command(command), context.user, timeout_sec, env=context.env
    )
    raise_if_limit_exceeded(exit_status)
    output = truncate_middle(output, MAX_COMMAND_OUTPUT_CHARS)
    if exit_status.timed_out:
        return f"{output}\nThe command was stopped after {timeout_sec:g} s (timeout_sec).".strip(), True
    if exit_status.code:
        return f"{output}\nThe command exited with {exit_status.code}.".strip(), True
    return output or "(no output)", False
