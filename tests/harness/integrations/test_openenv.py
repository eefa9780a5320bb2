"""The OpenEnv server, over a real WebSocket."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import proctor
from proctor.gateway.loopback import listen_on_loopback
from proctor.integrations.openenv import server, session
from proctor.integrations.openenv.session import SessionPool, TaskCatalog
from tests.support.episode_tasks import JUDGED_CASE, judge_politeness, load_refund_task

SUITE = {
    "id": "shop",
    "tools": {
        "refund": {"response": {"data": 1, "id": 2}, "writes": True, "error_rate": 0.3},
        "lookup": {"response": "paid"},
    },
    "cases": [
        {
            "id": "refund",
            "prompt": "Refund it.",
            "expected": {"must_call": [{"tool": "refund", "args": {"id": 42}}], "answer": "secret-answer"},
        },
        {
            "id": "ask",
            "prompt": "Ask.",
            "user": {"replies": ["Yes."]},
            "expected": {"must_call": ["ask_user"]},
        },
        {
            "id": "defective",
            "prompt": "Look.",
            "state": {"price": "secret-price"},
            "tools": {"lookup": {"response": "{{ state.price * 2 }}"}},
            "expected": {"answer": "a"},
        },
    ],
}
TASKS = proctor.load(SUITE)


@asynccontextmanager
async def open_client(log_lines=None, tasks=TASKS, **options):
    catalog = TaskCatalog(tasks, proctor.Options(**options))
    pool = SessionPool(catalog, print if log_lines is None else log_lines.append)
    async with (
        listen_on_loopback(partial(server.handle_request, pool), 0) as url,
        aiohttp.ClientSession(url) as client,
    ):
        yield client


async def send_message(socket, message_type, **data):
    await socket.send_json({"type": message_type, "data": data})
    return (await socket.receive_json())["data"]


async def call_tool(socket, name, arguments):
    return await send_message(socket, "step", type="call_tool", tool_name=name, arguments=arguments)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    calls=st.lists(
        st.sampled_from([("refund", {"id": 42}), ("refund", "{"), ("lookup", {}), ("x", {})]), max_size=3
    ),
    answer=st.sampled_from(["secret-answer", "no"]),
    seed=st.integers(0, 9),
)
def test_reward_equals_that_of_an_episode_with_the_same_calls(calls, answer, seed):
    calls = [("refund", {"id": 42}), *calls]

    async def get_served_reward():
        async with open_client() as client, client.ws_connect("/ws") as socket:
            await send_message(socket, "reset", task="shop/refund", seed=seed)
            for call in calls:
                assert (await call_tool(socket, *call))["done"] is False
            return (await call_tool(socket, "submit_answer", {"answer": answer}))["reward"]

    with proctor.Episode(TASKS[0], seed=seed) as episode:
        for call in calls:
            episode.call_tool(*call)
        assert asyncio.run(get_served_reward()) == episode.grade(answer).reward


def test_conversation_is_graded_and_reveals_no_expectation():
    async def run_client():
        async with open_client() as client, client.ws_connect("/ws") as socket:
            return [
                await send_message(socket, "step", type="list_tools"),
                await send_message(socket, "reset", task="shop/refund"),
                await send_message(socket, "step", type="message", content="No."),
                await send_message(socket, "reset", task="shop/ask", episode_id="e1"),
                await send_message(socket, "step", type="message", content="Sure?"),
                await send_message(socket, "state"),
                await send_message(socket, "step", type="message", content="Done."),
            ]

    tools, _, failure, _, question, state, success = replies = asyncio.run(run_client())
    assert [tool["name"] for tool in tools["observation"]["tools"]] == [
        "refund",
        "lookup",
        "ask_user",
        "submit_answer",
    ]
    assert (question["observation"]["result"]["data"], question["done"]) == ("Yes.", False)
    assert state == {"episode_id": "e1", "step_count": 1}
    assert [(reply["reward"], reply["done"]) for reply in (failure, success)] == [(0, True), (1, True)]
    assert "secret" not in json.dumps(replies)


def test_task_defect_is_an_error_and_never_a_reward():
    log_lines = []

    async def run_client():
        async with open_client(log_lines) as client, client.ws_connect("/ws") as socket:
            await send_message(socket, "reset", task="shop/defective")
            return await call_tool(socket, "lookup", {})

    reply = asyncio.run(run_client())
    assert reply["code"] == "EXECUTION_ERROR" and "price" not in reply["message"]
    assert "state.price" in log_lines[0]


def test_invalid_messages_get_errors_and_keep_the_connection():
    messages = ["{", "[]", '{"type": "x"}', '{"type": "reset", "data": {"task": "x"}}']
    messages += [
        '{"type": "reset", "data": {"seed": "1"}}',
        '{"type": "step", "data": {"type": "call_tool"}}',
    ]

    async def run_client():
        async with open_client() as client, client.ws_connect("/ws") as socket:
            codes = []
            for message in messages:
                await socket.send_str(message)
                codes.append((await socket.receive_json())["data"]["code"])
            return codes

    validation = "VALIDATION_ERROR"
    assert asyncio.run(run_client()) == [
        "INVALID_JSON",
        validation,
        "UNKNOWN_TYPE",
        validation,
        validation,
        "SESSION_ERROR",
    ]


def test_sessions_are_capped_and_expire(monkeypatch):
    monkeypatch.setattr(session, "MAX_SESSIONS", 1)

    async def run_client():
        async with open_client() as client, client.ws_connect("/ws") as socket:
            async with client.ws_connect("/ws") as second_socket:
                assert (await second_socket.receive_json())["data"]["code"] == "CAPACITY_REACHED"
            monkeypatch.setattr(session, "IDLE_TIMEOUT_SEC", 0.05)
            await send_message(socket, "reset")
            assert "expired" in (await socket.receive_json())["data"]["message"]
            monkeypatch.setattr(session, "IDLE_TIMEOUT_SEC", 60)
            async with client.ws_connect("/ws") as third_socket:
                assert (await send_message(third_socket, "reset"))["done"] is False
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                await client.ws_connect("/ws", origin="http://example.test")

    asyncio.run(run_client())


def test_http_tool_calls_share_the_episode_of_their_socket():
    async def run_client():
        async with open_client() as client:

            async def call_method(method, **parameters):
                return await (
                    await client.post("/mcp", json={"id": 1, "method": method, "params": parameters})
                ).json()

            ids = (await call_method("openenv/session/create"))["result"]
            async with client.ws_connect("/ws", params=ids) as socket:
                await send_message(socket, "reset", task="shop/ask")
                replies = [
                    await call_method("tools/call", name=name, arguments={"message": "Sure?"}, **ids)
                    for name in ("lookup", "ask_user", "submit_answer")
                ]
            assert [reply["result"]["data"] for reply in replies] == [
                "paid",
                "Yes.",
                {"reward": 1, "done": True},
            ]
            assert "is not open" in (await call_method("tools/list", **ids))["error"]["message"]

    asyncio.run(run_client())


def test_task_with_a_sandbox_and_a_persona_is_served(start_provider, any_sandbox):
    model = start_provider("Write a.txt.", "[END]")
    expected = {"files": [{"path": "a.txt", "text": "hi"}]}
    case = {"id": "write", "user": {"persona": "Needs a file."}, "expected": expected}

    async def run_client():
        tasks = proctor.load({"cases": [case]})
        async with (
            open_client(tasks=tasks, user_model="gpt-4o", sandbox=any_sandbox) as client,
            client.ws_connect("/ws") as socket,
        ):
            tools = (await send_message(socket, "step", type="list_tools"))["observation"]["tools"]
            assert [tool["name"] for tool in tools] == ["ask_user", "shell", "submit_answer"]
            assert not model.requests
            assert (await send_message(socket, "reset"))["observation"]["prompt"] == "Write a.txt."
            await call_tool(socket, "shell", {"command": "echo hi > a.txt"})
            return await call_tool(socket, "submit_answer", {"answer": "Done."})

    assert asyncio.run(run_client())["reward"] == 1


@pytest.mark.parametrize(("commentary", "reward"), [("Go away.", 0), ("<think>Go away.</think>Sure.", 1)])
def test_judge_sees_commentary_without_reasoning(start_provider, commentary, reward):
    start_provider(judge_politeness)

    async def run_client():
        async with (
            open_client(tasks=[load_refund_task(**JUDGED_CASE)], judge_model="gpt-4o") as client,
            client.ws_connect("/ws") as socket,
        ):
            await send_message(socket, "reset")
            action = {"type": "call_tool", "tool_name": "get_order", "arguments": {"id": "a"}}
            await send_message(socket, "step", **action, commentary=commentary)
            return await send_message(socket, "step", type="message", content="<think>Go away.</think>Done.")

    assert asyncio.run(run_client())["reward"] == reward


@pytest.mark.parametrize("arguments", [{"answer": {"paid": True}}, json.dumps({"answer": '{"paid": true}'})])
def test_submitted_json_answer_is_graded_as_json(arguments):
    task = load_refund_task(expected={"answer": '{"paid": true}', "answer_match": "exact"})

    async def run_client():
        async with open_client(tasks=[task]) as client, client.ws_connect("/ws") as socket:
            await send_message(socket, "reset")
            return await call_tool(socket, "submit_answer", arguments)

    assert asyncio.run(run_client())["reward"] == 1
