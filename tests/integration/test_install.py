"""Each kind of installation is complete, and works in a project that uses Proctor's directory names."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import proctor

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGE_PATHS = [Path(path) for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
TOP_LEVEL_DIRECTORIES = [path.parts[0] for path in PACKAGE_PATHS]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE_FLAGS = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
API_PROGRAM = """
import harness, mocks, oracle, verifier, proctor
run = proctor.run("tasks/support.yaml", proctor.Options(agent="oracle", sandbox="none", out="api-out"))
print({module.OWNER for module in (harness, mocks, oracle, verifier)}, {r.reward for r in run.results})
"""


def run_command(*arguments, **options):
    process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr[-2000:]
    return process


def list_files(directory):
    paths = directory.rglob("*")
    return {
        path.relative_to(directory) for path in paths if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.fixture
def source_directory(tmp_path):
    directory = tmp_path / "source"
    for path in PACKAGE_PATHS:
        shutil.copytree(ROOT / path, directory / path, True, shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "Dockerfile", ".gitignore":
        shutil.copy(ROOT / name, directory)
    return directory


@pytest.fixture
def user_project(tmp_path):
    """A project with the example tasks and its own packages `harness`, `mocks`, `oracle` and `verifier`."""
    directory = tmp_path / "project"
    shutil.copytree(ROOT / "tasks", directory / "tasks")
    for name in TOP_LEVEL_DIRECTORIES:
        (directory / name).mkdir()
        (directory / name / "__init__.py").write_text("OWNER = 'user'\n")
    return directory


def build_wheel(source_directory):
    run_command(*PIP, "wheel", *OFFLINE_FLAGS, "--wheel-dir", source_directory.parent, source_directory)
    return next(source_directory.parent.glob("*.whl"))


def create_git_url(source_directory):
    env = {"PATH": os.environ["PATH"]}  # Excludes the user's git settings and a hook's GIT_DIR.
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in ["init"], ["add", "."], ["commit", "--message", "All"]:
        run_command(*git, *arguments, cwd=source_directory, env=env)
    return f"git+{source_directory.as_uri()}"


def assert_command_and_api_work(site_directory, import_directories, user_project, sandbox):
    """Run the examples in `user_project`, and assert that Proctor loads from `import_directories` only."""
    search_path = os.pathsep.join([".", *map(str, import_directories)])
    env = os.environ | {"PYTHONPATH": search_path, "PYTHONVERBOSE": "1"}

    def run_installed(*arguments):
        process = run_command(*arguments, cwd=user_project, env=env)
        # The test environment also has the checkout installed. The import log shows which copy ran.
        assert f"{import_directories[0]}/proctor/" in process.stderr
        assert not [path for path in PACKAGE_PATHS if f"{ROOT / path}/" in process.stderr]
        return process.stdout

    command = site_directory / "bin/proctor"
    run_installed(command, "init", "tasks/mine")
    task_paths = "tasks/support.yaml", "tasks/mine"
    run_installed(command, "run", *task_paths, "--agent", "oracle", "--sandbox", sandbox, "--out", "out")
    rewards = {path.parents[2].name: path.read_text() for path in user_project.glob("out/**/reward.txt")}
    assert "mine" in rewards and len(rewards) > 5 and set(rewards.values()) == {"1\n"}
    assert "<script" in (user_project / "out/report.html").read_text()
    assert run_installed(sys.executable, "-c", API_PROGRAM) == "{'user'} {1.0}\n"


@pytest.mark.parametrize("create_requirement", [build_wheel, create_git_url])
def test_installed_copy_runs_examples(
    create_requirement, source_directory, user_project, tmp_path, any_sandbox
):
    site_directory = tmp_path / "site"
    requirement = create_requirement(source_directory)
    run_command(*PIP, "install", *OFFLINE_FLAGS, "--no-compile", "--target", site_directory, requirement)
    for path in PACKAGE_PATHS:
        assert list_files(site_directory / path.name) == list_files(source_directory / path)
    assert not [name for name in TOP_LEVEL_DIRECTORIES if (site_directory / name).exists()]
    shutil.rmtree(source_directory)
    installed_dockerfile = site_directory / "proctor/sandbox/docker/Dockerfile"  # A symlink in the source.
    assert installed_dockerfile.read_text() == (ROOT / "Dockerfile").read_text()
    assert_command_and_api_work(site_directory, [site_directory], user_project, any_sandbox)


def test_editable_install_runs_examples(source_directory, user_project, tmp_path, any_sandbox):
    site_directory = tmp_path / "site"
    run_command(*PIP, "install", *OFFLINE_FLAGS, "--target", site_directory, "--editable", source_directory)
    # Python reads .pth files only in site directories, so their entries go on PYTHONPATH here.
    [path_file] = site_directory.glob("*.pth")
    import_directories = sorted(path_file.read_text().splitlines())
    assert_command_and_api_work(site_directory, import_directories, user_project, any_sandbox)


def test_every_declared_export_resolves():
    assert [getattr(proctor, name).__name__ for name in proctor.__all__] == proctor.__all__
