"""Opening a run directory, and `--resume`."""

import pytest

import proctor
from proctor import Run
from tests.support.isolated_hosts import snapshot_finished_trials
from tests.support.run_builders import SMALL_SUITE, UNSANDBOXED_ORACLE_ARGUMENTS
from tests.support.script_tasks import (
    ERROR,
    EXPECT_DONE_FILES,
    FAILED,
    PASSED,
    RUN_PROMPT_COMMAND,
    assert_outcomes,
    get_trials_by_task,
)


def snapshot_files(directory):
    """Return the content and modification time of each file below `directory`."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


@pytest.mark.parametrize("content", [b"", b'{"schema_version": 1, "ag', b"{}", b"\0\xff"])
def test_resume_reruns_trial_with_corrupt_result(
    content, write_answer_suite, run_without_sandbox, run_main, tmp_path
):
    run_without_sandbox(write_answer_suite({"a": "yes", "b": "yes"}), "--out", "r")
    corrupt_path, intact_path = sorted(tmp_path.glob("r/trials/**/result.json"))
    before = intact_path.read_bytes()
    corrupt_path.write_bytes(content)
    exit_code, output = run_main("results", "r")
    assert exit_code == 2 and "--resume" in output
    exit_code, output = run_without_sandbox("s.json", "--out", "r", "--resume")
    assert exit_code == 0 and "runs again" in output and intact_path.read_bytes() == before
    assert [result.reward for result in Run.open("r").results] == [1, 1]


def test_resume_rejects_and_preserves_result_with_later_schema_version(
    write_answer_suite, run_without_sandbox, tmp_path
):
    run_without_sandbox(write_answer_suite({"a": "yes"}), "--out", "r")
    result_path = tmp_path / "r/trials/oracle/s/a/1/result.json"
    result_path.write_text('{"schema_version": 99}')
    exit_code, output = run_without_sandbox("s.json", "--out", "r", "--resume")
    assert exit_code == 2 and "upgrade" in output and "99" in result_path.read_text()


def test_resume_rejects_changed_task_or_agent(write_script_tasks, run_evaluation, write_files, any_sandbox):
    suite = write_script_tasks({"a": "echo done"}, EXPECT_DONE_FILES | {"environment/data.txt": "1"})
    root = write_files({"agent/code.py": "1"})
    options = {
        "agent_cmd": RUN_PROMPT_COMMAND,
        "agent_dir": root / "agent",
        "sandbox": any_sandbox,
        "out": root / "agent/out",
    }
    options |= {"max_cost": 1}  # The budget ledger is then written inside agent_dir.
    original_snapshot = snapshot_finished_trials(run_evaluation(suite, **options).folder)
    label_by_path = dict.fromkeys(
        [suite / "a" / name for name in ("task.md", "environment/data.txt")], "suite/a"
    )
    for path, expected_label in (label_by_path | {root / "agent/code.py": "the agent"}).items():
        original_content = path.read_text()
        path.write_text(original_content + "2")
        with pytest.raises(proctor.UsageError, match=f"changed: {expected_label}"):
            run_evaluation(suite, resume=True, **options)
        path.write_text(original_content)
    with pytest.raises(proctor.UsageError, match="changed: the agent"):
        run_evaluation(suite, resume=True, **options | {"agent_cmd": "echo done"})
    assert snapshot_finished_trials(run_evaluation(suite, resume=True, **options).folder) == original_snapshot


def test_invalid_task_or_output_path_is_rejected(run_evaluation, small_suite, tmp_path):
    (tmp_path / "empty").mkdir()
    for name in "absent.yaml", "empty":
        with pytest.raises(proctor.UsageError, match=name):
            run_evaluation(tmp_path / name, agent="oracle", sandbox="none")
    for out in small_suite, small_suite / "below":
        with pytest.raises(proctor.UsageError, match="--out"):
            run_evaluation(small_suite, agent="oracle", sandbox="none", out=out)


def test_existing_run_directory_is_never_overwritten(run_cli, run_evaluation, small_suite, tmp_path):
    out = run_evaluation(small_suite, agent="oracle", sandbox="none").folder
    before = snapshot_files(out)
    process = run_cli("run", small_suite, *UNSANDBOXED_ORACLE_ARGUMENTS, "--out", out)
    assert process.returncode == 2
    assert "--resume" in process.stderr
    with pytest.raises(proctor.UsageError, match="agent"):
        run_evaluation(small_suite, agent="nop", sandbox="none", out=out, resume=True)
    small_suite.write_text(SMALL_SUITE.replace('"42"', '"43"'))
    with pytest.raises(proctor.UsageError, match="small/sum"):
        run_evaluation(small_suite, agent="oracle", sandbox="none", out=out, resume=True)
    assert snapshot_files(out) == before


def test_resume_reruns_only_ungraded_trials(write_script_tasks, run_evaluation, any_sandbox):
    paths = [
        write_script_tasks({"good": "echo done", "bad": "echo no"}),
        write_script_tasks({"broken": "true"}, {"verifier/test.sh": "true"}),
    ]
    first_run = run_evaluation(paths, agent_cmd=RUN_PROMPT_COMMAND, sandbox=any_sandbox)
    resumed_run = run_evaluation(
        paths, agent_cmd=RUN_PROMPT_COMMAND, sandbox=any_sandbox, out=first_run.folder, resume=True
    )
    assert_outcomes(get_trials_by_task(resumed_run), ERROR, good=PASSED, bad=FAILED)
    assert [
        new_result.task
        for old_result, new_result in zip(first_run.results, resumed_run.results, strict=True)
        if old_result != new_result
    ] == ["broken"]
    assert resumed_run.record.seed == first_run.record.seed
