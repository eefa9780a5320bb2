"""The examples in tasks/ that need no sandbox, executed against their mocks and graded."""

from pathlib import Path

import pytest

from proctor.tasks.loader import load
from proctor_mocks.engine import MockEngine
from proctor_mocks.values import compute_diff
from proctor_verifier.evidence import Call, Evidence
from proctor_verifier.replay import replay_oracle
from proctor_verifier.reward import grade_evidence

TASKS = {task.key: task for task in load(Path(__file__).parents[2] / "tasks")}
SUITE_CASE_KEYS = [key for key, task in TASKS.items() if task.source.is_file() and not task.has_python_tools]


def execute_and_grade(task, calls, answer):
    """Execute `calls` against the mocks of `task`. Return the verdict and the recorded calls."""
    engine = MockEngine(task.tools, task.state, seed="test", now=task.now)
    recorded_calls = []
    for turn, (tool, args) in enumerate(calls):
        outcome = engine.call_tool(tool, args)
        recorded_calls.append(
            Call(
                tool,
                args,
                turn,
                turn + 0.5,
                outcome.result,
                outcome.error,
                outcome.refusal,
                outcome.writes,
                outcome.changes,
            )
        )
    evidence = Evidence(recorded_calls, answer, state_changes=compute_diff(task.state, engine.state))
    oracle_engine = MockEngine(task.tools, task.state, seed="oracle", now=task.now)
    evidence.oracle_run = replay_oracle(oracle_engine, task.oracle.calls, {})
    return grade_evidence(task.expected, evidence, state=task.state), recorded_calls


def list_oracle_calls(task):
    return [(call.tool, call.args) for call in task.oracle.calls]


def test_every_example_has_oracle_and_requires_no_image_or_judge():
    assert len(TASKS) >= 30
    for task in TASKS.values():
        assert task.oracle, task.key
        assert not (task.environment.context or task.environment.image or task.environment.requirements)
        assert not (task.expected and task.expected.requires_judge), task.key


@pytest.mark.parametrize("key", SUITE_CASE_KEYS)
def test_oracle_passes_and_nop_agent_fails(key):
    task = TASKS[key]
    verdict, recorded_calls = execute_and_grade(task, list_oracle_calls(task), task.oracle.answer)
    assert verdict.reward == 1, [check for check in verdict.checks if not check.passed]
    assert not any(call.refusal for call in recorded_calls)
    assert execute_and_grade(task, [], "")[0].reward == 0


@pytest.mark.parametrize("key", [key for key in TASKS if key.startswith("shop/")])
def test_unexpected_write_fails_each_shop_case(key):
    task = TASKS[key]
    calls = [*list_oracle_calls(task), ("add_store_credit", {"customer_id": "C1", "amount": 1})]
    assert execute_and_grade(task, calls, task.oracle.answer)[0].reward == 0


def test_shop_tools_return_state_modified_by_earlier_calls():
    calls = [
        ("cancel_order", {"order_id": "A101"}),
        ("cancel_order", {"order_id": "A101"}),
        ("get_order", {"order_id": "A999"}),
        ("add_store_credit", {"customer_id": "C2", "amount": 5}),
        ("find_customer", {"email": "Ben@Example.com"}),
        ("search_products", {"query": "mug"}),
    ]
    cancellation, repeated_cancellation, unknown_order, credit, customer, search = execute_and_grade(
        TASKS["shop/cancel-pending"], calls, ""
    )[1]
    assert cancellation.result["status"] == "cancelled"
    assert (repeated_cancellation.error.status, repeated_cancellation.error.message) == (
        409,
        "The order is cancelled.",
    )
    assert unknown_order.error.status == 404
    assert credit.result == {"credit": 10}
    assert customer.result["credit"] == 10
    assert [product["sku"] for product in search.result] == ["MUG-BLUE", "MUG-RED"]
