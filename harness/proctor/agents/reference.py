"""The two agents that validate a task: one runs its reference solution, and one does nothing."""

import asyncio

from proctor.agents.base import Agent, AgentContext, AgentResult
from proctor.guest.assemble import build_shell_command
from proctor.guest.process import REPLAY_CALLS_ARGV
from proctor.sandbox.bundle import make_file_item, read_host_files
from proctor.tasks.model import Oracle, Task
from proctor_mocks.http_messages import HttpRequest
from proctor_verifier.replay import CallPlan


class NopAgent(Agent):
    name = "nop"

    def needs_sandbox(self, task: Task) -> bool:
        return False

    async def run_task(self, context: AgentContext) -> AgentResult:
        return AgentResult("")


class OracleAgent(Agent):
    name = "oracle"

    def get_skip_reason(self, task: Task) -> str | None:
        if task.oracle:
            return task.oracle.refusal
        return "the task has no oracle; add `oracle:` to the case, or an oracle/ directory"

    def needs_sandbox(self, task: Task) -> bool:
        return bool(task.oracle and task.oracle.folder)

    async def run_task(self, context: AgentContext) -> AgentResult:
        oracle = context.task.oracle
        assert oracle
        if not context.sandbox or any(call.tool in context.task.user_tools for call in oracle.calls):
            return await _replay_calls_on_host(context, oracle)
        if oracle.folder:
            return await _run_solution_script(context, oracle)
        if any(call.headers for call in oracle.calls):  # The sandbox's client does not send headers.
            return await _replay_calls_on_host(context, oracle)
        calls_json = oracle.model_dump_json(include={"calls", "answer"})
        await context.sandbox.upload_files([make_file_item("/oracle/calls.json", calls_json)])
        return await context.run_command(REPLAY_CALLS_ARGV)


async def _run_solution_script(context: AgentContext, oracle: Oracle) -> AgentResult:
    """Run the oracle's solve.sh, after applying the oracle's user and timeout to `context`."""
    assert context.sandbox and oracle.folder
    if oracle.as_image_user:
        context.user = context.sandbox.image.user
    if oracle.timeout_sec:
        agent_settings = context.task.agent.model_copy(update={"timeout_sec": oracle.timeout_sec})
        context.task = context.task.model_copy(update={"agent": agent_settings})
    await context.sandbox.upload_files(read_host_files(oracle.folder, oracle.path), context.user)
    return await context.run_command(build_shell_command(f"{oracle.path}/solve.sh"), oracle.env)


async def replay_call(context: AgentContext, call: CallPlan) -> None:
    """Make one call of a reference solution. If it is to a tool of the simulated user, the user makes it."""
    if call.tool in context.task.user_tools:
        await context.gateway_session.router.call_user_tool(call.tool, call.args)
    else:
        await context.gateway_session.call_tool(call.tool, call.args, "host", HttpRequest(call.headers))


async def _replay_calls_on_host(context: AgentContext, oracle: Oracle) -> AgentResult:
    try:
        async with asyncio.timeout(context.task.agent.timeout_sec):
            for call in oracle.calls:
                await replay_call(context, call)
    except TimeoutError:
        return context.build_timeout_result()
    return AgentResult(oracle.answer)
