"""An agent that reports a recorded run instead of acting, so that a trace is graded like any trial."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from proctor.agents.base import Agent, AgentContext, AgentResult
from proctor.agents.final_answer import build_final_answer, get_turn_message
from proctor.agents.shell_tool import choose_shell_name, needs_shell
from proctor.errors import TrialError
from proctor.gateway.builtin_calls import resolve_tool_name, strip_mcp_prefix
from proctor.gateway.user_tool import remove_message_reasoning
from proctor.models.simulated_user import ASK_USER_TOOL_NAME, TURN_VIA, USER_FINISHED_REPLY
from proctor.runner.traces.loader import load_trace
from proctor.runner.traces.model import RecordedRun
from proctor.tasks.model import Task
from proctor.tasks.parsing.document import ErrorCollector
from proctor.utils.digest import hash_tree, hash_value
from proctor_mocks.engine import find_argument_violation
from proctor_mocks.tools import Tool, ToolErrorResponse
from proctor_verifier.evidence import Call
from proctor_verifier.expected import Expected

_ERROR_TEXT = re.compile(r"(Error: )?(?P<type>[^:]+?)(: (?P<message>.*)| \(retry after .*)?", re.DOTALL)
"""An error as `format_outcome` gives it to a model. The built-in agent adds the prefix."""
_IMPLICIT_ERROR_TYPES = ("InternalError", "InvalidArguments", "NoRuleMatched", "NotFound", "Timeout")
"""The errors that a mock can return without declaring them."""


class TraceAgent(Agent):
    name = "imported"
    removes_reasoning = True

    def __init__(self, source: Path, path_by_task: Mapping[str, Path], tasks: Sequence[Task]) -> None:
        """`path_by_task` maps task keys to the files at `source`. Raise TaskFileError if any is invalid."""
        errors = ErrorCollector()
        for path in path_by_task.values():
            with errors:
                load_trace(path)  # Each is loaded again for its trial, so that few are in memory at once.
        errors.raise_if_any()
        self.digest = hash_value({key: hash_tree(path) for key, path in path_by_task.items()})
        self.imported_from = str(source)
        self._path_by_task = path_by_task
        self._task_by_key = {task.key: task for task in tasks}

    def needs_sandbox(self, task: Task) -> bool:
        return False

    def get_skip_reason(self, task: Task) -> str | None:
        if task.key in self._path_by_task:
            return None
        return f"there is no trace named {task.id}.json; add one, or select other tasks with --task"

    async def run_task(self, context: AgentContext) -> AgentResult:
        task = self._task_by_key[context.task.key]
        path = self._path_by_task[task.key]
        run = load_trace(path)
        given_messages = {message.content for message in task.messages if message.role == "assistant"}
        calls, last_message = [], run.answer or ""
        for index, call in enumerate(run.calls):
            if call.kind == "user" and get_turn_message(call) in given_messages:
                continue
            if call.via == TURN_VIA and call.result == USER_FINISHED_REPLY:  # Nobody replied to it.
                if index == len(run.calls) - 1:
                    last_message = last_message or get_turn_message(call)
            else:
                calls.append(call)
                has_status = index not in run.indexes_without_status
                context.gateway_session.import_call(_classify_call(call, task, has_status=has_status))
        if problems := list(_iter_unanswerable_checks(task, run)):
            raise TrialError(f"{path} cannot be graded: {'; '.join(problems)}")
        is_user_scripted = bool(task.user and not task.user.persona)
        return AgentResult(build_final_answer(calls, last_message, is_user_scripted=is_user_scripted))


def remove_sandbox_requirements(task: Task) -> Task:
    """Return `task` without the parts that need a sandbox or a simulated user, and with the same digest.

    `TraceAgent` keeps the original task, and gives the trial an error if a removed part would grade it.
    """
    expected = task.expected and task.expected.map_groups(
        lambda group: {
            "files": [],
            "judge": [check.model_copy(update={"files": []}) for check in group.judge],
            "state_matches_oracle": False,
        }
    )
    changes: dict[str, object] = {
        "verifier": None,
        "steps": [],
        "servers": [],
        "user": None,
        "user_tools": {},
        "tools": {name: tool.model_copy(update={"python": None}) for name, tool in task.tools.items()},
        "refusal": None,
        "expected": expected,
    }
    return task.model_copy(update=changes)


def _classify_call(call: Call, task: Task, *, has_status: bool) -> Call:
    """Return `call` with the name, kind, side effect and refusal that it would have in a trial of `task`."""
    name = resolve_tool_name(call.tool, task.tools) or call.tool
    call = replace(call, tool=name, via="imported")
    if call.kind != "tool":
        return call
    if name == ASK_USER_TOOL_NAME and task.user:
        return replace(call, kind="user", args=remove_message_reasoning(call.args))
    if name in task.user_tools:
        return replace(call, kind="user_tool")
    tool = task.tools.get(name)
    if tool is None:
        if needs_shell(task) and name == choose_shell_name(task.tools):
            return replace(call, kind="builtin")
        # A task that is written only for traces may declare no tools, and then none is unlisted.
        has_complete_tool_list = task.tools and not task.servers
        return replace(call, refusal="unlisted") if has_complete_tool_list else call
    if not call.error and (error := _infer_error(call, tool, has_status=has_status)):
        call = replace(call, result=None, error=error)
    # Recorded results stand, so a call that succeeded is valid whatever the task's schema says.
    is_invalid = not call.succeeded and find_argument_violation(tool, call.args)
    return replace(call, writes=tool.has_side_effect, refusal="invalid" if is_invalid else None)


def _infer_error(call: Call, tool: Tool, *, has_status: bool) -> ToolErrorResponse | None:
    """Return the error that the result of `call` names or, without `has_status`, that its arguments cause.

    An instrumentation marks a call as successful if the tool returns its error as a string.
    """
    if not has_status and (violation := find_argument_violation(tool, call.args)):
        return ToolErrorResponse("InvalidArguments", violation, 400)
    match = _ERROR_TEXT.fullmatch(call.result) if isinstance(call.result, str) else None
    if not match:
        return None
    is_implicit_error = match["type"] in _IMPLICIT_ERROR_TYPES and match["message"]
    if is_implicit_error or match["type"] in tool.list_error_types():
        return ToolErrorResponse(match["type"], match["message"] or match["type"])
    return None


def _iter_unanswerable_checks(task: Task, run: RecordedRun) -> Iterator[str]:
    """Describe each check of `task` whose evidence `run` lacks."""
    expected = task.expected or Expected()
    if task.verifier or task.steps:
        yield "a verifier script needs the agent's files, so use `proctor run`"
    if expected.list_file_paths():
        yield "`files` needs the agent's files, so use `proctor run`"
    if any(group.checks_state for group in expected.all_groups):
        yield "a trace does not record the tools' state, so check the calls instead of `state`"
    reads_messages = expected.turns or any(group.has_answer_checks for group in expected.all_groups)
    if run.answer is None and (reads_messages or expected.requires_judge):
        yield "the trace does not record the agent's messages, so enable content capture"
    resolved_names = {
        name: resolve_tool_name(name, task.tools) or strip_mcp_prefix(name)
        for name in {call.tool for call in run.calls}
    }
    for name in sorted(set(resolved_names.values())):
        tool = task.tools.get(name)
        if tool and tool.python and "writes" not in tool.model_fields_set:
            yield f"a trace does not show whether the Python tool {name!r} wrote, so set its `writes`"
    checked_tools = {pattern.tool for pattern in expected.list_call_patterns() if pattern.args is not None}
    for tool_name in sorted(run.tools_without_arguments):
        if resolved_names[tool_name] in checked_tools or expected.requires_judge:
            yield f"the trace does not record the arguments of {tool_name!r}, so enable content capture"
