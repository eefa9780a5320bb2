"""Grades an answer without running a trial."""

from proctor_verifier.evidence import Evidence
from proctor_verifier.reward import grade_evidence


def is_passing_answer(task, answer):
    """Return True if `answer`, with no tool calls, gets the full reward for `task`."""
    return grade_evidence(task.expected, Evidence([], answer), scoring=task.thresholds).reward == 1
