"""Measures trial throughput and tool call latency, relative to the Docker engine and a loopback server."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import docker
from common import (
    PROCTOR_COMMAND,
    BenchmarkRow,
    get_default_image_tag,
    measure_process,
    measure_proctor_run,
    write_files,
    write_suite,
)

TRIAL_COUNT = 200

CALL_LATENCY_CODE = """
import http.client, json, os, socket, statistics, subprocess, time
import proctor

def measure_median_ms(call, call_count):
    durations = []
    for _ in range(call_count):
        start_time = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations) * 1000

def build_sender(port, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    def send_request():
        connection.request("POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        assert b"Oslo" in connection.getresponse().read()
    return send_request

def run_tool_command():
    subprocess.run(["tool", "find"], capture_output=True, check=True)

listener = socket.create_server(("127.0.0.1", 0))
if os.fork() == 0:
    peer = listener.accept()[0]
    while data := peer.recv(65536):
        if data.endswith(b"}"):
            peer.send(b"HTTP/1.1 200 OK\\r\\nContent-Length: 4\\r\\n\\r\\nOslo")
    os._exit(0)

port = int(os.environ["PROCTOR_URL"].rpartition(":")[2])
message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "find", "arguments": {}}}
print(json.dumps({
    "baseline": measure_median_ms(build_sender(listener.getsockname()[1], "/", {}), 1000),
    "HTTP": measure_median_ms(build_sender(port, "/tools/find", {}), 1000),
    "MCP": measure_median_ms(build_sender(port, "/mcp", message), 1000),
    "the Python client": measure_median_ms(lambda: proctor.call("find"), 1000),
    "`tool`": measure_median_ms(run_tool_command, 50),
}))
"""

SLOW_CALLS_CODE = """
import json, time, proctor  # Import json first, so that the first call does not include that time.
for _ in range(6):
    start_time = time.perf_counter()
    proctor.call("find")
    print(time.perf_counter() - start_time)
"""


def measure_container_rate(image: str, container_count: int = 64) -> float:
    """Return no-op containers per second, four concurrently, all sharing an idle container's network."""
    api = docker.from_env().api

    def start_container(command: list[str], network_mode: str) -> str:
        host_config = api.create_host_config(network_mode=network_mode, log_config={"type": "none"})
        container_id = api.create_container(image, command, host_config=host_config)["Id"]
        api.start(container_id)
        return str(container_id)

    def run_noop_container(_: int) -> None:
        container_id = start_container(["true"], f"container:{network_container_id}")
        api.wait(container_id)
        api.remove_container(container_id)

    network_container_id = start_container(["sleep", "600"], "none")
    try:
        start_time = time.perf_counter()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(run_noop_container, range(container_count)))
        return container_count / (time.perf_counter() - start_time)
    finally:
        api.remove_container(network_container_id, force=True)


def measure_trial_rate(temp_directory: Path, sandbox: str, container_rate: float) -> BenchmarkRow:
    options = ["--agent", "oracle", "--sandbox", sandbox]
    measure_proctor_run(temp_directory, write_suite(temp_directory / "one.json", 1), *options)  # Warm-up.
    run = measure_proctor_run(
        temp_directory, write_suite(temp_directory / "many.json", TRIAL_COUNT), *options
    )
    rate = TRIAL_COUNT / run.duration_sec
    return (
        f"{TRIAL_COUNT} trials in {sandbox}, whole process",
        f"{rate:.1f} per second, {rate / container_rate:.0%} of the engine's rate",
    )


def run_agent_code(temp_directory: Path, suite_path: Path, code: str, *options: object) -> list[str]:
    """Run the Python `code` as the agent on `suite_path`, and return its stdout for each trial."""
    agent_directory = write_files(temp_directory / "agent", {"agent.py": code})
    agent_options = ["--agent-dir", agent_directory, "--agent-cmd", "python3 /agent/agent.py"]
    return measure_proctor_run(temp_directory, suite_path, *agent_options, *options).read_agent_outputs()


def measure_call_latency(temp_directory: Path, sandbox: str) -> Iterator[BenchmarkRow]:
    suite_path = write_suite(temp_directory / "one.json", 1)
    [output] = run_agent_code(temp_directory, suite_path, CALL_LATENCY_CODE, "--sandbox", sandbox)
    latency_by_interface = json.loads(output)
    baseline_ms = latency_by_interface.pop("baseline")
    for interface, latency_ms in latency_by_interface.items():
        yield (
            f"  a call through {interface}",
            f"{latency_ms - baseline_ms:.2f} ms added, {latency_ms / baseline_ms:.1f}x a minimal server",
        )


def measure_latency_accuracy(temp_directory: Path, sandbox: str) -> BenchmarkRow:
    """Compare the latency that 64 concurrent agents observe with the mock's configured latency."""
    suite_path = write_suite(temp_directory / "slow.json", 64, {"response": "ok", "latency_ms": 2000})
    outputs = run_agent_code(temp_directory, suite_path, SLOW_CALLS_CODE, "--sandbox", sandbox, "--jobs", 64)
    latencies_sec = [float(line) for output in outputs for line in output.split()]
    p95_sec = statistics.quantiles(latencies_sec, n=20)[-1]
    return "  64 agents on 2 s tools, observed p95", f"{p95_sec / 2:.3f}x"


def measure_startup() -> BenchmarkRow:
    baseline_sec = min(
        measure_process([sys.executable, "-c", "import typer"]).duration_sec for _ in range(10)
    )
    help_sec = min(measure_process([*PROCTOR_COMMAND, "--help"]).duration_sec for _ in range(10))
    return "proctor --help", f"{help_sec * 1000:.0f} ms, {help_sec / baseline_sec:.1f}x importing typer"


def run_benchmarks() -> Iterator[BenchmarkRow]:
    container_rate = measure_container_rate(get_default_image_tag())
    yield "the engine alone, containers in a shared network", f"{container_rate:.1f} per second"
    with tempfile.TemporaryDirectory() as temp_path:
        temp_directory = Path(temp_path)
        for sandbox in "docker", "bubblewrap":
            yield measure_trial_rate(temp_directory, sandbox, container_rate)
            yield from measure_call_latency(temp_directory, sandbox)
            yield measure_latency_accuracy(temp_directory, sandbox)
    yield measure_startup()
