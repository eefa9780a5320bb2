"""Creates the agents that a run's options select."""

import difflib
import os
import re
from copy import copy
from pathlib import Path

from proctor.agents.base import Agent
from proctor.agents.command import ENTRY_POINT_PATTERN, SHIPPED_AGENTS_DIRECTORY, CommandAgent
from proctor.agents.in_process import CallableAgent
from proctor.agents.model_agent import ModelAgent
from proctor.agents.model_settings import ModelSettings
from proctor.agents.reference import NopAgent, OracleAgent
from proctor.errors import UsageError
from proctor.options import Options
from proctor.results.recorded_options import format_flag
from proctor.tasks.naming import sanitize_name
from proctor.utils.digest import hash_value

_AGENT_CHOICES = "oracle, nop, model, claude-code, codex, an agent file or module:Class"


def resolve_agents(options: Options) -> list[Agent]:
    """Return the agent that `options` selects, with one instance per model. Raise UsageError if invalid."""
    _validate_options(options)
    models = list(dict.fromkeys(options.model))
    settings = ModelSettings.from_options(options)
    if options.agent != "model" and (explicit_values := settings.list_explicit_values()):
        flag = format_flag(next(iter(explicit_values)))
        raise UsageError(f"{flag} applies only to --agent model; other agents write their own requests")
    if not isinstance(options.agent, str | None):
        return [_create_in_process_agent(options)]
    if options.agent in ("oracle", "nop"):
        if models:
            raise UsageError(f"--agent {options.agent} uses no model; remove --model, or use --agent model")
        return [OracleAgent() if options.agent == "oracle" else NopAgent()]
    agents: list[Agent] = []
    if options.agent == "model":
        agents += _create_model_agents(models, options.max_turns, settings)
    else:
        agents += _create_command_agent(options).bind_models(models)
    _assign_directory_names(agents)
    return agents


def _validate_options(options: Options) -> None:
    if bool(options.agent) == bool(options.agent_cmd):
        raise UsageError(
            f"specify exactly one agent: --agent with {_AGENT_CHOICES}; or --agent-cmd 'COMMAND' "
            f"(got {'both' if options.agent else 'neither'})"
        )
    if options.agent_dir:
        if not (options.agent_cmd or ENTRY_POINT_PATTERN.fullmatch(str(options.agent))):
            raise UsageError(
                f"--agent-dir requires --agent-cmd or --agent module:Class, not --agent {options.agent}"
            )
        if not os.path.isdir(options.agent_dir):
            raise UsageError(f"--agent-dir {options.agent_dir} is not a directory")
    if not all(model.strip() for model in options.model):
        raise UsageError("--model is empty; specify a model name")


def _create_in_process_agent(options: Options) -> Agent:
    """Return a copy of the `Agent` in `options.agent`, or an agent that calls the function there."""
    if isinstance(options.agent, type) or not (isinstance(options.agent, Agent) or callable(options.agent)):
        raise UsageError(f"`agent` must be a string, a function or an Agent instance, got {options.agent!r}")
    if options.ray or options.model:
        raise UsageError(
            "an agent that is a Python object runs in this process; remove `ray` and `model` "
            f"(got ray={bool(options.ray)}, model={options.model!r:.200})"
        )
    agent = copy(options.agent) if isinstance(options.agent, Agent) else CallableAgent(options.agent)
    agent.name = getattr(agent, "name", type(agent).__name__)
    _assign_directory_names([agent])
    return agent


def _create_model_agents(models: list[str], max_turns: int, settings: ModelSettings) -> list[ModelAgent]:
    if not models:
        raise UsageError("--agent model requires a model; add --model NAME")
    if max_turns < 1:
        raise UsageError(f"--max-turns must be at least 1, got {max_turns}")
    return [ModelAgent(model, max_turns, settings) for model in models]


def _create_command_agent(options: Options) -> CommandAgent:
    """Resolve --agent-cmd, or --agent as a shipped agent, an agent file, its directory, or module:Class."""
    if options.agent_cmd:
        return CommandAgent.from_command(options.agent_cmd, options.agent_dir)
    name = options.agent or ""
    shipped_files = {path.stem: path for path in SHIPPED_AGENTS_DIRECTORY.glob("*.yaml")}
    for path in (shipped_files.get(name, Path(name)), Path(name, "agent.yaml")):
        if os.path.isfile(path):
            return CommandAgent.from_file(path)
    if ENTRY_POINT_PATTERN.fullmatch(name):
        return CommandAgent.from_class(name, options.agent_dir)
    close_matches = difflib.get_close_matches(
        name, ["oracle", "nop", "model", *shipped_files], n=1, cutoff=0.5
    )
    remedy = f"did you mean {close_matches[0]}?" if close_matches else f"use {_AGENT_CHOICES}"
    raise UsageError(f"--agent {name!r} is neither a known agent nor an agent file; {remedy}")


def _assign_directory_names(agents: list[Agent]) -> None:
    """Change each agent's name to a valid directory name that is unique on a case-insensitive file system."""
    names = [sanitize_name(re.sub(r"[^\w.@+-]+", "-", agent.name)) for agent in agents]
    casefolded_names = [name.casefold() for name in names]
    for agent, name in zip(agents, names, strict=True):
        is_duplicate = casefolded_names.count(name.casefold()) > 1
        agent.name = f"{name}-{hash_value(agent.name)[:6]}" if is_duplicate else name
