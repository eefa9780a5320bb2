"""Reverts the agent's changes that `protection` does not permit, in the sandbox where the tests will run."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field, replace

from proctor.guest.files import iter_parents
from proctor.sandbox.base import Sandbox
from proctor.sandbox.bundle import FileEntry, FileItem, TransferLimits, make_file_item
from proctor.tasks.model import PhaseSettings
from proctor.trial.context import TrialStep
from proctor.trial.provisioning import build_sandbox_env
from proctor.trial.verification.comparison import (
    Comparison,
    compare_with_image,
    find_differences,
    read_digests,
    read_files,
)
from proctor.trial.verification.configuration import is_git_identity
from proctor.trial.verification.hooks import is_pytest_config
from proctor.trial.verification.oracle_changes import get_oracle_changes
from proctor.trial.verification.package_replay import find_packages, install_packages
from proctor.trial.verification.protection import (
    Change,
    ImageFacts,
    OracleChanges,
    Policy,
    Protection,
    is_in_agent_environment,
    is_permitted,
    is_protected_bytecode,
    may_be_protected,
)
from proctor.trial.verification.python_hooks import PythonHook, find_python_hooks

ORIGINAL_FILE_LIMITS = TransferLimits(max_file_bytes=2**40, max_total_bytes=2**40, max_entries=2**30)
MAX_ROOTS_PER_DOWNLOAD = 150
PACKAGE_PROTECTIONS = (Protection.INSTALLED, Protection.DAMAGED)
APT_REINSTALL_CONFIG = make_file_item("/etc/apt/apt.conf.d/99proctor", 'APT::Get::ReInstall "true";\n')


@dataclass(frozen=True)
class Restoration:
    reverted_paths: Sequence[str] = ()
    """The files whose changes were reverted or disabled, other than caches."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Environment variables that the verifier needs because of the agent's changes."""


async def restore_protected_files(
    step: TrialStep, sandbox: Sandbox, changes: Sequence[Change], policy: Policy
) -> Restoration:
    """Apply the rule to `changes`, which `sandbox` contains.

    A reference sandbox is started, the oracle is run and packages are verified only if a change needs it.
    """
    new_directories = {change.path for change in changes if change.is_new and change.kind == "dir"}
    candidates = [change for change in changes if may_be_protected(change, policy, new_directories)]
    disposable_paths = {change.path for change in candidates if _is_disposable(change, policy)}
    disposable_paths.update(change.path for change in changes if is_protected_bytecode(change.path, policy))
    await sandbox.modify_paths("remove_paths", disposable_paths)
    settled_paths = disposable_paths | await _find_git_identities(sandbox, candidates, policy)
    candidates = [change for change in candidates if change.path not in settled_paths]
    # Only the image can tell whether a directory in which the script creates a virtual environment is new.
    candidates += [Change(path, "dir") for path in policy.script.venv_directories & _list_old_paths(changes)]

    async with AsyncExitStack() as stack:
        restorer = _Restorer(step, sandbox, policy)
        if candidates:
            await restorer.compare_with_reference(candidates, stack)
        new_directories |= {change.path for change in candidates if change.kind == "dir"} - set(
            restorer.comparison.image.kinds
        )
        excluded_paths = disposable_paths.union(restorer.comparison.agent_environment_paths)
        hook_candidates = [
            change
            for change in changes
            if change.path not in excluded_paths
            and not (change.is_new and is_in_agent_environment(change.path, policy, new_directories))
        ]
        hooks = await find_python_hooks(sandbox, hook_candidates, policy, new_directories)
        restoration = await restorer.revert_changes(hooks)
    if any("/.local/share/uv/python/" in change.path for change in changes):
        env = {**restoration.env, "UV_PYTHON_INSTALL_DIR": "/run/verifier/python"}
        return Restoration(restoration.reverted_paths, env)
    return restoration


async def _find_git_identities(sandbox: Sandbox, changes: Sequence[Change], policy: Policy) -> set[str]:
    paths = [
        change.path
        for change in changes
        if change.kind == "file" and policy.configuration.find_owner(change.path) == "git"
    ]
    contents = await read_files(sandbox, paths)
    return {path for path, content in contents.items() if is_git_identity(path, content)}


def _list_old_paths(changes: Sequence[Change]) -> set[str]:
    return {change.path for change in changes if change.kind == "dir" and not change.is_new}


def _is_disposable(change: Change, policy: Policy) -> bool:
    """Return True if `change` is reverted by deleting it, whatever the image and the oracle have."""
    return change.is_new and (policy.is_reserved(change.path) or policy.hooks.is_cache(change.path))


class _Restorer:
    """Decides which protected changes in `sandbox` stay, and reverts the others."""

    def __init__(self, step: TrialStep, sandbox: Sandbox, policy: Policy) -> None:
        self._step = step
        self._sandbox = sandbox
        self._policy = policy
        self._env = build_sandbox_env(sandbox, step.task.environment)
        self._reference: Sandbox | None = None
        # The reference runs no code of the agent's. Like an image build, it fetches packages directly.
        self._can_fetch_packages = sandbox.has_cgroup and step.trial.task.agent.network_mode != "no-network"
        self.comparison = Comparison({}, ImageFacts(), ())

    async def compare_with_reference(self, changes: Sequence[Change], stack: AsyncExitStack) -> None:
        """Start the reference sandbox, which `stack` stops, and set `comparison`."""
        backend = self._step.trial.run_context.backend
        assert backend
        environment = self._step.task.environment.model_copy(update={"compose": None})
        phase = PhaseSettings(
            user="root", network_mode="public" if self._can_fetch_packages else "no-network"
        )
        self._reference = await stack.enter_async_context(
            backend.start_sandbox(self._sandbox.image, environment, phase)
        )
        await self._reference.prepare_directories({})
        self.comparison = await compare_with_image(
            self._sandbox, self._reference, changes, self._policy, self._env
        )

    async def revert_changes(self, hooks: Sequence[PythonHook]) -> Restoration:
        protections = self.comparison.protections
        hook_paths = {path for hook in hooks for path in hook.paths}
        digests = await read_digests(self._sandbox, hook_paths.union(protections))
        changed_paths = set(digests)
        if self._reference:
            changed_paths = set(await find_differences(self._sandbox, self._reference, digests))
        hooks = [hook for hook in hooks if changed_paths.intersection(hook.paths)]
        oracle = await self._get_oracle_changes({path: digests[path] for path in changed_paths})

        def is_kept(path: str) -> bool:
            protection = protections.get(path, Protection.INSTALLED)
            return path not in changed_paths or is_permitted(
                path, digests[path], protection, self._policy, oracle
            )

        reverted_paths = [path for path in protections if not is_kept(path)]
        reverted_paths = await self._exclude_verified_paths({path: digests[path] for path in reverted_paths})
        edited_keys = oracle.edited_keys if oracle else ()
        disabled_hooks = [
            hook
            for hook in hooks
            if not all(map(is_kept, hook.paths))
            or (hook.needs_direct_edit and hook.paths[0] not in edited_keys)
        ]
        await self._restore_originals(reverted_paths)
        # The import guard distrusts a file whose ctime is from the agent's time.
        trusted_paths = {path for hook in hooks if hook not in disabled_hooks for path in hook.paths}
        trusted_paths.update(path for path in protections if protections[path] in PACKAGE_PROTECTIONS)
        trusted_paths = {
            path
            for path in trusted_paths.difference(reverted_paths)
            if digests[path] and not is_pytest_config(path)
        }
        await self._sandbox.modify_paths("update_ctimes", trusted_paths)
        # An original that has been restored needs no disabling.
        restored_paths = self.comparison.image.kinds.keys() & reverted_paths
        disabled_hooks = [hook for hook in disabled_hooks if hook.paths[0] not in restored_paths]
        if replacements := [item for hook in disabled_hooks for item in hook.replacements]:
            await self._sandbox.upload_files(replacements, lenient=True)

        reported_paths = {hook.paths[0] for hook in disabled_hooks} | {
            path
            for path in reverted_paths
            if protections[path] is not Protection.CACHE and digests[path] != "dir"
        }
        env = {name: value for hook in disabled_hooks for name, value in hook.env.items()}
        return Restoration(sorted(reported_paths), env)

    async def _get_oracle_changes(self, digests: Mapping[str, str]) -> OracleChanges | None:
        """Return the oracle's changes, unless no path in `digests` depends on them or there is no oracle."""
        trial, protections = self._step.trial, self.comparison.protections
        digests = {
            path: digest
            for path, digest in digests.items()
            if protections.get(path) not in (Protection.RESERVED, Protection.CACHE)
        }
        if not digests:
            return None
        if not trial.is_oracle:
            return await get_oracle_changes(self._step)
        edited_keys = set(map(self._policy.get_key, await self._find_direct_edits(digests)))
        changes_by_step = trial.recorded_outcome.changes_by_step if trial.recorded_outcome else {}
        changes = changes_by_step.get(self._step.name, OracleChanges(paths=digests))
        changes_by_step[self._step.name] = replace(changes, digests=digests, edited_keys=edited_keys)
        return changes_by_step[self._step.name]

    async def _find_direct_edits(self, digests: Mapping[str, str]) -> list[str]:
        """Return the paths that the oracle did not simply install. Repairing a broken file is an edit."""
        packages = await find_packages(self._sandbox, digests)
        originals = await find_packages(self._reference, digests) if self._reference else {}

        def is_direct_edit(path: str) -> bool:
            if path in originals and not originals[path].matches_record:
                return True
            if self.comparison.protections.get(path) is Protection.MISSING_PROGRAM and digests[
                path
            ].startswith("link:"):
                return True  # An alias, which a script can replace.
            is_installed = path in packages and packages[path].matches_record
            return bool(digests[path]) and not is_installed and not path.startswith("/etc/alternatives/")

        return list(filter(is_direct_edit, digests))

    async def _exclude_verified_paths(self, digests: Mapping[str, str]) -> list[str]:
        """Return the keys of `digests`, except the files that a genuine package has the same content for."""
        if not (self._reference and self._can_fetch_packages):
            return list(digests)
        claimed_paths = [
            path for path in digests if self.comparison.protections[path] is not Protection.CACHE
        ]
        claims = await find_packages(self._sandbox, claimed_paths)
        packages = {package for package in claims.values() if package.matches_record}
        if not packages:
            return list(digests)
        await install_packages(self._reference, packages, self.comparison.image.search_paths, self._env)
        return await find_differences(self._sandbox, self._reference, digests)

    async def _restore_originals(self, paths: Collection[str]) -> None:
        """Make each of `paths` as it is in the reference sandbox."""
        if not (self._reference and paths):
            return
        originals = await self._reference.query_paths("descriptions", paths, with_digest=False)
        await self._sandbox.modify_paths("remove_paths", [path for path in paths if path not in originals])
        file_paths = sorted(path for path, (kind, _, _) in originals.items() if kind != "dir")
        directories = {parent for path in originals for parent in iter_parents(path)}.union(originals) - set(
            file_paths
        )
        directory_digests = await read_digests(self._sandbox, directories)
        items: list[FileItem] = [
            (FileEntry(path, "dir", 0o755), ())
            for path in sorted(directories)
            if directory_digests[path] != "dir"
        ]
        if self._policy.script.apt_packages:  # dpkg's records may list a file that has just been removed.
            items.append(APT_REINSTALL_CONFIG)
        await self._sandbox.upload_files(items, lenient=True)
        for offset in range(0, len(file_paths), MAX_ROOTS_PER_DOWNLOAD):
            roots = file_paths[offset : offset + MAX_ROOTS_PER_DOWNLOAD]
            with closing(
                await self._reference.download_files(roots, ORIGINAL_FILE_LIMITS, exact=True)
            ) as bundle:
                await self._sandbox.upload_files(bundle)
