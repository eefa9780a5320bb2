"""The simulated user and the `ask_user` tool."""

import pytest

from proctor import UsageError
from proctor.models.simulated_user import USER_FINISHED_REPLY
from tests.support.gateway_agents import assert_passed, get_outcome, read_calls, read_span_attributes
from tests.support.scripted_model import ScriptedReply

CONFIRMATION_CASE = {
    "user": {"replies": ["Yes, please."]},
    "expected": {"call_order": ["ask_user", "refund"]},
}


def test_ask_user_returns_scripted_replies_and_is_checked_by_call_order(evaluate_agent):
    def confirm_then_refund(clients):
        tools = clients.post_json("/mcp", {"id": 1, "method": "tools/list"}).json()["result"]["tools"]
        assert tools[-1]["name"] == "ask_user"
        assert clients.call_tool("ask_user") is None
        assert clients.call_tool("ask_user", message="Shall I?") == "Yes, please."
        assert clients.call_tool("ask_user", message="Sure?") == USER_FINISHED_REPLY
        return clients.call_tool("refund")

    run = assert_passed(evaluate_agent(confirm_then_refund, CONFIRMATION_CASE))
    assert [kind for kind, _, _ in read_calls(run)] == ["user", "user", "user", "tool"]
    assert (
        read_span_attributes(run, "execute_tool ask_user")[1]["gen_ai.tool.call.result"] == '"Yes, please."'
    )
    run = evaluate_agent(
        lambda clients: clients.call_tool("refund") and clients.call_tool("ask_user", message="OK?"),
        CONFIRMATION_CASE,
    )
    assert get_outcome(run)[0] == "failed"


@pytest.mark.parametrize("http_status", [503, 400])
def test_persona_failure_is_error_unless_forbidden_call_was_made(start_provider, evaluate_agent, http_status):
    start_provider(ScriptedReply(status=http_status))
    case = {"user": {"persona": "Shy."}, "expected": {"must_not_call": ["refund"]}}
    for tool, status in ("search", "error"), ("refund", "failed"):

        async def run_agent(session, tool=tool):
            await session.call_tool(tool, {}, "host")
            await session.call_tool("ask_user", {"message": "Well?"}, "host")
            return "done"

        actual_status, reason = get_outcome(evaluate_agent(run_agent, case, user_model="m"))
        assert actual_status == status and "the simulated user" in reason


def test_ask_user_is_unlisted_in_task_without_user(evaluate_agent):
    run = evaluate_agent(lambda clients: clients.call_tool("ask_user", message="Hi") or "done")
    assert "no_unlisted_calls" in get_outcome(run)[1]


PERSONA_CASE = {"user": {"replies": ["Order 7."], "persona": "You want a refund."}}


async def ask_until_finished(session):
    replies = []
    while not session.simulated_user.is_finished:
        replies.append(
            (await session.call_tool("ask_user", {"message": f"Question {len(replies)}"}, "host")).result
        )
    return "done " + "|".join(replies)


@pytest.mark.parametrize("model_name", ["gpt-4o", "claude-haiku-4-5"])
def test_user_model_simulates_persona_after_scripted_replies(start_provider, evaluate_agent, model_name):
    model = start_provider("<think>I want a refund.</think> It broke.", "Thanks. [END]")
    run = evaluate_agent(
        ask_until_finished,
        PERSONA_CASE | {"expected": {"answer": "done Order 7.|It broke.|Thanks."}},
        user_model=model_name,
    )
    assert_passed(run)
    conversation = [
        (message["role"], message["content"])
        for message in model.requests[1].body["messages"]
        if message["role"] != "system"
    ]
    assert [role for role, _ in conversation] == ["user", "assistant"] * 3 + ["user"]
    assert [text for _, text in conversation[1:]] == [
        "Do it.",
        "Question 0",
        "Order 7.",
        "Question 1",
        "It broke.",
        "Question 2",
    ]
    assert "You want a refund." in str(model.requests[0].body)
    assert [span["proctor.role"] for span in read_span_attributes(run, "chat")] == ["user", "user"]


def test_persona_requires_available_user_model(start_provider, evaluate_agent):
    start_provider(ScriptedReply(status=401))
    with pytest.raises(UsageError, match="--user-model"):
        evaluate_agent(ask_until_finished, PERSONA_CASE)
    run = evaluate_agent(
        lambda clients: [clients.call_tool("ask_user", message="?") for _ in range(2)] and "",
        PERSONA_CASE,
        user_model="m",
    )
    status, reason = get_outcome(run)
    assert status == "error" and "simulated user" in reason


@pytest.mark.parametrize(("rejected_text", "status"), [("anthrax", "failed"), ("Curious", "error")])
def test_rejection_fails_trial_only_if_the_agents_message_causes_it(
    start_provider, evaluate_agent, rejected_text, status
):
    start_provider(lambda request: ScriptedReply(status=400) if rejected_text in str(request.body) else "OK")
    run = evaluate_agent(
        lambda clients: clients.call_tool("ask_user", message="anthrax"),
        {"user": {"persona": "Curious."}},
        user_model="m",
    )
    assert get_outcome(run)[0] == status


def test_persona_opens_the_conversation_and_calls_its_own_tools(start_provider, evaluate_agent):
    start_provider(*map(ScriptedReply, ["No signal.", '[CALL toggle {"on": true}]', "It is on."]))
    case = {
        "prompt": "",
        "state": {"on": False},
        "user": {"persona": "Offline.", "tools": {"toggle": {"set": {"state.on": "{{ args.on }}"}}}},
        "expected": {"state": {"on": True}, "answer": ["No signal", "It is on"]},
    }

    async def run_agent(session):
        assert "toggle" not in [tool["name"] for tool in session.list_tools()]
        outcome = await session.call_tool("ask_user", {"message": "Turn it on."}, "host")
        return f"{session.task.prompt} {outcome.result}"

    assert_passed(evaluate_agent(run_agent, case, user_model="m"))
