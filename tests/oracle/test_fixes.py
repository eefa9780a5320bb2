from pathlib import Path

import pytest

from proctor.tasks.parsing.document import parse_yaml
from proctor_oracle.fixes import format_yaml_entry
from tests.support.check_cases import LOOKUP_CALL, LOOKUP_ORACLE, TOOLS, WEAK_CASES
from tests.support.check_fixtures import summarize_findings


@pytest.mark.parametrize(("name", "case"), WEAK_CASES.items(), ids=WEAK_CASES)
def test_applying_suggested_fix_removes_finding(write_json_suite, run_check, name, case):
    expected_finding = name.partition(":")[0]
    [report] = run_check(write_json_suite(case, tools=TOOLS))
    fix = report.findings[summarize_findings(report).index(expected_finding)].paste
    fixed_case = case | {"expected": case["expected"] | parse_yaml(fix, Path("paste")).value}
    [fixed_report] = run_check(write_json_suite(fixed_case, tools=TOOLS))
    remaining_findings = summarize_findings(fixed_report)
    assert expected_finding not in remaining_findings and "oracle-fails error" not in remaining_findings


def test_fix_keeps_existing_entries_and_requires_facts_instead_of_wording(write_json_suite, run_check):
    case = WEAK_CASES["argument-changed error: existing entries"]
    [report] = run_check(write_json_suite(case, tools=TOOLS))
    extended_entry = {"tool": "refund", "args": {"order": "A1", "amount": {"$lte": 99}}}
    assert report.findings[0].paste == format_yaml_entry("must_call_with", [LOOKUP_CALL, extended_entry])

    verbose_oracle = LOOKUP_ORACLE | {"answer": "The bucket is in us-west-2."}
    case = {"expected": {"must_call_with": [LOOKUP_CALL]}, "oracle": verbose_oracle}
    [report] = run_check(write_json_suite(case, tools=TOOLS))
    assert report.findings[0].paste == "answer:\n  - us-west-2"


@pytest.mark.parametrize(
    "value", ["007", "true", "NULL", "1e3", "a: b", "é\n", "", 1.5, None, {"a b": ["0o7"]}]
)
def test_formatted_entry_round_trips_through_yaml(value):
    assert parse_yaml(format_yaml_entry("key", [value]), Path("paste")).value == {"key": [value]}
