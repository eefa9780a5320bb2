"""Measures `proctor regrade`, relative to reading the same results and evidence as plain JSON."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import BenchmarkRow

TASK_COUNT = 1000
ATTEMPT_COUNT = 10
TRIAL_COUNT = TASK_COUNT * ATTEMPT_COUNT


def build_suite_json(expected_region: str) -> str:
    calls = [{"tool": "search", "args": {"query": f"bucket {index}"}} for index in range(3)]
    cases = [
        {
            "id": f"case-{index}",
            "prompt": f"Which region is bucket {index} in?",
            "expected": {
                "answer": expected_region,
                "must_call_with": calls[:1],
                "must_not_call": ["delete"],
                "max_steps": 6,
            },
            "oracle": {"calls": calls, "answer": "It is in us-west-2, and not in Europe."},
        }
        for index in range(TASK_COUNT)
    ]
    tools = {"search": {"response": [{"region": "us-west-2"}]}, "delete": {"error": "AccessDenied"}}
    return json.dumps({"id": "bench", "attempts": ATTEMPT_COUNT, "tools": tools, "cases": cases})


def measure_command(expected_exit_code: int, *arguments: object) -> float:
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-m", "proctor", *map(str, arguments)], capture_output=True, text=True
    )
    assert process.returncode == expected_exit_code, process.stderr[-1000:]
    return time.perf_counter() - start_time


def run_benchmarks() -> list[BenchmarkRow]:
    with tempfile.TemporaryDirectory() as temp_path:
        suite_path = Path(temp_path, "suite.json")
        run_directory = Path(temp_path, "run")
        suite_path.write_text(build_suite_json("us-west-2"))
        measure_command(
            0, "run", suite_path, "--agent", "oracle", "--sandbox", "none", "--out", run_directory
        )
        start_time = time.perf_counter()
        for path in run_directory.glob("trials/*/*/*/*/*.json"):
            json.loads(path.read_bytes())
        read_sec = time.perf_counter() - start_time
        durations = {"no verdict changes": measure_command(0, "regrade", run_directory)}
        suite_path.write_text(build_suite_json("eu-west-1"))
        durations["every verdict changes"] = measure_command(1, "regrade", run_directory)
    return [
        (
            f"Regrade {TRIAL_COUNT:,} trials, with the report and exports: {label}",
            f"{TRIAL_COUNT / duration_sec:,.0f} trials per second "
            f"({duration_sec / read_sec:.1f}x reading their JSON)",
        )
        for label, duration_sec in durations.items()
    ]


if __name__ == "__main__":
    for label, measurement in run_benchmarks():
        print(f"{label}: {measurement}")
