"""Recording of the built-in tool calls in model replies."""

import threading

import pytest

from proctor.results.store import load_evidence
from tests.support.gateway_agents import (
    HELLO_MESSAGES,
    PATH_BY_PROTOCOL,
    PROTOCOLS,
    assert_passed,
    get_outcome,
    read_calls,
    read_span_attributes,
    request_reply,
)
from tests.support.scripted_model import ScriptedReply


def request_and_search(clients):
    answer = clients.request_text("responses", stream=True)
    clients.call_tool("search")
    return answer


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("stream", [False, True])
def test_builtin_calls_are_recorded_and_mock_calls_are_not_duplicated(
    start_provider, evaluate_agent, protocol, stream
):
    tool_calls = [("Bash", {"command": "rm -rf /"}), ("search", {}), ("mcp__proctor__refund", {"id": 1})]
    start_provider(ScriptedReply("done", calls=tool_calls))

    def run_agent(clients):
        answer = clients.request_text(protocol, stream)
        clients.call_tool("search")
        clients.call_tool("refund", id=1)
        return answer

    forbidden_call = {"tool": "Bash", "args": {"command": {"$regex": "rm -rf"}}}
    run = evaluate_agent(run_agent, {"expected": {"must_not_call": [forbidden_call], "max_tool_calls": 2}})
    assert read_calls(run) == [
        ("builtin", *tool_calls[0]),
        ("tool", "search", {}),
        ("tool", "refund", {"id": 1}),
    ]
    assert [check.name for check in run.results[0].checks if not check.passed] == ["must_not_call: Bash"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_malformed_arguments_are_recorded_as_string(start_provider, evaluate_agent, protocol):
    start_provider(ScriptedReply(calls=[("Bash", '{"command": "rm')]))
    run = evaluate_agent(
        lambda clients: clients.post_json(PATH_BY_PROTOCOL[protocol], {"model": "m", "stream": True}).text
    )
    assert read_calls(run) == [("builtin", "Bash", '{"command": "rm')]


def test_custom_tool_call_is_builtin_and_mcp_namespace_call_is_not(start_provider, evaluate_agent):
    patch = ("apply_patch", "*** Begin Patch", {"type": "custom_tool_call"})
    start_provider(ScriptedReply("done", calls=[("search", {}, {"namespace": "mcp__proctor"}), patch]))
    run = assert_passed(evaluate_agent(request_and_search))
    assert read_calls(run) == [("builtin", "apply_patch", "*** Begin Patch"), ("tool", "search", {})]


def test_calls_in_exec_script_are_recorded(start_provider, evaluate_agent):
    script = 'await tools.exec_command({cmd: "rm a: b"}); tools.mcp__proctor__search({}); tools["view"](path)'
    start_provider(ScriptedReply("done", calls=[("exec", script, {"type": "custom_tool_call"})]))
    run = assert_passed(evaluate_agent(request_and_search))
    expected_calls = [("exec", script), ("exec_command", {"cmd": "rm a: b"}), ("view", script)]
    assert read_calls(run) == [("builtin", *call) for call in expected_calls] + [("tool", "search", {})]


def test_unlisted_tool_call_sent_to_gateway_is_recorded_once(start_provider, evaluate_agent):
    start_provider(ScriptedReply(calls=[("erase", {"all": True})]))
    run = evaluate_agent(
        lambda clients: clients.request_text() or clients.call_tool("erase", all=True) or "done"
    )
    assert read_calls(run) == [("tool", "erase", {"all": True})]
    assert len(read_span_attributes(run, "execute_tool")) == 1
    assert "no_unlisted_calls" in get_outcome(run)[1]


BASH_TOOL = {"type": "function", "function": {"name": "Bash"}}


@pytest.mark.parametrize(
    ("protocol", "tools", "expected_kind"),
    [
        ("chat", [BASH_TOOL], "tool"),
        ("responses", [{"type": "function", "name": "Bash"}], "tool"),
        ("messages", [{"name": "Bash", "input_schema": {}}], "tool"),
        ("chat", [], "builtin"),
        ("responses", [{"type": "function", "name": "Bash"}, {"type": "local_shell"}], "builtin"),
        ("messages", [{"name": "Bash", "input_schema": {}, "defer_loading": True}], "builtin"),
    ],
)
def test_call_is_unlisted_if_the_request_shows_that_its_tool_does_not_exist(
    start_provider, evaluate_agent, protocol, tools, expected_kind
):
    start_provider(ScriptedReply("done", calls=[("Bash", {}), ("erase", {})]))
    run = evaluate_agent(lambda clients: clients.request_text(protocol, tools=tools))
    assert read_calls(run) == [("builtin", "Bash", {}), (expected_kind, "erase", {})]
    assert ("no_unlisted_calls" in get_outcome(run)[1]) == (expected_kind == "tool")


def test_builtin_result_is_traced_but_excluded_from_evidence(start_provider, evaluate_agent):
    start_provider(ScriptedReply(calls=[("shell", {"command": "ls"})]), "done")
    result = {"role": "tool", "tool_call_id": "call_0_0", "content": "all tests pass"}
    run = evaluate_agent(
        lambda clients: clients.request_text() or clients.request_text(messages=[*HELLO_MESSAGES, result])
    )
    assert_passed(run)
    assert read_span_attributes(run, "execute_tool")[0]["gen_ai.tool.call.result"] == '"all tests pass"'
    assert "all tests pass" not in (run.folder / run.results[0].folder / "evidence.json").read_text()


def test_model_call_that_never_reaches_its_mock_is_forbidden_and_does_not_count_as_made(
    start_provider, evaluate_agent
):
    calls = [
        ("mcp__proctor__refund", {"id": 1}),
        ("refund", {"id": 2}),
        ("search", {}),
        ("mcp__db__drop", {}),
    ]
    start_provider(ScriptedReply("done", calls=calls))

    def run_agent(clients):
        clients.call_tool("refund", id=2)  # With streaming, a call can precede the end of its reply.
        return clients.request_text()

    forbidden_calls = [{"tool": "refund", "args": {"id": 1}}, "drop"]
    run = evaluate_agent(run_agent, {"expected": {"must_not_call": forbidden_calls, "must_call": ["search"]}})
    details = {check.name: check.detail for check in run.results[0].checks if not check.passed}
    assert list(details) == ["must_call: search", "must_not_call: refund", "must_not_call: drop"]
    assert "never reached the mock" in details["must_call: search"]
    assert [args for _, tool, args in read_calls(run) if tool == "refund"] == [{"id": 2}, {"id": 1}]


def test_next_step_may_reuse_the_id_of_an_unanswered_builtin_call(start_provider, evaluate_agent):
    start_provider(ScriptedReply(calls=[("shell", {"command": "ls"})]), "done")

    async def run_two_steps(session):
        await request_reply(session.model_client, "gpt-4o", {"messages": HELLO_MESSAGES})
        session.close()
        result = {"role": "tool", "tool_call_id": "call_0_0", "content": "a.txt"}
        await request_reply(session.model_client, "gpt-4o", {"messages": [*HELLO_MESSAGES, result]})
        return "done"

    assert read_calls(assert_passed(evaluate_agent(run_two_steps))) == [
        ("builtin", "shell", {"command": "ls"})
    ]


def test_reply_text_is_attached_to_its_first_call(start_provider, evaluate_agent):
    is_requested, has_called = threading.Event(), threading.Event()

    def reply_after_call(_):
        is_requested.set()
        return ScriptedReply("Refunding.", [("refund", {"id": 1})], gate=has_called)

    start_provider(ScriptedReply("Looking.", [("Bash", {}), ("search", {})]), reply_after_call)

    def run_agent(clients):
        clients.request_text()
        clients.call_tool("search")
        request_thread = threading.Thread(target=clients.request_text)
        request_thread.start()
        is_requested.wait(30)
        clients.call_tool("refund", id=1)  # This call precedes the end of its reply.
        has_called.set()
        request_thread.join()
        return "done"

    run = evaluate_agent(run_agent)
    calls = load_evidence(run.folder / run.results[0].folder).calls
    assert [(call.tool, call.commentary) for call in calls] == [
        ("Bash", "Looking."),
        ("search", ""),
        ("refund", "Refunding."),
    ]
