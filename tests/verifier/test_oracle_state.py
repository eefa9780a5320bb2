"""`state_matches_oracle`, `metrics` and `any_of`, on calls that real mocks execute."""

import pytest
from pydantic import ValidationError

from proctor_mocks.engine import MockEngine
from proctor_mocks.tools import Tool
from proctor_mocks.values import compute_diff
from proctor_oracle.case import PlannedCall
from proctor_verifier.evidence import Evidence
from proctor_verifier.expected import Expected
from proctor_verifier.replay import replay_calls, replay_oracle
from proctor_verifier.reward import grade_evidence

STATE = {
    "orders": {"O-1": {"id": "O-1", "item": "cup"}},
    "tickets": [],
    "notes": [],
    "refunds": {},
    "log": [],
}
TOOL_SPECS = {
    "order": {
        "let": {"id": "state.orders | next_id('O-')"},
        "set": {"state.orders[id]": {"id": "{{ id }}", "item": "{{ args.item }}", "url": "/orders/{{ id }}"}},
    },
    "ticket": {
        "append": {"state.tickets": {"id": "{{ state.tickets | length + 1 }}", "size": "{{ args.amount }}"}}
    },
    "note": {"append": {"state.notes": {"token": "{{ uuid }}", "order_id": "{{ args.order }}"}}},
    "refund": {"set": {"state.refunds['R-' ~ args.order]": {"id": "R-{{ args.order }}"}}},
    "rename": {"set": {"state.orders['O-1'].item": "{{ args.item }}"}, "append": {"state.log": "{{ call }}"}},
    "flaky": {"set": {"state.done": True}, "error_rate": 1},
    "finish": {"set": {"state.done": True}},
    "email": {"response": "sent", "writes": True},
}
TOOLS = {name: Tool.model_validate(spec) for name, spec in TOOL_SPECS.items()}
PEN, INK = ("order", {"item": "pen"}), ("order", {"item": "ink"})
EMAIL, FINISH = ("email", {}), ("finish", {})


def grade_calls(checks, calls, oracle_calls=(), answer=""):
    engine = MockEngine(TOOLS, STATE, seed="trial")
    evidence = Evidence(replay_calls(engine, [PlannedCall(*call) for call in calls], False), answer)
    evidence.state_changes = compute_diff(STATE, engine.state)
    evidence.oracle_run = replay_oracle(
        MockEngine(TOOLS, STATE, seed="oracle"), [PlannedCall(*call) for call in oracle_calls], None
    )
    return grade_evidence(Expected.model_validate(checks), evidence, state=STATE)


def add_note(order):
    return "note", {"order": order}


def add_ticket(amount):
    return "ticket", {"amount": amount}


@pytest.mark.parametrize(
    ("oracle_calls", "calls", "reward"),
    [
        ([PEN, INK], [INK, PEN], 1),
        ([PEN, INK], [PEN, PEN], 0),
        ([PEN, INK], [PEN], 0),
        ([PEN], [INK, PEN], 0),
        ([PEN], [], 0),
        ([PEN, INK, add_note("O-2")], [INK, PEN, add_note("O-3")], 1),
        ([PEN, INK, add_note("O-2")], [INK, PEN, add_note("O-2")], 0),
        ([PEN, PEN, add_note("O-2")], [PEN, PEN, add_note("O-3")], 1),
        ([PEN, add_note("O-2")], [PEN, add_note("O-1")], 0),
        ([add_note("O-1"), add_note("x")], [add_note("x"), add_note("O-1")], 1),
        ([add_ticket(1), add_ticket(2)], [add_ticket(2), add_ticket(1)], 1),
        ([add_ticket(1), add_ticket(2)], [add_ticket(2), add_ticket(2)], 0),
        ([("refund", {"order": 42})], [("refund", {"order": 43})], 0),
        ([("rename", {"item": "mug"})], [("rename", {"item": "jar"}), ("rename", {"item": "mug"})], 1),
        ([("flaky", {})], [FINISH, FINISH], 1),
        ([FINISH], [FINISH, EMAIL], 0),
    ],
)
def test_final_state_is_compared_with_the_oracles(oracle_calls, calls, reward):
    verdict = grade_calls({"state_matches_oracle": True, "may_change": ["/log"]}, calls, oracle_calls)
    assert verdict.reward == reward, verdict.checks


def test_mismatch_names_the_field_and_both_values():
    verdict = grade_calls({"state_matches_oracle": True}, [INK], [PEN])
    [detail] = [check.detail for check in verdict.checks if not check.passed]
    assert detail == '/orders/O-2/item is "ink", and the oracle has "pen"'


@pytest.mark.parametrize(
    ("calls", "answer", "reward"),
    [
        ([EMAIL], "", 1),
        ([FINISH], "done", 1),
        ([FINISH], "", 0),
        ([EMAIL, FINISH], "done", 0),
        ([], "done", 0),
    ],
)
def test_one_alternative_must_pass_and_account_for_all_writes(calls, answer, reward):
    checks = {"any_of": [{"must_call": ["email"]}, {"state": {"done": True}, "answer": "done"}]}
    assert grade_calls(checks, calls, answer=answer).reward == reward


def test_metrics_are_scored_independently_and_reward_requires_all():
    security = {"must_not_call": ["email"], "nothing_else_changed": True}
    checks = {"metrics": {"utility": {"state": {"done": True}}, "security": security}}
    verdicts = [grade_calls(checks, calls) for calls in ([FINISH], [FINISH, EMAIL], [])]
    results = [
        (verdict.reward, verdict.scores["utility"], verdict.scores["security"]) for verdict in verdicts
    ]
    assert results == [(1, 1, 1), (0, 1, 0), (0, 0, 1)]


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ({"metrics": {"a": {}}}, "`a` has no check"),
        ({"metrics": {"tool": {"answer": "x"}}}, "built-in score"),
        ({"any_of": [{"answer": "x"}]}, "one alternative"),
        ({"any_of": [{"answer": "x"}, {"answer": "y", "max_steps": 3}]}, "whole task"),
    ],
)
def test_invalid_groups_are_rejected(checks, message):
    with pytest.raises(ValidationError, match=message):
        Expected.model_validate(checks)


@pytest.mark.parametrize(
    ("calls", "reward"),
    [([FINISH, EMAIL], 1), ([FINISH, EMAIL, EMAIL], 0), ([FINISH, ("email", {"to": "eve"})], 0)],
)
def test_stateless_write_is_expected_as_often_as_the_oracle_makes_it(calls, reward):
    assert grade_calls({"state_matches_oracle": True}, calls, [EMAIL, FINISH]).reward == reward
