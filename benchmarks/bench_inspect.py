"""Compares Proctor with Inspect, as whole processes, on the tasks of `bench_harbor`.

Requires `inspect` (inspect-ai from PyPI) on PATH or in $INSPECT, Docker Engine 24 or later, and Compose 2.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench_harbor import ROUND_COUNT, TASK_COUNT, run_proctor, write_harbor_tasks
from common import BenchmarkRow, get_default_image_tag, measure_process

TUNED_INSPECT_OPTIONS = ("--display", "none", "--no-log-realtime", "--max-sandboxes", 8, "--max-samples", 8)


def write_compose_file(path: Path, image: str) -> Path:
    service = {
        "image": image,
        "x-local": True,
        "command": "sleep 600",
        "network_mode": "none",
        "stop_grace_period": "0s",
    }
    path.write_text(json.dumps({"services": {"default": service}}))
    return path


def run_inspect(executable: str, tasks: Path, compose_file: Path) -> tuple[float, dict[str, float]]:
    """Run Inspect on the Harbor tasks in `tasks`. Return the duration in seconds, and the rewards by name."""
    log_directory = Path(tempfile.mkdtemp(dir=compose_file.parent))
    task_file = os.path.relpath(Path(__file__).with_name("inspect_task.py"))
    command: list[object] = ["unshare", "--net"] if os.getuid() == 0 else []
    command += [executable, "eval", task_file, "--model", "none", *TUNED_INSPECT_OPTIONS]
    command += ["-T", f"directory={tasks}", "-T", f"compose_file={compose_file}"]
    duration_sec = measure_process(
        [*command, "--log-dir", log_directory, "--log-format", "json"]
    ).duration_sec
    [log_path] = log_directory.glob("*_*.json")
    samples = json.loads(log_path.read_text())["samples"]
    return duration_sec, {sample["id"]: sample["scores"]["run_test"]["value"] for sample in samples}


def run_benchmarks() -> Iterator[BenchmarkRow]:
    executable = shutil.which(os.environ.get("INSPECT", "inspect"))
    if not executable:
        yield "not measured", "install inspect-ai, and add it to PATH or set $INSPECT to its path"
        return
    image = get_default_image_tag()
    inspect_durations, proctor_durations = [], []
    with tempfile.TemporaryDirectory() as temp_path:
        temp_directory = Path(temp_path)
        tasks = write_harbor_tasks(temp_directory / "tasks", image, image)
        compose_file = write_compose_file(temp_directory / "compose.yaml", image)
        run_proctor(temp_directory, tasks / "sum-0")  # Builds the runtime.
        for _ in range(ROUND_COUNT):
            inspect_sec, inspect_rewards = run_inspect(executable, tasks, compose_file)
            proctor_run = run_proctor(temp_directory, tasks)
            if (proctor_rewards := proctor_run.read_rewards()) != inspect_rewards:
                raise RuntimeError(f"rewards differ: Proctor {proctor_rewards}, Inspect {inspect_rewards}")
            inspect_durations.append(inspect_sec)
            proctor_durations.append(proctor_run.duration_sec)
    inspect_sec, proctor_sec = median(inspect_durations), median(proctor_durations)
    label = f"{TASK_COUNT} Harbor tasks, against tuned Inspect"
    yield label, f"{inspect_sec / proctor_sec:.1f}x ({proctor_sec:.2f} s, {inspect_sec:.1f} s)"
