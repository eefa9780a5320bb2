"""Executing and finalizing a run: concurrency, timeouts, cancellation and exit codes."""

import asyncio
import json
from dataclasses import replace

import pytest

import proctor
from proctor import Options, Run
from tests.support.run_builders import load_task_statuses
from tests.support.script_tasks import (
    EXPECT_DONE_FILES,
    PASSED,
    RUN_PROMPT_COMMAND,
    assert_outcomes,
    build_mock_files,
    get_trials_by_task,
)

SLOW_CASE_FIELDS = {
    "tools": {"wait": {"response": 1, "latency_ms": 60_000}},
    "oracle": {"calls": [{"tool": "wait"}], "answer": "yes"},
}


def test_timeout_stores_result_for_every_trial(write_answer_suite, run_without_sandbox, tmp_path):
    write_answer_suite({"slow": "", "later": "yes"}, case_fields={"slow": SLOW_CASE_FIELDS})
    exit_code, output = run_without_sandbox("s.json", "--timeout", "0.3s", "--jobs", 1, "--out", "r")
    assert exit_code == 3 and "timed out" in output
    assert load_task_statuses("r") == {"slow": "cancelled", "later": "skipped"}
    assert ["--timeout" in result.reason for result in Run.open("r").results] == [True, True]
    assert not list(tmp_path.glob("r/**/reward.txt"))
    assert (tmp_path / "r/report.html").exists() and "timed out" in (tmp_path / "r/summary.md").read_text()
    assert run_without_sandbox("s.json", "--resume", "--out", "r", "--latency-scale", 0)[0] == 2


def test_interrupted_run_is_stored_and_resumable(write_answer_suite, tmp_path):
    path = write_answer_suite(dict.fromkeys("abc", "yes"))
    out = tmp_path / "r"

    async def run_until_interrupted():
        run_task = asyncio.current_task()

        class CancellingObserver(proctor.Observer):
            def finished(self, result):
                run_task.cancel()

        await proctor.run_async(
            path, Options(agent="oracle", sandbox="none", jobs=1, out=out), CancellingObserver()
        )

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run_until_interrupted())
    run = Run.open(out)
    assert (run.record.stopped, run.exit_code) == ("interrupted", 3)
    assert [run.results[0].status, run.results[2].status] == ["passed", "skipped"]
    assert json.loads((out / "summary.json").read_text())["exit_code"] == 3
    resumed_run = proctor.run(path, Options(agent="oracle", sandbox="none", out=out, resume=True))
    assert (resumed_run.exit_code, resumed_run.record.stopped) == (0, None)
    assert resumed_run.results[0] == run.results[0]


def test_exit_code_reflects_failures_errors_and_thresholds(write_script_tasks, run_evaluation, any_sandbox):
    passing_suite = write_script_tasks({"good": "echo done"})
    failing_suite = write_script_tasks({"bad": "echo no"})
    erroring_suite = write_script_tasks({"broken": "true"}, {"verifier/test.sh": "true"})

    def get_exit_code(*paths, **thresholds):
        return run_evaluation(
            paths, agent_cmd=RUN_PROMPT_COMMAND, sandbox=any_sandbox, thresholds=thresholds
        ).exit_code

    assert [
        get_exit_code(passing_suite),
        get_exit_code(passing_suite, failing_suite),
        get_exit_code(passing_suite, failing_suite, pass_rate=0.5),
    ] == [0, 1, 0]
    assert [
        get_exit_code(passing_suite, failing_suite, erroring_suite),
        get_exit_code(passing_suite, erroring_suite, max_error_rate=0.5),
    ] == [3, 0]
    assert get_exit_code(erroring_suite, max_error_rate=1) == 3


def test_no_code_is_executed_without_sandbox(
    run_evaluation, small_suite, write_script_tasks, tmp_path, monkeypatch
):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    monkeypatch.setenv("PATH", str(tmp_path))
    script = f": > {tmp_path}/ran"
    solve_script_task = write_script_tasks({"solves": "Go."}, EXPECT_DONE_FILES | {"oracle/solve.sh": script})
    verifier_script_task = write_script_tasks(
        {"verifies": "Go."}, {"oracle/calls.yaml": "answer: a", "verifier/test.sh": script}
    )
    finished_run = run_evaluation([small_suite, solve_script_task, verifier_script_task], agent="oracle")
    assert_outcomes(get_trials_by_task(finished_run), ("skipped", None), sum=PASSED)
    assert finished_run.exit_code == 3
    assert (
        "needs a sandbox"
        in get_trials_by_task(run_evaluation(small_suite, agent_cmd=script))["sum"].failure_reasons
    )
    assert not (tmp_path / "ran").exists()


def test_async_run_can_be_cancelled_and_resumed(write_script_tasks, any_sandbox, tmp_path):
    script_suite = write_script_tasks(dict.fromkeys("abc", "echo done"))
    observed_results = []
    options = proctor.Options(agent_cmd=RUN_PROMPT_COMMAND, sandbox=any_sandbox, jobs=1, out=tmp_path / "out")

    async def cancel_and_resume():
        class CancellingObserver(proctor.Observer):
            def finished(self, result):
                observed_results.append(result)
                run_task.cancel()

        run_task = asyncio.create_task(proctor.run_async(script_suite, options, CancellingObserver()))
        with pytest.raises(asyncio.CancelledError):
            await run_task
        return await proctor.run_async(script_suite, replace(options, resume=True))

    resumed_run = asyncio.run(cancel_and_resume())
    assert [result.status for result in resumed_run.results] == ["passed"] * 3
    assert observed_results == resumed_run.results[:1]
    assert proctor.Run.open(str(options.out)).results == resumed_run.results


def test_sync_run_works_inside_running_event_loop(run_evaluation, small_suite):
    """A notebook runs each cell inside an event loop."""

    async def run_notebook_cell():
        return run_evaluation(small_suite, agent="oracle", sandbox="none")

    assert asyncio.run(run_notebook_cell()).exit_code == 0


def test_trials_run_concurrently_up_to_jobs(run_scripts, any_sandbox):
    files = EXPECT_DONE_FILES | build_mock_files(wait={"response": "done", "latency_ms": 1500})
    trials = run_scripts(any_sandbox, dict.fromkeys("abc", "tool wait"), files, {"jobs": 2})
    first_call, second_call, third_call = (trial.calls[0] for trial in trials.values())
    assert (
        max(first_call["start"], second_call["start"])
        < min(first_call["end"], second_call["end"])
        < third_call["start"]
    )
