"""For the same task, seed and calls, every interface gives the same replies and the same reward."""

import asyncio
import json
import random
import shlex
from functools import partial

import aiohttp
import pytest

import proctor
from proctor import Options
from proctor.gateway.loopback import listen_on_loopback
from proctor.integrations.openenv.server import handle_request
from proctor.integrations.openenv.session import SessionPool, TaskCatalog
from proctor.report.atif import write_trajectories
from proctor_mocks.engine import MockEngine
from proctor_mocks.values import compute_diff
from tests.support.episode_tasks import ID_PARAMETERS, REFUND_SUITE
from tests.support.gateway_agents import FunctionAgent
from tests.support.traces import RecordedCall, render_chat_messages

SEED = 7
CASE_COUNT = 120
TOOLS = REFUND_SUITE["tools"] | {
    "notify": {"parameters": ID_PARAMETERS, "response": "{{ uuid }}", "error_rate": 0.4},
    "create": {"set": {"state.orders[args.id]": {"status": "new", "items": []}}, "response": "ok"},
    "add_item": {"append": {"state.orders[args.id].items": "ink"}, "response": "ok"},
    "remove": {"delete": ["state.orders[args.id]"], "response": "ok"},
}
CHECKS = {
    "must_call": ["notify"],
    "must_call_with": [{"tool": "refund", "args": {"id": "a"}}],
    "must_not_call": [{"tool": "refund", "args": {"id": "b"}}],
    "call_order": ["get_order", "refund"],
    "max_tool_calls": 3,
}


def generate_calls(generator, tool_names, max_count):
    argument_choices = [{"id": "a"}] * 6 + [{"id": "b"}, {"id": "c"}, {"id": 1}, {}]
    return [
        {"tool": generator.choice(tool_names), "args": generator.choice(argument_choices)}
        for _ in range(generator.randint(0, max_count))
    ]


def generate_case(generator, index):
    checks = dict(generator.sample(sorted(CHECKS.items()), generator.randint(0, 2)))
    calls = generate_calls(generator, ["get_order", "refund", "notify"] * 5 + ["unlisted"], 5)
    return {
        "id": f"c{index}",
        "prompt": "Refund order a.",
        "reward": generator.choice(["binary", "partial"]),
        "allow_extra_writes": generator.random() < 0.5,
        "expected": checks | {"answer": "refunded"},
        "oracle": {"calls": calls, "answer": generator.choice(["Refunded.", "Refunded.", "No."])},
    }


def summarize_results(results):
    return {
        result.task: (result.reward, [(check.name, check.passed) for check in result.checks])
        for result in results
    }


async def replay_over_openenv(tasks):
    """Return the replies to each task's oracle calls and the reward, which is all that a client receives."""
    pool = SessionPool(TaskCatalog(tasks, Options()), print)
    async with (
        listen_on_loopback(partial(handle_request, pool), 0) as url,
        aiohttp.ClientSession(url) as client,
        client.ws_connect("/ws") as socket,
    ):

        async def send_message(message_type, **data):
            await socket.send_json({"type": message_type, "data": data})
            return (await socket.receive_json())["data"]

        outcomes = {}
        for task in tasks:
            await send_message("reset", task=task.key, seed=SEED)
            replies = []
            for call in task.oracle.calls:
                step = await send_message("step", type="call_tool", tool_name=call.tool, arguments=call.args)
                error, result = step["observation"]["error"], step["observation"]["result"]
                value = error["message"] if error else result["data"]
                text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
                replies.append(RecordedCall(call.tool, call.args, text, bool(error)))
            last_step = await send_message("step", type="message", content=task.oracle.answer)
            outcomes[task.id] = replies, last_step["reward"]
        return outcomes


def test_episode_openenv_run_and_grade_agree(tmp_path):
    generator = random.Random(0)
    cases = [generate_case(generator, index) for index in range(CASE_COUNT)]
    suite_path, trace_directory = tmp_path / "shop.json", tmp_path / "traces"
    suite_path.write_text(json.dumps(REFUND_SUITE | {"tools": TOOLS, "cases": cases}))
    trace_directory.mkdir()
    tasks = proctor.load(suite_path)
    replies_by_task = {}

    def replay_calls(session):
        oracle = session.task.oracle
        replies = []
        for call in oracle.calls:
            tool_result = session.call_tool(call.tool, call.args)
            replies.append(RecordedCall(call.tool, call.args, tool_result.text, tool_result.is_error))
        assert replies_by_task.setdefault(session.task.id, replies) == replies
        return oracle.answer

    episodes = [proctor.Episode(task, seed=SEED) for task in tasks]
    expected = summarize_results([episode.grade(replay_calls(episode)) for episode in episodes])
    assert {0, 1} < {reward for reward, _ in expected.values()}
    assert asyncio.run(replay_over_openenv(tasks)) == {
        task_id: (replies_by_task[task_id], reward) for task_id, (reward, _) in expected.items()
    }
    for task in tasks:
        messages = render_chat_messages(replies_by_task[task.id], task.oracle.answer)
        (trace_directory / f"{task.id}.json").write_text(json.dumps(messages))
    runs = [
        proctor.run(suite_path, Options(agent="oracle", seed=SEED, sandbox="none", out=tmp_path / "run")),
        proctor.run(tasks, Options(agent=replay_calls, seed=SEED), write_files=False),
        proctor.grade(suite_path, trace_directory, Options(out=tmp_path / "graded")),
    ]
    for run in runs:
        assert summarize_results(run.results) == expected


@pytest.mark.parametrize(
    ("turns", "expected_reward"),
    [
        ([("In Oslo.", "[END]")], 1),
        ([("In Oslo.", "Thanks! [END]"), ("Bye.", None)], 1),
        ([("In Oslo.", "Great, thank you."), ("Anything else?", "No, bye. [END]"), ("Bye.", None)], 1),
        ([("In Oslo.", "Thanks!"), ("Bye.", "[END]")], 1),
        ([("In Oslo.", "Thanks, but are you sure?"), ("No, in Rome.", "[END]")], 0),
        ([("Oslo or Rome?", "The second, thanks."), ("In Rome.", "[END]")], 0),
    ],
)
def test_conversation_with_a_persona_gets_one_reward(start_provider, tmp_path, turns, expected_reward):
    """Each of `turns` is a message of the agent and the persona's reply."""

    def choose_reply(request):
        messages = request.body["messages"]
        if request.body["model"] == "actor":
            return dict(turns)[messages[-1]["content"]]
        return turns[sum(message["role"] == "assistant" for message in messages)][0]

    base_url = start_provider(choose_reply).env["OPENAI_BASE_URL"]
    case = {"id": "a", "prompt": "Where?", "user": {"persona": "A tourist."}, "expected": {"answer": "Oslo"}}
    suite_path, log_path = tmp_path / "suite.json", tmp_path / "log.json"
    suite_path.write_text(json.dumps({"cases": [case]}))
    episode = proctor.Episode(suite_path, Options(user_model="actor", user_base_url=base_url))
    for message, _ in turns:
        episode.messages.append({"role": "assistant", "content": message})
        if reply := episode.send_message(message):
            episode.messages.append({"role": "user", "content": reply})
    log_path.write_text(json.dumps(episode.messages))
    run = proctor.run(suite_path, Options(agent="model", model="m", user_model="actor", out=tmp_path / "run"))
    results = [episode.grade(turns[-1][0]), *run.results]
    trace_paths = [log_path, run.folder / results[1].folder / "trace.jsonl", *write_trajectories(run, None)]
    for index, path in enumerate(trace_paths):
        results += proctor.grade(suite_path, path, Options(out=tmp_path / str(index))).results
    assert [(result.reward, result.tool_calls) for result in results] == [
        (expected_reward, results[0].tool_calls)
    ] * 5


@pytest.mark.parametrize(("failure", "expected_reward"), [(None, 1), ("reached the token limit", 0)])
def test_empty_last_message_leaves_the_previous_one_as_the_answer(failure, expected_reward):
    case = {"id": "a", "prompt": "Where?", "user": {"replies": ["I see."]}, "expected": {"answer": "Oslo"}}
    episode = proctor.Episode({"cases": [case]})
    assert episode.send_message("In Oslo.") == "I see."
    assert episode.grade("", failure=failure).reward == expected_reward


def test_reasoning_counts_for_no_agent(any_sandbox):
    message = "<think>It may be Oslo.</think>\nRome"
    expected = {"answer": "Rome", "answer_match": "exact", "must_not_contain": ["Oslo"]}
    suite = {
        "cases": [{"id": "a", "prompt": "Where?", "user": {"replies": ["Go on."]}, "expected": expected}]
    }
    code = f"import proctor; proctor.call('ask_user', message={message!r}); print({message!r})"

    def send_and_answer(session):
        session.send_message(message)
        return message

    for options in (
        Options(agent=send_and_answer),
        Options(agent=FunctionAgent(lambda _: message), sandbox="none"),
        Options(agent_cmd=f"python3 -c {shlex.quote(code)}", sandbox=any_sandbox),
    ):
        [result] = proctor.run(suite, options, write_files=False).results
        assert result.reward == 1, result.why


def test_tracked_state_changes_equal_full_diff():
    generator = random.Random(0)
    [task] = proctor.load(REFUND_SUITE | {"tools": TOOLS, "cases": [generate_case(generator, 0)]})
    for _ in range(300):
        engine = MockEngine(task.tools, task.state, seed="")
        for call in generate_calls(generator, ["refund", "create", "add_item", "remove"], 8):
            engine.call_tool(call["tool"], call["args"])
        assert engine.list_state_changes() == compute_diff(task.state, engine.state)
