"""Measures mock tool calls and pattern matching, relative to a minimal plain Python equivalent."""

import json
import re
from collections.abc import Callable
from itertools import count
from statistics import median
from timeit import repeat
from typing import Any

from common import BenchmarkRow

from proctor_mocks.engine import MockEngine
from proctor_mocks.patterns import Pattern
from proctor_mocks.regexes import search_regex
from proctor_mocks.tools import Tool


def measure_median_time(function: Callable[[], object], iteration_count: int) -> float:
    """Return the median seconds per call of `function`, after one warm-up call."""
    function()
    return median(repeat(function, number=iteration_count, repeat=5)) / iteration_count


def compare_with_baseline(
    label: str,
    function: Callable[[], object],
    baseline_label: str,
    baseline: Callable[[], object],
    iteration_count: int = 20,
) -> BenchmarkRow:
    """Time `function` and `baseline`. With an `iteration_count` of 20 or less, `baseline` iterates once."""
    duration_sec = measure_median_time(function, iteration_count)
    baseline_sec = measure_median_time(baseline, iteration_count if iteration_count > 20 else 1)
    rounded_ratio = float(f"{duration_sec / baseline_sec:.2g}")
    return label, f"{duration_sec * 1000:.3g} ms, {rounded_ratio:g}x {baseline_label}"


def build_tool_caller(
    tool_spec: dict[str, Any], args: dict[str, Any], state: Any = None
) -> Callable[[], None]:
    """Return a function that calls the tool defined by `tool_spec` with `args` and a unique serial number."""
    engine = MockEngine({"t": Tool.model_validate(tool_spec)}, state, seed="bench")
    serial_numbers = count()

    def call_tool() -> None:
        assert engine.call_tool("t", args | {"serial": next(serial_numbers)}).error is None

    return call_tool


def run_benchmarks() -> list[BenchmarkRow]:
    orders = [{"id": f"O-{index}", "status": "pending", "note": "x" * 200} for index in range(20_000)]
    list_state = {"orders": orders}
    map_state = {"orders": {order["id"]: order for order in orders}}
    last_order_args = {"id": "O-19999"}
    update_spec = {"set": {"order.status": "{{ args.serial }}"}, "response": "{{ order }}"}
    when_spec = {"rules": [{"when": {"n": index}, "response": index} for index in range(1000)]}
    if_spec = {"rules": [{"if": f"args.n == {index}", "response": index} for index in range(1000)]}
    regex_spec = {
        "rules": [{"when": {"n": {"$regex": f"^{index}$"}}, "response": index} for index in range(1000)]
    }
    schema = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
    call_fixed_reply = build_tool_caller({"response": 1}, last_order_args)
    tools = {"t": Tool.model_validate(when_spec)}
    calls = [{"id": index, "user": "ada"} for index in range(10_000)]
    patterns = [Pattern({"id": index, "user": "ada"}) for index in range(100)]
    backtracking_input = "a" * 1_000_000 + "!"

    def serialize_state() -> str:
        return json.dumps(list_state)

    return [
        compare_with_baseline(
            "Fixed reply",
            call_fixed_reply,
            "json.dumps of the arguments",
            lambda: json.dumps(last_order_args),
            1000,
        ),
        compare_with_baseline(
            "With a schema",
            build_tool_caller({"parameters": schema, "response": 1}, last_order_args),
            "a fixed reply",
            call_fixed_reply,
            200,
        ),
        compare_with_baseline(
            "Last of 1,000 when rules",
            build_tool_caller(when_spec, {"n": 999}),
            "a fixed reply",
            call_fixed_reply,
            21,
        ),
        compare_with_baseline(
            "Last of 1,000 if rules",
            build_tool_caller(if_spec, {"n": 999}),
            "a fixed reply",
            call_fixed_reply,
            21,
        ),
        compare_with_baseline(
            "Last of 1,000 regex rules",
            build_tool_caller(regex_spec, {"n": "999"}),
            "a fixed reply",
            call_fixed_reply,
            21,
        ),
        compare_with_baseline(
            "Change in a 5 MB map",
            build_tool_caller(
                update_spec | {"let": {"order": "state.orders[args.id]"}}, last_order_args, map_state
            ),
            "json.dumps of the state",
            serialize_state,
        ),
        compare_with_baseline(
            "Change at the end of a 5 MB list",
            build_tool_caller(
                update_spec | {"let": {"order": "state.orders | find(id=args.id)"}},
                last_order_args,
                list_state,
            ),
            "json.dumps of the state",
            serialize_state,
        ),
        compare_with_baseline(
            "New engine, 5 MB and 1,000 rules",
            lambda: MockEngine(tools, list_state, seed=""),
            "a fixed reply",
            call_fixed_reply,
            1000,
        ),
        compare_with_baseline(
            "100 patterns on 10,000 calls",
            lambda: [pattern.matches(call) for pattern in patterns for call in calls],
            "==",
            lambda: [pattern.raw == call for pattern in patterns for call in calls],
            1,
        ),
        compare_with_baseline(
            "^(a+)+$ on 1 MB",
            lambda: search_regex("^(a+)+$", backtracking_input),
            "re with ^a+$",
            lambda: re.search("^a+$", backtracking_input),
            2,
        ),
    ]


if __name__ == "__main__":
    for label, measurement in run_benchmarks():
        print(f"{label:36}{measurement}")
