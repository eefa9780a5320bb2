"""`proctor run` end to end: output, invalid input, signals and the example tasks."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
from docker import from_env

import proctor
from proctor.sandbox.docker.engine import RUN_LABEL
from proctor.tracing import read_spans
from tests.support.isolated_hosts import PROCTOR_COMMAND, wait_until
from tests.support.run_builders import SMALL_SUITE, UNSANDBOXED_ORACLE_ARGUMENTS
from tests.support.script_tasks import (
    EXPECT_DONE_FILES,
    PASSED,
    RUN_PROMPT_COMMAND,
    assert_outcomes,
    build_mock_files,
    get_trials_by_task,
)

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "tasks"
# Each value is a suite, followed by the fragments that its error message must contain.
INVALID_SUITES = {
    "misspelled key": (SMALL_SUITE.replace('{answer: "42', '{anwser: "42'), "bad.yaml:5", "'answer'"),
    "invalid regex": (SMALL_SUITE.replace('"42"}', '"(", answer_match: regex}'), "bad.yaml:5", "regex"),
    "invalid schema": (
        SMALL_SUITE + "    tools: {t: {response: 1, parameters: {type: objct}}}",
        "bad.yaml:7",
        "objct",
    ),
    "duplicate id": (SMALL_SUITE + SMALL_SUITE.partition("cases:\n")[2], "bad.yaml:7", "sum"),
    "path as id": (SMALL_SUITE.replace("id: sum", "id: ../x"), "bad.yaml:3", "../x"),
    "invalid YAML": (SMALL_SUITE + "  - {", "bad.yaml:", ""),
}


@contextmanager
def start_blocked_run(write_script_tasks, sandbox, run_directory):
    """Start a run with one finished trial, one that is blocked on a tool call, and one that is pending.

    Yield the process, its arguments, and a function that lists its remaining containers or processes.
    """
    files = EXPECT_DONE_FILES | build_mock_files(wait={"response": 1, "latency_ms": 600_000})
    marker = f"marker-{secrets.token_hex(8)}"
    blocking_script = (
        f"""sh -c 'sleep 600; :' {marker} & tool absent "\"$(hostname)\""; tool wait; echo done"""
    )
    scripts = {"a": "echo done", "b": blocking_script, "c": "echo done"}
    suite = write_script_tasks(scripts, files, allow_unlisted_calls=True)
    arguments = ["run", suite, "--agent-cmd", RUN_PROMPT_COMMAND, "--sandbox", sandbox]
    arguments += ["--jobs", "1", "--out", run_directory]
    trace_path = run_directory / "trials/command/suite/b/1/trace.jsonl"

    def list_marked_pids():
        return subprocess.run(["pgrep", "-f", marker], capture_output=True).stdout.split()

    with subprocess.Popen(
        [*PROCTOR_COMMAND, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            wait_until(lambda: process.poll() is not None or (trace_path.exists() and read_spans(trace_path)))
            assert process.poll() is None, process.stdout.read()
            list_sandbox_resources = list_marked_pids
            if sandbox == "docker":
                api = from_env().api
                hostname = json.loads(read_spans(trace_path)[0]["attributes"]["gen_ai.tool.call.arguments"])
                label = f"{RUN_LABEL}={api.inspect_container(hostname)['Config']['Labels'][RUN_LABEL]}"
                list_sandbox_resources = partial(api.containers, all=True, filters={"label": label})
            wait_until(list_sandbox_resources)
            yield process, arguments, list_sandbox_resources
        finally:
            process.kill()


def test_run_prints_summary_and_stores_trial_files(run_cli, write_script_tasks, any_sandbox, tmp_path):
    scripts = {"right": "echo done", "wrong": r"printf 'nope \033[2J\n::error::x\n'"}
    process = run_cli(
        "run", write_script_tasks(scripts), "--agent-cmd", RUN_PROMPT_COMMAND, "--sandbox", any_sandbox
    )
    [run_directory] = (tmp_path / "runs").iterdir()
    assert process.returncode == 1
    assert "[2/2]" in process.stderr
    assert all(
        fragment in process.stdout
        for fragment in ("suite/right", "suite/wrong", "nope", f"runs/{run_directory.name}")
    )
    assert "\x1b" not in process.stdout + process.stderr
    trial_directory = run_directory / "trials/command/suite/wrong/1"
    assert {"result.json", "trace.jsonl", "agent", "verifier", "artifacts"} <= set(
        os.listdir(trial_directory)
    )
    assert (trial_directory / "verifier/reward.txt").read_text() == "0\n"
    result = json.loads((trial_directory / "result.json").read_text())
    expected_fields = {
        "schema_version": 1,
        "agent": "command",
        "suite": "suite",
        "task": "wrong",
        "attempt": 1,
    }
    assert result | expected_fields | {"status": "failed", "reward": 0, "sandbox": any_sandbox} == result
    assert {"name", "passed", "detail"} <= set(result["checks"][0])


def test_invalid_task_file_error_has_location_and_nothing_runs(run_cli, write_files, small_suite, tmp_path):
    for index, (content, *fragments) in enumerate(INVALID_SUITES.values()):
        path = write_files({f"{index}/bad.yaml": content.replace("small", "bad")}) / f"{index}/bad.yaml"
        with pytest.raises(proctor.TaskFileError) as raised:
            proctor.run([small_suite, path], proctor.Options(agent="oracle", out=tmp_path / "out"))
        assert all(fragment in str(raised.value) for fragment in fragments), raised.value
    process = run_cli("run", small_suite, "0/bad.yaml", *UNSANDBOXED_ORACLE_ARGUMENTS, "--out", "out")
    assert (process.returncode, process.stdout) == (2, "")
    assert "bad.yaml:5" in process.stderr
    assert not (tmp_path / "out").exists()


def test_unavailable_docker_is_error_if_requested_and_otherwise_falls_back(
    run_cli, small_suite, tmp_path, bubblewrap
):
    env = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    process = run_cli("run", small_suite, "--agent", "oracle", "--sandbox", "docker", env=env)
    assert process.returncode == 2
    assert all(fragment in process.stderr for fragment in ("absent.sock", "start it"))
    assert not (tmp_path / "runs").exists()
    process = run_cli("run", small_suite, "--agent", "oracle", "--out", "out", env=env)
    assert process.returncode == 0
    assert "Not using Docker" in process.stderr
    assert proctor.Run.open(tmp_path / "out").results[0].sandbox == bubblewrap


def test_sigint_removes_sandboxes_and_keeps_finished_trials(write_script_tasks, sandbox, tmp_path):
    out = tmp_path / "out"
    with start_blocked_run(write_script_tasks, sandbox, out) as (process, arguments, list_sandbox_resources):
        with pytest.raises(proctor.UsageError, match="another run"):
            proctor.run(arguments[1], proctor.Options(agent="nop", sandbox="none", out=out, resume=True))
        while process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.01)
        output = process.communicate()[0]
    assert not list_sandbox_resources()
    assert (process.returncode, "--resume" in output, "Traceback" in output) == (130, True, False), output
    assert_outcomes(
        get_trials_by_task(proctor.Run.open(out)), ("skipped", None), a=PASSED, b=("cancelled", None)
    )


def test_no_sandbox_process_survives_sigkill_of_harness(write_script_tasks, sandbox, tmp_path):
    with start_blocked_run(write_script_tasks, sandbox, tmp_path / "out") as (
        process,
        _,
        list_sandbox_resources,
    ):
        process.kill()
    try:
        wait_until(
            lambda: all(
                sandbox == "docker" and container["State"] != "running"
                for container in list_sandbox_resources()
            )
        )
    finally:
        for container in list_sandbox_resources() if sandbox == "docker" else ():
            from_env().api.remove_container(container["Id"], force=True)
    assert_outcomes(get_trials_by_task(proctor.Run.open(tmp_path / "out")), None, a=PASSED)


def test_terminal_shows_progress_bar_instead_of_log_lines(small_suite, tmp_path):
    master_descriptor, slave_descriptor = os.openpty()
    command = [sys.executable, "-m", "proctor", "run", small_suite, *UNSANDBOXED_ORACLE_ARGUMENTS]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=slave_descriptor,
        stderr=slave_descriptor,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        os.close(slave_descriptor)
        output = b""
        with suppress(OSError), open(master_descriptor, "rb", 0) as terminal:
            while data := terminal.read(65536):
                output += data
    assert process.returncode == 0
    assert (b"1/1" in output, b"[1/1]" in output, b"small/sum" in output) == (True, False, True)


def test_oracle_passes_every_example_inside_container(run_evaluation, docker):
    oracle_run = run_evaluation(
        EXAMPLES_DIRECTORY, agent="oracle", sandbox=docker, latency_scale=0, attempts=1
    )
    assert len(oracle_run.results) >= 8
    assert [(result.task, result.why) for result in oracle_run.results if result.status != "passed"] == []
    assert oracle_run.exit_code == 0
    transports = {
        call["proctor.tool.via"] for trial in get_trials_by_task(oracle_run).values() for call in trial.calls
    }
    assert transports and "host" not in transports


def test_nop_agent_fails_every_example(run_evaluation, any_sandbox):
    nop_run = run_evaluation(EXAMPLES_DIRECTORY, agent="nop", sandbox=any_sandbox, attempts=1)
    assert {(result.status, result.reward) for result in nop_run.results} == {("failed", 0)}
    assert nop_run.exit_code == 1
