"""Marks and p-values relative to a baseline."""

from pytest import approx

from proctor.results.comparison import compare_outcomes
from tests.support.run_builders import build_run_baseline


def test_tasks_are_marked_fixed_regressed_changed_new_or_gone(build_run):
    baseline = build_run_baseline(
        build_run({"up": "F", "down": "P", "same": "P", "edit": "P", "old": "P", "e": "P", "f": "E"})
    )
    tasks = {"up": "P", "down": "F", "same": "P", "edit": "F", "young": "F", "e": "E", "f": "F"}
    outcomes = build_run(tasks, task_fields={"edit": {"digest": "e" * 64}}).summary.outcomes
    comparison = compare_outcomes(baseline, outcomes)["bot"]
    marks = {"s/up": "fixed", "s/down": "regressed", "s/edit": "changed", "s/young": "new"}
    assert comparison.marks == marks | {"s/old": "gone"}
    assert (comparison.pairs, comparison.difference, comparison.p) == (3, 0, 1)
    assert compare_outcomes(baseline, outcomes, partial=True)["bot"].marks == marks


def test_p_values_are_corrected_for_multiple_agents(build_run):
    baseline = build_run_baseline(build_run({f"t{index}": "P" for index in range(6)}))
    run = build_run({f"t{index}": "F" for index in range(6)}, baseline=baseline, agents=["x", "y"])
    assert [agent.comparison.p for agent in run.summary.agents] == approx([1 / 16, 1 / 16])
