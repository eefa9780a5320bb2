"""Adds to a script's result how the verifier's sandbox differed from the agent's."""

from dataclasses import replace
from typing import TypeVar

from proctor.trial.verification.placement import VerifierSandbox
from proctor_verifier.evidence import Check, ScriptResult

Result = TypeVar("Result", bound=ScriptResult)

MAX_LISTED_PATHS = 10
UNSHARED_NOTE = (
    "The tests ran in another container than the processes that the agent left running. If they must share "
    'directories or PIDs with those processes, set `sees = "container"`.'
)


def add_sandbox_difference_checks(result: Result, prepared: VerifierSandbox) -> Result:
    """Return `result` with a check for each difference, which also follows the detail of each failure."""
    notes, failure_notes = [], []
    if paths := prepared.reverted_paths:
        listed_paths = ", ".join(map(ascii, paths[:MAX_LISTED_PATHS]))
        if len(paths) > MAX_LISTED_PATHS:
            listed_paths += f" and {len(paths) - MAX_LISTED_PATHS:,} more"
        note = f"graded without the agent's changes to {listed_paths} (see `may_change`)"
        notes.append(Check("grading_tools", True, note))
        failure_notes.append(f"The trial was {note}")
    peer = prepared.sandbox.process_peer
    if peer and peer.directories:
        notes.append(
            Check("shared_directories", True, "graded in directories that the agent's processes share")
        )
    elif peer:
        failure_notes.append(UNSHARED_NOTE)
    checks = [
        check if check.passed else replace(check, detail="\n".join([check.detail, *failure_notes]))
        for check in result.checks
    ]
    return replace(result, checks=[*checks, *notes])
