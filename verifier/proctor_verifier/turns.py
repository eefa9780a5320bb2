"""Selects the evidence that the checks of one scripted turn read."""

from dataclasses import replace
from typing import Any

from proctor_mocks.values import compute_diff
from proctor_verifier.evidence import Evidence
from proctor_verifier.state import apply_changes


def select_turn_evidence(evidence: Evidence, initial_state: Any, turn: int) -> tuple[Evidence, int] | None:
    """Return the evidence of the agent's turn before the user's reply number `turn`, counted from 1.

    It has the calls since the previous reply, the agent's message as the answer, and the state at that time.
    Also return the index of its first call. Return None if the conversation ended earlier.
    """
    calls = evidence.calls
    message_indexes = [index for index, call in enumerate(calls) if call.kind == "user" and not call.refusal]
    if len(message_indexes) < turn:
        return None
    start = message_indexes[turn - 2] + 1 if turn > 1 else 0
    end = message_indexes[turn - 1]
    while start < end and calls[start].kind == "user_tool":  # They belong to the previous reply.
        start += 1
    state = initial_state
    for call in calls[:end]:
        state = apply_changes(state, call.changes)
    turn_evidence = replace(
        evidence,
        calls=calls[start:end],
        answer=str(calls[end].args.get("message", "")),
        state_changes=compute_diff(initial_state, state),
        earlier_answers=[],
    )
    return turn_evidence, start
