"""Makes an exact copy of the agent's files in a separate sandbox."""

import copy
import posixpath
from collections.abc import Sequence
from contextlib import closing

from proctor.errors import AgentViolationError
from proctor.guest.files import is_within, iter_parents
from proctor.sandbox.base import RESOLVER_PATHS, Sandbox
from proctor.sandbox.bundle import FileBundle, FileEntry, TransferLimits
from proctor.trial.artifacts import MB
from proctor.trial.context import TrialStep
from proctor.trial.provisioning import LOG_DIRECTORIES, AgentSandbox
from proctor.trial.verification.live_processes import AS_AGENT_USE, may_mention
from proctor.trial.verification.protection import Change

MAX_DIRECTORY_DEPTH = 200
MAX_COPIED_FILES = 1_000_000
CAPABILITY_XATTR = "security.capability"
UNCOPIED_PATHS = ("/.proctor", "/opt/proctor", *RESOLVER_PATHS)


async def copy_agent_files(
    step: TrialStep, source: AgentSandbox, sandbox: Sandbox, reserved_paths: Sequence[str]
) -> list[Change]:
    """Copy what `verifier.sees` includes to `sandbox`, and return the agent's changes.

    Nothing is copied to `reserved_paths`, or to the directories that the sandboxes share.
    """
    image = source.sandbox.image
    declared_roots = [*step.resolve_artifact_paths(image), *LOG_DIRECTORIES]
    downloads = {
        "work": [([image.workdir, *source.package_directories], True), (declared_roots, False)],
        "artifacts": [(declared_roots, False)],
    }.get(step.verifier_scope or "", [(["/"], True)])
    shared_directories = sandbox.process_peer.directories if sandbox.process_peer else ()
    changes = []
    for roots, changed_only in downloads:
        with closing(await _download_files(step, source.sandbox, roots, changed_only)) as bundle:
            entries = _select_entries(bundle, sandbox, reserved_paths)
            if changed_only:
                entries += await _find_deletions(entries, source.sandbox, sandbox, reserved_paths)
            await _remove_file_capabilities(step, sandbox, entries)
            view = copy.copy(bundle)
            view.entries = [entry for entry in entries if not is_within(entry.path, shared_directories)]
            await sandbox.upload_files(view, lenient=True)
        changes += [
            Change(entry.path, entry.kind, entry.is_new or not changed_only)
            for entry in entries
            if entry.kind == "gone" or entry.is_new or entry.ctime > source.start_time
        ]
    return list({change.path: change for change in reversed(changes)}.values())


async def _remove_file_capabilities(step: TrialStep, sandbox: Sandbox, entries: Sequence[FileEntry]) -> None:
    """Under `as-agent`, executing such a file would drop the capability that protects /proc/PID/root."""
    assert step.task.verifier
    if not (sandbox.process_peer and sandbox.process_peer.shares_pid_namespace):
        return
    entries = [entry for entry in entries if CAPABILITY_XATTR in entry.xattrs]
    if entries and await may_mention(step.task.verifier, AS_AGENT_USE):
        for entry in entries:
            entry.xattrs = {name: value for name, value in entry.xattrs.items() if name != CAPABILITY_XATTR}


async def _download_files(
    step: TrialStep, sandbox: Sandbox, roots: list[str], changed_only: bool
) -> FileBundle:
    max_mb = step.task.environment.storage_mb
    limits = TransferLimits(max_mb * MB, max_mb * MB, MAX_COPIED_FILES)
    bundle = await sandbox.download_files(roots, limits, changed_only=changed_only, exact=True)
    if not bundle.is_complete:
        bundle.close()
        raise AgentViolationError(
            f"the agent's files exceed {max_mb} MB (environment.storage_mb) or {MAX_COPIED_FILES:,} entries"
        )
    return bundle


def list_required_directories(workdir: str, reserved_paths: Sequence[str]) -> set[str]:
    """Return the paths that must be real directories for the verifier to run."""
    directories = {workdir, *LOG_DIRECTORIES, *reserved_paths} - {"/"}
    return directories.union(*map(iter_parents, directories))


def _select_entries(bundle: FileBundle, sandbox: Sandbox, reserved_paths: Sequence[str]) -> list[FileEntry]:
    """Return the entries of `bundle` that are neither reserved nor would displace a required directory."""
    if any(entry.path.count("/") > MAX_DIRECTORY_DEPTH for entry in bundle.entries):
        raise AgentViolationError(
            f"the agent created a path more than {MAX_DIRECTORY_DEPTH} directories deep"
        )
    required_directories = list_required_directories(sandbox.image.workdir, reserved_paths)
    return [
        entry
        for entry in bundle.entries
        if not is_within(entry.path, reserved_paths)
        and (entry.path not in required_directories or entry.kind in ("dir", "gone"))
    ]


async def _find_deletions(
    entries: Sequence[FileEntry], source: Sandbox, sandbox: Sandbox, reserved_paths: Sequence[str]
) -> list[FileEntry]:
    """Return a deletion for each child of a directory in `entries` that `sandbox` has and `source` lacks."""
    directories = [entry.path for entry in entries if entry.kind == "dir" and not entry.is_new]
    image_listing = await sandbox.list_directories(directories)
    agent_listing = await source.list_directories(image_listing)
    deleted_paths = {
        posixpath.join(directory, name)
        for directory, names in agent_listing.items()
        for name in image_listing[directory] - names
    }
    deleted_paths -= {entry.path for entry in entries}
    preserved_paths = [*reserved_paths, *UNCOPIED_PATHS]
    return [FileEntry(path, "gone") for path in sorted(deleted_paths) if not is_within(path, preserved_paths)]
