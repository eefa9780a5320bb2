"""Helpers that the benchmarks share."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from proctor.sandbox.docker.backend import DockerBackend

PROCTOR_COMMAND = [sys.executable, "-m", "proctor"]

BenchmarkRow = tuple[str, str]
"""A label and its formatted measurement."""


@dataclass
class ProcessMeasurement:
    duration_sec: float
    peak_memory_mb: float
    output_directory: Path

    def read_rewards(self) -> dict[str, float]:
        """Return the reward of each task in `output_directory`, by task id."""
        paths = self.output_directory.glob("trials/*/*/*/*/verifier/reward.txt")
        return {path.parents[2].name: float(path.read_text()) for path in paths}

    def read_agent_outputs(self) -> list[str]:
        """Return the agent's stdout for each trial in `output_directory`."""
        return [path.read_text() for path in self.output_directory.glob("trials/*/*/*/*/agent/stdout.txt")]


def measure_cpu_time(function: Callable[[], object]) -> float:
    """Call `function`, and return the CPU time that it used, in seconds."""
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def measure_wall_time(function: Callable[[], object]) -> float:
    """Call `function`, and return the elapsed time in seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_process(command: Sequence[object], output_directory: Path = Path()) -> ProcessMeasurement:
    """Run `command`, and measure it from start to exit. Raise RuntimeError if its exit code is not 0."""
    with tempfile.TemporaryFile() as log_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log_file, stderr=log_file)
        _, wait_status, usage = os.wait4(process.pid, 0)
        duration_sec = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        if process.returncode:
            log_file.seek(0)
            log_tail = log_file.read()[-2000:].decode(errors="replace")
            raise RuntimeError(f"{command} exited with code {process.returncode}:\n{log_tail}")
    return ProcessMeasurement(duration_sec, usage.ru_maxrss / 1024, output_directory)


def measure_proctor_run(temp_directory: Path, *arguments: object) -> ProcessMeasurement:
    """Measure `proctor run` with `arguments`, writing to a new directory under `temp_directory`."""
    output_directory = Path(tempfile.mkdtemp(dir=temp_directory, prefix=".run"))
    return measure_process([*PROCTOR_COMMAND, "run", *arguments, "--out", output_directory], output_directory)


def write_suite(path: Path, case_count: int, tool_spec: dict[str, object] | None = None) -> Path:
    """Write `case_count` declarative cases that each expect one call to `find`, defined by `tool_spec`."""
    cases = [
        {
            "id": f"case-{index}",
            "prompt": f"Where is order {index}?",
            "expected": {"must_call": ["find"]},
            "oracle": {"calls": [{"tool": "find", "args": {"order": index}}], "answer": "In Oslo."},
        }
        for index in range(case_count)
    ]
    tools = {"find": tool_spec or {"response": {"city": "Oslo"}}}
    path.write_text(json.dumps({"id": path.stem, "tools": tools, "cases": cases}))
    return path


def write_files(directory: Path, content_by_path: dict[str, str]) -> Path:
    for relative_path, content in content_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return directory


def get_default_image_tag() -> str:
    async def fetch_tag() -> str:
        backend = DockerBackend(None, {}, lambda _: None)
        try:
            return str((await backend.images.get_default_image())["RepoTags"][0])
        finally:
            await backend.close()

    return asyncio.run(fetch_tag())
