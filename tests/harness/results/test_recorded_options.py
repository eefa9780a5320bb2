"""Redaction of secrets in the recorded options."""

import pytest

from proctor import Options
from proctor.results.recorded_options import serialize_options


@pytest.mark.parametrize(
    "command",
    [
        *("MY_API_KEY=hunter2x agent", "agent --api-key hunter2x", "agent --password='hunter2x y'"),
        *('curl -H "Authorization: Bearer hunter2x"', "agent postgres://me:hunter2x@db/x"),
        *("agent sk-hunter2x0123456789abc", """agent '{"token": "hunter2x"}'""", "agent from-hunter2x-env"),
    ],
)
def test_secret_in_agent_command_is_redacted(monkeypatch, command):
    monkeypatch.setenv("SOME_TOKEN", "from-hunter2x-env")
    recorded = serialize_options(Options(agent_cmd=command))["agent_cmd"]
    assert "hunter2x" not in recorded and "REDACTED" in recorded


def test_values_without_secrets_are_not_redacted():
    command = 'KEY=$MY_KEY agent --max-tokens 90 --auth --fast -H "Authorization: Bearer $T" http://a:80/b'
    options = Options(agent_cmd=command, task=["reset-password:1", "key=value"])
    assert serialize_options(options) == {"agent_cmd": command, "task": ["reset-password:1", "key=value"]}


def test_secret_is_absent_from_every_run_file(write_answer_suite, run_evaluation, any_sandbox):
    finished_run = run_evaluation(
        write_answer_suite({"a": ""}), agent_cmd="API_KEY=hunter2x echo yes", sandbox=any_sandbox
    )
    assert finished_run.exit_code == 0
    assert not [
        path for path in finished_run.folder.rglob("*") if path.is_file() and b"hunter2x" in path.read_bytes()
    ]
