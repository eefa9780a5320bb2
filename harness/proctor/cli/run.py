"""`proctor run` and `proctor grade`."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from proctor.cli import parameters
from proctor.cli.parameters import build_options, declare_option
from proctor.errors import UsageError
from proctor.options import OpenAIProtocol
from proctor.utils.garbage_collection import freeze_allocations

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}


def _parse_timeout_sec(duration: str) -> float:
    """Convert a `duration` such as `90s` to seconds. A number without a unit is in minutes."""
    match = re.fullmatch(r"(\d*\.?\d+)([smh])?", duration)
    if not match:
        raise UsageError(f"--timeout {duration}: invalid duration; write one such as 90s, 30m or 2h")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2] or "m"]


def run(
    paths: parameters.PathsArgument,
    agent: Annotated[
        str | None,
        declare_option("oracle, nop, model, claude-code, codex, an agent file or module:Class.", "NAME"),
    ] = None,
    agent_cmd: Annotated[
        str | None, declare_option("A command to run in the sandbox as the agent.", "CMD")
    ] = None,
    agent_dir: Annotated[
        Path | None, declare_option("The directory of the agent's code, provided at /agent.", "DIR")
    ] = None,
    model: Annotated[
        list[str] | None, declare_option("The agent's model; repeat to compare models.", "NAME")
    ] = None,
    base_url: Annotated[str | None, declare_option("The base URL of the agent's provider.", "URL")] = None,
    judge_model: parameters.JudgeModelOption = None,
    judge_base_url: parameters.JudgeBaseUrlOption = None,
    user_model: parameters.UserModelOption = None,
    user_base_url: parameters.UserBaseUrlOption = None,
    max_turns: Annotated[
        int | None, declare_option("The built-in agent's maximum model calls per trial; 50 by default.", "N")
    ] = None,
    temperature: Annotated[float | None, declare_option("The built-in agent's temperature.", "X")] = None,
    model_seed: Annotated[int | None, declare_option("The built-in agent's sampling seed.", "N")] = None,
    max_tokens: Annotated[
        int | None, declare_option("The built-in agent's output token limit per call.", "N")
    ] = None,
    reasoning_effort: Annotated[
        str | None, declare_option("The built-in agent's reasoning effort, such as low.", "LEVEL")
    ] = None,
    extra_body: Annotated[
        str | None, declare_option("Fields to add to the built-in agent's requests.", "JSON")
    ] = None,
    protocol: Annotated[
        OpenAIProtocol | None, Option(help="The built-in agent's API at an OpenAI-compatible server.")
    ] = None,
    token_ids: Annotated[
        bool, Option("--token-ids", help="Store each trial's token ids from vLLM or SGLang, for training.")
    ] = False,
    max_cost: Annotated[
        float | None, declare_option("The cost limit for this run's model calls.", "USD")
    ] = None,
    max_monthly_cost: Annotated[
        float | None, declare_option("The cost limit for all runs in this month.", "USD")
    ] = None,
    prices: parameters.PricesOption = None,
    record: Annotated[Path | None, declare_option("Record the model calls in this directory.", "DIR")] = None,
    replay: Annotated[
        Path | None, declare_option("Replay the model calls recorded in this directory.", "DIR")
    ] = None,
    image: parameters.ImageOption = None,
    sandbox: parameters.SandboxOption = "auto",
    allow_env: parameters.AllowEnvOption = None,
    allow_mount: parameters.AllowMountOption = None,
    allow_host: parameters.AllowHostOption = None,
    allow_python: parameters.AllowPythonOption = None,
    skills: Annotated[
        bool | None, Option("--skills/--no-skills", help="Provide each task's skills to the agent.")
    ] = None,
    task: parameters.TaskOption = None,
    tag: Annotated[list[str] | None, declare_option("Select tasks with this tag.", "NAME")] = None,
    difficulty: Annotated[
        list[str] | None, declare_option("Select tasks of this difficulty.", "LEVEL")
    ] = None,
    rerun_failed: Annotated[
        str | None, declare_option("Select tasks that did not pass in RUN.", "RUN")
    ] = None,
    shard: Annotated[str | None, declare_option("Run shard I of N, for `proctor merge`.", "I/N")] = None,
    attempts: Annotated[int | None, declare_option("The number of trials per task.", "N")] = None,
    attempt: Annotated[
        int | None, declare_option("Run only attempt N, to reproduce it with --seed.", "N")
    ] = None,
    timeout: Annotated[
        str | None, declare_option("The run's timeout, such as 90s, 30m or 2h; minutes by default.", "TIME")
    ] = None,
    baseline: parameters.BaselineOption = None,
    update_baseline: Annotated[
        bool, Option("--update-baseline", help="Write this run's outcomes to the baseline file.")
    ] = False,
    jobs: parameters.JobsOption = None,
    ray: Annotated[str | None, declare_option("Run the trials on this Ray cluster.", "ADDRESS")] = None,
    seed: parameters.SeedOption = None,
    latency_scale: parameters.LatencyScaleOption = 1.0,
    threshold: parameters.ThresholdOption = None,
    out: parameters.OutOption = None,
    resume: Annotated[bool, Option("--resume", help="Resume the interrupted run in --out.")] = False,
) -> None:
    """Run tasks with an agent, and write a reward for each trial."""
    timeout_sec = None if timeout is None else _parse_timeout_sec(timeout)
    options = build_options(
        locals() | {"timeout_sec": timeout_sec, "extra_body": parameters.parse_extra_body(extra_body)}
    )

    with freeze_allocations():
        from proctor.cli import progress
        from proctor.runner.run import run_async

    raise typer.Exit(progress.run_with_progress(partial(run_async, paths, options), options))


def grade(
    paths: parameters.PathsArgument,
    trace: Annotated[
        Path, declare_option("A trace file, or a directory of files named after tasks.", "PATH")
    ],
    task: parameters.TaskOption = None,
    judge_model: parameters.JudgeModelOption = None,
    max_cost: Annotated[float | None, declare_option("The cost limit for judge calls.", "USD")] = None,
    prices: parameters.PricesOption = None,
    baseline: parameters.BaselineOption = None,
    threshold: parameters.ThresholdOption = None,
    out: parameters.OutOption = None,
) -> None:
    """Apply tasks' checks to traces that were recorded elsewhere."""
    options = build_options(locals())

    from proctor.cli import progress
    from proctor.runner.grade import grade_async

    raise typer.Exit(progress.run_with_progress(partial(grade_async, paths, trace, options), options))
