"""Measures large inputs, each relative to one a tenth of its size. Time should grow at most tenfold."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import docker
from common import (
    BenchmarkRow,
    ProcessMeasurement,
    get_default_image_tag,
    measure_proctor_run,
    write_files,
    write_suite,
)

from proctor import Run

PASSING_TEST_SCRIPT = "echo 1 > /logs/verifier/reward.txt\n"
CREATE_FILES_COMMAND = "for d in $(seq $(({} / 500))); do mkdir $d; seq 500 | split -l 1 - $d/; done"


def run_benchmarks() -> Iterator[BenchmarkRow]:
    with tempfile.TemporaryDirectory() as temp_path:
        temp_directory = Path(temp_path)
        base_image = get_default_image_tag()
        native_task = write_files(
            temp_directory / "own", {"task.md": "Work.", "verifier/test.sh": PASSING_TEST_SCRIPT}
        )

        def write_harbor_task(name: str, dockerfile: str) -> Path:
            files = {"task.toml": "", "instruction.md": "Work.", "tests/test.sh": PASSING_TEST_SCRIPT}
            return write_files(
                temp_directory / name, files | {"environment/Dockerfile": f"FROM {base_image}\n{dockerfile}"}
            )

        def measure_agent_command(task: Path, command: str, sandbox: str = "docker") -> ProcessMeasurement:
            return measure_proctor_run(temp_directory, task, "--agent-cmd", command, "--sandbox", sandbox)

        def measure_large_image(name: str, build_command: str) -> ProcessMeasurement:
            task = write_harbor_task(f"image-{name}", f"RUN {build_command}")
            image = Run.open(measure_agent_command(task, "true").output_directory).results[0].image
            try:
                return measure_agent_command(task, "touch made")
            finally:
                docker.from_env().api.remove_image(image, force=True)

        def measure_large_tool_result(size_mb: int) -> ProcessMeasurement:
            suite_path = write_suite(
                temp_directory / "big.json", 1, {"response": "x" * (size_mb * 1000 * 1000)}
            )
            return measure_agent_command(suite_path, "for n in 1 2 3 4 5; do tool find >/dev/null; done")

        def measure_large_suite(case_count: int, sandbox: str) -> ProcessMeasurement:
            return measure_proctor_run(
                temp_directory,
                write_suite(temp_directory / "cases.json", case_count),
                "--agent",
                "oracle",
                "--sandbox",
                sandbox,
            )

        harbor_task = write_harbor_task("whole", "")
        # Warm up the images and both sandboxes.
        measure_agent_command(native_task, "true")
        measure_agent_command(harbor_task, "true")
        measure_agent_command(native_task, "true", "bubblewrap")
        scenarios: dict[str, tuple[int, Callable[[int], ProcessMeasurement]]] = {
            "MB in the image": (
                2000,
                lambda size_mb: measure_large_image(f"{size_mb}m", f"head -c {size_mb}M /dev/zero > /data"),
            ),
            "files in the image": (
                100_000,
                lambda count: measure_large_image(f"{count}f", f"mkdir /d; cd /d; seq {count} | xargs touch"),
            ),
            "MB of output, to a verifier": (
                500,
                lambda size_mb: measure_agent_command(native_task, f"head -c {size_mb}M /dev/zero > data"),
            ),
            "MB of output, to a Harbor verifier": (
                500,
                lambda size_mb: measure_agent_command(harbor_task, f"head -c {size_mb}M /dev/zero > data"),
            ),
            "files of output, to a verifier": (
                100_000,
                lambda count: measure_agent_command(native_task, CREATE_FILES_COMMAND.format(count)),
            ),
            "files of output, in bubblewrap": (
                100_000,
                lambda count: measure_agent_command(
                    native_task, CREATE_FILES_COMMAND.format(count), "bubblewrap"
                ),
            ),
            "MB in a tool's result, five times": (10, measure_large_tool_result),
            "cases with no sandbox": (10_000, lambda count: measure_large_suite(count, "none")),
            "cases in bubblewrap": (10_000, lambda count: measure_large_suite(count, "bubblewrap")),
        }
        for label, (size, measure_size) in scenarios.items():
            small_run = measure_size(size // 10)
            large_run = measure_size(size)
            growth_factor = large_run.duration_sec / small_run.duration_sec
            yield (
                f"{size:,} {label}",
                f"{large_run.duration_sec:.1f} s, {growth_factor:.1f}x a tenth of the size; "
                f"{large_run.peak_memory_mb:.0f} MB",
            )
