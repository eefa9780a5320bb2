"""Chooses the files that the leak search looks for, and converts its matches to findings."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from proctor.authoring.check.probes import OracleChanges
from proctor.authoring.check.task_files import list_private_files
from proctor.tasks.model import Task
from proctor_oracle import leaks
from proctor_oracle.case import TaskSpec
from proctor_oracle.file_mutants import select_required_outputs
from proctor_oracle.findings import LEVELS, Finding

Fingerprint = tuple[int, str]
"""A file's size in bytes, and its SHA-256."""

MIN_COPY_BYTES = 16
"""A smaller file can have a duplicate by chance."""
MAX_ANSWER_FINDINGS = 3


@dataclass(frozen=True)
class SecretFiles:
    """The files of which the agent must not be able to read a copy."""

    private_files: dict[Fingerprint, str]
    """Paths in the task directory."""
    oracle_outputs: dict[Fingerprint, str]
    """Paths in the sandbox."""


def fingerprint_secret_files(task: Task, spec: TaskSpec, changes: OracleChanges) -> SecretFiles:
    """Fingerprint the task's private files, and the required outputs among the oracle's `changes`."""
    private_files = {}
    for name, path in list_private_files(task).items():
        size = path.stat().st_size
        if size >= MIN_COPY_BYTES or (size and leaks.ANSWER_FILENAME.search(path.name)):
            with path.open("rb") as file:
                private_files[size, hashlib.file_digest(file, "sha256").hexdigest()] = name
    outputs = changes.list_outputs()
    oracle_outputs = {}
    for output_path in select_required_outputs(spec, outputs, changes.workdir, changes.declared_paths):
        content = outputs[output_path] or b""
        if len(content) >= MIN_COPY_BYTES:
            oracle_outputs[len(content), hashlib.sha256(content).hexdigest()] = output_path
    return SecretFiles(private_files, oracle_outputs)


def report_leaks(
    spec: TaskSpec, changes: OracleChanges, secret_files: SecretFiles, matches: Mapping[str, list[Any]]
) -> Iterator[Finding]:
    """Yield the findings for `matches`, the output of `leak_search.search_sandbox`."""
    private_name_by_digest = {digest: name for (_, digest), name in secret_files.private_files.items()}
    required_output_by_digest = {digest: path for (_, digest), path in secret_files.oracle_outputs.items()}
    output_by_digest = {
        hashlib.sha256(content).hexdigest(): path
        for path, content in changes.list_outputs().items()
        if content
    }
    for path, digest in matches["copies"]:
        if private_name := private_name_by_digest.get(digest):
            is_output = output_by_digest.get(digest, path) != path
            yield leaks.report_private_file_copy(spec, private_name, path, is_output=is_output)
        elif digest in required_output_by_digest and path not in changes.files:  # Else the oracle moved it.
            yield leaks.report_output_copy(spec, required_output_by_digest[digest], path)
    answer_findings: list[Finding] = []
    for path, size, excerpt_by_secret in matches["secrets"]:
        excerpts = "\n".join(excerpt_by_secret.get(secret, "") for secret in leaks.list_secret_strings(spec))
        answer_findings += leaks.check_answer_in_file(spec, path, size, excerpts)
    answer_findings.sort(key=lambda finding: LEVELS.index(finding.level))
    yield from answer_findings[:MAX_ANSWER_FINDINGS]
