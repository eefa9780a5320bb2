"""Converts a task's tools to those of LangChain, Pydantic AI and the OpenAI Agents SDK.

`proctor` exports these functions, both on the host and in a sandbox. Each takes a synchronous episode or
session, or None to call the sandbox's gateway.
"""

from __future__ import annotations

import asyncio
import inspect
import json
import re
import sys
from functools import partial
from typing import Any


class _TaskTool:
    """One tool of a task. A call returns the text to show to the model, even if the tool fails."""

    def __init__(self, definition: dict[str, Any], session: Any, task_tool_names: set[str]) -> None:
        self._task_tool_name: str = definition["name"]
        valid_name = re.sub(r"[^A-Za-z0-9_-]", "_", self._task_tool_name)
        self.name = self._task_tool_name if valid_name in task_tool_names else valid_name
        """The name for the model. Providers reject names such as `crm.find`."""
        self.description: str = definition["description"] or ""
        self.parameters: dict[str, Any] = definition["parameters"]
        self._session = session

    def call_with_json(self, arguments_json: str) -> str:
        if self._session:
            return str(self._session.call_tool(self._task_tool_name, arguments_json).text)
        client = _get_sandbox_client()
        status, body = client.send_request(
            self._task_tool_name, arguments_json.encode(errors="replace"), "python"
        )
        try:
            result = client.parse_response(status, body)["result"]
        except client.ToolError as error:
            retry_hint = "" if error.retry_after is None else f" (retry after {error.retry_after:g} s)"
            return f"{error}{retry_hint}"
        return (
            result
            if isinstance(result, str)
            else json.dumps(result, ensure_ascii=False, separators=(",", ":"))
        )

    def call_with_keywords(self, /, **arguments: Any) -> str:
        return self.call_with_json(json.dumps(arguments))

    async def call_in_thread(
        self, lock_by_loop: dict[Any, asyncio.Lock], _run_context: object, arguments_json: str
    ) -> str:
        """Wait for the earlier calls that share `lock_by_loop`, so that `call_order` does not see a race."""
        loop = asyncio.get_running_loop()
        async with lock_by_loop.setdefault(loop, asyncio.Lock()):
            return await loop.run_in_executor(None, self.call_with_json, arguments_json)


def create_langchain_tools(session: Any = None) -> list[Any]:
    """Return the task's tools as LangChain `StructuredTool`s."""
    from langchain_core.tools import StructuredTool

    return [
        StructuredTool(
            name=tool.name,
            description=tool.description,
            args_schema=tool.parameters,
            func=tool.call_with_keywords,
        )
        for tool in _list_tools(session)
    ]


def create_pydantic_ai_tools(session: Any = None) -> list[Any]:
    """Return the task's tools as Pydantic AI `Tool`s."""
    from pydantic_ai import Tool

    return [
        Tool.from_schema(
            tool.call_with_keywords, tool.name, tool.description, tool.parameters, sequential=True
        )
        for tool in _list_tools(session)
    ]


def create_openai_agents_tools(session: Any = None) -> list[Any]:
    """Return the task's tools as `FunctionTool`s of the OpenAI Agents SDK."""
    from agents import FunctionTool

    lock_by_loop: dict[Any, asyncio.Lock] = {}
    # A strict schema would make every optional parameter required.
    return [
        FunctionTool(
            tool.name,
            tool.description,
            tool.parameters,
            partial(tool.call_in_thread, lock_by_loop),
            strict_json_schema=False,
        )
        for tool in _list_tools(session)
    ]


def _list_tools(session: Any) -> list[_TaskTool]:
    if session and inspect.iscoroutinefunction(session.call_tool):
        raise TypeError(f"`session` must be synchronous, such as an Episode; got {type(session).__name__}")
    definitions = session.tools if session else _get_sandbox_client().tools()
    tool_names = {definition["name"] for definition in definitions}
    return [_TaskTool(definition, session, tool_names) for definition in definitions]


def _get_sandbox_client() -> Any:
    """Return the module that defines `proctor.call`, whose name differs between the host and a sandbox."""
    return sys.modules[sys.modules["proctor"].call.__module__]
