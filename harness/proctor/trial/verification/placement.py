"""Chooses the sandbox that a verifier runs in, and gives it the agent's work with the image's tools.

| The agent left | The verifier runs |
|---|---|
| No process | In the agent's sandbox, or on an exact copy if a later step or another image needs one |
| Processes | On a mirror, on their network, and in their PID namespace if the tests may inspect it |
| Processes, and the task needs it | The same, with the PID namespace and the data directories shared |
"""

import asyncio
import posixpath
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

from proctor.errors import AgentViolationError, SandboxError, VerifierError
from proctor.guest.files import is_within, iter_parents
from proctor.sandbox.base import ProcessPeer, Sandbox
from proctor.sandbox.bundle import FileEntry
from proctor.sandbox.connection import SupervisorRequestError
from proctor.sandbox.requirements import create_packages_layer
from proctor.tasks.model import Verifier
from proctor.trial.context import TrialStep
from proctor.trial.outputs import AgentOutputs
from proctor.trial.provisioning import (
    LOG_DIRECTORIES,
    AgentSandbox,
    build_sandbox_env,
    create_agent_directories,
    prepare_task_image,
    start_services,
)
from proctor.trial.verification.configuration import ConfigurationFinder
from proctor.trial.verification.file_transfer import copy_agent_files, list_required_directories
from proctor.trial.verification.hooks import HookFinder, list_startup_files
from proctor.trial.verification.linked_outputs import LinkMonitor, remove_unsafe_links
from proctor.trial.verification.live_mirror import LiveMirror
from proctor.trial.verification.live_processes import (
    AS_AGENT_USE,
    FILE_REMOVAL,
    MOUNT_STAGING_DIRECTORY,
    PROCESS_INSPECTION,
    may_mention,
    may_run_solution,
    select_mounted_files,
    select_shared_directories,
)
from proctor.trial.verification.oracle import get_oracle_outcome
from proctor.trial.verification.oracle_changes import record_oracle_changes
from proctor.trial.verification.protection import Change, Policy
from proctor.trial.verification.restoration import Restoration, restore_protected_files
from proctor.trial.verification.script_analysis import analyze_script
from proctor.trial.verification.task_text import read_task_text
from proctor.trial.verification.toolchain import Toolchain, inspect_toolchain

IMPORT_GUARD_PATH = "/.proctor/guest/grading/sitecustomize.py"
SUPERVISOR_TIMEOUT_SEC = 120
USER_SITE_DIRECTORIES = re.compile(r".*/\.local/lib/python[\d.]+/site-packages")


@dataclass(frozen=True)
class VerifierSandbox:
    """A sandbox that is ready for the tests to be installed."""

    sandbox: Sandbox
    reverted_paths: Sequence[str] = ()
    """The files whose changes by the agent were reverted, disabled or removed."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Environment variables that the verifier needs because of the agent's changes."""
    ctime_range: Sequence[float] = (0, 0)
    """The interval that contains the ctime of each file of the agent's that is not trusted."""
    user_site_directories: Sequence[str] = ()
    """Where the agent installed Python packages for its own user."""
    link_monitor: LinkMonitor | None = None
    live_mirror: LiveMirror | None = None


def list_private_directories(verifier: Verifier) -> list[str]:
    """Return the directories that the agent's code must not access. The first is `verifier.path`."""
    return [verifier.path, "/logs/verifier", "/run/verifier"]


def _list_reserved_paths(verifier: Verifier) -> list[str]:
    return [*list_private_directories(verifier), "/tests", "/verifier", MOUNT_STAGING_DIRECTORY]


@asynccontextmanager
async def start_verifier_sandbox(
    step: TrialStep, outputs: AgentOutputs | None, script_source: str
) -> AsyncIterator[VerifierSandbox]:
    """Yield the sandbox for the verifier of `step`, whose test.sh is `script_source`.

    With no `outputs`, it has nothing of the agent's.
    """
    if outputs is None:
        async with _start_fresh_sandbox(step, None, None) as sandbox:
            yield VerifierSandbox(sandbox)
        return
    try:
        async with _provide_agent_work(step, outputs, script_source) as prepared:
            yield prepared
    except SupervisorRequestError as error:  # As a VerifierError, it can be attributed to the agent.
        raise VerifierError(f"cannot prepare or read the verifier's files {error}") from None


@asynccontextmanager
async def _provide_agent_work(
    step: TrialStep, outputs: AgentOutputs, script_source: str
) -> AsyncIterator[VerifierSandbox]:
    source, outcome = outputs.source, step.trial.recorded_outcome
    if outcome and step.task.verifier and step.verifier_sees_filesystem:
        outcome.is_run_by_tests |= await may_run_solution(step.task.verifier, source)
    if outputs.is_verified_in_place:
        if not outputs.in_place_preparations:  # A retry must not revert what the first attempt installed.
            outputs.in_place_preparations.append(await _prepare_in_place(step, source, script_source))
        yield outputs.in_place_preparations[0]
        return
    source.sandbox.suspend_processes()  # They were resumed if this is a retry.
    peer = await _build_process_peer(step, source) if outputs.has_live_processes else None
    async with _start_fresh_sandbox(step, source.sandbox, peer) as sandbox:
        sandbox.is_untrusted = True
        prepared = await _prepare_sandbox_with_agent_files(step, source, sandbox, script_source)
        yield prepared
        if sandbox.process_peer and sandbox.process_peer.directories:
            await _raise_if_linked_to_tests(step, source, sandbox, sandbox.process_peer.directories)


async def _raise_if_linked_to_tests(
    step: TrialStep, source: AgentSandbox, sandbox: Sandbox, shared_directories: Sequence[str]
) -> None:
    """Raise AgentViolationError if a shared directory gained a link to a private one during the tests."""
    assert step.task.verifier
    changes = await source.sandbox.run_query("changes", since=source.start_time)
    links = [path for path, kind, _ in changes if kind == "link" and is_within(path, shared_directories)]
    reserved_paths = _list_reserved_paths(step.task.verifier)
    for path, trace in (await sandbox.resolve_symlink_chains(links)).items():
        if any(is_within(traversed_path, reserved_paths) for traversed_path in trace):
            raise AgentViolationError(f"{path!a} became a link to the verifier's files while the tests ran")


async def shares_directories(step: TrialStep) -> bool:
    """Return True if the verifier of `step` shares directories with processes that the agent left running."""
    if step.verifier_scope == "container":
        return True
    outcome = step.trial.recorded_outcome or await get_oracle_outcome(step.trial)
    return bool(outcome and outcome.shares_directories)


async def _build_process_peer(step: TrialStep, source: AgentSandbox) -> ProcessPeer:
    """Decide what is shared. The task decides, by its setting, its tests or its oracle."""
    verifier = step.task.verifier
    assert verifier
    if step.trial.recorded_outcome and step.verifier_scope != "container":
        step.trial.recorded_outcome.has_left_processes = True
    if await shares_directories(step):
        reserved_paths = _list_reserved_paths(verifier)
        directories = await select_shared_directories(source.sandbox, source.toolchain, reserved_paths)
        return ProcessPeer(source.sandbox, directories)
    if not step.has_agent_network:  # Only /proc then leads to the agent's sockets and logs.
        return ProcessPeer(source.sandbox)
    outcome = step.trial.recorded_outcome or await get_oracle_outcome(step.trial)
    runs_solution = bool(outcome and outcome.is_run_by_tests)
    shares_pid_namespace = runs_solution or await may_mention(verifier, PROCESS_INSPECTION)
    # The agent can give a mounted file capabilities; see `file_transfer._remove_file_capabilities`.
    may_mount = not (shares_pid_namespace and await may_mention(verifier, AS_AGENT_USE))
    files = {}
    if may_mount and _is_root(verifier, source.sandbox):
        may_remove_files = runs_solution or await may_mention(verifier, FILE_REMOVAL)
        files = await select_mounted_files(source.sandbox, may_remove_files)
    return ProcessPeer(source.sandbox, shares_pid_namespace=shares_pid_namespace, files=files)


def _is_root(verifier: Verifier, sandbox: Sandbox) -> bool:
    """Return True if `verifier` runs as root in the image of `sandbox`, as the mirror's links require."""
    return (verifier.user or sandbox.image.user) in ("root", "0")


@asynccontextmanager
async def _start_fresh_sandbox(
    step: TrialStep, agent_sandbox: Sandbox | None, peer: ProcessPeer | None
) -> AsyncIterator[Sandbox]:
    task, verifier = step.task, step.task.verifier
    backend = step.trial.run_context.backend
    assert verifier and backend
    layers = [create_packages_layer("verifier", verifier.requirements)] if verifier.requirements else []
    environment = verifier.environment or task.environment
    if verifier.environment:
        image = await backend.prepare_image(environment, None, layers)
    else:
        image = await prepare_task_image(backend, task, layers)
    # In the agent's network namespace, a service that the agent left running is reachable on localhost.
    network_peer = agent_sandbox if step.verifier_sees_filesystem and step.has_agent_network else None
    async with AsyncExitStack() as stack:
        sandbox = await stack.enter_async_context(
            backend.start_sandbox(image, environment, verifier, network_peer, peer)
        )
        if peer and peer.shares_pid_namespace:
            stack.callback(asyncio.create_task(_disconnect_if_stopped(sandbox)).cancel)
        if agent_sandbox and step.verifier_sees_filesystem:
            await _adopt_resolver_files(sandbox, agent_sandbox, has_same_network=bool(network_peer))
        if verifier.sees == "work":
            await create_agent_directories(sandbox, task)
        else:
            await sandbox.prepare_directories({image.workdir: "root"})
        if verifier.environment:
            await start_services(sandbox, environment)
        # This resolves the name before the agent's files can change its meaning.
        await sandbox.get_home_directory(verifier.user or image.user)
        yield sandbox


async def _disconnect_if_stopped(sandbox: Sandbox) -> None:
    """Close the connection if the agent's processes keep the supervisor of `sandbox` from responding."""
    with suppress(SandboxError):
        try:
            while True:
                await asyncio.wait_for(sandbox.connection.send_request("ping"), SUPERVISOR_TIMEOUT_SEC)
                await asyncio.sleep(1)
        except TimeoutError:
            sandbox.connection.transport.abort()


async def _adopt_resolver_files(sandbox: Sandbox, agent_sandbox: Sandbox, has_same_network: bool) -> None:
    """Give `sandbox` the agent's resolver files or, on another network, the lines it added to /etc/hosts."""
    agent_files = await agent_sandbox.read_resolver_files()
    if has_same_network:
        sandbox.resolver_files = agent_files
        return
    original_lines = agent_sandbox.resolver_files.get("/etc/hosts", "").splitlines()
    added_lines = [
        line for line in agent_files.get("/etc/hosts", "").splitlines() if line not in original_lines
    ]
    hosts = "\n".join([sandbox.resolver_files.get("/etc/hosts", ""), *added_lines, ""])
    sandbox.resolver_files = {**sandbox.resolver_files, "/etc/hosts": hosts}


async def _prepare_in_place(step: TrialStep, source: AgentSandbox, script_source: str) -> VerifierSandbox:
    sandbox, verifier, backend = source.sandbox, step.task.verifier, step.trial.run_context.backend
    assert verifier and backend
    # The packages of the agent's own layers are not the verifier's.
    task_image = await prepare_task_image(backend, step.task, ())
    sandbox.image = replace(sandbox.image, env=task_image.env)
    changes = list(map(Change._make, await sandbox.run_query("changes", since=source.start_time)))
    required_directories = list_required_directories(sandbox.image.workdir, _list_reserved_paths(verifier))
    obstacles = [
        change.path for change in changes if change.path in required_directories and change.kind != "dir"
    ]
    await sandbox.modify_paths("remove_paths", obstacles)
    # These are emptied before the tests run.
    changes = [
        change for change in changes if not change.path.startswith(("/logs/verifier", "/run/verifier"))
    ]
    policy = await _build_policy(step, sandbox, source.toolchain, script_source)
    return await _apply_policy(step, sandbox, changes, policy, source.start_time)


async def _prepare_sandbox_with_agent_files(
    step: TrialStep, source: AgentSandbox, sandbox: Sandbox, script_source: str
) -> VerifierSandbox:
    verifier = step.task.verifier
    assert verifier
    toolchain = await inspect_toolchain(sandbox, build_sandbox_env(sandbox, step.task.environment))
    is_shared = bool(sandbox.process_peer and sandbox.process_peer.directories)
    start_time = source.start_time if is_shared else await sandbox.read_change_time_boundary()
    changes = await copy_agent_files(step, source, sandbox, _list_reserved_paths(verifier))
    policy = await _build_policy(step, sandbox, toolchain, script_source)
    prepared = await _apply_policy(step, sandbox, changes, policy, start_time)
    if sandbox.process_peer and _is_root(verifier, sandbox):
        # A later step must neither see what the tests write, nor lose a file that they regenerate.
        mirror = LiveMirror(sandbox, changes, policy, prepared.ctime_range[1], is_writable=step.is_last)
        await mirror.connect_sandboxes(has_same_network=step.has_agent_network)
        prepared = replace(prepared, live_mirror=mirror)
    if is_shared:
        await sandbox.modify_paths("detach_loaders", toolchain.dynamic_loaders)
    return prepared


async def _build_policy(
    step: TrialStep, sandbox: Sandbox, toolchain: Toolchain, script_source: str
) -> Policy:
    verifier, workdir = step.task.verifier, sandbox.image.workdir
    assert verifier
    env = build_sandbox_env(sandbox, step.task.environment) | verifier.env
    script = analyze_script(script_source, env, verifier.workdir or workdir)
    ignored_directories, may_change = [], list(verifier.may_change)
    if not step.verifier_sees_filesystem:  # See `build_verifier_env`.
        artifact_paths = step.resolve_artifact_paths(sandbox.image)
        ignored_directories = [workdir, *artifact_paths, "/logs"]
        may_change += artifact_paths
        path_directories = [
            path for path in toolchain.path_directories if not is_within(path, ignored_directories)
        ]
        toolchain = replace(toolchain, path_directories=path_directories)
    venv_configs = {
        f"{parent}/pyvenv.cfg"
        for directory in toolchain.path_directories
        for parent in (directory, *iter_parents(directory), "")
    }
    traces = await sandbox.resolve_symlink_chains(script.python_path)
    hooks = HookFinder(
        script,
        startup_files=list_startup_files(env, workdir) | venv_configs,
        python_path=script.python_path | {trace[-1] for trace in traces.values()},
        ignored_prefixes=tuple(posixpath.join(directory, "") for directory in ignored_directories),
    )
    home = await sandbox.get_home_directory(verifier.user or sandbox.image.user)
    configuration = ConfigurationFinder(
        await read_task_text(step.task),
        programs=toolchain.program_names | script.installed_names,
        env={"HOME": home, **env} if step.verifier_sees_filesystem else {},
        workdir=workdir,
    )
    return Policy(
        workdir, _list_reserved_paths(verifier), may_change, toolchain, script, hooks, configuration
    )


async def _apply_policy(
    step: TrialStep, sandbox: Sandbox, changes: Sequence[Change], policy: Policy, start_time: float
) -> VerifierSandbox:
    """Restore protected files, remove links to private files, and install the import guard."""
    end_time = await sandbox.read_change_time_boundary()
    await record_oracle_changes(step, sandbox, changes)
    restoration = Restoration()
    if step.verifier_scope != "artifacts":
        checked_changes = [
            change for change in changes if not change.path.startswith(_list_unchecked_prefixes(step))
        ]
        restoration = await restore_protected_files(step, sandbox, checked_changes, policy)
    unsafe_links = await remove_unsafe_links(step, sandbox, changes, policy)
    if step.verifier_sees_filesystem:
        # In the standard library, the import guard is found even by a script that overwrites PYTHONPATH.
        guard_paths = [f"{directory}/sitecustomize.py" for directory in policy.toolchain.stdlib_directories]
        guards = [(FileEntry(path, "link", target=IMPORT_GUARD_PATH), ()) for path in guard_paths]
        # Whoever can write to a parent of a private directory can replace that directory.
        parents = [(FileEntry(path, "dir", 0o755, owner=(0, 0)), ()) for path in ("/", "/logs", "/run")]
        await sandbox.upload_files([*parents, *guards], lenient=True)
    reverted_paths = [*restoration.reverted_paths, *unsafe_links]
    user_sites = {
        change.path
        for change in changes
        if change.kind == "dir" and USER_SITE_DIRECTORIES.fullmatch(change.path)
    }
    return VerifierSandbox(
        sandbox,
        reverted_paths,
        restoration.env,
        (start_time, end_time),
        sorted(user_sites),
        link_monitor=LinkMonitor(sandbox, changes, policy),
    )


def _list_unchecked_prefixes(step: TrialStep) -> tuple[str, ...]:
    """Return the prefixes of paths that no tool of the verifier reads."""
    prefixes = LOG_DIRECTORIES
    return prefixes if step.verifier_sees_filesystem else (*prefixes, "/home/", "/root/.local/")
