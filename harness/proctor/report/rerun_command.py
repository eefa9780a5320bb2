"""Builds the shell command that reruns one trial."""

import json
import shlex
from pathlib import PurePath

from proctor.results.recorded_options import FILTER_OPTIONS, format_flag, get_threshold_overrides
from proctor.results.schema import RunRecord, TaskRecord
from proctor_verifier.expected import Scoring

_EXCLUDED_OPTIONS = {"attempts", "token_ids", "record", "shard", *FILTER_OPTIONS}


def build_rerun_command(record: RunRecord, agent_name: str, task: TaskRecord, attempt: int) -> str:
    """Return the command that reruns `attempt` of `task` with `agent_name` and the trial's original seed.

    Paths in the command are relative to the working directory of the original run.
    """
    agent = next(agent for agent in record.agents if agent.name == agent_name)
    task_path = _choose_path_argument(record, task)
    if agent.imported_from:
        return shlex.join(["proctor", "grade", task_path, "--trace", agent.imported_from, "--task", task.key])
    options = {name: value for name, value in record.options.items() if name not in _EXCLUDED_OPTIONS}
    requested_models = record.options.get("model")
    if isinstance(requested_models, list) and agent.model in requested_models:
        options["model"] = agent.model
    options["thresholds"] = [
        f"{name}={value}"
        for name, value in get_threshold_overrides(record).items()
        if name in Scoring.model_fields
    ]
    if "extra_body" in options:
        options["extra_body"] = json.dumps(options["extra_body"])
    options["task"] = task.key
    options["seed"] = record.seed if task.seed is None else task.seed
    options["attempt"] = attempt

    arguments = ["proctor", "run", task_path]
    for name, value in options.items():
        if isinstance(value, bool):
            arguments.append(format_flag(name if value else f"no_{name}"))
        else:
            for item in value if isinstance(value, list) else [value]:
                arguments += [format_flag(name), str(item)]
    return shlex.join(arguments)


def _choose_path_argument(record: RunRecord, task: TaskRecord) -> str:
    """Return the directory in `record.paths` that contains `task`, or else the task's own path.

    The directory is preferred because a suite can reference files anywhere under it.
    """
    ancestors = map(str, PurePath(task.source).parents)
    path = next((ancestor for ancestor in ancestors if ancestor in record.paths), task.source)
    return f"./{path}" if path.startswith("-") else path
