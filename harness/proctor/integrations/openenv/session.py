"""OpenEnv sessions, each of which translates a client's messages to calls on an episode."""

import itertools
import json
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from proctor.agents.conversation import ToolResult
from proctor.errors import ProctorError, UsageError
from proctor.models.json_values import decode_json_leniently
from proctor.options import Options
from proctor.runner.episodes.episode import AsyncEpisode, list_episode_tools
from proctor.tasks.model import Task

JsonObject = dict[str, Any]

MAX_SESSIONS = 10_000
IDLE_TIMEOUT_SEC = 30 * 60
ANSWER_TOOL_NAME = "submit_answer"
_ANSWER_TOOL = {
    "name": ANSWER_TOOL_NAME,
    "description": "Send your answer to the user when you have finished.",
    "input_schema": {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]},
}
_ERROR_TYPE_BY_TOOL_ERROR = {
    "UnknownTool": "tool_not_found",
    "InvalidArguments": "invalid_args",
    "Timeout": "timeout",
}


class OpenEnvError(ProctorError):
    """A message cannot be handled. `code` is one of OpenEnv's error codes."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class TaskCatalog:
    """The tasks that a server offers, with the options for their episodes."""

    def __init__(self, tasks: Sequence[Task], options: Options) -> None:
        """Raise UsageError if `options` cannot run one of `tasks`."""
        self.options = options
        self.task_by_key = {task.key: task for task in tasks}
        self._tasks = tasks
        self._task_cycle = itertools.cycle(tasks)
        tools_by_name: dict[str, JsonObject] = {}
        for task in tasks:
            if ANSWER_TOOL_NAME in task.tools:
                raise UsageError(f"{task.key} has a tool {ANSWER_TOOL_NAME}, which --openenv adds; rename it")
            tools_by_name |= {tool["name"]: tool for tool in list_episode_tools(task, options)}
        self.all_tools = list(tools_by_name.values())
        """What a client that lists tools before its first reset receives."""

    def select_task(self, task_key: object, seed: int | None) -> Task:
        """Return the task `task_key`. Without it, equal seeds select one task, and no seed the next task."""
        if task_key is None:
            return next(self._task_cycle) if seed is None else self._tasks[seed % len(self._tasks)]
        if not isinstance(task_key, str) or task_key not in self.task_by_key:
            raise OpenEnvError(
                "VALIDATION_ERROR", f"`task` {task_key!r:.200} is unknown; GET /tasks lists them"
            )
        return self.task_by_key[task_key]


class OpenEnvSession:
    """Holds the current episode of one connection. No reply contains a check, its result or the oracle."""

    def __init__(self, catalog: TaskCatalog, log: Callable[[str], None]) -> None:
        self.id = secrets.token_hex(16)
        self.has_socket = False
        self._last_use_time = time.monotonic()
        self._catalog = catalog
        self._log = log
        self._episode: AsyncEpisode | None = None
        self._episode_id: object = None
        self._step_count = 0

    @property
    def remaining_sec(self) -> float:
        """The time until the session expires, unless it is used."""
        return self._last_use_time + IDLE_TIMEOUT_SEC - time.monotonic()

    def list_tools(self) -> list[JsonObject]:
        return _convert_tools(self._episode.tools if self._episode else self._catalog.all_tools)

    async def handle_message(self, message_type: object, data: JsonObject) -> JsonObject:
        """Return the reply to one message. Raise OpenEnvError if it is invalid."""
        self._last_use_time = time.monotonic()
        if message_type == "step":
            return {"type": "observation", "data": await self.execute_action(data)}
        if message_type == "reset":
            return {"type": "observation", "data": await self._reset_episode(data)}
        if message_type == "state":
            return {"type": "state", "data": {"episode_id": self._episode_id, "step_count": self._step_count}}
        raise OpenEnvError(
            "UNKNOWN_TYPE", f"`type` is {message_type!r:.200}; use reset, step, state or close"
        )

    async def close(self) -> None:
        episode, self._episode = self._episode, None
        if episode:
            await episode.close()

    async def _reset_episode(self, data: JsonObject) -> JsonObject:
        seed = data.get("seed")
        if seed is not None and type(seed) is not int:
            raise OpenEnvError("VALIDATION_ERROR", f"`seed` must be an integer, got {seed!r:.200}")
        task = self._catalog.select_task(data.get("task"), seed)
        await self.close()
        self._episode = episode = AsyncEpisode(task, self._catalog.options, seed=seed)
        self._episode_id = data.get("episode_id") or f"{task.key}/{episode.seed}"
        self._step_count = 0
        await episode.start()
        observation = {
            "task": task.key,
            "seed": episode.seed,
            "prompt": episode.messages[-1]["content"],  # A persona may have written it.
            "messages": episode.messages,
        }
        return await self._build_step_result(episode, observation)

    async def execute_action(self, action: JsonObject) -> JsonObject:
        """Return the `observation`, `reward` and `done` of one step."""
        self._last_use_time = time.monotonic()
        episode = self._episode
        action_type = action.get("type")
        if action_type == "list_tools":
            return {"observation": {"tools": self.list_tools()}, "reward": None, "done": False}
        if action_type not in ("call_tool", "message"):
            remedy = "use list_tools, call_tool or message"
            raise OpenEnvError("VALIDATION_ERROR", f"the action's `type` is {action_type!r:.200}; {remedy}")
        if episode is None:
            raise OpenEnvError("SESSION_ERROR", f"there is no episode for {action_type}; send reset first")
        self._step_count += 1
        if action_type == "message":
            return await self._send_message(episode, action.get("content"), {})
        tool_name, arguments = action.get("tool_name", ""), action.get("arguments")
        if tool_name == ANSWER_TOOL_NAME:
            decoded_arguments = decode_json_leniently(arguments) if isinstance(arguments, str) else arguments
            answer = decoded_arguments.get("answer") if isinstance(decoded_arguments, dict) else arguments
            return await self._send_message(episode, answer, {"tool_name": tool_name})
        result = await episode.call_tool(
            tool_name, arguments, commentary=_format_text(action.get("commentary"))
        )
        return await self._build_step_result(episode, {"tool_name": tool_name} | _convert_result(result))

    async def _send_message(
        self, episode: AsyncEpisode, content: object, observation: JsonObject
    ) -> JsonObject:
        """Pass `content` to the user, and grade it as the answer if the user has no reply."""
        message = _format_text(content)
        user_reply = await episode.send_message(message)
        observation = observation | {"result": {"data": user_reply}}
        return await self._build_step_result(episode, observation, message if user_reply is None else None)

    async def _build_step_result(
        self, episode: AsyncEpisode, observation: JsonObject, answer: str | None = None
    ) -> JsonObject:
        """Return a step result, with the reward if there is an `answer` or the episode has ended."""
        if answer is None and not episode.is_done:
            return {"observation": observation, "reward": None, "done": False}
        result = await episode.grade(answer or "")
        await self.close()
        if result.reward is None:
            # Some trainers count a null reward as 0. The reason may quote the task's private files.
            self._log(f"{episode.task.key} has no reward: {result.reason}")
            raise OpenEnvError(
                "EXECUTION_ERROR", f"{episode.task.key} could not be graded; see the server's log"
            )
        return {"observation": observation, "reward": result.reward, "done": True}


class SessionPool:
    """The open sessions, by id."""

    def __init__(self, catalog: TaskCatalog, log: Callable[[str], None]) -> None:
        self.catalog = catalog
        self._log = log
        self._sessions: dict[str, OpenEnvSession] = {}

    def create_session(self) -> OpenEnvSession:
        """Raise OpenEnvError if MAX_SESSIONS are open."""
        if len(self._sessions) >= MAX_SESSIONS:
            # A session with a socket closes itself when it expires. One without has no episode to close.
            self._sessions = {
                session.id: session
                for session in self._sessions.values()
                if session.has_socket or session.remaining_sec > 0
            }
        if len(self._sessions) >= MAX_SESSIONS:
            raise OpenEnvError("CAPACITY_REACHED", f"the server has {MAX_SESSIONS:,} sessions; close one")
        session = OpenEnvSession(self.catalog, self._log)
        self._sessions[session.id] = session
        return session

    def get_session(self, session_id: object) -> OpenEnvSession:
        if not isinstance(session_id, str) or session_id not in self._sessions:
            raise OpenEnvError(
                "SESSION_ERROR", f"`session_id` {session_id!r:.200} is not open; connect again"
            )
        return self._sessions[session_id]

    async def close_session(self, session: OpenEnvSession) -> None:
        self._sessions.pop(session.id, None)
        await session.close()


def _format_text(value: object) -> str:
    """Return `value` if it is a string, an empty string for None, and otherwise its JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _convert_tools(tools: Sequence[JsonObject]) -> list[JsonObject]:
    converted_tools = [
        {"name": tool["name"], "description": tool["description"] or "", "input_schema": tool["parameters"]}
        for tool in tools
    ]
    return [*converted_tools, _ANSWER_TOOL]


def _convert_result(result: ToolResult) -> JsonObject:
    if result.error:
        error_type = _ERROR_TYPE_BY_TOOL_ERROR.get(result.error.type, "execution_error")
        return {"result": None, "error": {"error_type": error_type, "message": result.text}}
    # OpenEnv's clients unwrap `data`, so a bare value that has such a key would lose its other keys.
    return {"result": {"data": result.value}, "error": None}
