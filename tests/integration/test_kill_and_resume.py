"""Runs and sandboxes that are killed with SIGKILL, and `--resume`."""

import asyncio
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import time
from collections import Counter

import pytest
from docker import from_env

import proctor
from proctor.agents.base import Agent
from proctor.results.store import load_result, save_result
from proctor.runner.run import run_tasks
from proctor.sandbox.docker.engine import RUN_LABEL
from tests.support.isolated_hosts import list_child_pids, snapshot_finished_trials
from tests.support.script_tasks import (
    ERROR,
    FAILED,
    PASSED,
    RUN_PROMPT_COMMAND,
    StoredTrial,
    assert_only_honest_passes,
    assert_outcomes,
    build_expected_files,
    build_mock_files,
    get_trials_by_task,
)

PING_TASK_FILES = {
    **build_mock_files(ping={"response": "pong"}),
    **build_expected_files(answer="done", must_call=["ping"]),
}
# Without preloading, most kills would occur during imports.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    [__name__, "proctor.sandbox.docker.backend", "proctor.sandbox.bubblewrap", "proctor.report.html.render"]
)


def run_with_temp_directory(temp_directory, suite, options):
    tempfile.tempdir = str(temp_directory)
    proctor.run(suite, options)


def assert_run_is_complete(run_directory, attempts):
    run = proctor.Run.open(run_directory)
    assert [(result.task, result.attempt, result.reward) for result in run.results] == [
        (task, attempt, task == "good") for task in ("bad", "good") for attempt in range(1, attempts + 1)
    ]
    assert run.record.finished_at and not run.record.stopped
    for result in run.results:
        trial = StoredTrial(result, run_directory / result.folder)
        assert trial.outcome in (PASSED, FAILED) and len(trial.calls) == 1
        assert [file["size"] for file in trial.manifest["files"] if "out.bin" in file["path"]] == [300000]
        assert (trial.directory / "artifacts/app/out.bin").stat().st_size == 300000


def save_result_until_killed(trial_directory):
    """Rewrite the result under RLIMIT_FSIZE, so that the kernel kills the process at byte 100."""
    result = load_result(trial_directory)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    save_result(trial_directory, result)


@pytest.mark.parametrize(("kind", "kill_count", "attempts"), [("bubblewrap", 15, 6), ("docker", 3, 2)])
def test_each_trial_finishes_exactly_once_despite_random_kills(
    request, write_script_tasks, tmp_path, kind, kill_count, attempts
):
    request.getfixturevalue(kind)
    script_prefix = "tool ping >&2; head -c 300000 /dev/urandom > out.bin; cksum < out.bin > sum.txt; echo"
    suite = write_script_tasks(
        {"good": f"{script_prefix} done", "bad": f"{script_prefix} no"}, PING_TASK_FILES
    )
    rng = random.Random(kind)
    pids = []
    run_count = 0

    def run_in_subprocess(out, kill_after_sec=None):
        options = proctor.Options(
            agent_cmd=RUN_PROMPT_COMMAND, sandbox=kind, out=out, resume=True, attempts=attempts, jobs=2
        )
        process = FORK_SERVER.Process(target=run_with_temp_directory, args=(tmp_path, suite, options))
        process.start()
        pids.append(process.pid)
        process.join(kill_after_sec)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return process.exitcode

    run_in_subprocess(tmp_path / "warm")
    start_time = time.monotonic()
    run_in_subprocess(tmp_path / "timed")
    max_kill_delay_sec = (time.monotonic() - start_time) * (0.4 if attempts > 2 else 0.9)
    while kill_count:
        out = tmp_path / f"out-{run_count}"
        previous_snapshot = {}
        run_count += 1
        while run_in_subprocess(out, rng.uniform(0, max_kill_delay_sec) if kill_count else None):
            kill_count -= 1
            snapshot = snapshot_finished_trials(out)
            assert {
                directory: snapshot.get(directory) for directory in previous_snapshot
            } == previous_snapshot
            previous_snapshot = snapshot
        assert snapshot_finished_trials(out).items() >= previous_snapshot.items()
        assert_run_is_complete(out, attempts)
    if kind == "docker":
        with from_env().api as api:
            labels = [
                container["Labels"][RUN_LABEL]
                for container in api.containers(all=True, filters={"label": RUN_LABEL})
            ]
        assert [label for label in labels for pid in pids if f"/{pid}/" in label] == []


def test_externally_killed_bubblewrap_sandbox_is_retried_twice(write_script_tasks, bubblewrap, tmp_path):
    attempt_counts = Counter()

    class SandboxKillingAgent(Agent):
        name = "sandbox-killer"

        async def run_task(self, context):
            task = context.task.id
            attempt_counts[task] += 1
            await context.run_command(["true"])
            if task == "always" or attempt_counts[task] == 1:
                os.kill(*list_child_pids(context.sandbox.id), signal.SIGKILL)
            return await context.run_command(["echo", "done"])

    options = proctor.Options(sandbox=bubblewrap, out=tmp_path / "out")
    tasks = proctor.load([write_script_tasks({"once": "Go.", "always": "Go."})])
    assert_outcomes(
        get_trials_by_task(asyncio.run(run_tasks(tasks, [SandboxKillingAgent()], options))),
        ERROR,
        once=PASSED,
    )
    assert attempt_counts == {"once": 2, "always": 3}


def test_agent_failure_is_not_retried(run_scripts, sandbox):
    scripts = {
        "honest": "echo done",
        "exits": "exit 125",
        "killed": "kill -9 $$",
        "crashes": "kill -SEGV $$",
        "mimics": "echo 'the sandbox stopped unexpectedly' >&2; exit 137",
    }
    assert_only_honest_passes(run_scripts(sandbox, scripts))


def test_kill_during_write_does_not_corrupt_result_json(write_script_tasks, run_evaluation):
    finished_run = run_evaluation(write_script_tasks({"a": "Go."}), agent="nop", sandbox="none")
    process = FORK_SERVER.Process(
        target=save_result_until_killed, args=[finished_run.folder / finished_run.results[0].folder]
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGXFSZ
    assert proctor.Run.open(finished_run.folder).results == finished_run.results


def test_externally_killed_container_is_retried(write_script_tasks, docker, tmp_path):
    class ContainerKillingAgent(Agent):
        name = "container-killer"
        attempt_count = 0

        async def run_task(self, context):
            self.attempt_count += 1
            if self.attempt_count > 1:
                return await context.run_command(["echo", "done"])
            with from_env().api as api:
                agent_result, _ = await asyncio.gather(
                    context.run_command(["sleep", "600"]), asyncio.to_thread(api.kill, context.sandbox.id)
                )
            return agent_result

    options = proctor.Options(sandbox=docker, out=tmp_path / "out")
    [result] = asyncio.run(
        run_tasks(proctor.load([write_script_tasks({"task": "Go."})]), [ContainerKillingAgent()], options)
    ).results
    assert (result.status, result.retries) == ("passed", 1)
