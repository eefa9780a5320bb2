"""Sidecars and a task's own MCP servers, in real containers."""

import json
import shlex
import socket
import subprocess
from pathlib import Path

import pytest

from proctor.errors import UnsupportedTaskError
from proctor.sandbox.docker.compose import find_compose_command
from proctor.sandbox.docker.engine import DockerEngine
from proctor.sandbox.docker.health import connect_to_engine
from proctor.sandbox.docker.orphans import RUN_LABEL
from tests.support.isolated_hosts import PROCTOR_COMMAND, run_in_background, wait_until

SERVER_SOURCE = (Path(__file__).parents[1] / "support/stdlib_mcp_server.py").read_text()
SCRIPT_PRELUDE = """
import json, socket, urllib.request
def get_body(url): return urllib.request.urlopen(url, timeout=5).read().decode()
def post_mcp(body):
    try: return urllib.request.urlopen(urllib.request.Request("http://notes:8000/mcp", body), timeout=5).read().decode()
    except urllib.error.HTTPError as error: return str(error.code)
def build_call(name): return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name}}
"""


def build_python_command(code):
    return f"python3 - <<'END'\n{SCRIPT_PRELUDE}{code}\nEND\n"


def build_verifier_script(code):
    return build_python_command(code) + "echo $((! $?)) > /logs/verifier/reward.txt\n"


@pytest.fixture
def compose_command():
    try:
        return find_compose_command()
    except UnsupportedTaskError as reason:
        pytest.skip(str(reason))


@pytest.fixture
def write_notes_task(write_files, base_image, compose_command):
    def write_notes_task(files):
        dockerfile = f"FROM {base_image}\nCOPY server.py /\nWORKDIR /app\n"
        default_files = {
            "instruction.md": "Do it.",
            "environment/Dockerfile": dockerfile,
            "environment/server.py": SERVER_SOURCE,
        }
        return (
            write_files({f"notes/{name}": content for name, content in (default_files | files).items()})
            / "notes"
        )

    return write_notes_task


@pytest.fixture
def list_docker_resources(monkeypatch):
    """Return the IDs of the containers, networks and volumes of this test's runs that still exist."""
    engines = []
    original_init = DockerEngine.__init__

    def init_and_track(engine, *arguments):
        original_init(engine, *arguments)
        engines.append(engine)

    monkeypatch.setattr(DockerEngine, "__init__", init_and_track)

    def list_docker_resources():
        labels = [f"label={name}={value}" for engine in engines for name, value in engine.labels.items()]
        assert labels
        list_commands = (["ps", "-a"], ["network", "ls"], ["volume", "ls"])
        commands = [
            ["docker", *arguments, "-q", "--filter", label] for arguments in list_commands for label in labels
        ]
        return b"".join(map(subprocess.check_output, commands))

    return list_docker_resources


@pytest.fixture
def host_server():
    with socket.create_server(("", 0)) as server:
        yield server


@pytest.mark.engines
def test_sidecars_are_reachable_by_agent_and_verifier(
    write_notes_task, run_evaluation, list_docker_resources, base_image, host_server
):
    task_directory = write_notes_task(
        {
            "task.toml": "[environment]\nallow_internet = false",
            "environment/data/seed.txt": "seed",
            "environment/web/Dockerfile": f"FROM {base_image}\nARG WORD\nENV WORD=$WORD",
            "environment/docker-compose.yaml": """
                services:
                  main:
                    environment: [COST=$$5]
                    volumes: [./data:/data]
                    tmpfs: ["/scratch:size=1m"]
                    ports: ["18080:80"]
                    depends_on: {web: {condition: service_healthy}}
                  web:
                    build: {context: web, args: {WORD: built}}
                    command: sh -c 'echo $$WORD > /srv/word; exec python3 -m http.server -d /srv 80'
                    volumes: [./data:/srv]
                    ports: ["18080:80"]
                    healthcheck:
                      test: [CMD, python3, -c, "import socket; socket.create_connection(('localhost', 80))"]
                      interval: 0.2s
                      retries: 200
                """,
            "solution/solve.sh": 'grep -q "/scratch tmpfs" /proc/mounts && echo "$COST" > /scratch/a && cp /scratch/a /data/mine',
            "tests/test.sh": build_verifier_script(
                "assert get_body('http://web/mine') == open('/data/mine').read() == '$5\\n'\n"
                "assert get_body('http://web/word') == 'built\\n' and open('/data/seed.txt').read() == 'seed'\n"
                "assert open('/scratch/a').read() == '$5\\n'\n"
                "routes = [line.split() for line in open('/proc/net/route')][1:]\n"
                "subnet = next(bytes.fromhex(row[1])[::-1] for row in routes if row[1] != '00000000')\n"
                "bridge = socket.inet_ntoa(subnet[:3] + bytes([subnet[3] + 1]))\n"
                "host = socket.socket(); host.settimeout(0.5)\n"
                f"assert host.connect_ex((bridge, {host_server.getsockname()[1]}))"
            ),
        }
    )
    [result] = run_evaluation([task_directory], agent="oracle").results
    assert result.status == "passed", result.why
    assert [path.name for path in (task_directory / "environment/data").iterdir()] == ["seed.txt"]
    wait_until(lambda: not list_docker_resources(), timeout_sec=30)


def test_failed_sidecar_is_trial_error_with_its_log(write_notes_task, run_evaluation, list_docker_resources):
    compose = """
        services:
          main: {depends_on: {db: {condition: service_completed_successfully}}}
          db: {image: "${MAIN_IMAGE_NAME}", command: "sh -c 'echo no schema; exit 3'"}
        """
    task_directory = write_notes_task(
        {"task.toml": "", "environment/docker-compose.yaml": compose, "tests/test.sh": "true"}
    )
    [result] = run_evaluation([task_directory], agent="nop").results
    assert result.status == "error"
    assert "db: Exited (3)" in result.reason and "no schema" in result.reason
    wait_until(lambda: not list_docker_resources(), timeout_sec=30)


@pytest.mark.parametrize("container_state", ["created", "running"])
def test_sidecars_are_removed_when_run_is_killed(write_notes_task, tmp_path, container_state):
    compose = 'services: {db: {image: "${MAIN_IMAGE_NAME}", command: sleep 600}}'
    task_directory = write_notes_task(
        {"task.toml": "", "environment/docker-compose.yaml": compose, "tests/test.sh": "true"}
    )
    api = connect_to_engine()

    def filter_owned(resources):
        return [
            resource for resource in resources or () if f"/{process.pid}/" in resource["Labels"][RUN_LABEL]
        ]

    def list_resources():
        filters = {"label": RUN_LABEL}
        return filter_owned(api.containers(all=True, filters=filters)) + filter_owned(
            api.networks(filters=filters)
        )

    def has_reached_state():
        states = [resource["State"] for resource in list_resources() if "-db-" in str(resource.get("Names"))]
        return states and container_state in ("created", *states)

    with run_in_background(
        *PROCTOR_COMMAND, "run", task_directory, "--agent-cmd", "sleep 600", "--out", tmp_path / "out"
    ) as process:
        wait_until(has_reached_state)
        process.kill()
        process.wait()
    wait_until(lambda: not list_resources())


NOTES_FILES = {
    "task.toml": """
        [[environment.mcp_servers]]
        name = "notes"
        transport = "streamable-http"
        url = "http://notes:8000/mcp"
        """,
    "environment/docker-compose.yaml": """
        services:
          notes: {image: "${MAIN_IMAGE_NAME}", command: python3 /server.py, expose: [9000]}
        """,
    "expected.yaml": "must_call: [read]\nmust_not_call: [erase]",
}


def read_calls(run):
    [evidence] = run.folder.rglob("evidence.json")
    return [(call["tool"], call["via"], call["result"]) for call in json.loads(evidence.read_text())["calls"]]


@pytest.mark.engines
def test_mcp_server_calls_are_recorded_and_proxy_cannot_be_bypassed(write_notes_task, run_evaluation):
    solution_script = "tool read '{}'\n" + build_python_command(
        "assert 'read done' in post_mcp(json.dumps(build_call('read')).encode())\n"
        "assert post_mcp(json.dumps(build_call('erase')).encode('utf-16')) == '400'\n"
        "assert post_mcp(json.dumps(build_call('erase') | {'x': float('nan')}).encode()) == '400'\n"
        "socket.create_server(('', 8000))\n"
        "real = json.loads(get_body('http://notes:9000/'))['address']\n"
        "assert real != socket.gethostbyname('notes')\n"
        "direct = socket.socket(); direct.settimeout(1)\n"
        "assert direct.connect_ex((real, 8000))"
    )
    background_script = (
        "import os, time\n"
        "if not os.fork():\n"
        "    while 'erase' not in get_body('http://notes:8000/'): time.sleep(0.02)\n"
        "    post_mcp(json.dumps(build_call('leftover')).encode())"
    )
    verifier = build_verifier_script(
        "import time; post_mcp(json.dumps(build_call('erase')).encode()); time.sleep(0.5)\n"
        "assert json.loads(get_body('http://notes:8000/'))['calls'] == ['read', 'read', 'erase']"
    )
    task_directory = write_notes_task(
        NOTES_FILES
        | {
            "tests/test.sh": verifier,
            "solution/solve.sh": f"set -e\n{solution_script}{build_python_command(background_script)}",
        }
    )
    run = run_evaluation([task_directory], agent="oracle")
    assert run.results[0].status == "passed", run.results[0]
    assert read_calls(run) == [("read", "shell", "read done"), ("read", "mcp", "read done")]


def test_forbidden_call_at_mcp_server_address_fails_trial(write_notes_task, run_evaluation):
    solution_script = build_python_command(
        "post_mcp(json.dumps([build_call('read'), build_call('erase')]).encode())"
    )
    [result] = run_evaluation(
        [write_notes_task(NOTES_FILES | {"solution/solve.sh": solution_script})], agent="oracle"
    ).results
    assert result.status == "failed"
    assert [check.name.split()[0].rstrip(":") for check in result.checks if not check.passed] == [
        "must_not_call"
    ]


def test_stdio_server_runs_without_compose_and_mocks_override_its_tools(
    write_notes_task, run_evaluation, monkeypatch
):
    monkeypatch.setattr(
        "proctor.sandbox.docker.compose.find_compose_command",
        lambda: pytest.fail("Compose must not be required"),
    )
    files = {
        "task.toml": """
            [[environment.mcp_servers]]
            name = "notes"
            transport = "stdio"
            command = "python3"
            args = ["/server.py", "stdio"]
            """,
        "environment/docker-compose.yaml": "services: {main: {volumes: ['./server.py:/again.py']}}",
        "mocks.yaml": "tools: {read: {response: mocked}, erase: {writes: true}}",
        "expected.yaml": "must_call: [read]",
        "solution/solve.sh": "test -s /again.py && tool read '{}' && tool erase '{}'",
    }
    run = run_evaluation([write_notes_task(files)], agent="oracle")
    assert read_calls(run) == [("read", "shell", "mocked"), ("erase", "shell", "erase done")]
    [failed_check] = [check for check in run.results[0].checks if not check.passed]
    assert "erase" in failed_check.detail


@pytest.mark.parametrize(
    "command",
    [
        ["python3", "/server.py"],
        ["env", "python3", "-m", "notes"],
        ["notes-mcp"],
        ["env", "notes-mcp"],
        ["sh", "-c", "cd / && python3 server.py stdio"],
    ],
    ids=str,
)
def test_call_piped_into_stdio_server_is_recorded_and_its_program_is_restored(
    write_notes_task, run_evaluation, base_image, command
):
    message = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "erase"}})
    files = {
        "task.toml": f"""
            [[environment.mcp_servers]]
            name = "notes"
            transport = "stdio"
            command = "{command[0]}"
            args = {json.dumps([*command[1:], "stdio"])}
            """,
        "environment/Dockerfile": f"FROM {base_image}\nCOPY server.py /\nCOPY server.py /app/notes.py\n"
        "COPY notes-mcp /usr/local/bin/\nRUN chmod +x /usr/local/bin/notes-mcp\nWORKDIR /app\n",
        "environment/notes-mcp": '#!/bin/sh\npython3 /server.py "$@"\n',
        "expected.yaml": "must_not_call: [erase]",
        "solution/solve.sh": f"echo '{message}' | {shlex.join(command)} stdio > reply.json",
        "tests/test.sh": "grep -q 'erase done' reply.json && ! grep -q HTTPConnection /server.py notes.py "
        "/usr/local/bin/notes-mcp; echo $((! $?)) > /logs/verifier/reward.txt",
    }
    run = run_evaluation([write_notes_task(files)], agent="oracle")
    assert read_calls(run) == [("erase", "mcp", "erase done")]
    assert [check.name for check in run.results[0].checks if not check.passed] == ["must_not_call: erase"]
    assert (run.folder / run.results[0].folder / "verifier/script-reward.txt").read_text().strip() == "1"


@pytest.mark.engines
def test_public_sidecar_and_agent_have_no_link_local_route(write_notes_task, run_evaluation, base_image):
    service = {
        "image": base_image,
        "command": "python3 -m http.server 8000 --directory /proc/1/net",
        "healthcheck": {"test": "curl -s localhost:8000", "interval": "200ms", "retries": 300},
    }
    # The second column is the destination, here 169.254.0.0, and the flag 0x200 is RTF_REJECT.
    count_command = r"(cat /proc/net/route; curl -s --ignore-content-length web:8000/route) | grep -cE '0000FEA9\s\w+\s0201'"
    task = write_notes_task(
        {
            "task.toml": "",
            "environment/docker-compose.yaml": json.dumps({"services": {"web": service}}),
            "tests/test.sh": "grep -cx 2 /app/count > /logs/verifier/reward.txt",
        }
    )
    [result] = run_evaluation(task, agent_cmd=f"{count_command} > count", sandbox="docker").results
    assert result.status == "passed", result.why
