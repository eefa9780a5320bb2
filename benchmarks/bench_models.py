"""Measures the latency that the gateway adds to a model call, from inside a sandbox."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from common import BenchmarkRow

from proctor import Options, run
from tests.support.scripted_model import ScriptedModel

CLIENT_CODE = """
import http.client, json, os, statistics, time, urllib.parse
url = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"])
connection = http.client.HTTPConnection(url.netloc)

def measure_median_ms(call_count, message_count, stream):
    messages = [{"role": "user", "content": "word " * 200}] * message_count
    body = json.dumps({"model": "gpt-4o", "messages": messages, "stream": stream}).encode()
    durations = []
    for _ in range(call_count):
        time.sleep(0.005)  # Simulates the agent's processing between calls.
        start = time.perf_counter()
        connection.request("POST", url.path + "/chat/completions", body)
        reply = connection.getresponse()
        assert reply.status == 200 and reply.readline()
        durations.append(time.perf_counter() - start)
        reply.read()
    return statistics.median(durations) * 1000

scenarios = [(200, 2, False), (200, 2, True), (50, 200, False)]
print(json.dumps([measure_median_ms(*scenario) for scenario in scenarios]))
"""
LABELS = ("a 2 KB model call", "a stream's first event", "a 200 KB model call")


def measure_through_gateway(temp_directory: Path, **budgets: float) -> list[float]:
    """Run CLIENT_CODE as an agent with `budgets`, and return its median milliseconds for each of LABELS."""
    suite_path = temp_directory / "suite.json"
    suite_path.write_text(
        json.dumps({"id": "s", "cases": [{"id": "c", "prompt": "-", "expected": {"answer": "["}}]})
    )
    command = f"python3 -c {shlex.quote(CLIENT_CODE)}"
    output_directory = temp_directory / f"run-{len(budgets)}"
    options = Options(agent_cmd=command, out=output_directory, **budgets)  # type: ignore[arg-type]
    [result] = run(suite_path, options).results
    return list(json.loads((output_directory / result.folder / "agent/stdout.txt").read_text()))


def run_benchmarks() -> list[BenchmarkRow]:
    with (
        ScriptedModel() as model,
        patch.dict(os.environ, model.env),
        tempfile.TemporaryDirectory() as temp_path,
    ):
        direct_latencies = json.loads(subprocess.check_output([sys.executable, "-c", CLIENT_CODE]))
        gateway_latencies = measure_through_gateway(Path(temp_path))
        budgeted_latencies = measure_through_gateway(Path(temp_path), max_cost=1000, max_monthly_cost=1000)
    rows = [
        *zip(LABELS, gateway_latencies, direct_latencies, strict=True),
        (f"{LABELS[0]}, with both budgets", budgeted_latencies[0], direct_latencies[0]),
    ]
    return [
        (
            f"Gateway, added to {label}",
            f"{gateway_ms - direct_ms:.2f} ms at the median ({gateway_ms / direct_ms:.1f}x a direct call)",
        )
        for label, gateway_ms, direct_ms in rows
    ]


if __name__ == "__main__":
    for label, measurement in run_benchmarks():
        print(f"{label}: {measurement}")
