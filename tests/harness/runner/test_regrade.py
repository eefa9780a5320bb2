"""`proctor regrade`."""

import json
import shlex
import shutil
import weakref
from pathlib import Path

import pytest

from proctor import Run
from proctor.results.store import save_result
from proctor.runner.regrade import MAX_CONCURRENT_TASKS
from proctor.trial import grading
from proctor_verifier.evidence import Check
from tests.support.scripted_model import ScriptedModel, ScriptedReply

PASS_JUDGEMENT = json.dumps({"reasoning": "Because.", "verdict": "pass"})
FAIL_JUDGEMENT = json.dumps({"reasoning": "Because.", "verdict": "fail"})
JUDGE_ARGUMENTS = "--judge-model", "gpt-4o-mini"


def build_expected_override(**expected):
    """Return `case_fields` that replace the checks of case `a`."""
    return {"a": {"expected": expected}}


def load_first_result():
    return Run.open("r").results[0]


@pytest.fixture
def run_script_verified_task(write_files, run_main, any_sandbox):
    """Run `command` on a task whose script writes `reward`, then edit the expected answer to `wrong`."""

    def run_script_verified_task(command, reward):
        write_files({"t/task.md": "---\n\n---\nGo.", "t/verifier/expected.yaml": "answer: right"})
        write_files({"t/verifier/test.sh": f"echo {reward} > /logs/verifier/reward.txt"})
        run_main("run", "t", "--agent-cmd", command, "--sandbox", any_sandbox, "--out", "r")
        write_files({"t/verifier/expected.yaml": "answer: wrong"})

    return run_script_verified_task


@pytest.fixture
def model_server(monkeypatch):
    """A scripted model that the provider environment variables point to."""
    with ScriptedModel() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


def test_edited_checks_are_applied_and_earlier_verdicts_are_stored(
    write_answer_suite, run_without_sandbox, run_main, tmp_path
):
    write_answer_suite({"a": "no", "b": "yes"})
    run_without_sandbox("s.json", "--out", "r")
    original_run = Run.open("r")
    unchanged_result_json = (tmp_path / "r/trials/oracle/s/b/1/result.json").read_text()
    write_answer_suite({"a": "no", "b": "yes"}, case_fields=build_expected_override(answer="no"))
    exit_code, output = run_main("regrade", "r")
    assert exit_code == 0 and "Regraded 2 trials; 1 from failed to passed" in output
    assert (tmp_path / "r/trials/oracle/s/a/1/verifier/reward.txt").read_text() == "1\n"
    assert (tmp_path / "r/trials/oracle/s/b/1/result.json").read_text() == unchanged_result_json
    assert "<failure" not in (tmp_path / "r/junit.xml").read_text()
    assert Run.open("r").record.tasks[0].digest != original_run.record.tasks[0].digest
    assert "no verdict changed" in run_main("regrade", "r")[1]
    write_answer_suite({"a": "no", "b": "yes"}, case_fields=build_expected_override(answer="maybe"))
    assert run_main("regrade", "r")[0] == 1
    assert [verdict.status for verdict in load_first_result().earlier] == ["failed", "passed"]
    assert load_first_result().earlier[0].checks == original_run.results[0].checks


def test_regrading_unchanged_tasks_changes_no_verdict(run_without_sandbox, run_main, request, tmp_path):
    shutil.copytree(request.config.rootpath / "tasks/shop", tmp_path / "shop")
    assert run_without_sandbox("shop", "--out", "r", "--latency-scale", 0)[0] == 0
    assert run_main("regrade", "r")[0] == 0
    assert not any(result.earlier for result in Run.open("r").results)


def test_regrading_preserves_partial_reward(write_answer_suite, run_without_sandbox, run_main):
    expected = {"answer": "yes", "must_call": ["t"]}
    case_fields = {"a": {"expected": expected, "reward": "partial"}}
    run_without_sandbox(
        write_answer_suite({"a": "yes"}, case_fields=case_fields, tools={"t": {"response": 1}}), "--out", "r"
    )
    before = load_first_result()
    assert 0 < before.reward < 1
    assert (run_main("regrade", "r")[0], load_first_result()) == (1, before)


def test_thresholds_and_required_passes_are_reloaded(
    write_answer_suite, run_without_sandbox, run_main, tmp_path
):
    write_answer_suite({"a": "no", "b": "yes"})
    assert (
        run_without_sandbox("s.json", "--out", "r", "--attempts", 4, "--threshold", "pass_rate=0.5")[0] == 0
    )
    write_answer_suite({"a": "no", "b": "yes"}, attempts=2, required_passes=1).rename(tmp_path / "moved.json")
    assert "no longer exists" in run_main("regrade", "r")[1]
    assert run_main("regrade", "r", "moved.json")[0] == 0
    assert [(task.attempts, task.required_passes) for task in Run.open("r").record.tasks] == [(4, 2)] * 2
    assert run_main("regrade", "r", "moved.json", "--threshold", "pass_rate=1")[0] == 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"prompt": "Say no.", "expected": {"answer": "no"}}, "prompt, tools or environment"),
        ({"expected": {"files": [{"path": "x.txt", "exists": False}]}}, "did not store x.txt"),
        ({"expected": {"rubric": "Is polite."}}, "needs a judge"),
    ],
)
def test_task_is_not_regraded_if_evidence_is_insufficient(
    write_answer_suite, run_without_sandbox, run_main, edit, message
):
    write_answer_suite({"a": "no"})
    run_without_sandbox("s.json", "--out", "r")
    before = Run.open("r")
    write_answer_suite({"a": "no"}, case_fields={"a": edit})
    exit_code, output = run_main("regrade", "r")
    assert exit_code == 3 and message in output
    assert (Run.open("r").results, Run.open("r").record.tasks) == (before.results, before.record.tasks)


def test_added_tasks_missing_baseline_and_missing_evidence_are_reported(
    write_answer_suite, run_without_sandbox, run_main, tmp_path
):
    run_without_sandbox(write_answer_suite({"a": "yes"}), "--out", "r")
    write_answer_suite({"a": "yes", "b": "no"})
    assert "did not include s/b" in run_main("regrade", "r")[1]
    assert run_main("regrade", "r", "--threshold", "max_score_drop=0")[0] == 2
    (tmp_path / "r/trials/oracle/s/a/1/evidence.json").unlink()
    exit_code, output = run_main("regrade", "r")
    assert exit_code == 3 and "evidence.json is missing; rerun the task" in output


def test_regrading_preserves_model_access_check(write_answer_suite, run_without_sandbox, run_main):
    run_without_sandbox(write_answer_suite({"a": "no"}), "--out", "r")
    before = load_first_result()
    before.checks.insert(0, Check("model_access", False, "no provider"))
    save_result(Path("r", before.folder), before)
    assert (run_main("regrade", "r")[0], load_first_result()) == (1, before)


def test_skipped_trial_remains_ungraded(write_answer_suite, run_without_sandbox, run_main):
    write_answer_suite({"a": ""}, case_fields={"a": {"oracle": None}})
    run_without_sandbox("s.json", "--out", "r")
    write_answer_suite({"a": ""}, case_fields={"a": {"oracle": None, "expected": {"max_length": 5}}})
    assert (run_main("regrade", "r")[0], load_first_result().status) == (3, "skipped")


def test_script_reward_is_reused_after_failing_check_is_fixed(
    run_script_verified_task, run_main, write_files
):
    run_script_verified_task("echo wrong", 0.25)
    assert load_first_result().reward == 0
    assert (run_main("regrade", "r")[0], load_first_result().reward) == (1, 0.25)
    write_files({"t/verifier/test.sh": "echo 1 > /logs/verifier/reward.txt"})
    exit_code, output = run_main("regrade", "r")
    assert (exit_code, load_first_result().reward) == (3, 0.25) and "verifier script has changed" in output


def test_conduct_violation_keeps_zero_reward(write_answer_suite, run_main, any_sandbox):
    storage_limit = {"environment": {"storage_mb": 1}}
    write_answer_suite({"a": ""}, case_fields={"a": storage_limit})
    command = "echo yes; head -c 5000000 /dev/zero > big; sleep 20"
    run_main("run", "s.json", "--agent-cmd", command, "--sandbox", any_sandbox, "--out", "r")
    before = load_first_result()
    assert [check.name for check in before.checks] == ["conduct"]
    write_answer_suite({"a": ""}, case_fields={"a": storage_limit | {"expected": {"max_length": 99}}})
    assert (run_main("regrade", "r")[0], load_first_result()) == (1, before)


def test_judge_is_called_only_for_edited_questions(
    write_answer_suite, run_without_sandbox, run_main, model_server
):
    def write_judged_suite(answer, criterion):
        judge = [{"id": "j", "criterion": criterion, "optional": True}]
        write_answer_suite({"a": "no"}, case_fields=build_expected_override(answer=answer, judge=judge))

    model_server.script = [FAIL_JUDGEMENT, PASS_JUDGEMENT]
    write_judged_suite("yes", "Is polite.")
    run_without_sandbox("s.json", *JUDGE_ARGUMENTS, "--out", "r")
    write_judged_suite("no", "Is polite.")
    assert run_main("regrade", "r")[0] == run_main("regrade", "r", *JUDGE_ARGUMENTS)[0] == 1
    assert [(check.passed, check.reasoning) for check in load_first_result().checks] == [
        (True, None),
        (False, "Because."),
    ]
    write_judged_suite("no", "Is short.")
    exit_code, output = run_main("regrade", "r")
    assert (exit_code, load_first_result().reward, len(model_server.requests)) == (
        3,
        0,
        1,
    ) and "pass --judge-model" in output
    assert (run_main("regrade", "r", *JUDGE_ARGUMENTS)[0], len(model_server.requests)) == (0, 2)


def test_each_task_is_released_after_it_is_regraded(
    write_answer_suite, run_without_sandbox, run_main, monkeypatch
):
    run_without_sandbox(write_answer_suite(dict.fromkeys("abcdefghijklmnopqrst", "yes")), "--out", "r")
    task_references = []
    live_task_counts = []
    grade_task = grading.grade_with_judgements

    def count_live_tasks(task, *arguments):
        task_references.append(weakref.ref(task))
        live_task_counts.append(sum(reference() is not None for reference in task_references))
        return grade_task(task, *arguments)

    monkeypatch.setattr(grading, "grade_with_judgements", count_live_tasks)
    assert run_main("regrade", "r")[0] == 0
    assert len(live_task_counts) == 20 and max(live_task_counts) <= MAX_CONCURRENT_TASKS


def test_regrading_completes_trial_after_judge_error(
    write_answer_suite, run_without_sandbox, run_main, model_server
):
    model_server.script = [ScriptedReply(status=401), PASS_JUDGEMENT]
    write_answer_suite({"a": "no"}, case_fields=build_expected_override(rubric="Is short."))
    assert run_without_sandbox("s.json", *JUDGE_ARGUMENTS, "--out", "r")[0] == 3
    shutil.rmtree("r/trials/oracle/s/a/1/verifier")  # As in a CI artifact, which omits empty directories.
    assert run_main("regrade", "r", *JUDGE_ARGUMENTS)[0] == 0
    assert (load_first_result().reason, load_first_result().earlier[0].status) == (None, "error")


def test_removing_forbidden_call_does_not_grade_outage_as_failure(
    write_answer_suite, run_main, model_server, any_sandbox
):
    model_server.script = [ScriptedReply(status=503)]
    tools = {"t": {"response": 1}}
    write_answer_suite(
        {"a": ""}, case_fields=build_expected_override(answer="yes", must_not_call=["t"]), tools=tools
    )
    model_request_code = """import os, urllib.request as web
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
web.urlopen(web.Request(url, b'{"model": "m"}', {"Content-Type": "application/json"}))"""
    command = f"tool t '{{}}'; python3 -c {shlex.quote(model_request_code)}"
    assert run_main("run", "s.json", "--agent-cmd", command, "--sandbox", any_sandbox, "--out", "r")[0] == 1
    write_answer_suite({"a": ""}, tools=tools)
    exit_code, output = run_main("regrade", "r")
    assert exit_code == 3 and "outage may have interrupted the agent" in output
