"""Collects what the agent of a task can see without a tool call."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from proctor.authoring.check.task_files import iter_regular_files, read_source_file
from proctor.tasks.model import Task
from proctor_oracle.fairness import AgentInput

MAX_TOTAL_CHARS = 16 * 1024 * 1024
"""How much text is read from one directory."""


def collect_agent_input(task: Task, step_starts: Sequence[int] = (), *, has_tool_calls: bool) -> AgentInput:
    """Return the input of `task`. Its files are read only if the oracle `has_tool_calls` to trace.

    `step_starts` has the number of the oracle's calls before each step.
    """
    step_prompts: dict[int, str] = defaultdict(str)
    for start, step in zip(step_starts[1:], task.steps[1:], strict=False):
        step_prompts[start] += f"{step.prompt}\n\n"
    request = [task.prompt]
    request += [message.content for message in task.messages if message.role == "user"]
    persona = ((task.user and task.user.persona) or "").strip()
    request += [persona, *(task.user.replies if task.user else ())]
    environment = task.environment
    documents = [*environment.env.values(), *task.agent.env.values()]
    is_partial = task.agent.network_mode != "no-network" or any(
        (environment.context, environment.image, environment.setup, environment.compose, task.servers)
    )
    directories = [environment.files, environment.context, environment.skills_source]
    for directory in filter(
        None, [*directories, *(step.files for step in task.steps)] if has_tool_calls else ()
    ):
        contents, is_complete = _read_directory(directory)
        documents += contents
        # A script can compute an identifier, such as a checksum, from the files.
        is_partial |= not is_complete or bool(task.oracle and task.oracle.folder)
    is_partial |= any(tool.has_response_files for tool in task.tools.values())
    return AgentInput("\n\n".join(request), documents, is_partial, dict(step_prompts), persona)


def _read_directory(directory: Path) -> tuple[list[str], bool]:
    """Return the paths and contents of the files in `directory`, and whether all were read as text."""
    documents = []
    is_complete = True
    remaining_chars = MAX_TOTAL_CHARS
    for path in iter_regular_files(directory):
        content = read_source_file(path, remaining_chars)
        remaining_chars -= len(content)
        is_complete &= "\ufffd" not in content and bool(content or not path.stat().st_size)
        documents += [path.relative_to(directory).as_posix(), content]
    return documents, is_complete
