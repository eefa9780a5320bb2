"""Records what the oracle changes in each step, for the trials that are compared with it."""

import re
from collections.abc import Sequence

from proctor.guest.files import is_within
from proctor.sandbox.base import Sandbox
from proctor.trial.context import TrialStep
from proctor.trial.verification.oracle import get_oracle_outcome
from proctor.trial.verification.protection import SOURCE_SUFFIXES, Change, OracleChanges

TEMPORARY_PREFIXES = ("/tmp/", "/var/tmp/", "/dev/shm/")
COMPILED_SOURCES = re.compile(r"(\.(c|cc|cpp|go|rs|java|ts)|/Makefile)$")


async def record_oracle_changes(step: TrialStep, sandbox: Sandbox, changes: Sequence[Change]) -> None:
    """Store `changes`, which `sandbox` contains, if `step` is part of an on-demand run of the oracle."""
    outcome, oracle = step.trial.recorded_outcome, step.task.oracle
    if not (outcome and oracle):
        return
    paths = {
        change.path
        for change in changes
        if change.kind != "dir" and not is_within(change.path, [oracle.path])
    }
    solution_paths = [
        path for path in paths if not path.startswith(TEMPORARY_PREFIXES) and "/__pycache__/" not in path
    ]
    has_programs = any(
        SOURCE_SUFFIXES.search(path) or COMPILED_SOURCES.search(path) for path in solution_paths
    )
    if not has_programs:
        descriptions = await sandbox.query_paths("descriptions", solution_paths, with_digest=False)
        has_programs = any(is_program for _, is_program, _ in descriptions.values())
    link_targets = {real_path for real_path, _, _ in (await sandbox.query_paths("aliases", paths)).values()}
    outcome.changes_by_step[step.name] = OracleChanges(
        paths=paths, link_targets=link_targets, has_programs=has_programs
    )


async def get_oracle_changes(step: TrialStep) -> OracleChanges | None:
    """Return what the oracle changes in `step`, or None if the task has no oracle that can run."""
    outcome = await get_oracle_outcome(step.trial)
    return outcome.changes_by_step.get(step.name, OracleChanges()) if outcome else None
