"""Compares Proctor with Harbor, as whole processes, on the same Docker engine and task directories.

Requires `harbor` (from PyPI, on Python 3.12) on PATH or in $HARBOR, and Docker Compose 2.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import docker
from common import (
    BenchmarkRow,
    ProcessMeasurement,
    get_default_image_tag,
    measure_process,
    measure_proctor_run,
    write_files,
    write_suite,
)

TASK_COUNT = 32
CASE_COUNT = 200
ROUND_COUNT = 3
PREBUILT_IMAGE_TAG = "proctor-benchmark:tuned"
TUNED_HARBOR_OPTIONS = ("--no-delete", "-n", 8)
OFFLINE_ENVIRONMENT = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def write_harbor_tasks(directory: Path, base_image: str, prebuilt_image: str | None) -> Path:
    """Write TASK_COUNT tasks. Every eighth solution is wrong, so that comparing rewards covers failures."""
    task_config = 'version = "1.0"\n'
    if prebuilt_image:
        task_config += f'[environment]\ndocker_image = "{prebuilt_image}"\n'
    for index in range(TASK_COUNT):
        error = 1 if index % 8 == 7 else 0
        test = f'[ "$(cat /app/sum.txt)" = {index + 7} ] && reward=1 || reward=0'
        files = {
            "task.toml": task_config,
            "instruction.md": f"Write the sum of {index} and 7 to /app/sum.txt.\n",
            "environment/Dockerfile": f"FROM {base_image}\nWORKDIR /app\n",
            "solution/solve.sh": f"#!/bin/bash\necho $(({index} + 7 + {error})) > /app/sum.txt\n",
            "tests/test.sh": f"#!/bin/bash\n{test}\necho $reward > /logs/verifier/reward.txt\n",
        }
        write_files(directory / f"sum-{index}", files)
    return directory


def run_harbor(
    executable: str, temp_directory: Path, task_path: Path, options: Sequence[object]
) -> tuple[float, dict[str, float]]:
    """Run Harbor's oracle on `task_path`. Return the duration in seconds, and the rewards by task name."""
    output_directory = Path(tempfile.mkdtemp(dir=temp_directory))
    # Harbor sends telemetry by default. As root, a network namespace also limits it to the engine's socket.
    command: list[object] = ["unshare", "--net"] if os.getuid() == 0 else []
    command += ["env", *(f"{name}={value}" for name, value in OFFLINE_ENVIRONMENT.items())]
    command += [executable, "run", "-p", task_path, "-a", "oracle", "-y", "-o", output_directory, *options]
    duration_sec = measure_process(command).duration_sec
    rewards = {}
    for path in output_directory.glob("*/*/result.json"):
        result = json.loads(path.read_text())
        rewards[result["task_name"]] = (result["verifier_result"] or {}).get("rewards", {}).get("reward")
    return duration_sec, rewards


def run_proctor(temp_directory: Path, task_path: Path, sandbox: str = "docker") -> ProcessMeasurement:
    options = ["--agent", "oracle", "--threshold", "pass_rate=0", "--sandbox", sandbox]
    return measure_proctor_run(temp_directory, task_path, *options)


def compare_durations(
    executable: str, temp_directory: Path, task_path: Path, harbor_options: Sequence[object], round_count: int
) -> tuple[float, float]:
    """Alternate Harbor and Proctor on `task_path` for `round_count` rounds. Return their median seconds."""
    harbor_durations = []
    proctor_durations = []
    for _ in range(round_count):
        harbor_sec, harbor_rewards = run_harbor(executable, temp_directory, task_path, harbor_options)
        proctor_run = run_proctor(temp_directory, task_path)
        proctor_rewards = proctor_run.read_rewards()
        if proctor_rewards != harbor_rewards:
            raise RuntimeError(
                f"rewards for {task_path} differ: Proctor {proctor_rewards}, Harbor {harbor_rewards}"
            )
        harbor_durations.append(harbor_sec)
        proctor_durations.append(proctor_run.duration_sec)
    return median(harbor_durations), median(proctor_durations)


def measure_declarative_rates(temp_directory: Path, harbor_rate: float) -> Iterator[BenchmarkRow]:
    """Compare Proctor's declarative tasks per second with `harbor_rate`."""
    warmup_suite = write_suite(temp_directory / "one.json", 1)
    suite = write_suite(temp_directory / "cases.json", CASE_COUNT)
    for sandbox in "docker", "bubblewrap":
        run_proctor(temp_directory, warmup_suite, sandbox)
        durations = [run_proctor(temp_directory, suite, sandbox).duration_sec for _ in range(ROUND_COUNT)]
        rate = CASE_COUNT / median(durations)
        label = f"{CASE_COUNT} declarative tasks in {sandbox}, against tuned Harbor"
        yield label, f"{rate / harbor_rate:.1f}x ({rate:.1f} and {harbor_rate:.2f} per second)"


def run_benchmarks() -> Iterator[BenchmarkRow]:
    executable = shutil.which(os.environ.get("HARBOR", "harbor"))
    if not executable:
        yield "not measured", "install Harbor, and add it to PATH or set $HARBOR to its path"
        return
    base_image = get_default_image_tag()
    client = docker.from_env()
    with tempfile.TemporaryDirectory() as temp_path:
        temp_directory = Path(temp_path)
        dockerfile = f"FROM {base_image}\nWORKDIR /app\nSTOPSIGNAL SIGKILL\n"
        build_context = write_files(temp_directory / "image", {"Dockerfile": dockerfile})
        client.images.build(path=str(build_context), tag=PREBUILT_IMAGE_TAG, rm=True)
        tuned_tasks = write_harbor_tasks(temp_directory / "tuned", base_image, PREBUILT_IMAGE_TAG)
        default_tasks = write_harbor_tasks(temp_directory / "default", base_image, None)
        # Warm up each harness once.
        run_harbor(executable, temp_directory, tuned_tasks / "sum-0", TUNED_HARBOR_OPTIONS)
        run_proctor(temp_directory, default_tasks / "sum-0")

        tuned_label = f"{TASK_COUNT} Harbor tasks, against tuned Harbor"
        scenarios = {
            tuned_label: (tuned_tasks, TUNED_HARBOR_OPTIONS, ROUND_COUNT),
            f"{TASK_COUNT} Harbor tasks, against default Harbor": (default_tasks, (), 1),
            "one Harbor task, against tuned Harbor": (
                tuned_tasks / "sum-0",
                TUNED_HARBOR_OPTIONS,
                ROUND_COUNT,
            ),
        }
        harbor_sec_by_label = {}
        for label, (task_path, options, round_count) in scenarios.items():
            harbor_sec, proctor_sec = compare_durations(
                executable, temp_directory, task_path, options, round_count
            )
            harbor_sec_by_label[label] = harbor_sec
            yield label, f"{harbor_sec / proctor_sec:.1f}x ({proctor_sec:.2f} s, {harbor_sec:.1f} s)"
        yield from measure_declarative_rates(temp_directory, TASK_COUNT / harbor_sec_by_label[tuned_label])
    client.images.remove(PREBUILT_IMAGE_TAG, force=True)
