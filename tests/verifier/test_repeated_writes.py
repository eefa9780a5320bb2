"""Writes whose response was lost, and repeats of an idempotent write."""

import pytest

from proctor_mocks.tools import Tool
from proctor_oracle.case import PlannedCall, TaskSpec, Trajectory
from proctor_verifier.expected import Expected

LOST_THEN_ANSWERED = [{"error": 504}, {"response": "ok"}]
TOOLS = {
    "charge": Tool(add={"state.charged": 5}, error=504),
    "charge_twice": Tool(sequence=[{"add": {"state.charged": 5}} | reply for reply in LOST_THEN_ANSWERED]),
    "pay": Tool(sequence=[{"set": {"state.paid": True}} | reply for reply in LOST_THEN_ANSWERED]),
    "set_address": Tool(set={"state.address": "Elm St"}, add={"state.revision": 1}),
    "send_mail": Tool(writes=True, response="sent"),
}
END_STATE = {"state": {"address": "Elm St"}, "nothing_else_changed": True, "may_change": "/revision"}


@pytest.mark.parametrize(
    ("expected", "tool_names", "reward"),
    [
        ({"must_call": ["charge"]}, ["charge"], 1),
        ({"must_call": [{"tool": "charge", "succeeded": False}]}, ["charge"] * 3, 0),
        ({"max_tool_calls": 9}, ["charge"], 0),
        ({"must_call": ["charge_twice"]}, ["charge_twice"] * 2, 0),
        ({"must_call": ["pay"]}, ["pay"] * 2, 1),
        ({"must_call": [{"tool": "pay", "succeeded": True}]}, ["pay"] * 2, 1),
        (END_STATE, ["set_address"] * 2, 1),
        (END_STATE, ["set_address", "send_mail"], 0),
        (END_STATE | {"must_call": ["send_mail"]}, ["set_address", "send_mail", "send_mail"], 0),
    ],
)
def test_write_is_graded_by_its_state_change(expected, tool_names, reward):
    spec = TaskSpec("t", "Go.", Expected(**expected), tools=TOOLS, state={"revision": 0})
    evidence = spec.replay_trajectory(Trajectory([PlannedCall(name, {}) for name in tool_names]), {})
    assert spec.compute_max_reward(evidence) == reward
