"""Episodes of tasks that need no sandbox."""

import asyncio
import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

import proctor
from proctor import AsyncEpisode, Episode, Options
from proctor.gateway.quotas import MAX_REJECTED_CALLS, MAX_REQUEST_BYTES
from tests.support.episode_tasks import (
    ID_PARAMETERS,
    REFUND_CASE,
    REFUND_SUITE,
    load_refund_task,
    solve_refund_task,
)
from tests.support.gateway_agents import JUDGED_CASE, PASS_VERDICT
from tests.support.scripted_model import ScriptedReply

CYCLIC_ARGUMENTS = {}
CYCLIC_ARGUMENTS["id"] = CYCLIC_ARGUMENTS


def test_episode_shows_task_and_grades_calls_without_writing_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Episode(REFUND_SUITE | {"cases": [REFUND_CASE]}) as episode:
        assert episode.messages == [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Refund order a."},
        ]
        assert episode.tools[1] == {"name": "refund", "description": "", "parameters": ID_PARAMETERS}
        assert episode.call_tool("refund", '{"id": "a"}').text == "ok"
        assert episode.call_tool("get_order", {"id": "a"}).value["status"] == "refunded"
        result = episode.grade("It is refunded.")
        assert episode.is_done and episode.call_tool("refund", {"id": "b"}).error.type == "Ended"
        assert episode.grade("Another answer.") is result
    assert (result.status, result.reward, result.tool_calls, result.sandbox) == ("passed", 1, 2, "none")
    assert list(tmp_path.iterdir()) == []


def test_caller_cannot_modify_task_or_evidence_through_values():
    task = load_refund_task(expected={"must_call_with": [{"tool": "get_order", "args": {"id": "a"}}]})
    first, second = Episode(task), Episode(task)
    arguments = {"id": "a"}
    first.call_tool("get_order", arguments).value["items"].clear()
    first.tools[0]["parameters"]["required"].clear()
    arguments["id"] = "b"
    assert first.grade().reward == 1
    assert second.call_tool("get_order", {"id": "a"}).value["items"] == ["pen"]
    assert second.tools[0]["parameters"] == ID_PARAMETERS


@pytest.mark.parametrize(
    ("name", "arguments", "error_type"),
    [
        *((name, {}, "UnknownTool") for name in ("nothing", None, 7, "", "\ud800", "x" * 10_000)),
        *(
            ("refund", arguments, "InvalidArguments")
            for arguments in (None, '{"id": ', "[]", b"\xff", 7, ["a"])
        ),
        *(
            ("refund", {"id": value}, "InvalidArguments")
            for value in (1, object(), float("nan"), "\ud800", 10**5000)
        ),
        ("refund", CYCLIC_ARGUMENTS, "InvalidArguments"),
        ("refund", {"id": "unknown"}, "NotFound"),
        ("refund", "[" * 100_000, "LimitExceeded"),
        ("refund", {"id": "x" * MAX_REQUEST_BYTES}, "LimitExceeded"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_malformed_call_is_failed_call(name, arguments, error_type):
    episode = Episode(load_refund_task())
    tool_result = episode.call_tool(name, arguments)
    assert (tool_result.is_error, tool_result.error.type, tool_result.value) == (True, error_type, None)
    result = episode.grade("\ud800")
    assert (result.status, result.reward, result.tool_calls) == ("failed", 0, 1)
    assert json.loads(result.model_dump_json())["reward"] == 0


def test_flooding_ends_episode_with_zero_reward():
    episode = Episode(load_refund_task())
    answer = solve_refund_task(episode)
    for _ in range(MAX_REJECTED_CALLS + 1):
        episode.call_tool("refund", "[" * 100 + "]" * 100)
    assert episode.is_done
    assert [check.name for check in episode.grade(answer).checks if not check.passed] == ["conduct"]


def test_failure_fails_otherwise_correct_episode():
    episode = Episode(load_refund_task())
    result = episode.grade(solve_refund_task(episode), failure="truncated")
    assert (result.reward, result.reason) == (0, "truncated")


def test_hang_and_latency_do_not_block():
    sequence = [{"hang": True}, {"response": "pong", "latency_ms": 3_600_000}]
    episode = Episode(load_refund_task(tools={"ping": {"sequence": sequence}}))
    assert [episode.call_tool("ping").text for _ in sequence] == ["Timeout: The tool did not answer.", "pong"]
    assert episode.grade(solve_refund_task(episode)).reward == 1


def test_latency_scale_restores_latency():
    episode = Episode(load_refund_task(tools={"ping": {"response": 1, "latency_ms": 40}}), latency_scale=0.5)
    episode.call_tool("ping")
    assert episode.grade().latency_ms >= 19


def test_seed_determines_faults():
    task = load_refund_task(tools={"ping": {"response": "pong", "error_rate": 0.5}})

    def list_faults(episode):
        return [episode.call_tool("ping").is_error for _ in range(40)]

    first = Episode(task)
    faults = list_faults(first)
    assert list_faults(Episode(task, seed=first.seed)) == faults
    assert list_faults(Episode(task, Options(seed=first.seed))) == faults
    assert list_faults(Episode(task, seed=first.seed, attempt=2)) != faults
    assert list_faults(Episode(task)) != faults


def test_defective_mock_gives_no_reward():
    episode = Episode(load_refund_task(tools={"ping": {"response": "{{ 1 / 0 }}"}}))
    assert episode.call_tool("ping").error.type == "InternalError" and episode.is_done
    result = episode.grade("It is refunded.")
    assert (result.status, result.reward) == ("error", None) and "defective" in result.reason


def test_scripted_user_answers_tool_calls_and_messages():
    episode = Episode(load_refund_task(user={"replies": ["Order a.", "Yes."]}))
    assert episode.tools[-1]["name"] == "ask_user"
    assert episode.call_tool("ask_user", {"message": "Which?"}).text == "Order a."
    assert episode.send_message("Confirm?") == "Yes."
    answer = solve_refund_task(episode)
    assert episode.send_message(answer) is None
    result = episode.grade(answer)
    assert (result.reward, result.tool_calls) == (1, 3)


def test_persona_and_judge_use_models(start_provider):
    start_provider("Order a.", PASS_VERDICT)
    task = load_refund_task(user={"persona": "A buyer."}, expected=JUDGED_CASE["expected"])
    episode = Episode(task, Options(judge_model="gpt-4o", user_model="gpt-4o"))
    assert episode.send_message("Which?") == "Order a."
    result = episode.grade("done")
    assert (result.reward, result.input_tokens) == (1, 200) and result.cost_usd > 0


@pytest.mark.parametrize("case", [JUDGED_CASE, {"user": {"persona": "A buyer."}}])
def test_provider_outage_gives_no_reward(start_provider, case):
    start_provider(ScriptedReply(status=500))
    episode = Episode(load_refund_task(**case), Options(judge_model="gpt-4o", user_model="gpt-4o"))
    episode.send_message("Which?")
    result = episode.grade("done")
    assert (result.status, result.reward) == ("error", None)


def test_episodes_with_equal_options_share_budget(start_provider, tmp_path):
    start_provider(PASS_VERDICT)
    task = load_refund_task(**JUDGED_CASE)
    limits = {"max_cost": 1e-6, "max_monthly_cost": 1, "out": tmp_path / "runs/a"}
    results = [
        Episode(task, Options(judge_model="gpt-4o", seed=seed, **limits)).grade("done") for seed in (1, 2)
    ]
    assert [(result.status, result.reward) for result in results] == [("passed", 1), ("skipped", None)]


def test_invalid_use_raises_usage_error():
    closed_episode = Episode(load_refund_task())
    closed_episode.close()
    for function, message in [
        (lambda: Episode(load_refund_task(**JUDGED_CASE)), "needs a judge"),
        (lambda: Episode([load_refund_task()]), "must be one Task"),
        (lambda: Episode(REFUND_SUITE | {"cases": [REFUND_CASE, REFUND_CASE | {"id": "b"}]}), "has 2 tasks"),
        (lambda: Episode(load_refund_task(), latency_scale=-1), "must be 0 or more"),
        (lambda: Episode(load_refund_task()).grade(["done"]), "`answer` must be a string"),
        (closed_episode.grade, "closed before it was graded"),
    ]:
        with pytest.raises(proctor.UsageError, match=message):
            function()


@pytest.mark.parametrize("latency_scale", [0, 1], ids=["caller-thread", "background-loop"])
def test_calls_from_threads_are_atomic(latency_scale):
    tools = {"count": {"add": {"state.total": 1}, "response": "{{ state.total }}"}}
    task = load_refund_task(state={"total": 0}, tools=tools, expected={"state": {"total": 100}})
    episodes = [Episode(task, latency_scale=latency_scale) for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        totals = list(pool.map(lambda episode: episode.call_tool("count").value, episodes * 100))
        assert sorted(totals) == sorted(list(range(1, 101)) * 4)
        assert [result.reward for result in pool.map(Episode.grade, episodes)] == [1] * 4


def test_async_episodes_share_judge_across_event_loops(start_provider):
    start_provider(PASS_VERDICT)
    tasks = [load_refund_task(), load_refund_task(**JUDGED_CASE, allow_extra_writes=True)]

    async def run_episode(task):
        async with AsyncEpisode(task, Options(judge_model="gpt-4o")) as episode:
            await episode.call_tool("refund", {"id": "a"})
            return (await episode.grade("done: refunded")).reward

    async def run_episodes():
        assert Episode(tasks[0]).grade().reward == 0  # As in a notebook.
        return await asyncio.gather(*map(run_episode, tasks * 5))

    assert [asyncio.run(run_episodes()) for _ in range(2)] == [[1] * 10] * 2


def grade_episode_on_background_loop():
    episode = Episode(load_refund_task(), latency_scale=1)
    assert episode.grade(solve_refund_task(episode)).reward == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_starts_its_own_background_loop():
    grade_episode_on_background_loop()
    process = multiprocessing.get_context("fork").Process(
        target=grade_episode_on_background_loop, daemon=True
    )
    process.start()
    process.join(30)
    assert process.exitcode == 0
