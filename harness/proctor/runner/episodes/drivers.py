"""The two ways to run an episode's trial: directly, or as an asyncio task that has a sandbox."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, Protocol

from proctor.agents.base import NO_LOG_DIRECTORY, AgentContext, AgentResult
from proctor.agents.conversation import Conversation, ToolResult
from proctor.agents.sessions import SessionDriver
from proctor.agents.shell_tool import SHELL_TOOL_DEFINITION, HostAgent, choose_shell_name, needs_shell
from proctor.errors import UnsupportedTaskError, UsageError
from proctor.results.schema import TrialResult
from proctor.runner.episodes.resources import registry
from proctor.tracing import NullTrace
from proctor.trial.agent_phase import convert_agent_error, record_agent_result
from proctor.trial.context import Trial
from proctor.trial.grading import grade_trial, grade_violation
from proctor.trial.lifecycle import (
    create_initial_result,
    run_trial,
    set_measurements,
    set_verdict,
    store_result_on_exit,
)
from proctor.trial.recorder import TrialRecorder
from proctor.trial.run import create_recorder


class EpisodeDriver(SessionDriver, Protocol):
    async def start_trial(self) -> None:
        """Return when the messages and tools are known."""

    async def grade_answer(self, answer: str | None, failure: str | None) -> TrialResult:
        """End the trial, and return its result. A second call returns the same result."""

    async def close(self) -> None: ...


class EpisodeAgent(HostAgent):
    """Stands for the caller of an episode. Each step passes its conversation to `on_step`."""

    name = "episode"
    on_step: Callable[[Conversation], asyncio.Future[AgentResult]]

    async def run_task(self, context: AgentContext) -> AgentResult:
        self.is_repeatable = False  # The caller cannot be asked to make its calls again.
        with closing(Conversation(context)) as conversation:
            return await self.on_step(conversation)


class DirectDriver:
    """Runs a trial that has no sandbox. It suspends only for a model call or for simulated latency."""

    def __init__(self, trial: Trial, *, has_event_loop: bool) -> None:
        self._trial = trial
        self._has_event_loop = has_event_loop
        self._start_time = time.monotonic()
        self._result = create_initial_result(trial)
        self._recorder, self._conversation = _create_conversation(trial)
        self._grading: asyncio.Future[None] | None = None
        self._is_graded = False
        self._is_closed = False
        if skip_reason := trial.get_skip_reason():
            self._recorder.gateway_session.abort_agent(UnsupportedTaskError(skip_reason))

    @property
    def is_done(self) -> bool:
        return self._conversation.is_done

    def list_messages(self) -> list[dict[str, str]]:
        return self._conversation.list_messages()

    def list_tools(self) -> list[dict[str, Any]]:
        return self._conversation.list_tools()

    async def start_trial(self) -> None:
        pass

    async def call_tool(self, name: object, arguments: object) -> ToolResult:
        return await self._conversation.call_tool(name, arguments)

    async def send_message(self, message: str) -> str | None:
        return await self._conversation.send_message(message)

    async def grade_answer(self, answer: str | None, failure: str | None) -> TrialResult:
        if not self._is_graded:
            _raise_if_closed(self._is_closed)
            grading = self._grade_result(self._conversation.build_result(answer, failure))
            self._is_graded = True
            self._conversation.close()
            if self._has_event_loop:
                self._grading = asyncio.ensure_future(grading)
            else:
                await grading
        if self._grading:
            await asyncio.wait([self._grading])
        return self._result

    async def close(self) -> None:
        self._is_closed = True
        self._conversation.close()
        if self._grading:
            self._grading.cancel()

    async def _grade_result(self, agent_result: AgentResult) -> None:
        trial, result, recorder = self._trial, self._result, self._recorder
        session = recorder.gateway_session
        recorder.record_agent_duration(time.monotonic() - self._start_time)
        with store_result_on_exit(trial, result):
            try:
                session.close()
                if session.abort_error:
                    agent_result = convert_agent_error(session.abort_error)
                record_agent_result(agent_result, recorder)
                if agent_result.violation:
                    verdict = grade_violation(agent_result.violation, recorder)
                else:
                    verdict = await grade_trial(trial.task, recorder, uses_thread=self._has_event_loop)
            finally:
                set_measurements(result, recorder)
            set_verdict(result, verdict, recorder.failure)
        result.duration_ms += result.latency_ms or 0


class SandboxDriver:
    """Runs `run_trial` on the background loop, with an agent that waits for the caller."""

    def __init__(self, trial: Trial, agent: EpisodeAgent) -> None:
        agent.on_step = self._begin_step
        self._trial = trial
        self._trial_task: asyncio.Task[TrialResult] | None = None
        self._conversation: Conversation | None = None
        self._step_count = 0
        self._step_result: asyncio.Future[AgentResult] | None = None
        self._is_settled = asyncio.Event()
        """Set while a step waits for the caller, and after the trial has ended."""
        self._is_graded = False

    @property
    def is_done(self) -> bool:
        return self._conversation is not None and self._conversation.is_done

    def list_messages(self) -> list[dict[str, str]]:
        return self._get_conversation().list_messages()

    def list_tools(self) -> list[dict[str, Any]]:
        return self._get_conversation().list_tools()

    async def start_trial(self) -> None:
        self._get_trial_task()
        await self._is_settled.wait()

    async def call_tool(self, name: object, arguments: object) -> ToolResult:
        await self.start_trial()
        return await self._get_conversation().call_tool(name, arguments)

    async def send_message(self, message: str) -> str | None:
        """Return the user's reply or, if `message` answers a step before the last, the next step's prompt."""
        await self.start_trial()
        conversation = self._get_conversation()
        reply = await conversation.send_message(message)
        if reply is not None or conversation.is_done or self._step_count >= len(self._trial.task.steps):
            return reply
        self._end_step(conversation.build_result(message))
        await self._is_settled.wait()
        return None if self.is_done else self._trial.task.steps[self._step_count - 1].prompt

    async def grade_answer(self, answer: str | None, failure: str | None) -> TrialResult:
        await self.start_trial()
        if not self._is_graded:
            agent_result = self._get_conversation().build_result(answer, failure)
            self._is_graded = True
            self._end_step(agent_result)
        trial_task = self._get_trial_task()
        await asyncio.wait([trial_task])
        _raise_if_closed(trial_task.cancelled())
        return trial_task.result()

    async def close(self) -> None:
        trial_task = self._get_trial_task()
        if not trial_task.cancelling():  # A second cancellation would interrupt the sandbox's removal.
            trial_task.cancel()
        await asyncio.wait([trial_task])

    def _get_trial_task(self) -> asyncio.Task[TrialResult]:
        if self._trial_task is None:
            self._trial_task = asyncio.create_task(run_trial(self._trial))
            self._trial_task.add_done_callback(self._end_trial)
            registry.trial_tasks.add(self._trial_task)
        return self._trial_task

    def _get_conversation(self) -> Conversation:
        if self._conversation is None:
            raise UsageError("the episode's sandbox has not started; use `async with`, or await `start()`")
        return self._conversation

    def _begin_step(self, conversation: Conversation) -> asyncio.Future[AgentResult]:
        self._step_count += 1
        self._step_result = asyncio.get_running_loop().create_future()
        if self._is_graded:  # The caller stopped before this step.
            self._step_result.set_result(AgentResult(""))
        else:
            self._conversation = conversation
            self._is_settled.set()
        return self._step_result

    def _end_step(self, agent_result: AgentResult) -> None:
        if self._step_result and not self._step_result.done():
            self._get_conversation().close()
            self._is_settled.clear()
            self._step_result.set_result(agent_result)

    def _end_trial(self, trial_task: asyncio.Task[TrialResult]) -> None:
        registry.trial_tasks.discard(trial_task)
        # If the sandbox never started, the caller still gets the prompt and the mock tools.
        self._conversation = self._conversation or _create_conversation(self._trial)[1]
        self._conversation.close()
        self._is_settled.set()


def list_declared_tools(trial: Trial) -> list[dict[str, Any]]:
    """Return the tools of `trial` without starting it. They exclude those of the task's MCP servers."""
    tools = _create_conversation(trial)[1].list_tools()
    if needs_shell(trial.task):
        tools.append({"name": choose_shell_name({tool["name"] for tool in tools}), **SHELL_TOOL_DEFINITION})
    return tools


def _create_conversation(trial: Trial) -> tuple[TrialRecorder, Conversation]:
    recorder = create_recorder(trial, NullTrace(trial.redactor))
    return recorder, Conversation(AgentContext(trial.task, recorder.gateway_session, NO_LOG_DIRECTORY))


def _raise_if_closed(is_closed: bool) -> None:
    if is_closed:
        raise UsageError("the episode was closed before it was graded; call `grade` inside its `with` block")
