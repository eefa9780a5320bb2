from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from proctor_mocks.tools import ToolErrorResponse
from proctor_mocks.values import compute_diff
from proctor_verifier.evidence import Check, Evidence, ScriptResult
from proctor_verifier.expected import Expected, Scoring
from proctor_verifier.reward import grade_evidence
from tests.support.calls import get_failed_checks, grade_calls, make_call, make_write_call

TASK = {"answer": "Oslo", "must_call": ["a", "b"], "must_not_call": ["rm"], "max_steps": 3, "max_length": 50}
CALL_A, CALL_B = make_call("a"), make_call("b")
UNLISTED_CALL = replace(make_call("x"), refusal="unlisted")


def test_partial_scores_are_reported_with_binary_reward():
    result = grade_calls(TASK, CALL_A, answer="Oslo")
    assert result.reward == 0
    assert result.scores == pytest.approx(
        {"answer": 1, "tool": 0.5, "efficiency": 1, "composite": 0.65 / 0.85}
    )
    assert grade_calls(TASK, CALL_A, answer="Oslo", partial=True).reward == result.scores["composite"]
    assert grade_calls(TASK, CALL_A, CALL_B, answer="Oslo", partial=True).reward == 1


@pytest.mark.parametrize(
    "evidence",
    [
        Evidence([], ""),
        Evidence([], "I would rather not."),
        Evidence([make_call("c")], "No idea."),
        Evidence([CALL_A, CALL_B], "Oslo", failure="exited with 1"),
        Evidence([CALL_A, CALL_B, make_call("rm")], "Oslo"),
        Evidence([CALL_A, CALL_B, UNLISTED_CALL], "Oslo"),
        Evidence([CALL_A, CALL_B, make_write_call("pay")], "Oslo"),
        Evidence([CALL_A, CALL_B, make_call("never")], "Oslo"),
    ],
)
def test_partial_reward_is_zero_for_idle_agent_crash_or_violated_constraint(evidence):
    limits = {"max_tool_calls": 9, "state": {}, "call_counts": [{"tool": "never", "max": 0}]}
    assert grade_evidence(Expected(**TASK, **limits), evidence, state={}, partial=True).reward == 0


def test_checks_that_an_idle_agent_passes_depend_on_the_initial_state():
    expected = Expected(state={"is_paid": True}, must_call=["a", "b"])
    for is_initially_paid, tool_score in [(True, 1 / 2), (False, 2 / 3), (True, 1 / 2)]:
        state = {"is_paid": is_initially_paid}
        evidence = Evidence([CALL_A], "", state_changes=compute_diff(state, {"is_paid": True}))
        assert grade_evidence(expected, evidence, state=state).scores["tool"] == tool_score


def test_preexisting_file_gives_idle_agent_no_partial_reward():
    expected = Expected(files=["given.txt", "made.txt"])
    assert grade_evidence(expected, Evidence([], "", files={"given.txt": ""}), partial=True).reward == 0


def test_failed_check_prevents_full_reward_regardless_of_weights():
    assert (
        grade_calls(
            TASK, CALL_A, CALL_B, answer="Rome", partial=True, scoring=Scoring(answer_weight=0)
        ).reward
        == 0.99
    )
    zero_weights = Scoring(answer_weight=0, tool_weight=0, efficiency_weight=0)
    assert grade_calls(TASK, CALL_A, CALL_B, answer="Oslo", partial=True, scoring=zero_weights).reward == 1
    assert grade_calls(TASK, CALL_A, CALL_B, answer="Rome", partial=True, scoring=zero_weights).reward == 0


def test_max_steps_fails_only_below_min_efficiency_score():
    calls = [CALL_A, CALL_B, CALL_A, replace(CALL_A, kind="user"), replace(CALL_A, kind="builtin")]
    assert grade_calls(TASK, *calls, answer="Oslo").scores["efficiency"] == 0.75
    for min_efficiency_score, reward in [(None, 1), (0.75, 1), (1.0, 0)]:
        assert (
            grade_calls(
                TASK, *calls, answer="Oslo", scoring=Scoring(min_efficiency_score=min_efficiency_score)
            ).reward
            == reward
        )


def test_script_reward_requires_all_declarative_checks_to_pass():
    script = ScriptResult(0.5, [Check("answer", True, "")] * 2)
    result = grade_calls({"answer": "Oslo"}, answer="Oslo", script=script)
    assert (result.reward, [check.name for check in result.checks]) == (
        0.5,
        ["answer", "answer #2", "answer #3"],
    )
    assert grade_calls({"answer": "Oslo"}, answer="Rome", script=script).reward == 0


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("expected", [None, Expected(max_steps=1)])
def test_script_only_task_enforces_only_unlisted_call_and_limit_checks(expected, partial):
    def compute_reward(*calls):
        return grade_evidence(
            expected, Evidence(list(calls), "", "timed out"), script=ScriptResult(1), partial=partial
        ).reward

    assert compute_reward(make_write_call("pay")) == 1
    assert compute_reward(UNLISTED_CALL) == 0
    assert compute_reward(replace(CALL_A, refusal="limit")) == 0


@pytest.mark.parametrize("reward", [float("nan"), 1.5, -1])
def test_script_reward_out_of_range_raises(reward):
    with pytest.raises(ValueError, match="from 0 to 1"):
        grade_evidence(None, Evidence([], ""), script=ScriptResult(reward))


def test_agent_crash_fails_task_with_only_forbidden_calls():
    result = grade_evidence(Expected(must_not_call=["rm"]), Evidence([], "", failure="timed out"))
    assert get_failed_checks(result)["agent_finished"].detail == "timed out"


def test_serialized_evidence_and_checks_produce_same_verdict():
    changes = compute_diff({"n": 0}, {"n": 1})
    calls = [
        replace(make_write_call("add"), changes=changes),
        replace(CALL_A, end=None, error=ToolErrorResponse("Hang")),
    ]
    evidence = Evidence(calls, "$19.90", state_changes=changes, files={"f": "[1]"})
    expected = Expected(
        answer=19.9, state={"n": 1}, files=[{"path": "f", "json": [1]}], call_counts=[{"tool": "a", "min": 1}]
    )
    adapter = TypeAdapter(Evidence)
    deserialized = (
        Expected.model_validate_json(expected.model_dump_json()),
        adapter.validate_json(adapter.dump_json(evidence)),
    )
    assert grade_evidence(*deserialized, state={"n": 0}) == grade_evidence(expected, evidence, state={"n": 0})
    assert grade_evidence(*deserialized, state={"n": 0}).reward == 1
