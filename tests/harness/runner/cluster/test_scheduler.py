"""`--ray`, on two real nodes in an isolated network. The nodes cannot read the tasks or the runs."""

import ctypes
import json
import os
import secrets
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from proctor import Run
from proctor.models.budget import LEDGER_FILE_NAME
from proctor.results.store import load_result
from tests.support.isolated_hosts import (
    PROCTOR_COMMAND,
    IsolatedHost,
    hide_directory,
    list_child_pids,
    load_trials,
    run_in_background,
    skip_unless_root,
    snapshot_finished_trials,
    wait_for_exit,
    wait_until,
)
from tests.support.sandbox_availability import require_sandbox
from tests.support.script_tasks import (
    FAILED,
    HONEST_SCRIPT,
    PASSED,
    RUN_PROMPT_COMMAND,
    SCRIPT_VERIFIER_FILES,
    assert_outcomes,
    build_expected_files,
    build_mock_files,
    build_python_command,
)
from tests.support.scripted_model import SCRIPTED_API_KEY, ScriptedModel, ScriptedReply

pytestmark = pytest.mark.xdist_group("ray")

HEAD_IP = "10.99.0.1"
WORKER_IP = "10.99.0.2"
HEAD_ADDRESS = f"{HEAD_IP}:6379"
MINIMAL_RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
}


class IsolatedCluster:
    """Ray nodes inside `host`. Their files are in `directory`, and they cannot read `hidden_directory`."""

    def __init__(self, host, exit_stack, directory, hidden_directory):
        self.host = host
        self.directory = directory
        self.worker_node = None
        self._exit_stack = exit_stack
        self._hidden_directory = hidden_directory
        self._env = {
            **os.environ,
            **MINIMAL_RAY_ENV,
            "RAY_TMPDIR": str(directory),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }

    def start_node(self, ip_address, **extra_env):
        """Start a node and return its process. Each worker node has its own PID namespace."""
        ray_command = [
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            "start",
            f"--node-ip-address={ip_address}",
        ]
        ray_command += ["--num-cpus=1", "--object-store-memory=80000000"]
        if ip_address == HEAD_IP:
            ray_command += ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
        else:
            ray_command.append(f"--address={HEAD_ADDRESS}")
        command = hide_directory(
            self._hidden_directory, ["sh", "-ec", '"$@"; echo ready; read _', "sh", *ray_command]
        )
        if ip_address != HEAD_IP:
            command[1:1] = ["--pid", "--fork", "--mount-proc"]
        node_directory = self.directory / ip_address
        node_directory.mkdir(exist_ok=True)
        env = {
            **self._env,
            **extra_env,
            "TMPDIR": str(node_directory),
            "OPENAI_BASE_URL": "http://127.0.0.1:9/the-nodes-own",
        }
        process = self._exit_stack.enter_context(
            run_in_background(*self.host.wrap_command(*command), env=env, stdin=subprocess.PIPE)
        )
        output_lines = []
        while output_lines[-1:] != ["ready\n"]:
            output_lines.append(process.stdout.readline())
            assert output_lines[-1], "".join(output_lines)
        return process

    def start_run(self, *arguments, env=None, cwd="/"):
        """Return a context manager for a background `proctor run --ray` with `arguments`."""
        command = self.host.wrap_command(
            "env", "-C", cwd, *PROCTOR_COMMAND, "run", "--ray", HEAD_ADDRESS, *arguments
        )
        return run_in_background(*command, env=self._env | (env or {}))

    @contextmanager
    def serve_model(self, *script):
        """Serve a scripted model in the cluster's network. A socket inherits its thread's namespace."""

        def start_server():
            with open(f"/proc/{self.host.pid}/ns/net") as network_namespace:
                assert ctypes.CDLL(None).setns(network_namespace.fileno(), 0) == 0
            return stack.enter_context(ScriptedModel(*script))

        with ExitStack() as stack, ThreadPoolExecutor(1) as executor:
            yield executor.submit(start_server).result()

    def list_worker_pids(self):
        """Return the PID of each Proctor worker actor, as a string."""
        pids = []
        for process_directory in Path(f"/proc/{self.host.pid}/root/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process_directory / "cmdline").read_bytes().startswith(b"ray::Worker"):
                    pids.append(process_directory.name)
        return pids


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    skip_unless_root()
    require_sandbox("bubblewrap")
    if not find_spec("ray"):
        pytest.skip("requires the `ray` extra")
    setup_script = "; ".join(f"ip address add {address}/32 dev lo" for address in (HEAD_IP, WORKER_IP))
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,
        ExitStack() as stack,
        IsolatedHost(setup_script) as host,
    ):
        cluster = IsolatedCluster(host, stack, Path(directory), tmp_path_factory.getbasetemp())
        cluster.start_node(HEAD_IP)
        cluster.worker_node = cluster.start_node(WORKER_IP)
        yield cluster


def load_verdicts(run_directory):
    return {
        result.key: (
            result.status,
            result.reward,
            result.checks,
            result.reason,
            result.sandbox,
            result.tool_calls,
        )
        for result in Run.open(run_directory).results
    }


def read_trial_files(run_directory):
    """Return the content of each trial file, or None for a file that contains timestamps."""
    timestamped_names = "trace.jsonl", "result.json", "evidence.json", "rulings.json"
    return {
        path.relative_to(run_directory): None if path.name in timestamped_names else path.read_bytes()
        for path in run_directory.glob("trials/**/*")
        if path.is_file()
    }


def write_model_suite(write_files, case_count):
    """Write a suite and a price file. Return the suite's path, then the arguments for the model agent."""
    cases = [
        {"id": f"c{index}", "prompt": "Go.", "expected": {"answer": "done"}} for index in range(case_count)
    ]
    suite_json = json.dumps({"id": "asks", "cases": cases})
    root = write_files({"asks.json": suite_json, "prices.yaml": "m: {input: 0, output: 1000}"})
    agent_arguments = "--agent", "model", "--model", "m", "--sandbox", "none"
    return root / "asks.json", *agent_arguments, "--prices", root / "prices.yaml"


def test_verdicts_and_files_equal_those_of_local_run(
    cluster, write_script_tasks, write_files, run_evaluation, tmp_path
):
    agent_directory = (
        write_files({"agent/big.bin": os.urandom(9_000_000), "agent/.env": "KEY=stays-at-home"}) / "agent"
    )
    scripts = {
        "honest": f"cp /agent/big.bin .; cat seed.txt; {HONEST_SCRIPT}",
        "idle": "ls -A /agent; exit 3",
    }
    flaky_tool_files = build_mock_files(ping={"response": "pong", "error_rate": 0.5})
    flaky_tool_files |= build_expected_files(answer="pong")
    paths = [
        write_script_tasks(scripts, SCRIPT_VERIFIER_FILES | {"environment/seed.txt": "seed"}),
        write_script_tasks({"flaky": "tool ping"}, flaky_tool_files, attempts=6),
        write_script_tasks({"online": "true"}, agent={"network_mode": "public"}),
        write_script_tasks({"broken": "true"}, {"verifier/test.sh": "true"}),
    ]
    arguments = [
        "--agent-cmd",
        RUN_PROMPT_COMMAND,
        "--agent-dir",
        agent_directory,
        "--sandbox",
        "bubblewrap",
        "--seed",
        1,
        "--jobs",
        2,
    ]
    local_run = run_evaluation(
        paths, agent_cmd=RUN_PROMPT_COMMAND, agent_dir=agent_directory, sandbox="bubblewrap", seed=1
    )
    with cluster.start_run(*paths, *arguments, "--out", tmp_path / "out") as process:
        wait_for_exit(process, local_run.exit_code)
    assert {result.status for result in local_run.results} == {"passed", "failed", "skipped", "error"}
    assert load_verdicts(tmp_path / "out") == load_verdicts(local_run.folder)
    assert read_trial_files(tmp_path / "out") == read_trial_files(local_run.folder)
    assert list(cluster.directory.glob("*/proctor-*")) == []


def test_artifact_path_too_long_for_driver_is_still_graded_as_failure(cluster, write_script_tasks, tmp_path):
    deep_tree_script = build_python_command(
        "import os",
        "for _ in range(19): os.mkdir('d' * 200); os.chdir('d' * 200)",
        "for n in range(1, 250): open('f' * n, 'w').close()",
    )
    arguments = (
        write_script_tasks({"deep": deep_tree_script}),
        "--agent-cmd",
        RUN_PROMPT_COMMAND,
        "--sandbox",
        "bubblewrap",
    )
    out = tmp_path / ("o" * 100)
    with cluster.start_run(*arguments, "--out", out) as process:
        wait_for_exit(process, 1)
    assert_outcomes(load_trials(out), FAILED)


def test_docker_tasks_run_on_nodes(cluster, docker, base_image, write_script_tasks, run_evaluation, tmp_path):
    image_task_files = SCRIPT_VERIFIER_FILES | {
        "environment/Dockerfile": f"FROM {base_image}\nCOPY seed.txt /\n",
        "environment/seed.txt": "seed",
    }
    suite = write_script_tasks(
        {"honest": f"grep seed /seed.txt && {HONEST_SCRIPT}", "idle": "true"}, image_task_files
    )
    with cluster.start_run(
        ".", "--agent-cmd", RUN_PROMPT_COMMAND, "--out", tmp_path / "out", cwd=suite
    ) as process:
        assert "proctor-worker" not in wait_for_exit(process, 1)
    assert_outcomes(load_trials(tmp_path / "out"), FAILED, honest=PASSED)
    assert Run.open(tmp_path / "out").record.sandbox == "docker"


def test_budget_is_enforced_across_nodes_and_api_key_is_never_stored(cluster, write_files, tmp_path):
    arguments = *write_model_suite(write_files, 12), "--out", tmp_path / "out", "--record", "calls"
    with cluster.serve_model(ScriptedReply("done", usage=(1, 1000), delay=0.05)) as model:
        with cluster.start_run(*arguments, "--max-cost", 5, env=model.env, cwd=tmp_path) as process:
            output = wait_for_exit(process, 3)
        assert (
            len(model.requests) == 5
            and model.requests[0].headers["authorization"] == f"Bearer {SCRIPTED_API_KEY}"
        )
    results = Run.open(tmp_path / "out").results
    assert [result.cost_usd for result in results if result.status == "passed"] == [1] * 5
    assert all("--max-cost" in result.reason for result in results if result.status != "passed")
    stored_paths = [
        path for directory in (cluster.directory, tmp_path) for path in directory.rglob("*") if path.is_file()
    ]
    assert any(path.name == "raylet.out" for path in stored_paths)
    assert (
        SCRIPTED_API_KEY not in output
        and [path for path in stored_paths if SCRIPTED_API_KEY.encode() in path.read_bytes()] == []
    )

    with cluster.start_run(
        *write_model_suite(write_files, 12), "--out", tmp_path / "again", "--replay", tmp_path / "calls"
    ) as process:
        assert f"not recorded in {tmp_path}/calls/" in " ".join(wait_for_exit(process, 3).split())
    passed_tasks = [
        [result.task for result in Run.open(tmp_path / out).results if result.reward]
        for out in ("out", "again")
    ]
    assert passed_tasks[0] == passed_tasks[1]


def test_extra_attempts_run_on_nodes_within_the_budget(cluster, write_files, tmp_path):
    entries = {f"asks/c{index}": {"status": "passed", "passes": 1, "graded": 1} for index in range(2)}
    (tmp_path / "baseline.json").write_text(json.dumps({"run": "r", "agents": {"m": entries}}))
    arguments = *write_model_suite(write_files, 2), "--baseline", "baseline.json", "--max-cost", 5
    with cluster.serve_model(ScriptedReply("no", usage=(1, 1000))) as model:
        with cluster.start_run(*arguments, "--out", "out", env=model.env, cwd=tmp_path) as process:
            assert "unconfirmed" in wait_for_exit(process, 1)
        assert len(model.requests) == 5
    run = Run.open(tmp_path / "out")
    graded_trials = [trial for trial in run.confirmations if trial.status == "failed"]
    assert (len(run.results), len(graded_trials), run.summary.agents[0].rates.cost_usd) == (2, 3, 2)
    assert all((run.folder / trial.folder / "evidence.json").exists() for trial in graded_trials)


def test_jobs_can_exceed_ray_default_call_limit(cluster, write_files, tmp_path):
    arguments = [
        write_model_suite(write_files, 1)[0],
        "--agent",
        "nop",
        "--sandbox",
        "none",
        "--attempts",
        2100,
        "--jobs",
        1050,
    ]
    with cluster.start_run(*arguments, "--timeout", "5m", "--out", tmp_path / "out") as process:
        wait_for_exit(process, 1)
    assert [result.reward for result in Run.open(tmp_path / "out").results] == [0] * 2100


def test_no_trial_is_lost_when_worker_and_then_driver_are_killed(cluster, write_script_tasks, tmp_path):
    slow_suite = write_script_tasks(
        {"a": "tool ping"},
        build_mock_files(ping={"response": 1, "latency_ms": 1000}) | build_expected_files(answer="1"),
    )
    arguments = [
        slow_suite,
        "--agent-cmd",
        RUN_PROMPT_COMMAND,
        "--sandbox",
        "bubblewrap",
        "--attempts",
        12,
        "--jobs",
        1,
        "--resume",
    ]
    out = tmp_path / "out"
    with cluster.start_run(*arguments, "--out", out) as process:
        wait_until(lambda: snapshot_finished_trials(out) or process.poll() is not None)
        subprocess.run(
            cluster.host.wrap_command("sh", "-c", f"kill -9 {' '.join(cluster.list_worker_pids())}"),
            check=True,
        )
        wait_until(lambda: any(result.retries for result in Run.open(out).results if result.reward))
    graded_snapshot = {
        directory: trial_files
        for directory, trial_files in snapshot_finished_trials(out).items()
        if load_result(directory).reward
    }
    assert 1 < len(graded_snapshot) < 12
    wait_until(lambda: not cluster.list_worker_pids())
    with cluster.start_run(*arguments, "--out", out) as process:
        wait_for_exit(process)
    assert [result.reward for result in Run.open(out).results] == [1] * 12
    assert (
        snapshot_finished_trials(out).items() >= graded_snapshot.items()
        and list(cluster.directory.glob("*/proctor-*")) == []
    )


def test_sigterm_stops_workers(cluster, write_files, tmp_path):
    with cluster.serve_model("done", ScriptedReply("done", gate=threading.Event())) as model:
        arguments = *write_model_suite(write_files, 4), "--jobs", 1, "--out", tmp_path / "out"
        with cluster.start_run(*arguments, env=model.env) as process:
            wait_until(lambda: len(model.requests) == 3 or process.poll() is not None)
            os.kill(*list_child_pids(process.pid), signal.SIGTERM)
            wait_for_exit(process, 130)
    statuses = sorted(result.status for result in Run.open(tmp_path / "out").results)
    assert statuses == ["cancelled", "cancelled", "passed", "skipped"]
    assert list(cluster.directory.glob("*/proctor-*")) == []


def test_trial_on_lost_node_is_retried_on_new_node(cluster, write_files, tmp_path):
    reply_gate = threading.Event()
    with cluster.serve_model(ScriptedReply("done", gate=reply_gate)) as model:
        arguments = (
            *write_model_suite(write_files, 4),
            "--jobs",
            1,
            "--max-cost",
            1000,
            "--out",
            tmp_path / "out",
        )
        with cluster.start_run(*arguments, env=model.env) as process:
            wait_until(lambda: len(model.requests) == 2 or process.poll() is not None)
            os.kill(*list_child_pids(*list_child_pids(cluster.worker_node.pid)), signal.SIGKILL)
            cluster.worker_node = cluster.start_node(WORKER_IP)
            wait_until(lambda: len(model.requests) == 3 or process.poll() is not None)
            reply_gate.set()
            assert f"the worker on {WORKER_IP} was lost" in wait_for_exit(process)
    results = Run.open(tmp_path / "out").results
    assert sorted((result.reward, result.retries) for result in results) == [(1, 0)] * 3 + [(1, 1)]
    assert len(model.requests) == 5 and list(cluster.directory.glob("*/proctor-*")) == []
    with closing(sqlite3.connect(tmp_path / LEDGER_FILE_NAME)) as ledger:
        [(spent_usd,)] = ledger.execute("SELECT total(usd) FROM spend")
    assert spent_usd > sum(result.cost_usd for result in results) + 1, (
        "the lost call must be charged at its reservation"
    )


def test_faulty_node_is_reported_and_its_trial_is_retried(cluster, write_script_tasks, tmp_path):
    faulty_node = cluster.start_node(WORKER_IP, PROCTOR_CACHE="/proc/no-cache")
    slow_suite = write_script_tasks(
        {"a": "tool ping"},
        build_mock_files(ping={"response": 1, "latency_ms": 300}) | build_expected_files(answer="1"),
    )
    arguments = (
        slow_suite,
        "--agent-cmd",
        RUN_PROMPT_COMMAND,
        "--sandbox",
        "bubblewrap",
        "--attempts",
        12,
        "--jobs",
        1,
    )
    try:
        with cluster.start_run(*arguments, "--out", tmp_path / "out") as process:
            output = " ".join(wait_for_exit(process).split())
    finally:
        os.kill(*list_child_pids(*list_child_pids(faulty_node.pid)), signal.SIGKILL)
    assert (
        output.count("another node completed") == 1 and f"on {WORKER_IP}: cannot use /proc/no-cache" in output
    )
    results = Run.open(tmp_path / "out").results
    assert sorted((result.reward, result.retries) for result in results) == [(1, 0)] * 11 + [(1, 1)]


def test_trial_retried_on_another_node_includes_first_cost(cluster, write_files, tmp_path):
    reply_gate = threading.Event()
    node_directory = cluster.directory / WORKER_IP
    with cluster.serve_model(ScriptedReply("done", usage=(1, 1000), gate=reply_gate)) as model:
        with cluster.start_run(
            *write_model_suite(write_files, 2), "--jobs", 1, "--out", tmp_path / "out", env=model.env
        ) as process:
            wait_until(lambda: len(model.requests) == 2 or process.poll() is not None)
            [directory] = node_directory.glob("proctor-worker-*/out/trials/*/*/*/1")
            (directory / "evidence.json").mkdir()  # A directory at this path makes the write fail.
            reply_gate.set()
            wait_for_exit(process)
        assert len(model.requests) == 3
    assert sorted(result.cost_usd for result in Run.open(tmp_path / "out").results) == [1, 2]


@pytest.mark.parametrize("address", ["127.0.0.1:1", "local"])
def test_address_without_cluster_is_rejected(cluster, write_files, tmp_path, address):
    with cluster.start_run(
        write_model_suite(write_files, 1)[0], "--agent", "nop", "--out", tmp_path / "out", "--ray", address
    ) as process:
        assert "ray start --head" in wait_for_exit(process, 2)
    assert not (tmp_path / "out").exists()
