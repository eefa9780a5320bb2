"""Measures graded episodes per CPU-second, and the memory of live ones."""

import gc
import json
import tracemalloc
from collections.abc import Callable
from typing import Any

from common import BenchmarkRow, measure_cpu_time

import proctor

EPISODE_COUNT = 1000
REPETITION_COUNT = 3
LIVE_EPISODE_COUNT = 5000


def build_suite(order_count: int) -> dict[str, Any]:
    """Return a refund task whose state has `order_count` orders."""
    orders = {
        f"o{index}": {"status": "delivered", "total": 30, "customer": f"c{index}", "note": "word " * 45}
        for index in range(order_count)
    }
    parameters = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
    tools = {
        "get_order": {"parameters": parameters, "response": "{{ state.orders[args.id] }}"},
        "refund": {
            "parameters": parameters,
            "set": {"state.orders[args.id].status": "refunded"},
            "response": {"refunded": "{{ state.orders[args.id].total }}"},
        },
    }
    expected = {
        "must_call_with": [{"tool": "refund", "args": {"id": "o1"}}],
        "state": {"orders": {"o1": {"status": "refunded"}}},
        "nothing_else_changed": True,
        "answer": "refunded",
    }
    return {
        "state": {"orders": orders},
        "tools": tools,
        "cases": [{"prompt": "Refund o1.", "id": "refund", "expected": expected}],
    }


def start_episode(task: proctor.Task, order_id: str = "o1") -> proctor.Episode:
    episode = proctor.Episode(task, seed=0)
    assert episode.messages and episode.tools
    for tool_name in "get_order", "refund", "get_order":
        assert not episode.call_tool(tool_name, {"id": order_id}).is_error
    return episode


def run_episodes(task: proctor.Task, episode_count: int) -> None:
    for _ in range(episode_count):
        with start_episode(task) as episode:
            assert episode.grade("The order is refunded.").reward == 1


def run_failing_episodes(task: proctor.Task, episode_count: int) -> None:
    """Refund the wrong order, so that grading must explain failures and compute partial scores."""
    for _ in range(episode_count):
        with start_episode(task, "o2") as episode:
            assert episode.grade("I could not find it.").reward == 0


def measure_episode_rate(task: proctor.Task, run: Callable[[proctor.Task, int], None] = run_episodes) -> str:
    run(task, 10)
    durations = [measure_cpu_time(lambda: run(task, EPISODE_COUNT)) for _ in range(REPETITION_COUNT)]
    return f"{EPISODE_COUNT / min(durations):,.0f} per CPU-second"


def measure_live_megabytes(task: proctor.Task) -> float:
    gc.collect()
    tracemalloc.start()
    episodes = [start_episode(task) for _ in range(LIVE_EPISODE_COUNT)]
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del episodes
    return allocated_bytes / 1e6


def run_benchmarks() -> list[BenchmarkRow]:
    [small_task] = proctor.load(build_suite(10))
    [large_task] = proctor.load(build_suite(10_000))
    state_label = f"{len(json.dumps(large_task.state)) / 1e6:.0f} MB of state"
    return [
        ("Graded episodes of three stateful calls", measure_episode_rate(small_task)),
        (f"The same, with {state_label}", measure_episode_rate(large_task)),
        ("Episodes that refund the wrong order", measure_episode_rate(small_task, run_failing_episodes)),
        (f"{LIVE_EPISODE_COUNT:,} live episodes", f"{measure_live_megabytes(small_task):.0f} MB"),
    ]
