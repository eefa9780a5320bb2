"""Causes are tested on checks that the verifier produced, with and without their typed differences."""

from dataclasses import replace

import pytest

from proctor.report.markdown import render_markdown
from proctor.report.terminal.run import print_run
from proctor.results.causes import find_cause
from proctor.utils.redaction import Redactor
from proctor_mocks.tools import ToolErrorResponse
from proctor_mocks.values import Change
from proctor_verifier.evidence import Call, Check, Difference, Evidence
from proctor_verifier.expected import Expected
from proctor_verifier.reward import grade_evidence
from tests.support.run_builders import CONTROL_CHARACTER_PATTERN, UNTRUSTED_STRINGS

PAY = {"must_call_with": [{"tool": "pay", "args": {"amount": 5}, "exact": True}]}
STATE = {"orders": {"W1": {"status": "open"}}}
DECLINED = ToolErrorResponse(type="Declined", message="No.")


def build_call(tool, args=None, **fields):
    return Call(tool, args or {}, start=0, end=1, **fields)


def grade_checks(expected, calls=(), answer="", **fields):
    evidence = Evidence(list(calls), answer, **fields)
    return grade_evidence(Expected.model_validate(expected), evidence, state=STATE).checks


@pytest.mark.parametrize(
    ("expected", "evidence", "source", "difference", "difference_in_old_run"),
    [
        (PAY, {}, "must_call_with: pay", "missing call to pay", "missing call to pay"),
        (
            PAY,
            {"calls": [build_call("pay", {"amount": 7})]},
            "must_call_with: pay",
            "wrong amount",
            "no call matches",
        ),
        (
            PAY,
            {"calls": [build_call("pay", {"sum": 5})]},
            "must_call_with: pay",
            "missing amount; unexpected sum",
            "no call matches",
        ),
        (
            PAY,
            {"calls": [build_call("pay", {"amount": 5}, writes=True, error=DECLINED)]},
            "must_call_with: pay",
            "the call failed with Declined",
            "no call matches",
        ),
        (
            {"call_order": ["a", "b"]},
            {"calls": [build_call("b"), replace(build_call("a"), start=2, end=3)]},
            "call_order",
            "b was called too early",
            "",
        ),
        (
            {"answer": "x"},
            {"calls": [build_call("rm", writes=True)]},
            "no_unexpected_writes",
            "unexpected rm",
            "unexpected rm",
        ),
        ({"state": {"orders": {"W1": {"status": "paid"}}}}, {}, "state", "wrong orders.*.status", ""),
        (
            {"nothing_else_changed": True},
            {"state_changes": [Change("/orders/W2", "add", after=1)]},
            "nothing_else_changed",
            "unexpected orders.*",
            "",
        ),
        ({"answer": ["4", "2"]}, {"answer": "7"}, "answer", "wrong content", "wrong content"),
        ({"answer": "4"}, {}, "answer", "empty", "empty"),
        (
            {"answer_json": {"total": 4}},
            {"answer": '{"total": 5}'},
            "answer_json",
            "wrong total",
            "wrong content",
        ),
        ({"answer_json": {"total": 4}}, {"answer": "four"}, "answer_json", "missing JSON", "wrong content"),
        ({"files": [{"path": "a.txt"}]}, {}, "file: a.txt", "missing", "missing"),
    ],
)
def test_cause_names_the_first_failed_check_and_its_difference(
    build_run, expected, evidence, source, difference, difference_in_old_run
):
    (trial,) = build_run({"a": "F"}).results
    trial.checks = grade_checks(expected, **evidence)
    assert find_cause(trial) == ("failed", source, difference)
    trial.checks = [replace(check, differences=[]) for check in trial.checks]
    assert find_cause(trial) == ("failed", source, difference_in_old_run)


def test_scripts_errors_and_crashes_are_grouped_largest_first(build_run):
    def build_script_fields(test_id):
        return {"checks": [Check("test.sh", False, "", differences=[Difference("test_failed", test_id)])]}

    fields = {
        "t1": build_script_fields("test_sum[1]"),
        "t2": build_script_fields("test_sum[2]"),
        "t3": build_script_fields("test_other"),
        "e1": {"reason": "cannot build alpha", "error_origin": "TrialError at a.py:1"},
        "e2": {"reason": "cannot build beta", "error_origin": "TrialError at a.py:1"},
        "e3": {"reason": "/a/test.sh wrote 'x' after 3 s.\nLog"},
        "e4": {"reason": "/b/test.sh wrote 'y z' after 14 s.\nOther log"},
        "c1": {"reason": "the agent timed out after 5 s"},
    }
    codes = {"t1": "FP", "t2": "F", "t3": "F", "e1": "EEE", "e2": "E", "e3": "EE", "e4": "E", "c1": "FC"}
    groups = build_run(codes, result_fields=fields).summary.failure_groups
    assert [(str(group.cause), len(group.trials)) for group in groups] == [
        ("error: cannot build alpha", 4),
        ("error: … wrote … after … s.", 3),
        ("test.sh: test_sum failed", 2),
        ("agent: the agent timed out after … s", 1),
        ("test.sh: test_other failed", 1),
    ]


def test_task_is_suspect_only_if_every_trial_of_several_agents_fails_alike(build_run):
    codes = {"alike": "FF", "flaky": "FP", "unlike": "F", "ungraded": "E"}
    fields = {task_id: {"checks": grade_checks(PAY)} for task_id in codes}
    run = build_run(codes, result_fields=fields, agents=("one", "two"))
    trial = next(trial for trial in run.results if trial.task == "unlike")
    trial.checks = grade_checks(PAY, [build_call("pay", {"amount": 7})])
    assert run.summary.suspect_tasks == ["s/alike"]
    assert build_run(codes, result_fields=fields).summary.suspect_tasks == []


def test_differences_are_redacted():
    secret = "sk-0123456789abcdef"
    checks = grade_checks(PAY, [build_call("pay", {"amount": 5, secret: 1})])
    assert Difference("unexpected", f"/{secret}") in checks[1].differences
    assert secret not in repr(Redactor({"KEY": secret}).redact_value(checks))


def test_untrusted_cause_stays_text_in_terminal_and_markdown(build_run, capsys):
    check = Check("c", False, "", differences=[Difference("unexpected", "".join(UNTRUSTED_STRINGS))])
    run = build_run({"a": "F", "b": "F"}, result_fields={task_id: {"checks": [check]} for task_id in "ab"})
    print_run(run)
    for output in capsys.readouterr().out, render_markdown(run):
        assert "Failures by cause" in output
        assert "2 trials of 2 tasks" in output
        assert not CONTROL_CHARACTER_PATTERN.search(output)
        assert "\n::error" not in output
