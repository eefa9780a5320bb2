"""`Episode` and `AsyncEpisode`: one trial, with the caller as its agent."""

import asyncio
import os
import weakref
from collections.abc import Mapping
from typing import Any, Self

from proctor.agents.sessions import AgentSession, AsyncAgentSession, BaseSession
from proctor.errors import UsageError
from proctor.options import Options
from proctor.results.schema import TrialResult
from proctor.runner.episodes.drivers import (
    DirectDriver,
    EpisodeAgent,
    EpisodeDriver,
    SandboxDriver,
    list_declared_tools,
)
from proctor.runner.episodes.resources import registry
from proctor.runner.planning import choose_seed
from proctor.runner.selection import apply_overrides
from proctor.runner.task_sources import resolve_tasks
from proctor.tasks.model import Task
from proctor.trial.context import RunContext, Trial, uses_sandbox
from proctor.utils.coroutines import CoroutineExecutor

TaskSource = Task | Mapping[str, Any] | str | os.PathLike[str]

_DEFAULT_OPTIONS = Options()


class _BaseEpisode(BaseSession):
    _driver: EpisodeDriver

    def __init__(
        self,
        task: TaskSource,
        options: Options | None = None,
        *,
        seed: int | None = None,
        attempt: int = 1,
        latency_scale: float = 0,
    ) -> None:
        """`task` is a loaded task, or a mapping or path that has exactly one.

        The episode meets the same random faults as `attempt` of a run with `seed`. `options` selects the
        models, budget and sandbox. Raise UsageError if they cannot run the task.
        """
        options = options or _DEFAULT_OPTIONS
        task = task if isinstance(task, Task) else _load_single_task(task, options)
        if options.thresholds:
            [task] = apply_overrides([task], None, options.thresholds)
        if attempt < 1:
            raise UsageError(f"`attempt` must be 1 or more, got {attempt}")
        self.seed = choose_seed(options) if seed is None else seed
        """Pass it to the other episodes of a group, so that they meet the same faults."""
        agent = EpisodeAgent()
        context = _create_run_context(agent, task, options, self.seed, latency_scale)
        trial = Trial(context, agent, task, attempt)
        is_full_trial = bool(context.backend) or not task.prompt  # A persona must first write the prompt.
        driver: EpisodeDriver
        loop: asyncio.AbstractEventLoop | None = None
        if is_full_trial:
            loop, driver = registry.get_loop(), SandboxDriver(trial, agent)
            weakref.finalize(self, _close_abandoned_driver, driver, loop, os.getpid()).atexit = False
        else:
            if latency_scale or task.has_python_tools or _calls_model(task, options):
                loop = registry.get_loop()
            driver = DirectDriver(trial, has_event_loop=loop is not None)
        super().__init__(task, driver, CoroutineExecutor(loop))
        if is_full_trial:
            self._start_sandbox()

    def _start_sandbox(self) -> None:
        pass


class Episode(_BaseEpisode, AgentSession):
    """A trial that the caller drives: show `messages` and `tools` to a policy, make its calls, and grade."""

    def grade(self, answer: str | None = "", *, failure: str | None = None) -> TrialResult:
        """End the episode with the policy's final `answer`. After a fault, the result's reward is None.

        `failure` describes how the policy failed to finish, such as by reaching a token limit.
        """
        return self._executor.run_coroutine(self._driver.grade_answer(answer, failure))

    def close(self) -> None:
        """Remove the sandbox, if there is one. A graded episode has already removed it."""
        self._executor.run_coroutine(self._driver.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_sandbox(self) -> None:
        self._executor.run_coroutine(self._driver.start_trial())


class AsyncEpisode(_BaseEpisode, AsyncAgentSession):
    """The asynchronous form of `Episode`."""

    async def start(self) -> None:
        """Start the sandbox, if the task needs one. `async with` and the other coroutines also do."""
        await self._executor.await_coroutine(self._driver.start_trial())

    async def grade(self, answer: str | None = "", *, failure: str | None = None) -> TrialResult:
        return await self._executor.await_coroutine(self._driver.grade_answer(answer, failure))

    async def close(self) -> None:
        await self._executor.await_coroutine(self._driver.close())

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except asyncio.CancelledError:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def list_episode_tools(task: Task, options: Options) -> list[dict[str, Any]]:
    """Return the declared tools of `task` without starting it. Raise UsageError as `Episode` does."""
    agent = EpisodeAgent()
    context = _create_run_context(agent, task, options, seed=0, latency_scale=0)
    return list_declared_tools(Trial(context, agent, task, 1))


def _create_run_context(
    agent: EpisodeAgent, task: Task, options: Options, seed: int, latency_scale: float
) -> RunContext:
    needs_sandbox = uses_sandbox(agent, task, _DEFAULT_OPTIONS)
    return registry.get_resources(options).create_run_context(
        task, seed, latency_scale, needs_sandbox=needs_sandbox
    )


def _load_single_task(source: Mapping[str, Any] | str | os.PathLike[str], options: Options) -> Task:
    if not isinstance(source, Mapping | str | os.PathLike):
        raise UsageError(f"`task` must be one Task, a mapping or a path, got {type(source).__name__}")
    tasks, _ = resolve_tasks(source, options)
    if len(tasks) > 1:
        raise UsageError(f"`task` has {len(tasks)} tasks; pass one of those that `proctor.load` returns")
    return tasks[0]


def _calls_model(task: Task, options: Options) -> bool:
    has_judge = options.judge_model and task.expected and task.expected.has_judge_checks
    return bool(has_judge or (task.user and task.user.persona))


def _close_abandoned_driver(driver: EpisodeDriver, loop: asyncio.AbstractEventLoop, process_id: int) -> None:
    if os.getpid() == process_id:  # The sandbox of a forked process's episode belongs to the parent.
        asyncio.run_coroutine_threadsafe(driver.close(), loop)
