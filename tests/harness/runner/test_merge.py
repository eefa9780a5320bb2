"""`proctor merge`, including shards that are incomplete or mixed up."""

import shutil

import pytest

from proctor import Run, UsageError
from proctor.report.rerun_command import build_rerun_command
from proctor.runner.merge import merge
from tests.support.run_builders import load_task_statuses
from tests.support.script_tasks import RUN_PROMPT_COMMAND, build_expected_files, build_mock_files

SUITE = """
id: s
attempts: 2
cases:
  - {id: a, prompt: Go., expected: {answer: done}, oracle: {answer: done}}
  - {id: b, prompt: Go., expected: {answer: done}, oracle: {answer: done}}
"""


@pytest.fixture
def shard_exit_codes(write_answer_suite, run_without_sandbox):
    """Run a four-task suite as three shards in `parts/`, and return their exit codes."""
    write_answer_suite({"a": "yes", "b": "no", "c": "yes", "d": "yes"}, thresholds={"pass_rate": 0.75})
    return [
        run_without_sandbox("s.json", "--shard", f"{index}/3", "--out", f"parts/{index}")[0]
        for index in (1, 2, 3)
    ]


def test_merged_shards_equal_unsharded_run(shard_exit_codes, run_without_sandbox, run_main, tmp_path):
    assert shard_exit_codes == [0, 1, 0]
    assert (
        run_main("merge", "parts", "--out", "all")[0] == run_without_sandbox("s.json", "--out", "one")[0] == 0
    )
    merged_run = Run.open("all")
    assert (
        load_task_statuses("all") == load_task_statuses("one")
        and len(merged_run.results) == 4
        and not merged_run.record.partial
    )
    command = build_rerun_command(merged_run.record, "oracle", merged_run.record.tasks[1], 1)
    assert f"--seed {Run.open('parts/2').record.seed} " in command and "--shard" not in command
    assert (tmp_path / "all/report.html").exists() and run_main("regrade", "all")[0] == 0


def test_merge_rejects_missing_duplicate_and_mismatched_shards(
    shard_exit_codes, write_answer_suite, run_without_sandbox, run_main, tmp_path
):
    shutil.copytree("parts/2", "copy")
    run_without_sandbox("s.json", "--shard", "2/3", "--out", "nop", agent="nop")
    write_answer_suite({"a": "no", "b": "no", "c": "yes", "d": "yes"}, thresholds={"pass_rate": 0.75})
    run_without_sandbox("s.json", "--shard", "2/3", "--out", "edited")
    for second_shard_paths, message in [
        ([], "missing shard 2/3"),
        (["absent"], "absent does not exist"),
        (["parts/2", "copy"], "duplicate shard"),
        (["nop"], "the agent"),
        (["edited"], "the tasks"),
    ]:
        exit_code, output = run_main("merge", "parts/1", *second_shard_paths, "parts/3", "--out", "all")
        assert exit_code == 2 and message in output
    assert not (tmp_path / "all").exists()


def test_missing_trial_is_ungraded_and_duplicated_trial_is_rejected(write_files, run_evaluation, tmp_path):
    suite = write_files({"s.yaml": SUITE}) / "s.yaml"
    shards_directory = tmp_path / "parts"
    for index in "12":
        run_evaluation(
            suite, agent="oracle", sandbox="none", shard=f"{index}/2", out=shards_directory / index
        )
    shutil.rmtree(shards_directory / "2/trials/oracle/s/b/2")
    assert merge([shards_directory], tmp_path / "short").exit_code == 3
    shutil.copytree(shards_directory / "2/trials", shards_directory / "1/trials", dirs_exist_ok=True)
    with pytest.raises(UsageError, match="parts/1/trials/oracle/s/b/1 does not belong to that shard"):
        merge([shards_directory], tmp_path / "doubled")
    assert not (tmp_path / "doubled").exists()


def test_resumed_merged_run_uses_seed_of_each_shard(
    write_script_tasks, run_evaluation, any_sandbox, tmp_path
):
    flaky_tool_files = build_mock_files(ping={"response": "pong", "error_rate": 0.5})
    flaky_tool_files |= build_expected_files(answer="pong")
    suite = write_script_tasks(dict.fromkeys("ab", "tool ping"), flaky_tool_files, attempts=8)
    options = {"agent_cmd": RUN_PROMPT_COMMAND, "sandbox": any_sandbox}
    for index in 1, 2:
        run_evaluation(suite, shard=f"{index}/2", seed=index, out=tmp_path / f"parts/{index}", **options)
    merged_run = merge(str(tmp_path / "parts"), tmp_path / "all")
    shutil.rmtree(tmp_path / "all/trials/command/suite/b")
    resumed_run = run_evaluation(suite, out=tmp_path / "all", resume=True, **options)
    assert [result.reward for result in resumed_run.results] == [
        result.reward for result in merged_run.results
    ]
