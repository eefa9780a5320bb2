"""Contention on one machine: trials that exceed their limits, concurrent runs, and a full disk."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import pytest

from proctor import Options, load
from proctor.agents.base import Agent
from proctor.errors import TrialError
from proctor.results.store import load_result
from proctor.runner.run import run_tasks
from tests.support.isolated_hosts import (
    PROCTOR_COMMAND,
    IsolatedHost,
    list_trials_in_progress,
    load_trials,
    run_in_background,
    skip_unless_root,
    wait_for_exit,
    wait_until,
)
from tests.support.script_tasks import (
    FAILED,
    HONEST_SCRIPT,
    PASSED,
    RAW_HTTP_CLIENT_CODE,
    RUN_PROMPT_COMMAND,
    SCRIPT_VERIFIER_FILES,
    assert_outcomes,
    build_expected_files,
    build_mock_files,
    build_python_command,
    get_trials_by_task,
)

PAGE_BYTES = 4096
PING_TASK_FILES = {
    **build_mock_files(ping={"response": "pong", "latency_ms": 100}, flood={"response": 1}),
    **build_expected_files(answer="done"),
}


def test_agents_that_exceed_limits_do_not_affect_concurrent_trials(run_scripts, sandbox, monkeypatch):
    monkeypatch.setattr("proctor.gateway.quotas.MAX_TOOL_CALLS", 300)
    scripts_by_exceeded_limit = {
        "processes": build_python_command(
            "import os, time", "while True:\n try: os.fork()\n except OSError: time.sleep(0.01)"
        ),
        "memory": build_python_command("chunks = []", "while True: chunks.append(b'x' * (1 << 20))"),
        "disk": "for n in $(seq 200); do head -c 2000000 /dev/zero > $n; sleep 0.02; done",
        "calls": build_python_command(
            RAW_HTTP_CLIENT_CODE,
            "import contextlib, threading, proctor",
            "def flood():\n while True:\n  with contextlib.suppress(Exception): proctor.call('flood')",
            "for _ in range(8): threading.Thread(target=flood).start()",
        ),
    }
    workload = "for n in 1 2 3 4 5 6; do tool ping >&2 && head -c 500000 /dev/zero > $n || exit; done"
    scripts = {
        limit: f"tool ping >&2\n{script}\necho done" for limit, script in scripts_by_exceeded_limit.items()
    }
    scripts |= {"correct": f"{workload}; echo done", "incorrect": f"{workload}; echo no"}
    limits = {"memory_mb": 128, "processes": 20, "storage_mb": 12}
    trials = run_scripts(sandbox, scripts, PING_TASK_FILES, {"jobs": 6}, environment=limits)
    assert_outcomes(trials, FAILED, correct=PASSED)
    for limit in scripts_by_exceeded_limit:
        assert limit in (trials[limit].result.reason or ""), trials[limit].failure_reasons
    for name in "correct", "incorrect":
        assert trials[name].result.reason is None
        assert len(trials[name].calls) == 6
    assert not any(trial.result.retries for trial in trials.values())


def test_concurrent_runs_populate_an_empty_cache_without_retries(
    write_script_tasks, write_files, bubblewrap, isolated_cache, tmp_path
):
    suite = write_script_tasks(dict.fromkeys("ab", HONEST_SCRIPT), SCRIPT_VERIFIER_FILES)
    agent_directory = write_files({"agent/a.txt": "a"}) / "agent"
    command = [*PROCTOR_COMMAND, "run", suite, "--agent-cmd", RUN_PROMPT_COMMAND]
    command += ["--agent-dir", agent_directory, "--sandbox", bubblewrap]
    with (
        run_in_background(*command, cwd=tmp_path) as first_run,
        run_in_background(*command, cwd=tmp_path) as second_run,
    ):
        wait_for_exit(first_run)
        wait_for_exit(second_run)
    assert sorted(path.name.partition("-")[0] for path in isolated_cache.iterdir()) == ["layer", "runtime"]
    trials = [trial for directory in tmp_path.glob("runs/*/") for trial in load_trials(directory).values()]
    assert [trial.result.retries for trial in trials] == [0] * 4


def test_clean_cache_is_rejected_during_a_bubblewrap_run(
    write_script_tasks, bubblewrap, isolated_cache, run_cli, tmp_path
):
    suite = write_script_tasks({"a": "tool ping; sleep 600"}, PING_TASK_FILES)
    no_docker_env = {"DOCKER_HOST": f"unix://{tmp_path}/none"}
    command = [*PROCTOR_COMMAND, "run", suite, "--agent-cmd", RUN_PROMPT_COMMAND, "--sandbox", bubblewrap]
    with run_in_background(*command, "--out", tmp_path / "out"):
        wait_until(lambda: list_trials_in_progress(tmp_path / "out"))
        process = run_cli("clean", "--cache", env=no_docker_env)
        assert process.returncode == 2
        assert "is using the cache" in process.stderr
        assert any(isolated_cache.iterdir())
    assert run_cli("clean", "--cache", env=no_docker_env).returncode == 0
    assert not any(isolated_cache.iterdir())


@pytest.fixture
def small_disk(tmp_path):
    """The path of a 4 MB tmpfs that is mounted in a private mount namespace."""
    skip_unless_root()
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    with IsolatedHost(f"mount -t tmpfs -o size=4m none {mount_point}") as host:
        yield Path(f"/proc/{host.pid}/root{mount_point}")


def fill_disk(filler_path):
    """Write to `filler_path` until its file system is full."""
    with suppress(OSError), filler_path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(PAGE_BYTES))


@pytest.mark.parametrize("free_page_count", [0, 2, 9, 20])
def test_full_output_disk_writes_no_wrong_reward_and_the_run_resumes(
    write_script_tasks, run_evaluation, any_sandbox, small_disk, free_page_count
):
    suite = write_script_tasks(dict.fromkeys("abc", "tool ping > out.txt && echo done"), PING_TASK_FILES)
    run_directory = small_disk / "out"
    options = {"agent_cmd": RUN_PROMPT_COMMAND, "sandbox": any_sandbox, "out": run_directory, "resume": True}
    filler_path = small_disk / "filler"
    fill_disk(filler_path)
    os.truncate(filler_path, filler_path.stat().st_size - PAGE_BYTES * free_page_count)
    try:
        assert {result.status for result in run_evaluation(suite, **options).results} <= {"passed", "error"}
    except TrialError as error:
        assert "No space left" in str(error)
        assert str(run_directory) in str(error)
    for reward_path in run_directory.glob("trials/*/*/*/*/verifier/reward.txt"):
        assert reward_path.read_text() == "1\n"
        assert load_result(reward_path.parents[1]).reward == 1
    filler_path.unlink()
    assert_outcomes(get_trials_by_task(run_evaluation(suite, **options)), PASSED)


@pytest.mark.parametrize(
    "command",
    ["tool ping '{\"a\": \"'$(seq -s. 9000)'\"}' >/dev/null", "seq 9000 >&2"],
    ids=["trace", "stderr"],
)
def test_temporarily_full_output_disk_is_an_error_not_a_failure(
    write_script_tasks, any_sandbox, small_disk, command
):
    class DiskFillingAgent(Agent):
        name = "disk-filling"

        async def run_task(self, context):
            fill_disk(small_disk / "filler")
            try:
                script = f"{command} && echo done > /logs/agent/answer.txt"
                return await context.run_command(["sh", "-c", script])
            finally:
                (small_disk / "filler").unlink()

    tasks = load([write_script_tasks({"a": "Go."}, PING_TASK_FILES)])
    options = Options(sandbox=any_sandbox, out=small_disk / "out")
    [result] = asyncio.run(run_tasks(tasks, [DiskFillingAgent()], options)).results
    assert result.status == "error", result.why
    assert "No space left" in result.reason
