"""Adapts episodes to the `environment_factory` and `reward_funcs` of TRL's `GRPOTrainer`."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from proctor.agents.conversation import ToolResult
from proctor.errors import UsageError
from proctor.options import Options
from proctor.results.schema import TrialResult
from proctor.runner.episodes.episode import Episode
from proctor.runner.task_sources import TaskSources, resolve_tasks
from proctor.tasks.model import Task

JsonObject = dict[str, Any]

MAX_CONCURRENT_GRADINGS = 16

_logger = logging.getLogger("proctor")


class TrlEnvironment:
    """Holds one rollout's episode. TRL reuses an instance, and offers each public method as a tool."""

    episode: Episode
    tool_results: list[ToolResult]
    """The results of the calls that TRL has passed to `episode`, in order."""
    result: TrialResult
    """Set by `TrlAdapter.compute_rewards`, for the reward functions that follow it."""

    def __init__(self, start_episode: Callable[[str], Episode]) -> None:
        self._start_episode = start_episode

    def reset(self, task: str, **_other_columns: object) -> str | None:
        """Start an episode of the task with the key `task`. Return the prompt, if a persona wrote it."""
        if hasattr(self, "episode"):
            self.episode.close()
        self.episode = self._start_episode(task)
        self.tool_results = []
        return None if self.episode.task.prompt else self.episode.messages[-1]["content"]


class _BoundTool(JsonObject):
    """Both a callable and its JSON schema, since type hints cannot express every schema or parameter name."""

    def __init__(self, environment: TrlEnvironment, definition: JsonObject) -> None:
        super().__init__(
            type="function", function=definition | {"description": definition["description"] or ""}
        )
        self.__name__: str = definition["name"]
        self._environment = environment

    def __call__(self, /, **arguments: object) -> str:
        result = self._environment.episode.call_tool(self.__name__, arguments)
        self._environment.tool_results.append(result)
        return result.text


class _ToolMethod:
    """A descriptor that TRL discovers as a method of the class, and that binds to a `_BoundTool`."""

    def __init__(self, definition: JsonObject) -> None:
        self._definition = definition

    def __get__(self, environment: TrlEnvironment | None, _owner: type) -> Callable[..., object]:
        # TRL lists the members of the class for which `inspect.isfunction` is true.
        return TrlEnvironment.reset if environment is None else _BoundTool(environment, self._definition)


class TrlAdapter:
    """The dataset rows, environment factories and reward function for training on `tasks`."""

    def __init__(self, tasks: TaskSources, options: Options | None = None) -> None:
        """Raise UsageError if a task has steps, or if its episode cannot start."""
        self._options = options or Options()
        self._task_by_key = {task.key: task for task in resolve_tasks(tasks, self._options)[0]}
        self._seed = self._options.seed or 0
        self._name_by_tools_json: dict[str, str] = {}
        self.environment_factory: dict[str, Callable[[], TrlEnvironment]] = {}
        """One factory for each distinct set of tools."""
        self.rows = [self._build_row(task) for task in self._task_by_key.values()]
        """The `prompt`, `task` and `environment` columns of each task."""

    def compute_rewards(
        self,
        completions: Sequence[Sequence[JsonObject]],
        environments: Sequence[TrlEnvironment],
        **_other_columns: object,
    ) -> list[float | None]:
        """Grade each rollout of a batch. A fault gives None, which TRL excludes from its group."""
        # Every process of a distributed run counts the same batches, so a group has one seed in all of them.
        self._seed += 1
        with ThreadPoolExecutor(MAX_CONCURRENT_GRADINGS) as executor:
            return list(executor.map(_grade_rollout, environments, completions))

    def _start_episode(self, task_key: str) -> Episode:
        if task_key not in self._task_by_key:
            raise UsageError(f"the row's `task` {task_key!r} is unknown; build the dataset from `rows`")
        return Episode(self._task_by_key[task_key], self._options, seed=self._seed)

    def _build_row(self, task: Task) -> JsonObject:
        if len(task.steps) > 1:
            raise UsageError(f"{task.key} has steps, and TRL sends only one prompt; drive it with an Episode")
        with self._start_episode(task.key) as episode:
            if episode.is_done:  # It lacks `shell` and the tools of its MCP servers.
                raise UsageError(f"{task.key} could not start: {episode.grade().reason}")
            prompt = [*episode.messages[:-1], {"role": "user", "content": task.prompt}]
            return {"prompt": prompt, "task": task.key, "environment": self._register_tools(episode.tools)}

    def _register_tools(self, tools: Sequence[JsonObject]) -> str:
        """Return the name of the factory whose environments have `tools`, and add it if it is new."""
        name = self._name_by_tools_json.setdefault(
            json.dumps(tools), f"tools-{len(self.environment_factory)}"
        )
        if name not in self.environment_factory:
            # TRL sorts the members by name, and calls a tool by its `__name__`, which may even be `reset`.
            methods = {f"tool_{index:06}": _ToolMethod(tool) for index, tool in enumerate(tools)}
            environment_class = type("TaskEnvironment", (TrlEnvironment,), methods)
            self.environment_factory[name] = partial(environment_class, self._start_episode)
        return name


def _grade_rollout(environment: TrlEnvironment, completion: Sequence[JsonObject]) -> float | None:
    episode = environment.episode
    _complete_call_records(environment, completion[:-1])
    last_message = completion[-1]
    if last_message["role"] == "assistant" and not last_message.get("tool_calls"):
        result = episode.grade(last_message["content"])
    else:
        result = episode.grade(failure="reached the trainer's limit on tokens or tool calls")
    if result.reward is None:
        _logger.warning("%s has no reward: %r", episode.task.key, result.reason)
    environment.result = result
    return result.reward


def _complete_call_records(environment: TrlEnvironment, messages: Sequence[JsonObject]) -> None:
    """Record the commentary in `messages`, and the calls that TRL rejected for their name or arguments."""
    episode = environment.episode
    tool_results = iter(environment.tool_results)
    tool_names = {tool["name"] for tool in episode.tools}
    for message in messages:
        commentary = message.get("content")
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if name not in tool_names or not isinstance(arguments, Mapping):
                episode.call_tool(name, json.dumps(arguments), commentary=commentary)
            elif result := next(tool_results, None):
                result.set_commentary(commentary)
            commentary = None
