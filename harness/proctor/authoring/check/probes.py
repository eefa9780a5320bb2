"""The agents that test a task: a recording oracle, a leak search and a mutant executor."""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from proctor.agents.base import Agent, AgentContext, AgentResult
from proctor.agents.reference import OracleAgent, replay_call
from proctor.errors import TrialError
from proctor.guest import assemble
from proctor.guest.files import is_within
from proctor.sandbox.base import Sandbox
from proctor.sandbox.bundle import FileEntry, TransferLimits, make_file_item
from proctor.tasks.model import Task
from proctor_oracle.case import Trajectory
from proctor_oracle.leaks import ANSWER_FILENAME, HISTORY_LOCATION_PREFIX
from proctor_oracle.paths import is_path_in_prompt, resolve_path

DOWNLOAD_LIMITS = TransferLimits(
    max_file_bytes=4 * 1024 * 1024, max_total_bytes=16 * 1024 * 1024, max_entries=2000
)
METADATA_ONLY_LIMITS = TransferLimits(max_file_bytes=0, max_total_bytes=0, max_entries=200_000)
HARNESS_PATHS = ("/logs/agent", "/instruction.md", "/task.json")
OVERSIZED_PLACEHOLDER = b"\xff\xff"
"""Replaces the content of a file that exceeds DOWNLOAD_LIMITS, so that it is mutated as a binary file."""
CALL_TIMEOUT_SEC = 2
"""How long a mutant waits for a mock, which may be configured to hang."""
SEARCH_REQUEST_PATH = "/oracle/search.json"

_GENERATED_DIRECTORY = re.compile(r"/(\.git|\.cache|\.?venv|__pycache__|node_modules)/")

DownloadedFiles = dict[str, tuple[FileEntry, bytes]]
"""Each file's metadata and content, by absolute path."""


@dataclass
class OracleChanges:
    """The files that the oracle created, modified or deleted."""

    workdir: str = "/"
    declared_paths: list[str] = field(default_factory=list)
    """The absolute paths that the task's `artifacts` and checks name."""
    files: DownloadedFiles = field(default_factory=dict)
    steps: dict[str, "OracleChanges"] = field(default_factory=dict)
    """The changes of each step of a multi-step task, by its name."""

    def list_outputs(self) -> dict[str, bytes | None]:
        """Return the content of each regular file outside generated directories. None means deleted."""
        outputs: dict[str, bytes | None] = {}
        for path, (entry, content) in self.files.items():
            if _GENERATED_DIRECTORY.search(path):
                continue
            if entry.kind == "gone":
                outputs[path] = None
            elif entry.kind == "file":
                outputs[path] = content if entry.has_data else OVERSIZED_PLACEHOLDER
        return outputs


class RecordingOracle(OracleAgent):
    """Runs the oracle, and records the file changes that a script oracle makes in its first attempt."""

    def __init__(self) -> None:
        self.changes_by_task: dict[str, OracleChanges] = {}
        self.step_starts_by_task: dict[str, list[int]] = defaultdict(list)
        """The number of calls to mocks before each step."""

    async def run_task(self, context: AgentContext) -> AgentResult:
        task = context.task
        sandbox = context.sandbox
        step_name = _get_step_name(context)
        is_first_attempt = context.log_directory.parents[2 if step_name else 0].name == "1"
        if step_name and is_first_attempt:
            call_count = sum(call.kind != "builtin" for call in context.gateway_session.calls)
            self.step_starts_by_task[task.key].append(call_count)
        if not (sandbox and task.oracle and task.oracle.folder and is_first_attempt):
            return await super().run_task(context)
        workdir = sandbox.image.workdir
        declared_paths = _list_declared_paths(task, workdir)
        external_paths = sorted({path for path in declared_paths if not is_within(path, [workdir])})
        excluded_paths = [task.oracle.path, *HARNESS_PATHS]
        # A sandbox reports the changes of all steps so far, including those of their setup.
        files_before = await _download_changed_files(sandbox, task, excluded_paths) if step_name else {}
        files_before |= await _download_files(sandbox, external_paths)
        result = await super().run_task(context)
        files_after = await _download_changed_files(sandbox, task, excluded_paths)
        files_after |= await _download_files(sandbox, external_paths)
        files = {
            path: file
            for path, file in files_after.items()
            if not _is_same_file(file, files_before.get(path))
        }
        changes = OracleChanges(workdir, declared_paths, files)
        if step_name:
            self.changes_by_task.setdefault(task.key, OracleChanges(workdir)).steps[step_name] = changes
        else:
            self.changes_by_task[task.key] = changes
        return result


def _get_step_name(context: AgentContext) -> str | None:
    """Return the name of the current step, or None if the task has no steps."""
    return context.log_directory.parent.name if context.task.steps else None


def _is_same_file(file: tuple[FileEntry, bytes], other_file: tuple[FileEntry, bytes] | None) -> bool:
    if not other_file:
        return False
    (entry, content), (other_entry, other_content) = file, other_file
    return (entry.kind, entry.size, content) == (other_entry.kind, other_entry.size, other_content)


def is_whole_filesystem_graded(task: Task) -> bool:
    """Return True if the task's verifier sees changes outside the workdir."""
    return bool(task.verifier and task.verifier.sees in ("filesystem", "container"))


def _list_declared_paths(task: Task, workdir: str) -> list[str]:
    paths = [artifact.source for artifact in task.artifacts or ()]
    if task.expected:
        paths += task.expected.list_file_paths()
    return [resolve_path(path, workdir) for path in paths]


async def _download_changed_files(sandbox: Sandbox, task: Task, excluded_paths: list[str]) -> DownloadedFiles:
    """Download the changed files that are in the workdir or that the prompt names."""
    workdir = sandbox.image.workdir
    root = "/" if is_whole_filesystem_graded(task) else workdir
    # The changes are listed first, so that installed packages cannot exhaust the limits before the outputs.
    with closing(await sandbox.download_files([root], METADATA_ONLY_LIMITS, changed_only=True)) as listing:
        prompt_paths = {
            entry.path for entry in listing.entries if is_path_in_prompt(entry.path, task.prompt, workdir)
        }
        entries = [
            entry
            for entry in listing.entries
            if entry.path in prompt_paths or is_within(entry.path, [workdir])
        ]
    entries = [entry for entry in entries if not is_within(entry.path, excluded_paths)]
    file_paths = [entry.path for entry in entries if entry.kind == "file"]
    file_paths.sort(key=lambda path: path not in prompt_paths)
    downloaded = await _download_files(sandbox, file_paths[: DOWNLOAD_LIMITS.max_entries])
    return {entry.path: (entry, b"") for entry in entries} | downloaded


async def _download_files(sandbox: Sandbox, roots: list[str]) -> DownloadedFiles:
    with closing(await sandbox.download_files(roots, DOWNLOAD_LIMITS)) as bundle:
        return {entry.path: (entry, b"".join(chunks)) for entry, chunks in bundle}


class LeakSearchAgent(Agent):
    """Runs leak_search.py. It is read-only, so its trial also records the checked files' initial state."""

    name = "searcher"

    def __init__(self, targets_by_task: Mapping[str, dict[str, Any]]) -> None:
        """`targets_by_task` gives the `fingerprints` and `secrets` to search for, by task key."""
        self._targets_by_task = targets_by_task
        self.matches_by_task: dict[str, dict[str, list[Any]]] = {}

    async def run_task(self, context: AgentContext) -> AgentResult:
        task = context.task
        sandbox = context.sandbox
        targets = self._targets_by_task.get(task.key)
        if not sandbox or not targets:
            return AgentResult("")
        environment = task.environment
        has_custom_image = (
            environment.context or environment.image or environment.setup or environment.skills_source
        )
        request = targets | {
            "root": "/" if has_custom_image else sandbox.image.workdir,
            "workdir": sandbox.image.workdir,
            "history_location_prefix": HISTORY_LOCATION_PREFIX,
            "answer_filename_pattern": ANSWER_FILENAME.pattern,
            "variables": sorted({*sandbox.image.env, *environment.env, *task.agent.env} - {"PATH"}),
        }
        await sandbox.upload_files([make_file_item(SEARCH_REQUEST_PATH, json.dumps(request))])
        program = Path(__file__).with_name("leak_search.py").read_text()
        command = [*assemble.PYTHON_COMMAND, "-ISB", "-Xutf8", "-c", program, SEARCH_REQUEST_PATH]
        result = await context.run_command(command)
        if result.failure:
            raise TrialError(f"the leak search of the agent's image failed: {result.failure}")
        self.matches_by_task[task.key] = json.loads(context.stdout)
        return AgentResult("")


@dataclass(frozen=True)
class MutantPlan:
    """What `MutantAgent` executes. A trivial agent has no `oracle_trajectory` and no `oracle_changes`."""

    trajectory: Trajectory
    oracle_trajectory: Trajectory | None = None
    oracle_changes: OracleChanges = field(default_factory=OracleChanges)
    step_name: str | None = None
    """The only step of a multi-step task that this plan applies to. The oracle runs the other steps."""


class MutantAgent(OracleAgent):
    """Executes each task's `MutantPlan` in a real trial."""

    name = "variant"

    def __init__(self, plan_by_task: Mapping[str, MutantPlan]) -> None:
        self._plan_by_task = plan_by_task

    def get_skip_reason(self, task: Task) -> str | None:
        return None

    async def run_task(self, context: AgentContext) -> AgentResult:
        plan = self._plan_by_task[context.task.key]
        if plan.step_name not in (None, _get_step_name(context)):
            return await super().run_task(context)
        trajectory = plan.trajectory
        original = plan.oracle_trajectory
        oracle_files = plan.oracle_changes.files
        if original and trajectory.calls == original.calls and self.needs_sandbox(context.task):
            # Only the script itself can reproduce all of its side effects, such as starting a server.
            result = await super().run_task(context)
            if trajectory.answer != original.answer:
                result = replace(result, answer=trajectory.answer)
            uploads = []
        else:
            for call in trajectory.calls:
                with suppress(TimeoutError):
                    outcome = replay_call(context, call)
                    await asyncio.wait_for(outcome, CALL_TIMEOUT_SEC)
            result = AgentResult(trajectory.answer)
            uploads = list(oracle_files.values())
        for path, content in trajectory.files.items():
            entry, _ = oracle_files[path]
            uploads.append((replace(entry, kind="gone" if content is None else "file"), content or b""))
        if context.sandbox and uploads:
            items = [(entry, [content] if content else []) for entry, content in uploads]
            await context.sandbox.upload_files(items, context.user)
        return result
