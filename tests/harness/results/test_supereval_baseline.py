"""Matching the cases of a supereval baseline with tasks."""

import json

from proctor import Run
from tests.support.run_builders import load_marks


def write_supereval_dataset(write_files, cases, baseline_cases, **metadata):
    """Write the dataset `kb`, with a baseline of `baseline_cases`. Return its parent directory."""
    baseline = {
        "run_id": "run_1",
        "dataset": "kb",
        "ran_at": "2026-01-01",
        "summary": {},
        "cases": baseline_cases,
    }
    return write_files(
        {
            "kb/dataset.json": json.dumps({"name": "kb", **metadata}),
            "kb/baseline.json": json.dumps(baseline),
            "kb/cases.jsonl": "\n".join(map(json.dumps, cases)),
        }
    )


def test_cases_are_matched_by_input(write_files, run_without_sandbox, run_main):
    cases = [
        {"id": f"q{index}", "input": {"query": f"Où {index}?"}, "expected": {"ground_truth": "x"}}
        for index in range(3)
    ]
    baseline_cases = [
        {"key": "0", "vars": {"query": f"Où {index}?"}, "passed": index != 1, "score": 1}
        for index in (0, 1, 9)
    ]
    root = write_supereval_dataset(write_files, cases, baseline_cases, type="qa")
    run_without_sandbox("kb", "--baseline", "kb", "--out", "r", agent="nop")
    assert (
        sorted(load_marks("r").values()) == ["gone", "new", "regressed"]
        and load_marks("r")["kb/q0"] == "regressed"
    )
    assert run_main("compare", "kb/baseline.json", "r")[0] == 1
    original_content = (root / "kb/baseline.json").read_text()
    assert run_main("baseline", "r", "kb/baseline.json")[0] == 2
    assert (root / "kb/baseline.json").read_text() == original_content


def test_cases_are_matched_by_id_then_by_order(write_files, run_without_sandbox):
    ids_and_prompts = [("same", "Go."), ("edited", "New."), (None, "Twin."), (None, "Twin.")]
    cases = [
        {"input": {"task": task}, "expected": {"answer": "x"}} | ({"id": name} if name else {})
        for name, task in ids_and_prompts
    ]
    baseline_rows = [
        ("same", "Go.", True),
        ("edited", "Old.", True),
        ("atc_1", "Twin.", False),
        ("atc_2", "Twin.", True),
    ]
    write_supereval_dataset(
        write_files,
        cases,
        [{"case_id": name, "vars": {"task": task}, "passed": passed} for name, task, passed in baseline_rows],
    )
    run_without_sandbox("kb", "--baseline", "kb/baseline.json", "--out", "r", agent="nop")
    task_marks = [load_marks("r").get(task.key) for task in Run.open("r").record.tasks]
    assert task_marks == ["regressed", "changed", None, "regressed"]
