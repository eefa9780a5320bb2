"""Measures grading, relative to parsing the same evidence from JSON."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from common import BenchmarkRow, measure_cpu_time
from pydantic import TypeAdapter

from proctor_verifier.evidence import Call, Evidence
from proctor_verifier.expected import Expected
from proctor_verifier.reward import grade_evidence

CALL_COUNT = 10_000
PATTERN_COUNT = 100


def measure_min_cpu_time(function: Callable[[], Any]) -> float:
    """Return the lowest CPU time of three calls to `function`, in seconds."""
    return min(measure_cpu_time(function) for _ in range(3))


def build_evidence(call_count: int, writes: bool = False) -> Evidence:
    """Return `call_count` calls to one tool, so that no call can be excluded by its tool name."""
    calls = [
        Call("t", {"id": index, "to": {"seat": f"A{index}"}}, index, index + 0.5, "ok", writes=writes)
        for index in range(call_count)
    ]
    return Evidence(calls, "The total is $23,553.")


def build_call_patterns(build_args: Callable[[int], Any]) -> list[Any]:
    return [
        {"tool": "t", "args": build_args(index)}
        for index in range(0, CALL_COUNT, CALL_COUNT // PATTERN_COUNT)
    ]


def run_benchmarks() -> list[BenchmarkRow]:
    plain_patterns = build_call_patterns(lambda index: {"id": index})
    nested_patterns = build_call_patterns(lambda index: {"to": {"seat": f"A{index}"}})
    regex_patterns = build_call_patterns(lambda index: {"to": {"seat": {"$regex": f"^A{index}$"}}})
    match_all_patterns = build_call_patterns(lambda index: {"to": {"seat": {"$regex": f"(?i)^a|{index}"}}})
    operator_patterns = build_call_patterns(lambda index: {"id": {"$gte": index}})
    large_evidence = build_evidence(CALL_COUNT)
    size_label = f"{CALL_COUNT:,} calls, {PATTERN_COUNT}"
    scenarios: dict[str, tuple[dict[str, Any], Evidence]] = {
        "5 calls, 3 checks": (
            {"must_call": ["t"], "must_not_call": ["x"], "answer": 23553},
            build_evidence(5),
        ),
        f"{size_label} plain patterns": ({"must_call_with": plain_patterns}, large_evidence),
        f"{size_label} nested patterns": ({"must_call_with": nested_patterns}, large_evidence),
        f"{size_label} operator patterns": ({"must_call_with": operator_patterns}, large_evidence),
        f"{size_label} regex patterns": ({"must_call_with": regex_patterns}, large_evidence),
        f"{size_label} regex patterns that match every call": (
            {"must_call_with": match_all_patterns},
            large_evidence,
        ),
        f"{size_label} forbidden regex patterns": ({"must_not_call": regex_patterns}, large_evidence),
        f"{size_label} patterns in order": ({"call_order": plain_patterns}, large_evidence),
        f"{size_label} forbidden patterns": ({"must_not_call": plain_patterns}, large_evidence),
        f"{size_label} expected writes": (
            {"must_call_with": operator_patterns},
            build_evidence(CALL_COUNT, writes=True),
        ),
        "a 1 MB answer": ({"answer": "23553"}, Evidence([], "It cost **$1,200.50** in all. " * 35_000)),
    }
    rows = []
    for label, (checks, evidence) in scenarios.items():
        duration_sec = measure_min_cpu_time(partial(grade_evidence, Expected(**checks), evidence))
        baseline_sec = measure_min_cpu_time(partial(json.loads, TypeAdapter(Evidence).dump_json(evidence)))
        rows.append(
            (
                f"Grade {label}",
                f"{duration_sec * 1000:.1f} ms ({duration_sec / baseline_sec:.0f}x parsing its JSON)",
            )
        )
    return rows


if __name__ == "__main__":
    for row in run_benchmarks():
        print(*row, sep=": ")
