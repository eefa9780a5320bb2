"""`proctor compare`."""

import json


def test_compare_fails_only_on_regression(write_answer_suite, run_without_sandbox, run_main):
    write_answer_suite({"a": "yes", "b": "no"})
    run_without_sandbox("s.json", "--out", "good")
    run_without_sandbox("s.json", "--out", "bad", agent="nop")
    exit_code, output = run_main("compare", "good", "bad")
    assert exit_code == 1 and "s/a passed failed regressed" in " ".join(output.split())
    assert run_main("compare", "good", "bad", "--threshold", "fail_on_regression=false")[0] == 0
    exit_code, output = run_main("compare", "bad", "good", "--format", "json")
    assert (exit_code, json.loads(output)["agents"][0]["comparison"]["marks"]) == (0, {"s/a": "fixed"})


def test_compare_rejects_empty_baseline_and_scoring_thresholds(
    write_answer_suite, run_without_sandbox, run_main
):
    run_without_sandbox(write_answer_suite({"a": "yes"}), "--out", "r")
    run_main("baseline", "r")
    assert run_main("compare", "", "r")[0] == 2
    assert "proctor regrade" in run_main("compare", "r", "r", "--threshold", "answer_weight=1")[1]


def test_partial_run_is_flagged_in_output(write_answer_suite, run_without_sandbox, run_main, tmp_path):
    assert (
        "excluded some tasks"
        not in run_without_sandbox(write_answer_suite({"a": "yes", "b": "yes"}), "--out", "all")[1]
    )
    run_without_sandbox("s.json", "--task", "a", "--out", "r")
    assert "excluded some tasks" in run_main("compare", "all", "r")[1]
    assert "excluded some tasks" in (tmp_path / "r/summary.md").read_text()
