"""Prints the CPU seconds that Inspect needs for some refunds: `inspect_rollouts.py URL SAMPLE_COUNT`."""

import sys
import time
from typing import Any

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import tool


@tool
def refund() -> Any:
    async def execute(id: str) -> str:
        """Refund an order.

        Args:
            id: The order's id.
        """
        return "ok"

    return execute


def measure_cpu_time(base_url: str, sample_count: int) -> float:
    samples = [Sample(input="Refund o1.", target="refunded") for _ in range(sample_count)]
    task = inspect_ai.Task(samples, solver=[use_tools(refund()), generate()], scorer=includes())
    start_time = time.process_time()
    [log] = inspect_ai.eval(
        task, model="openai-api/local/m", model_base_url=base_url, max_connections=8, display="none"
    )
    assert log.results.scores[0].metrics["accuracy"].value == 1
    return time.process_time() - start_time


measure_cpu_time(sys.argv[1], 1)
print(measure_cpu_time(sys.argv[1], int(sys.argv[2])))
