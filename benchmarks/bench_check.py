"""Measures `proctor check` relative to the oracle's runs, and `proctor lint` relative to loading tasks."""

import asyncio
import contextlib
import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import BenchmarkRow, measure_cpu_time

import proctor
from proctor.agents.reference import OracleAgent
from proctor.authoring.check import commands
from proctor.runner.run import run_tasks
from proctor.tasks.parsing.document import read_document

SHOP_DIRECTORY = Path(__file__).parents[1] / "tasks/shop"
CHECK_CASE_COUNT = 200
LINT_CASE_COUNT = 10_000


def measure_silenced_cpu_time(function: Callable[[], Any]) -> float:
    """Return the CPU time of `function` in seconds, discarding its stderr."""
    with contextlib.redirect_stderr(io.StringIO()):
        return measure_cpu_time(function)


def write_shop_suite(directory: Path, case_count: int) -> Path:
    """Write the stateful example suite, with its cases repeated under unique prompts up to `case_count`."""
    suite = read_document(SHOP_DIRECTORY / "suite.yaml").value
    cases = [suite["cases"][index % len(suite["cases"])] for index in range(case_count)]
    suite["cases"] = [
        case | {"id": f"c{index}", "prompt": f"Ticket T{index}. {case.get('prompt', '')}"}
        for index, case in enumerate(cases)
    ]
    suite["tools"] = read_document(SHOP_DIRECTORY / "tools.yaml").value["tools"]
    suite["state"] = read_document(SHOP_DIRECTORY / "state.json").value
    path = directory / f"shop-{case_count}.json"
    path.write_text(json.dumps(suite))
    return path


def run_benchmarks() -> list[BenchmarkRow]:
    with tempfile.TemporaryDirectory() as temp_path:
        directory = Path(temp_path)
        check_suite = write_shop_suite(directory, CHECK_CASE_COUNT)
        lint_suite = write_shop_suite(directory, LINT_CASE_COUNT)
        options: dict[str, Any] = {"sandbox": "none", "attempts": 1}
        commands.lint_paths([write_shop_suite(directory, 10)], proctor.Options())  # Excludes import time.
        oracle_options = proctor.Options(out=directory / "run", **options)
        oracle_sec = measure_silenced_cpu_time(
            lambda: asyncio.run(
                run_tasks(proctor.load([check_suite]), [OracleAgent()], oracle_options, publish=False)
            )
        )
        check_sec = measure_silenced_cpu_time(
            lambda: asyncio.run(commands.check_paths([check_suite], proctor.Options(**options)))
        )
        load_sec = measure_silenced_cpu_time(lambda: proctor.load([lint_suite]))
        lint_sec = measure_silenced_cpu_time(lambda: commands.lint_paths([lint_suite], proctor.Options()))
    return [
        (
            f"Check {CHECK_CASE_COUNT} stateful cases, beyond the oracle's runs",
            f"{check_sec - oracle_sec:.1f} s "
            f"(in total, {check_sec / oracle_sec:.1f}x the oracle's runs with no sandbox)",
        ),
        (
            f"Lint {LINT_CASE_COUNT:,} stateful cases",
            f"{lint_sec:.1f} s ({lint_sec / load_sec:.1f}x loading them)",
        ),
    ]


if __name__ == "__main__":
    for row in run_benchmarks():
        print(*row, sep=": ")
