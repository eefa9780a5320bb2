"""Task filters and `--rerun-failed`."""

import pytest

from tests.support.run_builders import FILTER_FIELDS_BY_CASE, load_task_statuses


@pytest.mark.parametrize(
    ("arguments", "expected_ids"),
    [
        ("--task a1 --task s/b1", ["a1", "b1"]),
        ("--task a*", ["a1", "a2"]),
        ("--task b[1]", ["b[1]"]),
        ("--tag x --tag y", ["a1", "a2", "b[1]"]),
        ("--tag x --difficulty hard", ["a2"]),
    ],
)
def test_filters_select_matching_tasks(write_answer_suite, run_without_sandbox, arguments, expected_ids):
    write_answer_suite(dict.fromkeys(FILTER_FIELDS_BY_CASE, "yes"), case_fields=FILTER_FIELDS_BY_CASE)
    assert run_without_sandbox("s.json", *arguments.split(), "--out", "r")[0] == 0
    assert list(load_task_statuses("r")) == expected_ids


def test_rerun_failed_selects_tasks_that_did_not_pass(write_answer_suite, run_without_sandbox):
    write_answer_suite({"a": "yes", "b": "no", "c": ""}, case_fields={"c": {"oracle": None}})
    assert run_without_sandbox("s.json")[0] == 3
    write_answer_suite({"a": "yes", "b": "yes", "c": "yes"})
    assert run_without_sandbox("s.json", "--rerun-failed", "latest", "--out", "r")[0] == 0
    assert load_task_statuses("r") == {"b": "passed", "c": "passed"}
    exit_code, output = run_without_sandbox("s.json", "--rerun-failed", "r")
    assert exit_code == 2 and "selects nothing" in output
