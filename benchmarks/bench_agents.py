"""Measures the per-trial overhead of a cached agent installation, and the built-in agent's time per turn."""

import asyncio
import json
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest import mock

import httpx
from common import BenchmarkRow, measure_proctor_run, write_suite

from proctor import Options, load
from proctor.agents.registry import resolve_agents
from proctor.options import SandboxKind
from proctor.runner.run import run_tasks
from tests.support.scripted_model import ScriptedModel, ScriptedReply

TRIAL_COUNT = 15
TURN_COUNT = 200
EXAMPLE_AGENT_DIRECTORY = Path(__file__).parents[1] / "examples/openai-sdk"


def measure_installed_agent(temp_directory: Path, sandbox: SandboxKind) -> BenchmarkRow:
    """Compare agents with and without dependencies. They alternate in one run, so load affects both."""
    options = Options(agent_cmd="tool find", sandbox=sandbox, jobs=1)
    [baseline_agent] = resolve_agents(options)
    [installed_agent] = resolve_agents(replace(options, agent_dir=EXAMPLE_AGENT_DIRECTORY))
    installed_agent.name = "installed"
    agents = [installed_agent, baseline_agent]

    def measure_median_durations(task_count: int) -> list[float]:
        tasks = load([write_suite(temp_directory / "tasks.json", task_count)])
        run_options = replace(options, out=temp_directory / f"{sandbox}-{task_count}")
        results = asyncio.run(run_tasks(tasks, agents, run_options)).results
        assert all(result.reward == 1 for result in results)
        return [
            median(result.duration_ms for result in results if result.agent == agent.name) for agent in agents
        ]

    measure_median_durations(1)  # Warms the installation cache.
    installed_ms, baseline_ms = measure_median_durations(TRIAL_COUNT)
    return (
        f"A trial of a cached agent with the openai package, {sandbox}",
        f"{installed_ms:.0f} ms, {installed_ms / baseline_ms:.2f}x an agent with no dependencies",
    )


def measure_model_agent_turn(temp_directory: Path) -> BenchmarkRow:
    replies = [ScriptedReply(calls=[("find", {"order": 1})])] * (TURN_COUNT - 1)
    with ScriptedModel(*replies, "In Oslo.") as model, mock.patch.dict(os.environ, model.env):
        arguments = ["--agent", "model", "--model", "m", "--max-turns", TURN_COUNT, "--sandbox", "none"]
        run = measure_proctor_run(temp_directory, write_suite(temp_directory / "one.json", 1), *arguments)
        result = json.loads(next(run.output_directory.rglob("result.json")).read_text())
        turn_ms = result["latency_ms"] / TURN_COUNT
        bodies = [request.body for request in model.requests]
        with httpx.Client(trust_env=False) as client:
            start_time = time.perf_counter()
            for body in bodies:
                client.post(f"{model.url}/v1/chat/completions", json=body).json()
            baseline_ms = (time.perf_counter() - start_time) * 1000 / TURN_COUNT
    return (
        f"A turn of the built-in agent, over {TURN_COUNT} turns",
        f"{turn_ms:.1f} ms with its tool call and spans, "
        f"{turn_ms / baseline_ms:.1f}x the same requests from plain httpx",
    )


def run_benchmarks() -> list[BenchmarkRow]:
    with tempfile.TemporaryDirectory() as temp_path:
        temp_directory = Path(temp_path)
        return [
            measure_installed_agent(temp_directory, "docker"),
            measure_installed_agent(temp_directory, "bubblewrap"),
            measure_model_agent_turn(temp_directory),
        ]
