"""Runs the agent on one step, with the gateway and the task's MCP servers connected."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace

from proctor.agents.base import NO_LOG_DIRECTORY, AgentContext, AgentResult
from proctor.errors import AgentViolationError, ProctorError
from proctor.gateway.session import GatewaySession
from proctor.models.client import ProviderOutageError
from proctor.models.inline_reasoning import remove_inline_reasoning
from proctor.sandbox.base import Sandbox, extend_search_paths
from proctor.tracing import set_span_error
from proctor.trial.context import TrialStep
from proctor.trial.provisioning import AgentSandbox, build_sandbox_env
from proctor.trial.recorder import TrialRecorder


async def run_agent(
    step: TrialStep, agent_sandbox: AgentSandbox | None, recorder: TrialRecorder
) -> AgentResult:
    """Run the agent until it exits or the gateway aborts it, and record its result."""
    sandbox = agent_sandbox.sandbox if agent_sandbox else None
    step_prompt = step.task.prompt if step.definition else None
    with recorder.open_agent_span(step.trial.agent.name, step_prompt) as span:
        result = await _supervise_agent(step, sandbox, recorder)
        if result.failure:
            set_span_error(span, "AgentFailed", result.failure)
    if result.answer and not step.trial.agent.removes_reasoning:
        result = replace(result, answer=remove_inline_reasoning(result.answer))
    record_agent_result(result, recorder)
    return result


def record_agent_result(result: AgentResult, recorder: TrialRecorder) -> None:
    if result.failure:
        recorder.record_failure(result.failure)
    recorder.record_answer(result.answer or "")
    recorder.record_state_changes()


async def _supervise_agent(step: TrialStep, sandbox: Sandbox | None, recorder: TrialRecorder) -> AgentResult:
    """Run the agent as an asyncio task, stop its processes, and close its connections."""
    session = recorder.gateway_session
    async with _connect_gateway(step, sandbox, session) as context:
        start_time = time.monotonic()
        agent_future = asyncio.ensure_future(step.trial.agent.run_task(context))
        try:
            await session.wait_until_done_or_aborted(agent_future)
            if not step.trial.agent.imported_from:
                recorder.record_agent_duration(time.monotonic() - start_time)
            if sandbox:
                if not (_has_finished_in_time(agent_future) and _should_keep_processes(step)):
                    await sandbox.kill_processes(keep_services=True)
                await sandbox.close_connections()
        finally:
            if agent_future.cancel():
                await asyncio.gather(agent_future, return_exceptions=True)
    return replace(_get_agent_result(agent_future, session), stdout=bytes(context.stdout))


@asynccontextmanager
async def _connect_gateway(
    step: TrialStep, sandbox: Sandbox | None, session: GatewaySession
) -> AsyncIterator[AgentContext]:
    """Serve the gateway in `sandbox`, connect the task's MCP servers, and yield the agent's context."""
    log_directory = step.directory / "agent" if step.trial.has_directory else NO_LOG_DIRECTORY
    if not (sandbox or step.task.servers):  # Nothing could connect to a server.
        with closing(session):
            yield AgentContext(step.task, session, log_directory)
        return
    # Imported lazily: the runner loads this module in the background while the first sandbox starts.
    from proctor.gateway.server import Gateway

    task = step.task
    session.task = task  # One session serves all steps, and each step has its own allowed hosts.
    gateway = Gateway(session)
    user = ""
    env: dict[str, str] = {}
    if sandbox:
        user = task.agent.user or sandbox.image.user
        env = build_sandbox_env(sandbox, task.environment) | task.agent.env
        env = extend_search_paths(env, PYTHONPATH="/.proctor/guest/client")
        if sandbox.mocked_hosts:
            env = sandbox.mocked_hosts.extend_environment(env)
        env |= await gateway.start_listening(sandbox)
    async with AsyncExitStack() as stack:
        if task.servers:
            from proctor.gateway.mcp.task_servers import connect_task_servers

            await stack.enter_async_context(connect_task_servers(session, sandbox, user=user, env=env))
        stack.push_async_callback(gateway.close)
        yield AgentContext(task, session, log_directory, sandbox, user, env)


def _has_finished_in_time(agent_future: asyncio.Future[AgentResult]) -> bool:
    return agent_future.done() and not agent_future.exception() and not agent_future.result().timed_out


def _should_keep_processes(step: TrialStep) -> bool:
    """Return True if processes that the agent left running are part of its output."""
    task = step.task
    if task.servers and task.expected and step.verifier_scope != "container":
        # They could call the task's MCP servers after recording has stopped, unseen by the checks.
        return False
    return bool(step.verifier_sees_filesystem or task.steps or (task.verifier and task.verifier.collect))


def _get_agent_result(agent_future: asyncio.Future[AgentResult], session: GatewaySession) -> AgentResult:
    if session.abort_error:
        return convert_agent_error(session.abort_error)
    try:
        return agent_future.result()
    except ProctorError as error:
        return convert_agent_error(error)


def convert_agent_error(error: ProctorError) -> AgentResult:
    """Return the result of an agent that `error` stopped. Raise any but a violation or an outage."""
    if isinstance(error, AgentViolationError):
        return AgentResult(failure=str(error), violation=error)
    if isinstance(error, ProviderOutageError):
        # Grading turns this into an error, unless the agent had already failed a check irreversibly.
        return AgentResult("", str(error))
    raise error
