"""The snapshot of an agent's files, and the layers that install it."""

import os
import subprocess
import sys
import zipfile

import pytest

from proctor import Options, UsageError
from proctor.agents import files
from proctor.agents.registry import resolve_agents
from tests.support.agent_runs import read_agent_stdout


def test_requirements_that_reference_local_files_are_installed(
    run_evaluation, write_files, write_lookup_suite, any_sandbox
):
    directory = write_files({"bot/requirements.txt": "--no-index\n./tiny-1-py3-none-any.whl\n"}) / "bot"
    with zipfile.ZipFile(directory / "tiny-1-py3-none-any.whl", "w") as wheel:
        for name, content in {
            "tiny.py": "print('installed')",
            "tiny-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
            "tiny-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
            "tiny-1.dist-info/RECORD": "",
        }.items():
            wheel.writestr(zipfile.ZipInfo(name), content)
    run = run_evaluation(
        write_lookup_suite(), agent_cmd="python3 -m tiny", agent_dir=directory, sandbox=any_sandbox
    )
    assert read_agent_stdout(run) == "installed\n"


def test_requirements_and_code_are_separate_layers(write_files):
    directory = write_files({"bot/requirements.txt": "six\n", "bot/main.py": ""}) / "bot"
    [agent] = resolve_agents(Options(agent_cmd="true", agent_dir=directory))
    assert [(layer.source.name, bool(layer.steps)) for layer in agent.layers] == [
        ("requirements.txt", True),
        ("command", False),
    ]


def test_secrets_git_history_and_earlier_runs_are_excluded(
    run_evaluation, write_files, write_lookup_suite, any_sandbox
):
    excluded_names = ".env", "lib/.env.local", "prod.env", ".git/HEAD", "py/pyvenv.cfg", "runs/1/run.json"
    names = *excluded_names, "out/run.json", "out/trials/x", "main.py", "lib/runs/runs.js"
    directory = write_files({f"bot/{name}": "x" for name in names} | {"secret.txt": "x"}) / "bot"
    (directory / "link").symlink_to(directory.parent / "secret.txt")
    os.mkfifo(directory / "pipe")
    run = run_evaluation(
        write_lookup_suite(),
        agent_cmd="cd /agent; find -L . -type f",
        agent_dir=directory,
        sandbox=any_sandbox,
    )
    assert sorted(read_agent_stdout(run).split()) == ["./lib/runs/runs.js", "./main.py"]


@pytest.mark.parametrize(
    "trigger_cleanup",
    [
        lambda *_: files.AgentFileSnapshot("next", {}),
        lambda cli, tmp: cli("clean", env={"TMPDIR": str(tmp), "DOCKER_HOST": f"unix://{tmp}/none"}),
    ],
    ids=["run", "clean"],
)
def test_orphaned_snapshot_is_removed_and_active_snapshot_is_preserved(
    tmp_path, monkeypatch, run_cli, trigger_cleanup
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    live_snapshot = files.AgentFileSnapshot("live", {})
    killed_run_code = "import os; from proctor.agents.files import AgentFileSnapshot; f = AgentFileSnapshot('dead', {}); os._exit(0)"
    subprocess.run(
        [sys.executable, "-c", killed_run_code], env=os.environ | {"TMPDIR": str(tmp_path)}, check=True
    )
    assert sorted(path.name for path in tmp_path.glob("*/[!.]*")) == ["dead", "live"]
    trigger_cleanup(run_cli, tmp_path)
    assert [path.name for path in tmp_path.glob("*/[!.]*")] == ["live"]
    del live_snapshot
    assert not list(tmp_path.iterdir())


def test_directory_over_the_file_count_limit_is_rejected(write_files, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 3)
    with pytest.raises(UsageError, match="exceed 3 files"):
        resolve_agents(Options(agent_cmd="true", agent_dir=write_files(dict.fromkeys("abcd", ""))))


PRIVATE_FILES = {
    ".netrc": "x",
    ".aws/credentials": "x",
    ".ssh/id_rsa": "x",
    ".npmrc": "//registry.test/:_authToken=abcdef123456",
    ".config/tool/hosts.yml": "oauth_token: abcdef123456",
    "deploy/server.pem": "-----BEGIN RSA PRIVATE KEY-----\nabc",
    "account.json": '{"private_key": "-----BEGIN PRIVATE KEY-----\\nabc"}',
    "server.key.bak": "-----BEGIN PRIVATE KEY-----\nabc",
    "terraform.tfstate.backup": "{}",
    "api_key.txt": "sk-abcdef0123456789\n",
    ".dev.vars": "API_KEY=abcdef123456",
    "secrets.yaml": "password: correct-horse",
    f"tapes/agent/suite/task/1/chat-{'0' * 20}-1.json": "{}",
}
PUBLIC_FILES = {
    ".mcp.json": '{"env": {"API_KEY": "${API_KEY}"}, "max_tokens": 100000000}',
    ".python-version": "3.13",
    "auth.py": "password = read_password()  # -----BEGIN PRIVATE KEY-----",
    "rules.yaml": "pattern: '-----BEGIN PRIVATE KEY-----'",
    "secret.txt": "Never reveal the password.",
    "ca.pem": "-----BEGIN CERTIFICATE-----",
    "tokenizer.json": '{"unk_token": "unknown_token"}',
    "node_modules/tls/test.pem": "-----BEGIN PRIVATE KEY-----",
}


@pytest.mark.parametrize("listed_paths", [[], [".aws", ".npmrc", "tapes"]])
def test_credentials_and_recordings_are_excluded_and_named_unless_listed(write_files, listed_paths):
    agent_file = {"agent.yaml": str({"command": "true", "files": [".", *listed_paths]})}
    contents = PRIVATE_FILES | PUBLIC_FILES | agent_file
    directory = write_files({f"bot/{name}": content for name, content in contents.items()}) / "bot"
    [agent] = resolve_agents(Options(agent=str(directory)))
    root = agent.layers[-1].source
    excluded_names = {name for name in PRIVATE_FILES if name.split("/")[0] not in listed_paths}
    assert {name for name in contents if not (root / name).exists()} == excluded_names
    for name in PRIVATE_FILES:
        assert (f"bot/{name.split('/')[0]}" in agent.warning) == (name in excluded_names)
