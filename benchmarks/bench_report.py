"""Measures writing and opening the HTML report of 10,000 trials."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from common import BenchmarkRow, measure_wall_time

import proctor
from proctor.report.html.render import write_html_report
from proctor.results.store import Run

TRIAL_COUNT = 10_000
TASKS_DIRECTORY = Path(__file__).parent.parent / "tasks"
TRIAL_FILENAMES = ("evidence.json", "trace.jsonl", "artifacts/manifest.json")


def build_large_run(run: Run, run_directory: Path) -> Run:
    """Repeat the trials of `run` as TRIAL_COUNT tasks in `run_directory`. Every fifth is marked failed."""
    tasks = []
    results = []
    for index in range(TRIAL_COUNT):
        outcome = run.summary.outcomes[index % len(run.summary.outcomes)]
        task_id = f"{outcome.task.id}-{index}"
        trial = outcome.trials[0]
        tasks.append(outcome.task.model_copy(update={"id": task_id, "attempts": 1, "required_passes": 1}))
        failure_fields = (
            {} if index % 5 else {"status": "failed", "reward": 0.0, "reason": f"failure {index}"}
        )
        results.append(trial.model_copy(update={"task": task_id, **failure_fields}))
        shutil.copytree(run.folder / trial.folder, run_directory / results[-1].folder, copy_function=os.link)
    return Run(run_directory, run.record.model_copy(update={"tasks": tasks}), results)


def parse_trial_files(run: Run) -> None:
    for result in run.results:
        for filename in TRIAL_FILENAMES:
            content = (run.folder / result.folder / filename).read_bytes()
            for document in content.splitlines() if filename.endswith(".jsonl") else [content]:
                json.loads(document)


def measure_interactions(browser: Any, run: Run) -> dict[str, float]:
    """Return the seconds to load the report of `run`, to search it, and to open a trial."""
    page = browser.new_page()

    def measure_until_rendered(selector: str, action: Callable[[], object]) -> float:
        start_time = time.perf_counter()
        action()
        page.wait_for_function(f"() => document.querySelector('{selector}')")
        return time.perf_counter() - start_time

    url = (run.folder / "report.html").as_uri()
    query = run.record.tasks[-1].key
    return {
        "page load": measure_until_rendered("#tasks td", lambda: page.goto(url)),
        "the first search of answers and calls": measure_until_rendered(
            ".excerpt", lambda: page.fill("input", "us-west-2")
        ),
        "a search": measure_until_rendered("#tasks tr:only-child td", lambda: page.fill("input", query)),
        "opening a trial": measure_until_rendered("#timeline", lambda: page.click("#tasks a.name")),
    }


def measure_in_chromium(small_run: Run, large_run: Run) -> list[BenchmarkRow]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        measure_interactions(browser, small_run)  # Warm-up: the browser's first page is always slow.
        durations = measure_interactions(browser, large_run)
        baselines = measure_interactions(browser, small_run)
    return [
        (
            f"Report of {TRIAL_COUNT:,} trials in Chromium: {label}",
            f"{duration_sec:.2f} s, {duration_sec / baselines[label]:.1f}x a small run",
        )
        for label, duration_sec in durations.items()
    ]


def run_benchmarks() -> list[BenchmarkRow]:
    with tempfile.TemporaryDirectory() as temp_path:
        options = proctor.Options(
            agent="oracle", sandbox="none", latency_scale=0, out=Path(temp_path, "small")
        )
        small_run = proctor.run([TASKS_DIRECTORY / "shop", TASKS_DIRECTORY / "support.yaml"], options)
        large_run = build_large_run(small_run, Path(temp_path, "large"))
        rows = []
        for run in small_run, large_run:
            parse_sec = measure_wall_time(partial(parse_trial_files, run))
            write_sec = measure_wall_time(partial(write_html_report, run))
            size_mb = (run.folder / "report.html").stat().st_size / 1e6
            measurement = (
                f"{write_sec:.3f} s, {write_sec / parse_sec:.1f}x parsing their JSON; {size_mb:.1f} MB"
            )
            rows.append((f"Writing the report of {len(run.results):,} trials", measurement))
        return rows + measure_in_chromium(small_run, large_run)


if __name__ == "__main__":
    for label, measurement in run_benchmarks():
        print(f"{label}: {measurement}")
