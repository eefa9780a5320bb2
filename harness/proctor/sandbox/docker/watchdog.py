"""A process that outlives a run to remove its containers, if the run is killed or their removal is slow."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator

from proctor.sandbox.docker.health import connect_to_engine
from proctor.sandbox.docker.orphans import remove_orphans

RESCAN_DELAY_SEC = 3


@contextlib.contextmanager
def start_watchdog(run_label: str) -> Iterator[None]:
    """If this process dies inside the block, a child process removes the objects that have `run_label`."""
    with subprocess.Popen(
        _build_watchdog_argv(run_label),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        yield
        watchdog.kill()


def remove_orphans_in_background(run_label: str) -> None:
    """Start a detached process that removes the objects that have `run_label`."""
    subprocess.run(
        ["/bin/sh", "-c", '"$@" </dev/null >/dev/null 2>&1 &', "sh", *_build_watchdog_argv(run_label)],
        start_new_session=True,
    )


def _build_watchdog_argv(run_label: str) -> list[str]:
    return [sys.executable, "-Pm", __name__, run_label]


def _remove_orphans_after_parent_exits(run_label: str) -> None:
    sys.stdin.read()  # Returns when the parent's end of the pipe closes.
    api = connect_to_engine()
    remove_orphans(api, run_label, always_scan_networks_and_volumes=True)
    while True:  # A `docker compose up` may still be creating objects.
        time.sleep(RESCAN_DELAY_SEC)
        removed_count, _ = remove_orphans(api, run_label, always_scan_networks_and_volumes=True)
        if removed_count == 0:
            return


if __name__ == "__main__":
    _remove_orphans_after_parent_exits(sys.argv[1])
