"""Measures what a Harbor task's verification adds when the agent leaves many files and no process."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import BenchmarkRow, get_default_image_tag, measure_proctor_run, write_files

FILE_COUNT = 100_000
FILES_PER_DIRECTORY = 1000


def measure_overhead(temp_directory: Path, base_image: str, file_count: int) -> tuple[float, float]:
    """Return the seconds that the trial, and the whole process, take beyond the agent's own time."""
    directory_count = file_count // FILES_PER_DIRECTORY
    files = {
        "task.toml": 'version = "1.0"\n',
        "instruction.md": "Write the files.\n",
        "environment/Dockerfile": f"FROM {base_image}\nWORKDIR /app\n",
        "solution/solve.sh": f"for i in $(seq {directory_count}); do mkdir -p out/$i\n"
        f"for j in $(seq {FILES_PER_DIRECTORY}); do echo $j > out/$i/$j; done; done\n",
        "tests/test.sh": f"test -s out/{directory_count}/{FILES_PER_DIRECTORY}\n"
        "echo $(($? == 0)) > /logs/verifier/reward.txt\n",
    }
    task_directory = write_files(temp_directory / f"files-{file_count}", files)
    run = measure_proctor_run(temp_directory, task_directory, "--agent", "oracle", "--sandbox", "docker")
    [result_path] = run.output_directory.glob("trials/*/*/*/*/result.json")
    result = json.loads(result_path.read_text())
    agent_sec = result["latency_ms"] / 1000
    return result["duration_ms"] / 1000 - agent_sec, run.duration_sec - agent_sec


def run_benchmarks() -> Iterator[BenchmarkRow]:
    base_image = get_default_image_tag()
    with tempfile.TemporaryDirectory() as temp_path:
        temp_directory = Path(temp_path)
        measure_overhead(temp_directory, base_image, FILES_PER_DIRECTORY)  # Builds the image.
        small = measure_overhead(temp_directory, base_image, FILES_PER_DIRECTORY)
        large = measure_overhead(temp_directory, base_image, FILE_COUNT)
    for scope, small_sec, large_sec in zip(("the trial", "the whole process"), small, large, strict=True):
        label = f"{FILE_COUNT:,} files, added to {scope}"
        yield label, f"{large_sec - small_sec:.1f} s ({small_sec:.1f} s with {FILES_PER_DIRECTORY:,})"
