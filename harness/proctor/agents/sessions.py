"""The public interface through which Python code acts as the agent of a trial."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol

from proctor.agents.conversation import ToolResult
from proctor.tasks.model import Task
from proctor.utils.coroutines import CoroutineExecutor

ToolArguments = Mapping[str, Any] | str | None
"""A mapping, or JSON text as a model wrote it."""


class SessionDriver(Protocol):
    """What a session delegates to: a `Conversation`, or an episode's trial."""

    @property
    def is_done(self) -> bool: ...

    def list_messages(self) -> list[dict[str, str]]: ...

    def list_tools(self) -> list[dict[str, Any]]: ...

    async def call_tool(self, name: object, arguments: object) -> ToolResult: ...

    async def send_message(self, message: str) -> str | None: ...


class BaseSession:
    def __init__(self, task: Task, driver: SessionDriver, executor: CoroutineExecutor) -> None:
        self.task = task
        """The whole task, including its checks and oracle. It must not be shown to the policy."""
        self._driver = driver
        self._executor = executor

    @cached_property
    def messages(self) -> list[dict[str, str]]:
        """The `role` and `content` of each message that starts the conversation. The caller may extend it."""
        return self._driver.list_messages()

    @cached_property
    def tools(self) -> list[dict[str, Any]]:
        """The `name`, `description` and `parameters` of each tool."""
        return self._driver.list_tools()

    @property
    def is_done(self) -> bool:
        """Whether the trial has ended, as after a fault or an exceeded limit. Later calls have no effect."""
        return self._driver.is_done


class AgentSession(BaseSession):
    """The task's messages and tools, for synchronous code."""

    def call_tool(
        self, name: str, arguments: ToolArguments = None, *, commentary: str | None = None
    ) -> ToolResult:
        """Call the tool `name`. An unknown tool or malformed `arguments` give a result with an error.

        `commentary` is the text of the model's reply, if this is the reply's first call.
        """
        result = self._executor.run_coroutine(self._driver.call_tool(name, arguments))
        if commentary:
            result.set_commentary(commentary)
        return result

    def send_message(self, message: str) -> str | None:
        """Return the user's reply to `message`, or None if `message` is the final answer."""
        return self._executor.run_coroutine(self._driver.send_message(message))


class AsyncAgentSession(BaseSession):
    """The asynchronous form of `AgentSession`."""

    async def call_tool(
        self, name: str, arguments: ToolArguments = None, *, commentary: str | None = None
    ) -> ToolResult:
        result = await self._executor.await_coroutine(self._driver.call_tool(name, arguments))
        if commentary:
            result.set_commentary(commentary)
        return result

    async def send_message(self, message: str) -> str | None:
        return await self._executor.await_coroutine(self._driver.send_message(message))
