"""Behaviour that differs between container engines, unless Proctor makes it the same."""

import asyncio
import json
import os
import secrets
import subprocess
from contextlib import AsyncExitStack

import pytest
from docker import APIClient
from docker.utils import version_lt

from proctor import Options, UsageError, run
from proctor.runner.run import Observer
from proctor.sandbox.docker import backend
from proctor.sandbox.docker.builder import ImageBuilder
from proctor.sandbox.docker.engine import DockerEngine
from proctor.tasks.model import Environment, PhaseSettings
from tests.support.harbor_tasks import build_reward_script, get_rewards
from tests.support.script_tasks import ERROR, PASSED, assert_outcomes

ALLOCATE_COMMAND = "python3 -c 'data = b\"x\" * (200 << 20)'"
LISTEN_SCRIPT = """python3 -c '
import os, socket, time
server = socket.create_server(("", 8000))
os.fork() or time.sleep(60)'"""
CONNECT_CODE = """
import socket, sys
client = socket.socket()
client.settimeout(1)
print(client.connect_ex((sys.argv[1], 8000)) == 0)
"""
BUILDKIT_INSTRUCTIONS = """
ARG TARGETOS
COPY --chmod=751 data /data
RUN --mount=type=bind,source=data,target=/mounted cp /mounted /copy
RUN <<EOF
echo $TARGETOS $(stat -c %a /data) $(cat /copy) > /built
EOF
"""


class NoteCollector(Observer):
    def __init__(self):
        self.notes = []

    def note(self, message):
        self.notes.append(message)


@pytest.fixture
def run_oracles(write_files, tmp_path, base_image):
    """run_oracles({name: solve_script}, condition, ...) runs Harbor tasks. It returns results and notes."""

    def run_oracles(solutions, condition, instructions="", toml="", extra_files=None):
        for name, solution in solutions.items():
            files = {
                "task.toml": f"[environment]\n{toml}",
                "instruction.md": "Do it.",
                "environment/Dockerfile": f"FROM {base_image}\n{instructions}",
                "solution/solve.sh": solution,
                "tests/test.sh": build_reward_script(condition),
                **(extra_files or {}),
            }
            write_files({f"set/{name}/{path}": content for path, content in files.items()})
        collector = NoteCollector()
        options = Options(agent="oracle", sandbox="docker", out=tmp_path / secrets.token_hex(4), jobs=4)
        results = run(tmp_path / "set", options, collector).results
        return {result.task: result for result in results}, "\n".join(collector.notes)

    return run_oracles


def is_podman():
    return "BuildahVersion" in DockerEngine().api.info()


@pytest.mark.engines
def test_buildkit_dockerfile_is_built_or_refused_before_building(run_oracles, monkeypatch):
    def run_task():
        token = secrets.token_hex(4)
        condition = f"grep -qx 'linux 751 {token}' /built"
        results, notes = run_oracles(
            {"task": "true"}, condition, BUILDKIT_INSTRUCTIONS, extra_files={"environment/data": token}
        )
        return results["task"], notes

    has_buildx = subprocess.run(["docker", "buildx", "version"], capture_output=True).returncode == 0
    if is_podman() or (has_buildx and not version_lt(DockerEngine().api.api_version, "1.42")):
        result, _ = run_task()
        assert result.reward == 1, result.why
    if not is_podman():
        monkeypatch.setattr(ImageBuilder, "_has_buildx", False)
        result, notes = run_task()
        assert (result.status, "Building" in notes) == ("skipped", False)
        assert "Dockerfile:3: the automatic argument TARGETOS needs BuildKit" in result.reason


@pytest.mark.engines
def test_harbor_agent_may_recover_from_reaching_a_limit(run_oracles):
    write_file = "head -c 30000000 /dev/zero > /big; sleep 0.3"
    solutions = {
        "memory": f"{ALLOCATE_COMMAND} || touch /solved",
        "temporary-file": f"{write_file}; rm /big; touch /solved",
        "remaining-file": f"{write_file}; touch /solved",
    }
    results, _ = run_oracles(solutions, "[ -e /solved ]", toml="memory_mb = 64\nstorage_mb = 16")
    assert get_rewards(results) == {"memory": 1, "temporary-file": 1, "remaining-file": 0}
    assert "storage_mb" in results["remaining-file"].reason


@pytest.mark.engines
def test_concurrent_public_sandboxes_cannot_reach_each_other(docker):
    async def list_connection_results():
        docker_backend = backend.DockerBackend(None, {}, print)
        environment, phase = Environment(), PhaseSettings(network_mode="public")
        async with AsyncExitStack() as stack:
            stack.push_async_callback(docker_backend.close)
            image = await docker_backend.prepare_image(environment, None, [])
            server, client = [
                await stack.enter_async_context(docker_backend.start_sandbox(image, environment, phase))
                for _ in range(2)
            ]
            holder = docker_backend.engine.api.inspect_container(server.network_mode.partition(":")[2])
            [network] = holder["NetworkSettings"]["Networks"].values()
            await server.capture_output(["sh", "-c", LISTEN_SCRIPT], "root", 60)
            argv = ["python3", "-c", CONNECT_CODE, network["IPAddress"]]
            return [(await sandbox.capture_output(argv, "root", 60))[1] for sandbox in (server, client)]

    assert asyncio.run(list_connection_results()) == ["True\n", "False\n"]


def test_large_file_does_not_count_as_memory(run_scripts, sandbox):
    scripts = {"task": "head -c 100000000 /dev/zero > data && sleep 0.3"}
    files = {"verifier/test.sh": build_reward_script("[ $(wc -c < data) = 100000000 ]")}
    assert_outcomes(run_scripts(sandbox, scripts, files, environment={"memory_mb": 64}), PASSED)


@pytest.mark.engines
def test_oom_kill_below_the_limit_is_retried_and_then_an_error(run_scripts, docker, monkeypatch):
    # A limit that is far below memory_mb kills as the machine's OOM killer does, without harming the machine.
    config = {"Memory": 64 << 20, "MemorySwap": 64 << 20}
    monkeypatch.setattr(backend, "_build_resource_config", lambda _: dict(config))
    [trial] = run_scripts(docker, {"task": f"{ALLOCATE_COMMAND}; echo done"}).values()
    if DockerEngine().api.info().get("CgroupVersion") == "2":  # It counts this as the cgroup's own OOM event.
        assert "memory_mb" in trial.failure_reasons
    else:
        assert (trial.outcome, trial.result.retries) == (ERROR, 2)
        assert "ran out of memory" in trial.result.retry_reason
        assert "the machine ran out of memory" in trial.failure_reasons


def test_engine_warning_and_failed_credential_helper_are_reported_once(run_oracles, tmp_path, monkeypatch):
    create_container = APIClient.create_container_from_config

    def create_container_with_warning(*arguments, **options):
        return create_container(*arguments, **options) | {"Warnings": ["Limitation discarded."]}

    monkeypatch.setattr(APIClient, "create_container_from_config", create_container_with_warning)
    monkeypatch.setattr(ImageBuilder, "_has_buildx", False)
    helper = tmp_path / "docker-credential-broken"
    helper.write_text("#!/bin/sh\necho the token has expired; exit 1")
    helper.chmod(0o755)
    (tmp_path / "config.json").write_text(json.dumps({"credHelpers": {"registry.invalid": "broken"}}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    results, notes = run_oracles({"a": "true", "b": "true"}, "true", f"ENV TOKEN={secrets.token_hex(4)}")
    assert get_rewards(results) == {"a": 1, "b": 1}
    assert (notes.count("Limitation discarded"), notes.count("the token has expired")) == (1, 1)


@pytest.mark.engines
def test_image_must_match_the_default_platform(run_scripts, docker, base_image, monkeypatch):
    def run_on_platform(platform):
        monkeypatch.setenv("DOCKER_DEFAULT_PLATFORM", platform)
        return run_scripts(docker, {"task": "echo done"}, environment={"image": base_image})["task"]

    assert run_on_platform(f"linux/{os.uname().machine}").outcome == PASSED
    assert "for linux/s390x was not found locally" in run_on_platform("linux/s390x").failure_reasons


def test_ssh_address_is_named_as_the_cause(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "ssh://user@localhost")
    monkeypatch.delattr("docker.api.client.SSHHTTPAdapter", raising=False)
    with pytest.raises(UsageError, match=r"ssh:// is not supported, so run `ssh -NL"):
        DockerEngine()
