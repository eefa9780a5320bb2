"""Runs the benchmarks: `python benchmarks/run.py [NAME...]`, where each NAME selects `bench_NAME.py`."""

import os
import platform
import sys
from importlib import import_module
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent


def main() -> None:
    available_names = sorted(
        path.stem.removeprefix("bench_") for path in BENCHMARK_DIRECTORY.glob("bench_*.py")
    )
    requested_names = sys.argv[1:] or available_names
    if unknown_names := set(requested_names) - set(available_names):
        sys.exit(f"unknown benchmark: {', '.join(unknown_names)}; choose from {', '.join(available_names)}")
    sys.path.append(str(BENCHMARK_DIRECTORY.parent))  # For tests.support.scripted_model.
    print(f"{os.cpu_count()} CPUs, Python {platform.python_version()}, load {os.getloadavg()[0]:.1f}")
    for name in requested_names:
        print(f"\n{name}", flush=True)
        for label, measurement in import_module(f"bench_{name}").run_benchmarks():
            print(f"  {label:<58} {measurement}", flush=True)


if __name__ == "__main__":
    main()
