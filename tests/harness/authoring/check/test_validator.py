"""Validation of declarative suites, whose mutants are replayed without a sandbox."""

import json

import pytest

from tests.support.check_cases import LOOKUP_ORACLE, SOUND_CASES, STATEFUL_CASE, TOOLS
from tests.support.check_fixtures import summarize_findings
from tests.support.scripted_model import ScriptedModel


@pytest.mark.parametrize("case", SOUND_CASES.values(), ids=SOUND_CASES)
def test_sound_task_has_no_findings(write_json_suite, run_check, case):
    [report] = run_check(write_json_suite(case, tools=TOOLS))
    assert (report.findings, report.status) == ([], "sound")
    assert report.mutant_count >= 3


@pytest.mark.parametrize(
    ("expected_finding", "case"),
    [
        ("oracle-fails error", {"expected": {"answer": "eu-west-1"}, "oracle": LOOKUP_ORACLE}),
        ("no-oracle error", {"expected": {"answer": "eu-west-1"}}),
        ("no-oracle advice", {"expected": {"rubric": "It is polite."}}),
        ("echo-passes error", {"expected": {"min_length": 3}, "oracle": LOOKUP_ORACLE}),
        (
            "echo-passes error",
            {"reward": "partial", "expected": {"answer": ["job", "us-west-2"]}, "oracle": LOOKUP_ORACLE},
        ),
        (
            "answer-changed error",
            {"expected": {"answer": r"\w+", "answer_match": "regex"}, "oracle": LOOKUP_ORACLE},
        ),
        (
            "answer-changed advice",
            {"prompt": "How long?", "expected": {"answer": "minutes"}, "oracle": {"answer": "15 minutes"}},
        ),
        (
            "argument-changed error",
            STATEFUL_CASE | {"expected": {"state": {"orders": {"A1": {"status": "cancelled"}}}}},
        ),
    ],
)
def test_weak_task_reports_expected_finding(write_json_suite, run_check, expected_finding, case):
    [report] = run_check(write_json_suite(case, tools=TOOLS))
    assert expected_finding in summarize_findings(report)


def test_mutated_id_is_taken_from_state(write_json_suite, run_check):
    case = STATEFUL_CASE | {"expected": {"must_call_with": [{"tool": "cancel", "args": {"code": 3}}]}}
    [finding] = run_check(write_json_suite(case))[0].findings
    assert 'id as "A2" in place of "A1"' in finding.problem


def test_rag_answer_that_occurs_in_instructions_is_not_a_leak(write_files, run_check):
    case_input = {"query": "Who made it?", "retrieved_contexts": ["It is red."]}
    case = {"input": case_input, "expected": {"ground_truth": "I don't know"}}
    assert run_check(write_files({"cases.jsonl": json.dumps(case)}))[0].findings == []


def test_nondeterministic_oracle_is_reported_as_flaky(write_json_suite, run_check):
    checks = {"must_call": [{"tool": "lookup", "succeeded": True}]}
    case = {"tools": {"lookup": {"error_rate": 0.5}}, "expected": checks, "oracle": LOOKUP_ORACLE}
    [report] = run_check(write_json_suite(case, tools=TOOLS), attempts=12)
    assert "oracle-flaky error" in summarize_findings(report)


def test_include_notes_reports_harmless_mutants(write_json_suite, run_check):
    [report] = run_check(write_json_suite(SOUND_CASES["unnecessary read"], tools=TOOLS), include_notes=True)
    assert (summarize_findings(report), report.status) == (["call-dropped note"], "sound")


def test_judge_checks_run_only_with_judge_model(write_json_suite, run_check, monkeypatch):
    path = write_json_suite(
        {"expected": {"rubric": "It agrees with the user."}, "oracle": {"answer": "Quite so."}}
    )
    [report] = run_check(path)
    assert (summarize_findings(report), report.status) == (["not-tested advice"], "partly")
    with ScriptedModel(json.dumps({"reasoning": "Fine.", "verdict": "pass", "score": 1})) as lenient_judge:
        for name, value in lenient_judge.env.items():
            monkeypatch.setenv(name, value)
        [report] = run_check(path, judge_model="gpt-4o-mini")
    assert "echo-passes error" in summarize_findings(report)


@pytest.mark.parametrize(
    ("checks", "answer", "expected_findings"),
    [
        ({"answer": 42}, "42", ["answer-list advice"]),
        ({"must_say": "$1,250.50"}, "It costs $1,250.50.", ["equivalent-fails advice", "answer-list advice"]),
        ({"answer": "No"}, "No", ["answer-list advice"]),
        ({"answer": 42, "max_length": 200}, "42", []),
    ],
)
def test_passing_list_of_candidates_is_reported(
    write_json_suite, run_check, checks, answer, expected_findings
):
    [report] = run_check(write_json_suite({"expected": checks, "oracle": {"answer": answer}}))
    assert summarize_findings(report) == expected_findings
