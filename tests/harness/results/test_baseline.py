"""Loading and updating baselines."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.run_builders import load_marks

IGNORE_PASS_RATE = "--threshold", "pass_rate=0"


def read_baseline_statuses(path):
    """Return the status of each task in the single-agent baseline file at `path`."""
    (entries,) = json.loads(path.read_text())["agents"].values()
    return {task_key: entry["status"] for task_key, entry in entries.items()}


@pytest.mark.parametrize("reference", ["before", "before/run.json", "baseline.json"])
def test_run_directory_or_file_is_accepted_as_baseline(
    write_answer_suite, run_without_sandbox, run_main, reference
):
    write_answer_suite({"a": "yes", "b": "no"})
    run_without_sandbox("s.json", "--out", "before")
    assert run_main("baseline", "before") == (
        0,
        "Wrote 1 passed and 1 failed to the new file baseline.json\n",
    )
    assert run_without_sandbox("s.json", "--baseline", reference, *IGNORE_PASS_RATE)[0] == 0
    exit_code, output = run_without_sandbox(
        "s.json", "--baseline", reference, *IGNORE_PASS_RATE, "--out", "after", agent="nop"
    )
    assert (exit_code, load_marks("after")) == (1, {"s/a": "regressed"})
    assert "regressed: s/a" in output and "This may be noise" in output


def test_edit_to_shared_prompt_does_not_hide_regression(write_answer_suite, run_without_sandbox, run_main):
    write_answer_suite({"a": "yes", "b": "no"})
    run_without_sandbox("s.json", "--out", "good")
    write_answer_suite({"a": "yes", "b": "no"}, system="Say nothing.")
    assert run_without_sandbox("s.json", "--baseline", "good", *IGNORE_PASS_RATE)[0] == 0
    exit_code, output = run_without_sandbox(
        "s.json", "--baseline", "good", *IGNORE_PASS_RATE, "--out", "bad", agent="nop"
    )
    assert (exit_code, load_marks("bad")) == (1, {"s/a": "changed", "s/b": "changed"})
    assert "a went from passed to failed, after an edit" in output
    assert run_main("compare", "good", "bad")[0] == 1


@pytest.mark.parametrize("filter_arguments", [[], ["--task", "z"]])
def test_renamed_task_is_matched_by_digest(write_answer_suite, run_without_sandbox, filter_arguments):
    run_without_sandbox(write_answer_suite({"a": "yes", "b": "no"}), "--out", "good")
    arguments = (
        write_answer_suite({"y": "no", "z": "yes"}, name="moved"),
        "--baseline",
        "good",
        *IGNORE_PASS_RATE,
        *filter_arguments,
    )
    assert run_without_sandbox(*arguments)[0] == 0
    assert (run_without_sandbox(*arguments, "--out", "bad", agent="nop")[0], load_marks("bad")) == (
        1,
        {"moved/z": "regressed"},
    )


def test_unloaded_task_directory_is_not_treated_as_deleted(
    write_files, run_without_sandbox, run_main, tmp_path
):
    files = {
        "task.md": "Say yes.",
        "verifier/expected.yaml": "answer: yes",
        "oracle/calls.yaml": "answer: yes",
    }
    tasks = (
        write_files({f"t/{task}/{name}": content for task in "ab" for name, content in files.items()}) / "t"
    )
    update_arguments = "--baseline", "b.json", "--update-baseline"
    assert (
        run_without_sandbox(tasks, *update_arguments)[0]
        == run_without_sandbox(tasks / "a", *update_arguments, "--out", "r")[0]
        == 0
    )
    assert (
        run_main("compare", "b.json", "r")[0] == 0 and len(read_baseline_statuses(tmp_path / "b.json")) == 2
    )
    shutil.rmtree(tasks / "b")
    assert run_without_sandbox(tasks / "a", *update_arguments, "--out", "removed")[0] == 1
    assert "removed t/b" in run_main("baseline", "removed", "b.json")[1]
    assert len(read_baseline_statuses(tmp_path / "b.json")) == 1


def test_unwritable_baseline_path_is_usage_error(write_answer_suite, run_without_sandbox, run_main):
    run_without_sandbox(write_answer_suite({"a": "yes"}), "--out", "r")
    exit_code, output = run_main("baseline", "r", "s.json/b.json")
    assert exit_code == 2 and "cannot write s.json/b.json" in output


def test_update_preserves_entries_absent_from_run(
    write_answer_suite, run_without_sandbox, run_main, tmp_path
):
    baseline_path = tmp_path / "ci/base.json"
    update_arguments = ["--baseline", "ci/base.json", "--update-baseline"]
    write_answer_suite({"a": "yes", "b": "yes", "c": "yes"})
    write_answer_suite({"z": "yes"}, name="other")
    run_without_sandbox("s.json", "other.json", *update_arguments)
    write_answer_suite({"a": "no", "b": ""}, case_fields={"b": {"oracle": None}})
    run_without_sandbox("s.json", "--task", "a", "--out", "filtered")
    run_main("baseline", "filtered", "ci/base.json")
    assert read_baseline_statuses(baseline_path) == {
        "other/z": "passed",
        "s/a": "failed",
        "s/b": "passed",
        "s/c": "passed",
    }
    run_without_sandbox("s.json", "--out", "all")
    run_main("baseline", "all", "ci/base.json")
    assert read_baseline_statuses(baseline_path) == {"other/z": "passed", "s/a": "failed", "s/b": "passed"}
    assert len([line for line in baseline_path.read_text().split("\n") if "status" in line]) == 3


def test_invalid_or_unrelated_baseline_is_rejected(write_answer_suite, run_without_sandbox, tmp_path):
    write_answer_suite({"a": "yes"})
    write_answer_suite({"z": "yes"}, name="other", system="Be brief.")
    run_without_sandbox("other.json", "--out", "r")
    assert "graded none of these tasks" in run_without_sandbox("s.json", "--baseline", "r")[1]
    for content, message in [
        ('{"run": "r", "agents": {"x": {}, "y": {}}}', "has the agents x, y, not oracle"),
        ('{"run": "r",\n<<<<<<< HEAD', "b.json:2: not valid JSON"),
        ('{"run": "r", "agents": {"x": {"s/a": {"status": "ok"}}}}', "b.json:1"),
        ('{"run": "r", "agents": {"x": {"s/a": {"status": "passed", "passes": 2, "graded": 1}}}}', "passes"),
        ('{"schema_version": 99}', "later Proctor"),
    ]:
        (tmp_path / "b.json").write_text(content)
        exit_code, output = run_without_sandbox("s.json", "--baseline", "b.json")
        assert exit_code == 2 and message in output


def test_version_1_baseline_with_bom_and_crlf_is_loaded(write_answer_suite, run_without_sandbox, tmp_path):
    write_answer_suite({"a": "no"})
    entry = '"s/a": {"status": "passed", "passes": 1, "graded": 1, "digest": ""}'
    content = f'\ufeff{{"schema_version": 1,\r\n"run": "r",\r\n"agents": {{"x": {{{entry}}}}}}}'
    (tmp_path / "b.json").write_bytes(content.encode())
    run_without_sandbox("s.json", "--baseline", "b.json", "--out", "r")
    assert load_marks("r") == {"s/a": "regressed"}


@pytest.mark.parametrize("has_sources", [True, False])
def test_removed_suite_fails_the_gate_and_unloaded_suite_does_not(
    write_answer_suite, run_without_sandbox, run_main, tmp_path, monkeypatch, has_sources
):
    Path("tasks").mkdir()
    for name in "ab":
        write_answer_suite({"x": "yes"}, name=name, system=name).rename(f"tasks/{name}.json")
    run_without_sandbox("tasks", "--baseline", "base.json", "--update-baseline")
    if not has_sources:
        Path("base.json").write_text(Path("base.json").read_text().replace('"source"', '"ignored"'))
    assert run_without_sandbox("tasks/a.json", "--baseline", "base.json")[0] == 0
    with monkeypatch.context() as patch:
        patch.chdir("tasks")
        assert run_without_sandbox("a.json", "--baseline", "../base.json")[0] == 0

    shutil.copytree("tasks", ".copy")
    Path(".copy/b.json").unlink()
    assert run_without_sandbox(".copy", "--baseline", "base.json")[0] == int(has_sources)
    Path("tasks/b.json").rename("tasks/b.json.bak")
    assert run_without_sandbox("tasks/a.json", "--baseline", "base.json")[0] == 1
    exit_code, output = run_without_sandbox("tasks", "--baseline", "base.json", "--out", "r")
    assert exit_code == 1 and "b violates fail_on_regression: the baseline has x" in output
    assert run_main("compare", "base.json", "r")[0] == 1
    run_main("baseline", "r", "base.json")
    assert run_without_sandbox("tasks", "--baseline", "base.json")[0] == 0
