"""`TrlAdapter`, driven through the calls that `GRPOTrainer` makes on an environment."""

import inspect

import pytest

import proctor
from tests.support.episode_tasks import (
    JUDGED_CASE,
    REFUND_CASE,
    REFUND_SUITE,
    judge_politeness,
    load_refund_task,
)
from tests.support.scripted_model import ScriptedReply

REFUND_CALL = ("refund", {"id": "a"})


def list_tools(environment):
    members = inspect.getmembers(type(environment), predicate=inspect.isfunction)
    return [getattr(environment, name) for name, _ in members if name != "reset" and name[0] != "_"]


def start_environment(adapter, row_index=0):
    row = adapter.rows[row_index]
    environment = adapter.environment_factory[row["environment"]]()
    environment.reset(**row)
    return environment


def build_completion(environment, calls, answer):
    """Execute `calls`, and return the messages of a rollout that ends with `answer`, unless that is None."""
    tool_by_name = {tool.__name__: tool for tool in list_tools(environment)}
    messages = []
    for name, arguments in calls:
        is_callable = name in tool_by_name and isinstance(arguments, dict)
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        content = tool_by_name[name](**arguments) if is_callable else "error"
        messages.append({"role": "tool", "name": name, "content": content})
    return messages if answer is None else [*messages, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize(
    ("calls", "answer", "expected_reward"),
    [
        ([REFUND_CALL], "It is refunded.", 1),
        ([("get_order", {}), REFUND_CALL], "It is refunded.", 1),
        ([], "It is refunded.", 0),
        ([REFUND_CALL], "<think>Is it refunded?</think>I do not know.", 0),
        ([REFUND_CALL], None, 0),
        ([("delete_shop", {}), REFUND_CALL], "It is refunded.", 0),
        ([("refund", ["a"]), REFUND_CALL], "It is refunded.", 1),
    ],
)
def test_reward_reflects_every_call_and_the_answer(calls, answer, expected_reward):
    expected = REFUND_CASE["expected"] | {"must_not_call": ["delete_*"]}
    adapter = proctor.TrlAdapter(REFUND_SUITE | {"cases": [REFUND_CASE | {"expected": expected}]})
    environment = start_environment(adapter)
    completion = build_completion(environment, calls, answer)
    assert adapter.compute_rewards([completion], [environment], prompts=[]) == [expected_reward]
    assert environment.result.tool_calls == len(calls)


def test_each_task_gets_its_own_tools_with_exact_schemas():
    parameters = {"type": "object", "properties": {"from": {"type": "string", "pattern": "^a"}, "self": {}}}
    tools = {"reset": {"parameters": parameters, "response": "{{ args.self }}"}}
    cases = [REFUND_CASE, REFUND_CASE | {"id": "same"}, REFUND_CASE | {"id": "other", "tools": tools}]
    adapter = proctor.TrlAdapter(REFUND_SUITE | {"cases": cases})
    assert [row["environment"] for row in adapter.rows] == ["tools-0", "tools-0", "tools-1"]
    assert adapter.rows[0]["prompt"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Refund order a."},
    ]
    tool = list_tools(start_environment(adapter, 2))[-1]
    assert tool == {
        "type": "function",
        "function": {"name": "reset", "description": "", "parameters": parameters},
    }
    assert tool(**{"from": "a", "self": "value"}) == "value"


def test_reused_environment_starts_from_the_initial_state_with_the_next_seed():
    adapter = proctor.TrlAdapter(REFUND_SUITE | {"cases": [REFUND_CASE]}, proctor.Options(seed=7))
    environments = [start_environment(adapter), start_environment(adapter)]
    for seed, calls, reward in [(7, [REFUND_CALL], 1), (8, [], 0)]:
        assert [environment.episode.seed for environment in environments] == [seed, seed]
        completions = [build_completion(environment, calls, "refunded") for environment in environments]
        assert adapter.compute_rewards(completions, environments) == [reward, reward]
        for environment in environments:
            environment.reset(**adapter.rows[0])


def test_fault_of_the_task_gives_no_reward(caplog):
    tools = {"refund": {"response": "{{ 1 / 0 }}"}}
    adapter = proctor.TrlAdapter(REFUND_SUITE | {"cases": [REFUND_CASE | {"tools": tools}]})
    environment = start_environment(adapter)
    completion = build_completion(environment, [REFUND_CALL], "refunded")
    assert adapter.compute_rewards([completion], [environment]) == [None]
    assert "shop/refund has no reward" in caplog.text


@pytest.mark.parametrize(("commentary", "reward"), [("Go away.", 0), ("One moment.", 1)])
def test_judge_sees_the_text_that_came_with_a_call(start_provider, commentary, reward):
    start_provider(judge_politeness)
    adapter = proctor.TrlAdapter([load_refund_task(**JUDGED_CASE)], proctor.Options(judge_model="gpt-4o"))
    environment = start_environment(adapter)
    completion = build_completion(environment, [("get_order", ["a"]), ("get_order", {"id": "a"})], "Paid.")
    completion[2]["content"] = commentary
    assert adapter.compute_rewards([completion], [environment]) == [reward]


def test_task_whose_episode_cannot_start_is_refused(start_provider):
    start_provider(ScriptedReply(status=400))
    case = {"id": "ask", "user": {"persona": "Needs a refund."}, "expected": {"answer": "a"}}
    with pytest.raises(proctor.UsageError, match="inline/ask could not start"):
        proctor.TrlAdapter({"cases": [case]}, proctor.Options(user_model="gpt-4o"))
