"""Measures importing cases and profiling artifacts, relative to only reading the same files."""

import csv
import json
import tempfile
from pathlib import Path

from common import BenchmarkRow, measure_cpu_time

from proctor import load
from proctor.authoring.importing import import_cases
from proctor.authoring.profile.artifact import profile_artifact
from proctor.authoring.yaml_writer import render_suite


def run_benchmarks() -> list[BenchmarkRow]:
    cases = [
        {"id": f"c{index}", "prompt": f"What is {index}?", "expected": {"answer": f"a{index}"}}
        for index in range(11_000)
    ]
    records = [{"id": index, "name": f"n{index}", "price": index / 7} for index in range(100_000)]
    with tempfile.TemporaryDirectory() as temp_path:
        suite_path = Path(temp_path, "suite.yaml")
        staged_path = Path(temp_path, "staged.yaml")
        json_path = Path(temp_path, "records.json")
        csv_path = Path(temp_path, "records.csv")
        suite_path.write_text(render_suite([], cases[:10_000]))
        staged_path.write_text(render_suite([], cases[10_000:]))
        json_path.write_text(json.dumps(records))
        csv_path.write_text(
            "id,name,price\n" + "".join("{id},{name},{price}\n".format(**record) for record in records)
        )
        scenarios = {
            ("Import 1,000 cases into 10,000", "loading the suite"): (
                lambda: import_cases(staged_path, suite_path, ()),
                lambda: load([suite_path]),
            ),
            ("Profile 100,000 JSON records", "json.loads"): (
                lambda: profile_artifact(json_path),
                lambda: json.loads(json_path.read_text()),
            ),
            ("Profile 100,000 CSV rows", "csv.reader"): (
                lambda: profile_artifact(csv_path),
                lambda: list(csv.reader(csv_path.read_text().splitlines())),
            ),
        }
        benchmark_rows = []
        for (label, baseline_label), (function, baseline) in scenarios.items():
            duration_sec = measure_cpu_time(function)
            ratio = duration_sec / measure_cpu_time(baseline)
            benchmark_rows.append((label, f"{duration_sec:.2f} s, {ratio:.1f}x {baseline_label}"))
    return benchmark_rows


if __name__ == "__main__":
    for label, measurement in run_benchmarks():
        print(f"{label}: {measurement}")
