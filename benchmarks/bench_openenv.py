"""Measures `proctor serve --openenv`: its steps a second, and its memory with many live episodes.

For a comparison with OpenEnv's own server, set OPENENV_PYTHON to an interpreter that has `openenv`.
"""

import asyncio
import json
import os
import re
import resource
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from bench_episodes import LIVE_EPISODE_COUNT, build_suite
from common import PROCTOR_COMMAND, BenchmarkRow

SESSION_COUNT = 16
DURATION_SEC = 5
WARM_UP_SEC = 0.5
ECHO_SUITE = {
    "tools": {
        "echo": {
            "parameters": {"type": "object", "properties": {"message": {"type": "string"}}},
            "response": "{{ args.message }}",
        }
    },
    "cases": [{"id": "echo", "prompt": "Echo.", "expected": {"must_call": ["echo"]}}],
}
PEER_LABELS = {"mcp": "OpenEnv's server, an MCP echo tool", "plain": "OpenEnv's server, no tool layer"}


@dataclass
class ServerProcess:
    url: str
    process_id: int

    def read_cpu_sec(self) -> float:
        fields = Path(f"/proc/{self.process_id}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def read_peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.process_id}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


@contextmanager
def start_proctor_server(suite: dict[str, Any]) -> Iterator[ServerProcess]:
    with tempfile.TemporaryDirectory() as directory:
        suite_path = Path(directory, "suite.json")
        suite_path.write_text(json.dumps(suite))
        command = [*PROCTOR_COMMAND, "serve", str(suite_path), "--openenv"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                yield ServerProcess(process.stdout.readline().split()[-1], process.pid)
            finally:
                process.kill()


@contextmanager
def start_peer_server(python_path: str, environment_name: str) -> Iterator[ServerProcess]:
    script_path = Path(__file__).with_name("openenv_echo.py")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [python_path, str(script_path), environment_name, str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
    with process:
        try:
            yield ServerProcess(url, process.pid)
        finally:
            process.kill()


async def open_episode(client: aiohttp.ClientSession) -> aiohttp.ClientWebSocketResponse:
    connection = await client.ws_connect("/ws")
    await connection.send_json({"type": "reset", "data": {}})
    assert (await connection.receive_json())["type"] == "observation"
    return connection


async def call_tool(connection: aiohttp.ClientWebSocketResponse, name: str, **arguments: str) -> Any:
    action = {"type": "call_tool", "tool_name": name, "arguments": arguments}
    await connection.send_json({"type": "step", "data": action})
    return (await connection.receive_json())["data"]


async def send_echo_steps(connection: aiohttp.ClientWebSocketResponse, duration_sec: float) -> int:
    """Call the echo tool repeatedly for `duration_sec`, and return the number of calls."""
    step_count = 0
    deadline = time.monotonic() + duration_sec
    while time.monotonic() < deadline:
        message = f"message {step_count}"
        reply = await call_tool(connection, "echo", message=message)
        assert reply["observation"]["result"]["data"] == message, reply
        step_count += 1
    return step_count


async def measure_step_rate(server: ServerProcess) -> str:
    async with aiohttp.ClientSession(server.url) as client:
        connections = [await open_episode(client) for _ in range(SESSION_COUNT)]
        await asyncio.gather(*(send_echo_steps(connection, WARM_UP_SEC) for connection in connections))
        start_time, start_cpu_sec = time.monotonic(), server.read_cpu_sec()
        step_count = sum(
            await asyncio.gather(*(send_echo_steps(connection, DURATION_SEC) for connection in connections))
        )
        elapsed_sec, cpu_sec = time.monotonic() - start_time, server.read_cpu_sec() - start_cpu_sec
    return (
        f"{step_count / elapsed_sec:,.0f} steps a second; {step_count / cpu_sec:,.0f} per server CPU-second"
    )


async def measure_live_episodes(server: ServerProcess) -> str:
    """Open all episodes concurrently, make three stateful calls in each, and only then grade them."""

    async def start_episode(client: aiohttp.ClientSession) -> aiohttp.ClientWebSocketResponse:
        connection = await open_episode(client)
        for tool_name in "get_order", "refund", "get_order":
            await call_tool(connection, tool_name, id="o1")
        return connection

    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as client:
        start_time = time.monotonic()
        connections = await asyncio.gather(*(start_episode(client) for _ in range(LIVE_EPISODE_COUNT)))
        replies = await asyncio.gather(
            *(call_tool(connection, "submit_answer", answer="Refunded.") for connection in connections)
        )
        assert all(reply["reward"] == 1 for reply in replies)
        elapsed_sec = time.monotonic() - start_time
        return f"{server.read_peak_megabytes():.0f} MB at the server's peak; graded in {elapsed_sec:.1f} s"


def run_benchmarks() -> list[BenchmarkRow]:
    with start_proctor_server(ECHO_SUITE) as server:
        rows = [(f"An echo tool, {SESSION_COUNT} sessions", asyncio.run(measure_step_rate(server)))]
    if python_path := os.environ.get("OPENENV_PYTHON"):
        for environment_name, label in PEER_LABELS.items():
            with start_peer_server(python_path, environment_name) as server:
                rows.append((label, asyncio.run(measure_step_rate(server))))
    with start_proctor_server(build_suite(10)) as server:
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * LIVE_EPISODE_COUNT, hard_limit))
        rows.append((f"{LIVE_EPISODE_COUNT:,} live episodes", asyncio.run(measure_live_episodes(server))))
    return rows
