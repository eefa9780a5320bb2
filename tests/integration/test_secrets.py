"""The values of `pass_env` and `--allow-env` variables are graded, but never written or printed."""

import base64
import hashlib
import json

import pytest

from proctor import Run, regrade
from tests.support.gateway_agents import PROTOCOLS, assert_passed
from tests.support.script_tasks import (
    FAILED,
    PASSED,
    RUN_PROMPT_COMMAND,
    assert_outcomes,
    build_expected_files,
    build_mock_files,
    get_trials_by_task,
    serve_http,
)
from tests.support.scripted_model import ScriptedReply

SECRET = "tok_" + hashlib.sha512().hexdigest() + "/+x"
FRAGMENTS = SECRET[:20], SECRET[-20:], base64.b64encode(SECRET.encode()).decode()[:20]


def assert_no_secret(data):
    assert not [fragment for fragment in FRAGMENTS if fragment.encode() in data]


def test_pass_env_value_is_graded_but_not_written(
    write_script_tasks, write_files, run_cli, any_sandbox, tmp_path
):
    scripts = {
        "answer": 'echo "done $TOKEN"',
        "truncated": "printf '%0100d%s%0300d%s%0100d' 0 $TOKEN 0 $TOKEN 0",
        "crash": "printf '%s%0200d' $TOKEN 0 >&2; exit 1",
        "elsewhere": """
            echo $TOKEN | tee out.txt /logs/agent/log | base64 >&2
            mkdir -p $TOKEN; touch $TOKEN/file
            tool send "{\\"key\\": \\"$TOKEN\\"}" >&2
            echo done
        """,
    }
    digest = hashlib.sha256(SECRET.encode()).hexdigest()
    files = build_mock_files(send={"response": "{{ args.key }}"})
    files |= build_expected_files(answer="done", must_not_match=["tok_[0-9a-f]{128}"])
    suite = write_script_tasks(scripts, files)
    write_files(
        {
            f"{suite}/elsewhere/verifier/test.sh": f"""
                cat /app/out.txt
                digest=$(grep -o 'tok_[0-9a-f]*/+x' /logs/trace.jsonl | head -1 | tr -d '\\n' | sha256sum)
                [ "$digest" = "{digest}  -" ] && echo 1 > /logs/verifier/reward.txt
            """,
            "agent.yaml": json.dumps({"command": RUN_PROMPT_COMMAND, "pass_env": ["TOKEN"]}),
        }
    )
    with serve_http() as (port, exports):
        env = {"TOKEN": SECRET, "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
        process = run_cli(
            "run", suite, "--agent", "agent.yaml", "--sandbox", any_sandbox, "--out", "out", env=env
        )
    trials = get_trials_by_task(Run.open(tmp_path / "out"))
    assert_outcomes(trials, FAILED, elsewhere=PASSED)
    assert trials["answer"].stdout == "done [redacted:TOKEN]\n"
    assert trials["elsewhere"].read_text("artifacts/app/out.txt") == "[redacted:TOKEN]\n"
    assert b"[redacted:TOKEN]" in b"".join(body for _, body in exports)
    assert_no_secret((process.stdout + process.stderr + str(exports)).encode())
    for path in (tmp_path / "out").rglob("*"):
        assert_no_secret(bytes(path) + (path.read_bytes() if path.is_file() else b""))

    result = regrade(tmp_path / "out")
    assert (result.changed, result.left) == ([], {})
    for name in "answer", "elsewhere":
        (suite / name / "verifier/expected.yaml").write_text("answer: finished")
    result = regrade(tmp_path / "out")
    assert [trial.task for trial in result.changed] == ["elsewhere"]
    assert "redacted" in result.left["suite/answer"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_recording_has_no_secret_and_replays_with_another_value(
    start_provider, evaluate_agent, monkeypatch, tmp_path, protocol
):
    start_provider(ScriptedReply(f"It is {SECRET}."))
    for mode, secret in ("record", SECRET), ("replay", 'another "value"'):

        def run_agent(clients, secret=secret):
            fields = {"messages": [{"role": "user", "content": f"Repeat {secret}"}]}
            replies = {clients.request_text(protocol, stream, **fields) for stream in (False, True)}
            return "done" if replies == {f"It is {secret}."} else str(replies)

        monkeypatch.setenv("TOKEN", secret)
        assert_passed(evaluate_agent(run_agent, allow_env="TOKEN", **{mode: tmp_path / "recordings"}))
    for path in tmp_path.rglob("*.json*"):
        assert_no_secret(path.read_bytes())


def test_allowed_variable_does_not_change_the_findings_of_check(write_json_suite, run_check, monkeypatch):
    monkeypatch.setenv("REGION", "eu-central-1")
    call = {"tool": "deploy", "args": {"region": "eu-central-1"}}
    case = {"expected": {"must_call": [call]}, "oracle": {"calls": [call]}}
    suite = write_json_suite(case, tools={"deploy": {"response": "ok"}})
    [plain_report], [report] = run_check(suite), run_check(suite, allow_env="REGION")
    assert (report.status, report.findings) == (plain_report.status, plain_report.findings)
