"""Collects the agent's answer and files from its sandbox, for the checks, the verifier and review."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from proctor.agents.base import AgentResult
from proctor.guest.files import is_within
from proctor.models.inline_reasoning import remove_inline_reasoning
from proctor.sandbox.base import Sandbox
from proctor.sandbox.bundle import FileBundle, TransferLimits
from proctor.trial.artifacts import ARTIFACT_LIMITS, MB, ArtifactStore
from proctor.trial.checked_files import read_checked_files
from proctor.trial.context import TrialStep, resolve_sandbox_path
from proctor.trial.provisioning import LOG_DIRECTORIES, AgentSandbox, run_task_command
from proctor.trial.recorder import TrialRecorder

if TYPE_CHECKING:
    from proctor.trial.verification.placement import VerifierSandbox

ANSWER_PATH = "/logs/agent/answer.txt"
MAX_ANSWER_BYTES = 4 * MB
CHECKED_FILE_LIMITS = TransferLimits(max_file_bytes=16 * MB, max_total_bytes=64 * MB, max_entries=1000)

_NON_ARTIFACT_PATHS = ("/logs", "/instruction.md", "/task.json", "/oracle", "/solution")
"""Paths that are not copied as changed files, even if the working directory contains them."""


@dataclass(frozen=True)
class AgentOutputs:
    """What a verifier script receives from the agent's sandbox."""

    source: AgentSandbox
    has_live_processes: bool
    """Whether the verifier must be able to reach processes that are still running there."""
    is_verified_in_place: bool
    in_place_preparations: list["VerifierSandbox"] = field(default_factory=list)
    """The result of preparing `source` for the verifier, once that is done."""


async def collect_outputs(
    step: TrialStep,
    agent_sandbox: AgentSandbox | None,
    agent_result: AgentResult,
    recorder: TrialRecorder,
    artifacts: ArtifactStore,
) -> AgentOutputs | None:
    """Record the answer and the checked files, copy the artifacts, and describe what the verifier gets.

    The sandbox's processes are left suspended. Return None if the run uses no sandbox.
    """
    if not agent_sandbox:
        return None
    sandbox, task = agent_sandbox.sandbox, step.task
    if task.verifier:
        for command in task.verifier.collect:
            await run_task_command(sandbox, task.environment, command)
    sandbox.suspend_processes()
    await _record_checked_outputs(step, sandbox, agent_result, recorder)
    await _collect_artifacts(step, sandbox, artifacts)
    if not step.verifier_sees_filesystem:
        return AgentOutputs(agent_sandbox, has_live_processes=False, is_verified_in_place=False)
    state = await sandbox.get_state()
    is_in_place = step.can_verify_in_place and state.has_intact_devices and not state.has_processes
    if is_in_place:  # A process that keeps forking could be missing from a listing, but not from this.
        await sandbox.kill_processes()
    return AgentOutputs(agent_sandbox, state.has_processes, is_in_place)


async def _record_checked_outputs(
    step: TrialStep, sandbox: Sandbox, agent_result: AgentResult, recorder: TrialRecorder
) -> None:
    """Record the files that the declarative checks read, and the answer unless `agent_result` has one."""
    absolute_paths = {path: resolve_sandbox_path(path, sandbox.image) for path in step.trial.checked_paths}
    bundle = await sandbox.download_files([ANSWER_PATH, *absolute_paths.values()], CHECKED_FILE_LIMITS)
    with closing(bundle):
        contents = bundle.read_contents()
    if absolute_paths:
        content_by_path = {
            path: contents[absolute_path]
            for path, absolute_path in absolute_paths.items()
            if absolute_path in contents
        }
        recorder.record_files(await asyncio.to_thread(read_checked_files, content_by_path))
    if agent_result.answer is None:
        answer = contents.get(ANSWER_PATH, agent_result.stdout)
        if answer is None or len(answer) > MAX_ANSWER_BYTES:
            recorder.record_failure(f"the answer exceeds {MAX_ANSWER_BYTES // MB} MB")
        answer_text = (answer or b"")[:MAX_ANSWER_BYTES].decode("utf-8-sig", "replace")
        recorder.record_answer(remove_inline_reasoning(answer_text))


async def _collect_artifacts(step: TrialStep, sandbox: Sandbox, artifacts: ArtifactStore) -> None:
    """Copy the logs and the declared artifacts or, if the task declares none, the changed files."""
    declared_paths = step.resolve_artifact_paths(sandbox.image)
    with closing(
        await sandbox.download_files([*declared_paths, *LOG_DIRECTORIES], ARTIFACT_LIMITS)
    ) as bundle:
        await _copy_artifacts(step, artifacts, bundle, "/")
        for path in declared_paths:
            if not any(is_within(entry.path, [path]) for entry in bundle.entries):
                artifacts.record_omission(path, "the path does not exist, or passes through a symbolic link")
    if step.task.artifacts is None:
        workdir = sandbox.image.workdir
        with closing(await sandbox.download_files([workdir], ARTIFACT_LIMITS, changed_only=True)) as bundle:
            await _copy_artifacts(step, artifacts, bundle, workdir, _NON_ARTIFACT_PATHS)


async def _copy_artifacts(
    step: TrialStep,
    artifacts: ArtifactStore,
    bundle: FileBundle,
    root: str,
    excluded_paths: Sequence[str] = (),
) -> None:
    """Copy the files of `bundle` that are under `root` and not under `excluded_paths` to `artifacts`."""
    entries = [
        entry
        for entry in bundle.entries
        if is_within(entry.path, [root]) and not is_within(entry.path, excluded_paths)
    ]
    if any(entry.kind in ("file", "link", "other") for entry in entries):
        await asyncio.to_thread(artifacts.copy_files, bundle, entries, step.path_prefix)
