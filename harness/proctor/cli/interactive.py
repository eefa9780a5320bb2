"""`proctor shell` and `proctor serve`, for testing a task interactively."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from proctor.cli import parameters
from proctor.cli.parameters import build_options, declare_option, declare_path_argument
from proctor.errors import UsageError
from proctor.options import Options

TaskPathArgument = Annotated[Path, declare_path_argument("A task directory or a suite file.")]
TaskIdArgument = Annotated[
    str | None, Argument(help="The task's id, if the path contains several tasks.", metavar="task")
]


def shell(
    path: TaskPathArgument,
    name: TaskIdArgument = None,
    sandbox: parameters.SandboxOption = "auto",
    image: parameters.ImageOption = None,
    judge_model: parameters.JudgeModelOption = None,
    judge_base_url: parameters.JudgeBaseUrlOption = None,
    user_model: parameters.UserModelOption = None,
    user_base_url: parameters.UserBaseUrlOption = None,
    allow_env: parameters.AllowEnvOption = None,
    allow_mount: parameters.AllowMountOption = None,
    allow_host: parameters.AllowHostOption = None,
    allow_python: parameters.AllowPythonOption = None,
    seed: parameters.SeedOption = None,
    latency_scale: parameters.LatencyScaleOption = 1.0,
    out: parameters.OutOption = None,
) -> None:
    """Open a shell in the agent's sandbox, and grade on exit."""
    from proctor.authoring.local_io import load_single_task
    from proctor.authoring.shell import run_shell_trial
    from proctor.cli.progress import INTERRUPTED_EXIT_CODE, run_until_signal
    from proctor.report.terminal.run import print_run

    options = build_options(locals())
    run = run_until_signal(run_shell_trial(load_single_task(path, name, options), options))
    if run is None:
        raise typer.Exit(INTERRUPTED_EXIT_CODE)
    print_run(run)
    raise typer.Exit(run.exit_code)


def serve(
    path: TaskPathArgument,
    name: TaskIdArgument = None,
    stdio: Annotated[bool, Option("--stdio", help="Serve MCP on stdin and stdout.")] = False,
    openenv: Annotated[bool, Option("--openenv", help="Serve graded episodes over OpenEnv.")] = False,
    port: Annotated[
        int | None,
        declare_option("The port on 127.0.0.1; a free port by default.", "N", min=0, max=parameters.MAX_PORT),
    ] = None,
    allow_env: parameters.AllowEnvOption = None,
    sandbox: parameters.SandboxOption = "auto",
    image: parameters.ImageOption = None,
    judge_model: parameters.JudgeModelOption = None,
    judge_base_url: parameters.JudgeBaseUrlOption = None,
    max_cost: Annotated[float | None, declare_option("The cost limit for model calls.", "USD")] = None,
    allow_python: parameters.AllowPythonOption = None,
    user_model: parameters.UserModelOption = None,
    user_base_url: parameters.UserBaseUrlOption = None,
    seed: parameters.SeedOption = None,
    latency_scale: parameters.LatencyScaleOption = 1.0,
) -> None:
    """Serve a task's mock tools to local MCP and HTTP clients, or episodes to a trainer."""
    from proctor.authoring.local_io import load_single_task
    from proctor.authoring.serve import serve_tools
    from proctor.cli.progress import run_until_signal

    if stdio and port is not None:
        raise UsageError(f"--stdio conflicts with --port {port}; pass only one of them")
    options = build_options(locals())
    if openenv:
        if stdio:
            raise UsageError("--stdio conflicts with --openenv; pass only one of them")
        _serve_episodes(path, name, port or 0, options)
        return
    task = load_single_task(path, name, options)
    if not (task.tools or task.user):
        raise UsageError(f"{task.key} has no tools to serve; add `tools` to the task")
    http_port = None if stdio else (port or 0)
    run_until_signal(serve_tools(task, http_port, options))


def _serve_episodes(path: Path, task_name: str | None, port: int, options: Options) -> None:
    """Serve the tasks in `path` that match `task_name`, or all of them, over OpenEnv."""
    from proctor.cli.progress import run_until_signal
    from proctor.integrations.openenv.server import serve_openenv
    from proctor.integrations.openenv.session import SessionPool, TaskCatalog
    from proctor.report.terminal import print_warning
    from proctor.runner.selection import select_tasks
    from proctor.tasks.loader import load

    tasks = select_tasks(load(path, allow_env=options.allow_env), Options(task=task_name or ()))

    def print_url(base_url: str) -> None:
        print(f"OpenEnv: {base_url}", flush=True)

    run_until_signal(serve_openenv(SessionPool(TaskCatalog(tasks, options), print_warning), port, print_url))
