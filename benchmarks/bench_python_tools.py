"""Measures the time that a Python tool adds to a call with 3 MB of state, relative to a declarative tool."""

import json
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from common import BenchmarkRow

import proctor

CALL_COUNT = 300
ORDER_COUNT = 3000
TOOLS_SOURCE = """
def get_order(state, id: str):
    return state["orders"][id]

def set_status(state, id: str):
    state["orders"][id]["status"] = "cancelled"
    return state["orders"][id]
"""


def load_task(directory: Path) -> proctor.Task:
    orders = {
        f"O-{index}": {"status": "pending", "items": [{"sku": sku, "note": "x" * 170} for sku in range(5)]}
        for index in range(ORDER_COUNT)
    }
    declarative_tool = {"let": {"order": "state.orders[args.id]"}, "response": "{{ order }}"}
    suite = {
        "state": {"orders": orders},
        "tools": {
            "python_read": {"python": "tools.py:get_order"},
            "python_write": {"python": "tools.py:set_status"},
            "declarative_read": declarative_tool,
            "declarative_write": declarative_tool | {"set": {"order.status": "returned"}},
        },
        "cases": [{"id": "orders", "prompt": "Cancel.", "expected": {"must_call": ["python_write"]}}],
    }
    (directory / "tools.py").write_text(TOOLS_SOURCE)
    (directory / "suite.json").write_text(json.dumps(suite))
    return proctor.load(directory / "suite.json")[0]


def measure_median_ms(task: proctor.Task, options: proctor.Options, tool_name: str) -> float:
    durations = []
    with proctor.Episode(task, options) as episode:
        for index in range(CALL_COUNT):
            start_time = perf_counter()
            assert episode.call_tool(tool_name, {"id": f"O-{index}"}).error is None
            durations.append(perf_counter() - start_time)
    return median(durations) * 1000


def run_benchmarks() -> list[BenchmarkRow]:
    rows = []
    with tempfile.TemporaryDirectory() as directory_name:
        task = load_task(Path(directory_name))
        for sandbox in "docker", "bubblewrap":
            options = proctor.Options(sandbox=sandbox)
            for operation in "read", "write":
                python_ms = measure_median_ms(task, options, f"python_{operation}")
                declarative_ms = measure_median_ms(task, options, f"declarative_{operation}")
                measurement = (
                    f"adds {python_ms - declarative_ms:.2f} ms, "
                    f"{python_ms / declarative_ms:.1f}x a declarative tool"
                )
                rows.append((f"Python {operation}, 3 MB of state, {sandbox}", measurement))
    return rows


if __name__ == "__main__":
    for label, measurement in run_benchmarks():
        print(f"{label:44}{measurement}")
