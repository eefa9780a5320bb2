"""Starts the agent's sandbox, and prepares its directories, services and prompt files."""

import asyncio
import json
import posixpath
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from proctor.errors import TrialError
from proctor.guest.assemble import build_shell_command
from proctor.results import store
from proctor.sandbox.base import Backend, Image, ImageLayer, Sandbox, extend_search_paths
from proctor.sandbox.bundle import make_file_item, read_host_files
from proctor.sandbox.mocked_hosts import install_mocked_hosts
from proctor.sandbox.requirements import create_packages_layer
from proctor.tasks.model import AGENT_USER, Environment, Healthcheck, Step, Task, TaskCommand
from proctor.trial.context import Trial, TrialStep, resolve_sandbox_path
from proctor.trial.recorder import TrialRecorder
from proctor.trial.verification.toolchain import Toolchain, inspect_toolchain

LOG_DIRECTORIES = ("/logs/agent", "/logs/artifacts")
ENTRYPOINT_TIMEOUT_SEC = 60

# Passes the entrypoint a command that never exits. The entrypoint is ready once it has started that command.
_START_ENTRYPOINT_SCRIPT = """
"$@" sh -c ': >/tmp/.entered; exec sleep 2147483647' >/dev/null 2>&1 &
for _ in $(seq 100); do [ ! -e /tmp/.entered ] && kill -0 $! && sleep 0.05; done
rm -f /tmp/.entered; sleep 1
"""


@dataclass(frozen=True)
class AgentSandbox:
    """The agent's running sandbox, with what was measured in it before the agent started."""

    sandbox: Sandbox
    start_time: float
    """When provisioning finished, by the sandbox's clock. A file changed after this is the agent's."""
    toolchain: Toolchain
    """The unmodified programs. Empty unless the agent's changes are tracked in the whole file system."""
    package_directories: Sequence[str]
    """Where the agent can install Python packages, if a verifier that sees `work` needs them."""


@asynccontextmanager
async def start_agent_sandbox(trial: Trial, recorder: TrialRecorder) -> AsyncIterator[AgentSandbox | None]:
    """Yield the provisioned sandbox for all steps of `trial`, or None if it uses no sandbox."""
    task, backend = trial.task, trial.backend
    if not backend:
        yield None
        return
    image = await prepare_task_image(backend, task, trial.agent.layers)
    recorder.image_id = image.id
    hostnames = sorted({tool.http.host for tool in task.tools.values() if tool.http and tool.http.host})
    image = replace(image, needs_privileged_ports=bool(hostnames))
    async with backend.start_sandbox(image, task.environment, task.agent) as sandbox:
        await create_agent_directories(sandbox, task)
        if hostnames:
            env = build_sandbox_env(sandbox, task.environment) | task.agent.env
            sandbox.mocked_hosts = await install_mocked_hosts(sandbox, hostnames, env)
        await start_services(sandbox, task.environment)
        yield await _start_monitoring(trial, sandbox)


async def prepare_step(step: TrialStep, agent_sandbox: AgentSandbox | None) -> None:
    """Run the setup that `step` declares, if any, and write its prompt into the sandbox."""
    if not agent_sandbox:
        return
    if step.definition:
        store.create_trial_directory(step.directory)
        await _run_step_setup(agent_sandbox.sandbox, step.definition, step.task.environment)
    await _upload_prompt(agent_sandbox.sandbox, step.task)


async def prepare_task_image(backend: Backend, task: Task, layers: Iterable[ImageLayer]) -> Image:
    """Return the image of the task's environment, with its requirements and then `layers` on top."""
    environment = task.environment
    if environment.requirements:
        layers = (create_packages_layer("environment", environment.requirements), *layers)
    return await backend.prepare_image(environment, task.agent.user, tuple(layers))


def build_sandbox_env(sandbox: Sandbox, environment: Environment) -> dict[str, str]:
    """Return the image's and the task's environment variables, with Proctor's programs last on PATH."""
    return extend_search_paths({**sandbox.image.env, **environment.env}, PATH="/.proctor/bin")


async def create_agent_directories(sandbox: Sandbox, task: Task) -> None:
    """Create the working, log and home directories, and make the agent's user their owner."""
    user = task.agent.user or sandbox.image.user
    owners = {sandbox.image.workdir: task.agent.user or "root", **dict.fromkeys(LOG_DIRECTORIES, user)}
    if user == AGENT_USER:
        owners["~"] = user
    if task.verifier and task.verifier.sees != "work":
        # Such tasks assume that the directory exists. Its content is never read.
        owners["/logs/verifier"] = user
    await sandbox.prepare_directories(owners)


async def start_services(sandbox: Sandbox, environment: Environment) -> None:
    """Upload the skills, run the entrypoint and the setup commands, and wait for the health check."""
    image = sandbox.image
    if environment.skills_source and environment.skills:
        await sandbox.upload_files(read_host_files(environment.skills_source, environment.skills))
    if environment.run_entrypoint and image.entrypoint:
        argv = ["sh", "-c", _START_ENTRYPOINT_SCRIPT, "sh", *image.entrypoint]
        env = build_sandbox_env(sandbox, environment)
        await sandbox.capture_output(argv, image.user, ENTRYPOINT_TIMEOUT_SEC, env=env)
    for command in environment.setup:
        await _run_setup_command(sandbox, environment, command)
    if environment.healthcheck:
        await _wait_until_healthy(sandbox, environment, environment.healthcheck)


async def run_task_command(sandbox: Sandbox, environment: Environment, command: TaskCommand) -> str | None:
    """Run `command` in a shell. Return a description of its failure, or None if it exited with 0."""
    exit_status, output = await sandbox.capture_output(
        build_shell_command(command.command),
        command.user or sandbox.image.user,
        command.timeout_sec,
        env=build_sandbox_env(sandbox, environment),
    )
    if exit_status.code == 0:
        return None
    return f"`{command.command}` {exit_status.describe_exit(command.timeout_sec)}.\n{output[-1000:]}".strip()


async def _start_monitoring(trial: Trial, sandbox: Sandbox) -> AgentSandbox:
    """Record what the verifiers need of the unmodified `sandbox`, then track changes and enforce limits."""
    task, image, steps = trial.task, sandbox.image, trial.steps
    tracked_roots = {"/" if step.verifier_sees_filesystem else image.workdir for step in steps}
    toolchain, package_directories = Toolchain(), []
    sees_work = any(step.verifier_scope == "work" for step in steps)
    if "/" in tracked_roots or (sees_work and task.agent.user != AGENT_USER):
        tracked_roots.add("/")
        toolchain = await inspect_toolchain(sandbox, build_sandbox_env(sandbox, task.environment))
    if sees_work:
        home = await sandbox.get_home_directory(task.agent.user or image.user)
        package_directories = [posixpath.join(home, ".local", name) for name in ("lib", "bin")]
        tracked_roots.update(package_directories)
        for stdlib in toolchain.stdlib_directories:
            debian_directory = f"/usr/local/lib/{posixpath.basename(stdlib)}/dist-packages"
            package_directories += [f"{stdlib}/site-packages", debian_directory]
        if toolchain.stdlib_directories:  # Where apt installs them, for every version of Python.
            package_directories.append("/usr/lib/python3/dist-packages")
    if steps[-1].can_verify_in_place and (verifier := steps[-1].task.verifier) and verifier.user:
        with suppress(TrialError):  # Resolved before the agent can change what the name means.
            await sandbox.get_home_directory(verifier.user)
    pinned_paths = [path for step in steps for path in step.resolve_artifact_paths(image)]
    pinned_paths += [image.workdir, *(resolve_sandbox_path(path, image) for path in trial.checked_paths)]
    start_time = await sandbox.start_monitoring(
        task.environment, list(tracked_roots), pinned_paths, has_soft_limits=task.has_soft_limits
    )
    return AgentSandbox(sandbox, start_time, toolchain, package_directories)


async def _run_step_setup(sandbox: Sandbox, step: Step, environment: Environment) -> None:
    """Resume the sandbox, empty /logs/agent, and apply the files, setup.sh and health check of `step`."""
    await sandbox.resume_processes()
    agent_user = step.agent.user or sandbox.image.user
    await sandbox.prepare_directories({"/logs/agent": agent_user}, {"/logs/agent": 0o755})
    if step.files:
        # The first item is the working directory itself, which keeps its owner and mode.
        items = list(read_host_files(step.files, sandbox.image.workdir))[1:]
        await sandbox.upload_files(items, step.agent.user)
        if (step.files / "setup.sh").is_file():
            setup_command = TaskCommand(command="./setup.sh", user=step.agent.user)
            await _run_setup_command(sandbox, environment, setup_command)
    if step.healthcheck:
        await _wait_until_healthy(sandbox, environment, step.healthcheck)


async def _run_setup_command(sandbox: Sandbox, environment: Environment, command: TaskCommand) -> None:
    if failure := await run_task_command(sandbox, environment, command):
        raise TrialError(f"a setup command of the task failed; fix it. {failure}")


async def _wait_until_healthy(sandbox: Sandbox, environment: Environment, healthcheck: Healthcheck) -> None:
    """Poll `healthcheck` until it passes. Failures during its start period do not count as retries."""
    command = TaskCommand(command=healthcheck.command, timeout_sec=healthcheck.timeout_sec)
    start_period_end = time.monotonic() + healthcheck.start_period_sec
    failure_count = 0
    while failure := await run_task_command(sandbox, environment, command):
        if time.monotonic() < start_period_end:
            await asyncio.sleep(healthcheck.start_interval_sec)
            continue
        failure_count += 1
        if failure_count >= healthcheck.retries:
            raise TrialError(f"the health check failed {failure_count} times; fix the service. {failure}")
        await asyncio.sleep(healthcheck.interval_sec)


async def _upload_prompt(sandbox: Sandbox, task: Task) -> None:
    fields = task.model_dump(mode="json", include={"id", "prompt", "system", "messages", "now", "context"})
    await sandbox.upload_files(
        [make_file_item("/instruction.md", task.prompt), make_file_item("/task.json", json.dumps(fields))]
    )
