"""A Python function as the agent. It is the user's own code, and runs in Proctor's process unsandboxed."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from proctor.agents.base import AgentContext, AgentResult
from proctor.agents.conversation import Conversation
from proctor.agents.sessions import AgentSession, AsyncAgentSession
from proctor.agents.shell_tool import HostAgent
from proctor.errors import TrialError
from proctor.utils.coroutines import CoroutineExecutor


class CallableAgent(HostAgent):
    """Calls `function` with a session for each step. It returns the answer."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = getattr(function, "__name__", type(function).__name__).strip("<>")
        self._function = function
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    async def run_task(self, context: AgentContext) -> AgentResult:
        timeout = asyncio.timeout(context.task.agent.timeout_sec)
        with closing(Conversation(context)) as conversation:
            try:
                async with timeout:
                    return conversation.build_result(await self._call_function(context, conversation))
            except TrialError:
                raise
            except (Exception, SystemExit) as error:
                if timeout.expired():
                    return context.build_timeout_result()
                return conversation.build_result("", f"the agent raised {type(error).__name__}: {error}")

    async def _call_function(self, context: AgentContext, conversation: Conversation) -> Any:
        executor = CoroutineExecutor(asyncio.get_running_loop())
        if self._is_async:
            return await self._function(AsyncAgentSession(context.task, conversation, executor))
        session = AgentSession(context.task, conversation, executor)
        return await _call_in_daemon_thread(lambda: self._function(session))


async def _call_in_daemon_thread(function: Callable[[], Any]) -> Any:
    """A thread cannot be cancelled, so one from a pool would block other trials and the process's exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def call_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            is_raisable = not isinstance(error, StopIteration)  # An asyncio future rejects this type.
            future.set_exception(error if is_raisable else RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(RuntimeError(repr(error)))

    threading.Thread(target=contextvars.copy_context().run, args=[call_function], daemon=True).start()
    return await asyncio.wrap_future(future)
