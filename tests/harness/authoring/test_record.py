import asyncio
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from mcp import Client, StdioServerParameters

from proctor import load
from proctor_mocks.engine import MockEngine
from tests.support.authoring_fixtures import PROCTOR_COMMAND, run_mcp_command

SERVER_COMMAND = [sys.executable, str(Path(__file__).parents[2] / "support/notes_mcp_server.py")]
NOTE = "no: {{ 1e3 }}\n007 \u2028\x1b"
CALLS = [
    ("list_notes", {}),
    ("add_note", {"text": ""}),
    ("add_note", {"text": 5}),
    ("add_note", {"text": NOTE, "where": {"$gt": 1}}),
    ("list_notes", {}),
    ("list_notes", {}),
]


def run_client(server, mode="auto"):
    """Make CALLS on `server`. Return its tool names, and the results."""

    async def run_session():
        async with Client(server, mode=mode) as client:
            tools = [tool.name for tool in (await client.list_tools()).tools]
            return tools, [await client.call_tool(*call) for call in CALLS]

    return asyncio.run(run_session())


@pytest.fixture(scope="module")
def server_url():
    with subprocess.Popen([*SERVER_COMMAND, "http"], stdout=subprocess.PIPE, text=True) as server:
        yield f"http://127.0.0.1:{server.stdout.readline().strip()}/mcp"
        server.kill()


def assert_recording_replays(path, client_results, run):
    names, results = client_results
    [task] = load([path])
    assert list(task.tools) == names == ["list_notes", "add_note", "never_called"]
    assert (task.prompt, task.tools["add_note"].description) == ("Note it.", "Add a note.")
    assert [tool.writes for tool in task.tools.values()] == [False, True, False]
    assert [(call.tool, call.args) for call in task.oracle.calls] == CALLS[:2] + CALLS[3:]
    engine = MockEngine(task.tools, seed="")
    outcomes = [engine.call_tool(*call) for call in CALLS]
    assert [bool(outcome.error) for outcome in outcomes] == [result.is_error for result in results]
    assert outcomes[1].error.message == results[1].content[0].text
    assert outcomes[3].result == results[3].content[0].text == f"Added: {NOTE}"
    assert [outcomes[index].result for index in (0, 4, 5)] == [
        results[index].structured_content for index in (0, 4, 5)
    ]
    assert engine.call_tool("add_note", {"text": "other"}).error.type == "NoRuleMatched"
    assert [run(path, agent=agent, sandbox="none").results[0].reward for agent in ("oracle", "nop")] == [1, 0]


def test_stdio_recording_replays_and_does_not_overwrite_existing_file(write_files, run_evaluation):
    existing_path = write_files({"notes.yaml": "mine"}) / "notes.yaml"
    arguments = [
        *PROCTOR_COMMAND[1:],
        "record",
        str(existing_path),
        "--prompt",
        "Note it.",
        "--",
        *SERVER_COMMAND,
    ]
    client_results = run_client(StdioServerParameters(command=PROCTOR_COMMAND[0], args=arguments))
    assert existing_path.read_text() == "mine"
    assert_recording_replays(existing_path.with_stem("notes-2"), client_results, run_evaluation)


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_http_recording_replays(server_url, tmp_path, run_evaluation, mode):
    with run_mcp_command(
        "record", tmp_path / "notes.yaml", "--url", server_url, "--prompt", "Note it."
    ) as url:
        assert httpx.post(url, json={}, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
        client_results = run_client(url, mode)
    assert_recording_replays(tmp_path / "notes.yaml", client_results, run_evaluation)


def test_calls_are_saved_before_recorder_is_killed(tmp_path):
    server_script = 'read line; echo \'{"jsonrpc":"2.0","id":1,"result":{"content":[]}}\'; read line'
    path = tmp_path / "calls.yaml"
    with subprocess.Popen(
        [*PROCTOR_COMMAND, "record", path, "--", "sh", "-c", server_script], stdin=subprocess.PIPE
    ) as recorder:
        recorder.stdin.write(b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"ping"}}\n')
        recorder.stdin.flush()
        while recorder.poll() is None and not (path.exists() and path.stat().st_size):
            time.sleep(0.02)
        recorder.kill()
    assert load([path])[0].oracle.calls[0].tool == "ping"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["a.yaml"], "specify one server"),
        ([".", "--", "true"], "end its name with .yaml"),
        (["a.yaml", "--", "./missing"], "cannot run './missing'"),
    ],
)
def test_invalid_arguments_create_no_files(run_cli, tmp_path, arguments, expected_message):
    process = run_cli("record", *arguments, input="")
    assert (process.returncode, list(tmp_path.iterdir())) == (2, [])
    assert expected_message in process.stderr
