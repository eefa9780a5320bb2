"""Task outcomes and rates."""

import pytest
from pytest import approx


@pytest.mark.parametrize(
    ("trials", "required_passes", "status"),
    [
        ("PPP", 3, "passed"),
        ("PPF", 3, "failed"),
        ("PPF", 2, "passed"),
        ("PFF", 2, "failed"),
        ("PPE", 2, "passed"),
        ("FFE", 2, "failed"),
        ("PFE", 2, "error"),
        ("PPE", 3, "error"),
        ("PCS", 2, "cancelled"),
        ("PSS", 2, "skipped"),
        ("P--", 2, "skipped"),
        ("CE", 1, "error"),
    ],
)
def test_task_is_graded_only_if_ungraded_trials_cannot_change_status(
    build_run, trials, required_passes, status
):
    assert build_run({"a": trials}, required_passes=required_passes).summary.outcomes[0].status == status


def test_rates_are_aggregated_overall_by_tag_and_by_difficulty(build_run):
    task_fields = {
        "a": {"tags": ["x", "y"], "difficulty": "hard"},
        "b": {"tags": ["x"], "difficulty": "easy"},
    }
    result_fields = {
        "a": {"cost_usd": 0.1, "latency_ms": 10},
        "b": {"latency_ms": 30},
        "d": {"latency_ms": 9000},
    }
    agent = build_run(
        {"a": "PP", "b": "PF", "c": "FE", "d": "EE"}, task_fields=task_fields, result_fields=result_fields
    ).summary.agents[0]
    rates = agent.rates
    assert (rates.pass_rate, rates.pass_rate_of_all, rates.graded) == (1 / 3, 1 / 4, 3)
    assert rates.interval == approx((0.0615, 0.7923), abs=1e-4)
    assert [tuple(vars(row).values()) for row in rates.at_k] == [(1, 0.5, 0.5, 3), (2, 1, 0.5, 2)]
    assert (rates.cost_usd, rates.latency_p50_ms, rates.latency_p95_ms) == (0.2, 10, 30)
    assert {tag: group_rates.pass_rate for tag, group_rates in agent.by_tag.items()} == {"x": 0.5, "y": 1}
    assert [(name, group_rates.pass_rate) for name, group_rates in agent.by_difficulty.items()] == [
        ("easy", 0),
        ("hard", 1),
    ]
