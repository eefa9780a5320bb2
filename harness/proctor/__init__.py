"""Proctor's public API.

import proctor
run = proctor.run("tasks/support.yaml", proctor.Options(agent="oracle"))
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from proctor.agents.base import Agent, AgentContext, AgentResult
    from proctor.agents.conversation import ToolResult
    from proctor.agents.sessions import AgentSession, AsyncAgentSession
    from proctor.errors import ProctorError, TaskFileError, TrialError, UsageError
    from proctor.guest.client.proctor import ToolError, call, task, tools
    from proctor.guest.client.proctor_frameworks import (
        create_langchain_tools,
        create_openai_agents_tools,
        create_pydantic_ai_tools,
    )
    from proctor.integrations.trl import TrlAdapter
    from proctor.options import Options
    from proctor.results.rollout import Rollout
    from proctor.results.schema import TrialResult
    from proctor.results.store import Run
    from proctor.runner.compare import compare
    from proctor.runner.episodes.episode import AsyncEpisode, Episode
    from proctor.runner.grade import grade
    from proctor.runner.merge import merge
    from proctor.runner.regrade import regrade
    from proctor.runner.run import Observer, run, run_async
    from proctor.tasks.loader import load
    from proctor.tasks.model import Task

_MODULE_BY_EXPORT = {
    "Agent": "agents.base",
    "AgentContext": "agents.base",
    "AgentResult": "agents.base",
    "AgentSession": "agents.sessions",
    "AsyncAgentSession": "agents.sessions",
    "AsyncEpisode": "runner.episodes.episode",
    "Episode": "runner.episodes.episode",
    "Observer": "runner.run",
    "Options": "options",
    "ProctorError": "errors",
    "Rollout": "results.rollout",
    "Run": "results.store",
    "Task": "tasks.model",
    "TaskFileError": "errors",
    "ToolError": "guest.client.proctor",
    "ToolResult": "agents.conversation",
    "TrialError": "errors",
    "TrialResult": "results.schema",
    "TrlAdapter": "integrations.trl",
    "UsageError": "errors",
    "call": "guest.client.proctor",
    "compare": "runner.compare",
    "create_langchain_tools": "guest.client.proctor_frameworks",
    "create_openai_agents_tools": "guest.client.proctor_frameworks",
    "create_pydantic_ai_tools": "guest.client.proctor_frameworks",
    "grade": "runner.grade",
    "load": "tasks.loader",
    "merge": "runner.merge",
    "regrade": "runner.regrade",
    "run": "runner.run",
    "run_async": "runner.run",
    "task": "guest.client.proctor",
    "tools": "guest.client.proctor",
}

__all__ = [
    "Agent",
    "AgentContext",
    "AgentResult",
    "AgentSession",
    "AsyncAgentSession",
    "AsyncEpisode",
    "Episode",
    "Observer",
    "Options",
    "ProctorError",
    "Rollout",
    "Run",
    "Task",
    "TaskFileError",
    "ToolError",
    "ToolResult",
    "TrialError",
    "TrialResult",
    "TrlAdapter",
    "UsageError",
    "call",
    "compare",
    "create_langchain_tools",
    "create_openai_agents_tools",
    "create_pydantic_ai_tools",
    "grade",
    "load",
    "merge",
    "regrade",
    "run",
    "run_async",
    "task",
    "tools",
]


def __getattr__(name: str) -> object:
    """Import the export `name` on first use, so that `proctor --help` loads few modules."""
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'proctor' has no attribute {name!r}")
    export = getattr(import_module(f"proctor.{_MODULE_BY_EXPORT[name]}"), name)
    globals()[name] = export
    return export
