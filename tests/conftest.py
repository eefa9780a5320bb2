"""Fixtures for all tests."""

import asyncio
import itertools
import os
import subprocess
import sys
import textwrap

import pytest

from proctor import Options
from proctor import run as run_tasks
from proctor.cli import app as proctor_cli
from proctor.sandbox.docker.backend import DockerBackend
from tests.support.sandbox_availability import get_unavailable_reason, require_sandbox

pytest_plugins = [
    "tests.support.sandbox_fixtures",
    "tests.support.authoring_fixtures",
    "tests.support.check_fixtures",
    "tests.support.gateway_fixtures",
    "tests.support.run_builders",
    "tests.support.script_fixtures",
    "tests.support.task_files",
]

os.environ["PROCTOR_PULL"] = "never"
for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_", "OTEL_"))]:
    del os.environ[name]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("PROCTOR_TESTS_MUST_RUN"):
        report.outcome, report.longrepr = "failed", f"skipped where every test must run: {report.longrepr}"
    return report


@pytest.fixture
def docker():
    return require_sandbox("docker")


@pytest.fixture
def bubblewrap():
    return require_sandbox("bubblewrap")


@pytest.fixture(params=["docker", "bubblewrap"])
def sandbox(request):
    """Run the test once for each sandbox backend."""
    return require_sandbox(request.param)


@pytest.fixture
def any_sandbox():
    """The fastest available sandbox backend, for a test that does not depend on the backend."""
    return require_sandbox("docker" if get_unavailable_reason("bubblewrap") else "bubblewrap")


@pytest.fixture(scope="session")
def base_image():
    """The name of the default image, for a Dockerfile's FROM."""

    async def get_default_image_name():
        backend = DockerBackend(None, {}, print)
        try:
            return (await backend.images.get_default_image())["RepoTags"][0]
        finally:
            await backend.close()

    require_sandbox("docker")
    return asyncio.run(get_default_image_name())


@pytest.fixture
def write_files(tmp_path):
    """write_files({"a/b.txt": "text"}) writes dedented files under tmp_path, and returns tmp_path."""

    def write_files(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(
                content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
            )
        return tmp_path

    return write_files


@pytest.fixture
def run_evaluation(tmp_path):
    """run_evaluation(paths, agent="oracle", ...) calls `proctor.run` with a new output directory."""
    run_numbers = itertools.count(1)

    def run_evaluation(paths, **options):
        options.setdefault("out", tmp_path / "runs" / str(next(run_numbers)))
        return run_tasks(paths, Options(**options))

    return run_evaluation


@pytest.fixture
def run_cli(tmp_path):
    """run_cli("run", ...) runs the command as a subprocess in tmp_path, and asserts that it has no traceback."""

    def run_cli(*arguments, env=None, input=None):
        command = [sys.executable, "-m", "proctor", *map(str, arguments)]
        env = os.environ | (env or {})
        process = subprocess.run(command, cwd=tmp_path, env=env, input=input, capture_output=True, text=True)
        assert "Traceback (most recent call last)" not in process.stderr, process.stderr
        return process

    return run_cli


@pytest.fixture
def run_main(tmp_path, monkeypatch, capsys):
    """run_main("results", ...) runs the command in this process, and returns its exit code and output."""
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments):
        monkeypatch.setattr("sys.argv", ["proctor", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            proctor_cli.main()
        captured = capsys.readouterr()
        return exit_info.value.code, captured.err + captured.out

    return run_main
