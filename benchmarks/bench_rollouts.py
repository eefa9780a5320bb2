"""Measures the built-in agent's trials per CPU-second, each with two calls to a server in another process.

For a comparison with Inspect, set INSPECT_PYTHON to an interpreter that has `inspect-ai` and `openai`.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from aiohttp import web
from bench_episodes import build_suite
from common import BenchmarkRow, measure_cpu_time

import proctor

TRIAL_COUNT = 1024
CONCURRENCY_LEVELS = (8, 512)
INSPECT_SAMPLE_COUNT = 128


async def handle_completion(request: web.Request) -> web.Response:
    """Request a refund, and then answer."""
    message: dict[str, object] = {"role": "assistant", "content": "The order is refunded."}
    if (await request.json())["messages"][-1]["role"] != "tool":
        function = {"name": "refund", "arguments": json.dumps({"id": "o1"})}
        message |= {"content": None, "tool_calls": [{"id": "c1", "type": "function", "function": function}]}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    usage = {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100}
    return web.json_response({"id": "r", "model": "m", "choices": [choice], "usage": usage})


def run_trials(task: proctor.Task, base_url: str, trial_count: int, concurrency: int) -> None:
    options = proctor.Options(
        agent="model", model="m", base_url=base_url, attempts=trial_count, jobs=concurrency
    )
    results = proctor.run(task, options, write_files=False).results
    assert all(result.reward == 1 for result in results), results[0].why


def measure_inspect_rate(python_path: str, base_url: str) -> float:
    script_path = Path(__file__).resolve().with_name("inspect_rollouts.py")
    command = [python_path, str(script_path), base_url, str(INSPECT_SAMPLE_COUNT)]
    with tempfile.TemporaryDirectory() as directory:
        output = subprocess.check_output(command, cwd=directory, env=os.environ | {"LOCAL_API_KEY": "unused"})
    return INSPECT_SAMPLE_COUNT / float(output.split()[-1])


def run_benchmarks() -> list[BenchmarkRow]:
    [task] = proctor.load(build_suite(10))
    rows = []
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        server = subprocess.Popen(
            [sys.executable, __file__, str(listener.fileno())], pass_fds=[listener.fileno()]
        )
        try:
            run_trials(task, base_url, 8, 8)
            for concurrency in CONCURRENCY_LEVELS:
                cpu_sec = measure_cpu_time(partial(run_trials, task, base_url, TRIAL_COUNT, concurrency))
                label = f"Built-in agent, two model calls, {concurrency} concurrent"
                rows.append((label, f"{TRIAL_COUNT / cpu_sec:,.0f} per CPU-second"))
            if python_path := os.environ.get("INSPECT_PYTHON"):
                rate = measure_inspect_rate(python_path, base_url)
                rows.append(("Inspect, the same calls, 8 concurrent", f"{rate:,.0f} per CPU-second"))
        finally:
            server.kill()
            server.wait()
    return rows


if __name__ == "__main__":
    application = web.Application()
    application.router.add_post("/v1/chat/completions", handle_completion)
    web.run_app(application, sock=socket.socket(fileno=int(sys.argv[1])), backlog=1024, print=None)
