"""Helpers for fault injection: isolated Linux namespaces, a private Docker engine and background runs."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from docker import APIClient

from proctor import Run
from tests.support.script_tasks import get_trials_by_task

PROCTOR_COMMAND = (sys.executable, "-m", "proctor")


def wait_until(condition, timeout_sec=200):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_sec
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_sec} s"
        time.sleep(0.02)
    return result


def skip_unless_root(*required_programs):
    """Skip the test unless it can create namespaces and `required_programs` are installed."""
    if os.getuid() != 0:
        pytest.skip("creating namespaces requires root")
    for program in "unshare", "nsenter", "ip", *required_programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def list_child_pids(pid):
    children_files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child_pid) for path in children_files for child_pid in path.read_text().split()]


def hide_directory(directory, command):
    """Return `command` wrapped to run in a mount namespace where `directory` is empty."""
    return ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none "$0"; exec "$@"', directory, *command]


class IsolatedHost:
    """New mount, PID and loopback-only network namespaces, which are destroyed when the block exits."""

    def __init__(self, setup_script=":"):
        script = f"ip link set lo up; {setup_script}; echo ready; read _"
        # Unlike sh, bash reaps orphans while it is blocked in `read`.
        command = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "bash", "-ec", script]
        self._unshare_process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._unshare_process.stdout.readline() == b"ready\n"
        [self.pid] = list_child_pids(self._unshare_process.pid)

    def wrap_command(self, *argv):
        """Return the command that runs `argv` in these namespaces."""
        return ["nsenter", f"--target={self.pid}", "--net", "--pid", "--mount", *map(str, argv)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._unshare_process.communicate()


class IsolatedDockerEngine:
    """A dockerd in `host` that uses overlay2. Its data is on a tmpfs, so that it works on any machine."""

    def __init__(self, host, directory):
        self._host = host
        self._directory = directory
        self.address = f"unix://{directory}/docker.sock"
        self.start_daemon()
        self.api = APIClient(self.address, version="auto")

    def start_daemon(self):
        config = {
            "data-root": f"{self._directory}/data",
            "exec-root": f"{self._directory}/exec",
            "pidfile": f"{self._directory}/exec/pid",
            "hosts": [self.address],
            "group": "65534",
            "storage-driver": "overlay2",
            "iptables": False,
            "init": True,  # Proctor must override this default.
            "shutdown-timeout": 1,
        }
        config_path = self._directory / "daemon.json"
        config_path.write_text(json.dumps(config))
        with (self._directory / "log").open("a") as log:
            command = self._host.wrap_command("dockerd", "--config-file", config_path)
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(self._ping_daemon)

    def _ping_daemon(self):
        assert self._process.poll() is None, (self._directory / "log").read_text()[-2000:]
        with suppress(Exception), APIClient(self.address, version="auto") as api:
            return api.ping()

    @property
    def data_directory(self):
        """The engine's data root, as a path that is valid outside its namespaces."""
        return f"/proc/{self._host.pid}/root{self._directory}/data"

    def remount_data_directory(self, options):
        command = self._host.wrap_command("mount", "-o", f"remount,{options}", self._directory / "data")
        subprocess.run(command, check=True)

    @contextmanager
    def suspend_daemon(self):
        os.kill(*list_child_pids(self._process.pid), signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)  # nsenter stops with its child, and forwards SIGCONT.

    def stop_daemon(self, signal_number=signal.SIGTERM):
        os.kill(*list_child_pids(self._process.pid), signal_number)
        self._process.wait()

    def list_containers(self):
        return self.api.containers(all=True)


@contextmanager
def run_in_background(*command, **popen_options):
    """Yield a process for `command`, with its output piped. It is killed if it outlives the block."""
    with subprocess.Popen(
        list(map(str, command)),
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **popen_options,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_exit(process, expected_exit_code=0):
    """Assert that `process` exits with `expected_exit_code` and no traceback. Return its output."""
    output, _ = process.communicate()
    assert process.returncode == expected_exit_code, f"exit code {process.returncode}: {output}"
    assert "Traceback" not in output, output
    return output


def load_trials(run_directory):
    return get_trials_by_task(Run.open(run_directory))


def snapshot_finished_trials(run_directory):
    """Map the directory of each finished trial to the content and mtime of each of its files."""
    return {
        result_path.parent: {
            path: (path.read_bytes(), path.stat().st_mtime_ns)
            for path in result_path.parent.rglob("*")
            if path.is_file()
        }
        for result_path in run_directory.glob("trials/*/*/*/*/result.json")
    }


def list_trials_in_progress(run_directory):
    """Return the task name of each trial that has made a tool call and has no result yet."""
    trace_paths = [
        path
        for path in run_directory.glob("trials/*/*/*/*/trace.jsonl")
        if not path.with_name("result.json").exists()
    ]
    with suppress(FileNotFoundError):  # A retry has deleted the trace.
        return [path.parts[-3] for path in trace_paths if b"execute_tool" in path.read_bytes()]
    return []
