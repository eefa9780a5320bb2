"""Saving a reviewed trial into its task, and `proctor check` on saved trials."""

import asyncio
import json
import tempfile
from pathlib import Path

import pytest

from proctor import Options, load
from proctor.authoring.check.commands import lint_paths
from proctor.authoring.check.saved_trials import check_saved_trials
from proctor.errors import UsageError
from proctor.results import saved_trials
from proctor.results.reviews import TrialReviews, build_review
from proctor.results.saved_trials import save_trial
from tests.support.check_fixtures import summarize_findings
from tests.support.harbor_tasks import build_reward_script
from tests.support.scripted_model import ScriptedModel


def save_with_verdict(run, verdict, index=0):
    result = run.results[index]
    return save_trial(run, TrialReviews(result, [build_review(result, "ada", verdict, "A note.")]))


def check_only_saved_trials(path, **options):
    """Return the findings on the saved trials of each task, without the other trials of `check`."""
    reports = lint_paths([path], Options())
    for report in reports:
        report.findings.clear()
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(check_saved_trials(reports, Options(**options), Path(directory)))
    return [report.unchecked_reason or summarize_findings(report) for report in reports]


def test_check_requires_verdict_on_calls_and_answer(write_json_suite, run_evaluation, run_check):
    def write_suite(refund_amount, answer, prompt="Refund it."):
        expected = {
            "must_call_with": [{"tool": "refund", "args": {"amount": refund_amount}}],
            "answer": answer,
        }
        oracle = {"calls": [{"tool": "refund", "args": {"amount": 5}}], "answer": "done"}
        case = {"prompt": prompt, "expected": expected, "oracle": oracle}
        return write_json_suite(case, case, tools={"refund": {"response": "ok"}})

    path = write_suite(6, "done")
    digests = [task.digest for task in load(path.parent)]
    run = run_evaluation(path, agent="oracle", sandbox="none")
    save_with_verdict(run, "fail", 0)
    directory = save_with_verdict(run, "pass", 0)
    save_with_verdict(run, "fail", 1)
    assert [task.digest for task in load(path.parent)] == digests
    [finding] = [finding for finding in run_check(path)[0].findings if finding.rule.startswith("saved")]
    assert (finding.rule, finding.file) == ("saved-trial-fails", str(directory / "trial.json"))
    assert "must pass (A note.) fails: must_call_with" in finding.problem

    for prompt in "Refund it.", "An edited prompt requires a replay.":
        findings = check_only_saved_trials(write_suite(5, "done", prompt), sandbox="none")
        assert findings == [[], ["saved-trial-passes error"]]
        findings = check_only_saved_trials(write_suite(5, "other", prompt), sandbox="none")
        assert findings == [["saved-trial-fails error"], []]

    (directory / "trial.json").write_text("{")
    assert "trial.json is corrupt" in check_only_saved_trials(path)[0]


def test_renamed_case_or_file_is_reported(write_answer_suite, run_evaluation):
    path = write_answer_suite({"first": "no", "second": "no"})
    run = run_evaluation(path, agent="oracle", sandbox="none")
    directory = save_with_verdict(run, "pass" if run.results[1].reward else "fail", 1).parent
    [first_report, _] = lint_paths([path], Options())
    first_report.findings.clear()
    asyncio.run(check_saved_trials([first_report], Options(), path.parent))
    assert first_report.findings == []

    path = write_answer_suite({"first": "no", "renamed": "no"})
    assert check_only_saved_trials(path) == [["saved-trial-orphaned error"], []]
    directory.rename(directory.with_name("renamed"))
    assert check_only_saved_trials(path) == [[], []]
    assert check_only_saved_trials(path.rename(path.with_stem("other"))) == [
        ["saved-trial-orphaned error"],
        [],
    ]


def test_optional_judge_check_does_not_exempt_a_supereval_trial(write_file, run_evaluation):
    case = {"id": "a", "input": {"query": "Longest run?"}, "expected": {"ground_truth": "15 minutes"}}
    path = write_file("dataset/cases.jsonl", [case])
    run = run_evaluation(path, agent="oracle", sandbox="none")
    for verdict, findings in ("fail", ["saved-trial-passes error"]), ("pass", []):
        save_with_verdict(run, verdict)
        assert check_only_saved_trials(path) == [findings]


def test_saved_trial_that_judge_decides_needs_judge_model(write_json_suite, run_evaluation, monkeypatch):
    path = write_json_suite({"expected": {"rubric": "It is polite."}, "oracle": {"answer": "Go away."}})
    verdicts = [
        json.dumps({"reasoning": "So.", "verdict": name, "score": int(name == "pass")})
        for name in ("pass", "pass", "fail")
    ]
    with ScriptedModel(*verdicts) as judge:
        for name, value in judge.env.items():
            monkeypatch.setenv(name, value)
        options = {"sandbox": "none", "judge_model": "gpt-4o-mini"}
        save_with_verdict(run_evaluation(path, agent="oracle", **options), "fail")
        assert check_only_saved_trials(path) == [["not-tested advice"]]
        assert check_only_saved_trials(path, **options) == [["saved-trial-passes error"]]
        assert check_only_saved_trials(path, **options) == [[]]


@pytest.mark.parametrize(
    ("task_files", "script_path"),
    [
        ({"task.md": "Write bin/answer."}, "verifier/test.sh"),
        ({"task.toml": 'artifacts = ["/app/bin"]', "instruction.md": "Write bin/answer."}, "tests/test.sh"),
        (
            {"task.md": "---\nschema_version: '1.3'\nartifacts: [/app/bin]\n---\nWrite bin/answer."},
            "verifier/test.sh",
        ),
    ],
)
def test_output_files_are_replayed_for_verifier_script(
    task_files, script_path, write_files, run_evaluation, docker, base_image, monkeypatch
):
    def write_task(condition):
        files = task_files | {script_path: build_reward_script(condition)}
        if "artifacts" in str(task_files):
            files["environment/Dockerfile"] = f"FROM {base_image}\nWORKDIR /app\n"
        return write_files({f"t/{name}": content for name, content in files.items()}) / "t"

    path = write_task('[ "$(/app/bin/answer)" = 42 ]')
    digest = load(path)[0].digest
    command = "mkdir bin; printf '#!/bin/sh\\necho 42.0' > bin/answer; chmod +x bin/answer"
    run = run_evaluation(path, agent_cmd=command, sandbox="docker")
    directory = save_with_verdict(run, "pass")
    assert load(path)[0].digest == digest
    assert check_only_saved_trials(path) == [["saved-trial-fails error"]]
    assert check_only_saved_trials(write_task("/app/bin/answer | grep -q ^42")) == [[]]

    [saved_file] = (directory / "files").iterdir()
    saved_file.unlink()
    saved_file.symlink_to(path / script_path)
    assert "is not a regular file in" in check_only_saved_trials(path)[0]
    monkeypatch.setattr(saved_trials, "MAX_SAVED_BYTES", 5)
    with pytest.raises(UsageError, match="the limit for a saved trial"):
        save_with_verdict(run, "pass")


def test_trial_that_replay_does_not_reproduce_is_not_tested(write_files, run_evaluation, any_sandbox):
    files = {"t/task.md": "Link it.", "t/verifier/test.sh": build_reward_script("[ -L /app/link ]")}
    path = write_files(files) / "t"
    save_with_verdict(run_evaluation(path, agent_cmd="ln -s target link", sandbox=any_sandbox), "fail")
    assert check_only_saved_trials(path, sandbox=any_sandbox) == [["not-tested advice"]]


def test_trial_without_the_files_that_its_verifier_reads_is_not_saved(
    load_harbor_task, write_answer_suite, run_evaluation
):
    task = load_harbor_task()
    run = run_evaluation(write_answer_suite({task.id: "no"}), agent="oracle", sandbox="none")
    run.record.tasks[0].source = str(task.source)
    with pytest.raises(UsageError, match="the run stored none of them"):
        save_with_verdict(run, "pass")
    assert not (task.source / ".proctor").exists()


def test_trial_is_not_saved_if_that_would_change_the_digest(write_files, write_answer_suite, run_evaluation):
    prompt = "---\nartifacts: [{source: out, expected: .}]\n---\nGo."
    path = write_files({"t/task.md": prompt, "t/verifier/expected.yaml": "answer: x"}) / "t"
    digest = load(path)[0].digest
    run = run_evaluation(write_answer_suite({"t": "no"}), agent="oracle", sandbox="none")
    run.record.tasks[0].source = str(path)
    with pytest.raises(UsageError, match="uses all of"):
        save_with_verdict(run, "pass")
    assert load(path)[0].digest == digest
