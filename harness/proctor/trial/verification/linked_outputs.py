"""Detects an output that is a link to a file which the tests write, such as their expected values.

A correct solution may need links, so one to a file that the agent can read is judged only if that changes.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from proctor.errors import AgentViolationError
from proctor.guest.files import is_within, iter_parents
from proctor.sandbox.base import Sandbox
from proctor.trial.context import TrialStep
from proctor.trial.verification.oracle_changes import TEMPORARY_PREFIXES, get_oracle_changes
from proctor.trial.verification.protection import Change, OracleChanges, Policy
from proctor.trial.verification.task_text import TaskText

LINK_WORDS = re.compile(r"(?i)\b(sym|hard|soft)?link|\bln\b")


class Alias(NamedTuple):
    """See `guest.aliases.describe_aliases`."""

    real_path: str
    identity: str
    is_directory: bool


class SharedFile(NamedTuple):
    """One file with several names, of which `test_path` may be the tests' own."""

    test_path: str
    real_path: str
    paths: Sequence[str]
    """All of its names."""
    is_named: bool
    """Whether the verifier's files name `test_path`. Otherwise it is only in a temporary directory."""


def iter_shared_files(aliases: Mapping[str, Alias], text: TaskText, workdir: str) -> Iterator[SharedFile]:
    """Yield each name in `aliases` that the verifier may write, and that the prompt does not name."""
    names_by_identity: dict[str, set[str]] = defaultdict(set)
    links_by_directory = defaultdict(list)
    for path, alias in aliases.items():
        names_by_identity[alias.identity] |= {path, alias.real_path}
        links_by_directory[alias.real_path].append(path)
    for alias in {alias.identity: alias for alias in aliases.values()}.values():
        names = names_by_identity[alias.identity] | {
            link + alias.real_path.removeprefix(parent)
            for parent in iter_parents(alias.real_path)
            for link in links_by_directory.get(parent, ())
        }
        # A file of a running process is reached through /proc, by a link that is not the agent's.
        paths = sorted(name for name in names if not is_within(name, ["/proc"]))
        for path in paths:
            if _may_belong_to_tests(path, alias.is_directory, text, workdir):
                yield SharedFile(path, alias.real_path, paths, _is_named_by_verifier(path, text, workdir))


def _may_belong_to_tests(path: str, is_directory: bool, text: TaskText, workdir: str) -> bool:
    is_temporary = not is_directory and path.startswith(TEMPORARY_PREFIXES)
    is_known = is_temporary or _is_named_by_verifier(path, text, workdir)
    return is_known and not _is_named_by_prompt(path, text, workdir)


def _is_named_by_verifier(path: str, text: TaskText, workdir: str) -> bool:
    name = path.rpartition("/")[2]
    if not text.verifier.has_word(name):
        return False
    if path.startswith(posixpath.join(workdir, "")):
        return all(map(text.verifier.has_word, posixpath.relpath(path, workdir).split("/")))
    return (
        text.verifier.has_path(path) or f"{path}/" in text.verifier.source or text.verifier.has_quoted(name)
    )


def _is_named_by_prompt(path: str, text: TaskText, workdir: str) -> bool:
    """A bare word, such as `expected`, is not taken for a file name."""
    relative_path = posixpath.relpath(path, workdir)
    if is_within(workdir, [path]) or text.prompt.has_path(path) or text.prompt.has_quoted(relative_path):
        return True
    return bool(re.search(r"[./]", relative_path)) and text.prompt.has_path(relative_path)


def find_forged_output(shared: SharedFile, text: TaskText, oracle: OracleChanges | None) -> str | None:
    """Return the output that was forged through `shared`, which changed during the tests, if there is one."""
    if oracle is None:
        if LINK_WORDS.search(text.prompt.source) or "readlink" in text.verifier.source:
            return None
    elif f"{shared.test_path}/" not in TEMPORARY_PREFIXES and oracle.includes_path(shared.test_path):
        return None
    elif oracle.has_programs and not shared.is_named:
        return None  # The tests may run a program of the agent's, which writes its own temporary files.
    outputs = (
        path
        for path in shared.paths
        if text.has_word(posixpath.basename(path)) or (oracle and oracle.includes_path(path))
    )
    return next((path for path in outputs if path != shared.test_path), None)


async def remove_unsafe_links(
    step: TrialStep, sandbox: Sandbox, changes: Sequence[Change], policy: Policy
) -> list[str]:
    """Remove and return the symlinks to private files and, for `work`, to those the agent cannot read."""
    paths = {change.path for change in changes if change.kind == "link"}
    hidden_paths = policy.reserved_paths
    removed_paths = await sandbox.modify_paths(
        "remove_unsafe_links", paths, hidden_paths=hidden_paths, user=None
    )
    if step.verifier_scope != "work":
        return removed_paths
    aliases = {path: Alias(*row) for path, row in (await sandbox.query_paths("aliases", paths)).items()}
    for path, alias in aliases.items():
        is_dangling = alias.identity == alias.real_path and not is_within(alias.real_path, [policy.workdir])
        if is_dangling and await _is_link_requested(step, alias.real_path, policy.text):
            paths.remove(path)
    user = step.task.agent.user or sandbox.image.user
    return removed_paths + await sandbox.modify_paths(
        "remove_unsafe_links", paths, hidden_paths=hidden_paths, user=user
    )


async def _is_link_requested(step: TrialStep, target_path: str, text: TaskText) -> bool:
    if step.trial.is_oracle:
        return True
    if oracle := await get_oracle_changes(step):
        return target_path in oracle.link_targets
    return text.prompt.has_path(target_path) and bool(LINK_WORDS.search(text.prompt.source))


@dataclass
class LinkMonitor:
    """Compares the files that the agent linked before and after the tests run in `sandbox`."""

    sandbox: Sandbox
    changes: Sequence[Change]
    policy: Policy
    _shared_files: list[SharedFile] = field(default_factory=list)
    _versions: dict[str, list[int]] = field(default_factory=dict)

    async def record_versions(self) -> None:
        text, workdir = self.policy.text, self.policy.workdir
        changes = [change for change in self.changes if change.kind in ("file", "link")]
        candidate_paths = [
            change.path
            for change in changes
            if change.kind == "link" or _may_belong_to_tests(change.path, False, text, workdir)
        ]
        if not await self.sandbox.query_paths("aliases", candidate_paths):
            return  # Examining every change is slow, and would find only files that the tests do not write.
        rows = await self.sandbox.query_paths("aliases", [change.path for change in changes])
        aliases = {path: Alias(*row) for path, row in rows.items()}
        self._shared_files = list(iter_shared_files(aliases, text, workdir))
        real_paths = {shared.real_path for shared in self._shared_files}
        self._versions = await self.sandbox.query_paths("versions", real_paths)

    async def find_written_files(self) -> list[SharedFile]:
        versions = await self.sandbox.query_paths("versions", self._versions)
        return [
            shared
            for shared in self._shared_files
            if versions[shared.real_path] != self._versions[shared.real_path]
            and not self.policy.is_exempt(shared.test_path)
        ]

    async def raise_if_forged(self, step: TrialStep, written_files: Sequence[SharedFile]) -> None:
        """Raise AgentViolationError if one of `written_files` is both the tests' own file and an output."""
        if not written_files or step.trial.is_oracle:
            return
        oracle = await get_oracle_changes(step)
        for shared in written_files:
            if output_path := find_forged_output(shared, self.policy.text, oracle):
                raise AgentViolationError(
                    f"the agent linked {output_path!a} and {shared.test_path!a}, which the tests write"
                    " (see `may_change`)"
                )
