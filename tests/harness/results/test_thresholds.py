"""Threshold violations and the exit code."""

import pytest

from proctor.report.publish import EXPORT_FORMATS
from proctor.runner.selection import override_thresholds
from proctor.tasks.model import Thresholds
from tests.support.run_builders import build_run_baseline


def list_violated_thresholds(run):
    return [violation.threshold for violation in run.summary.breaches]


@pytest.mark.parametrize(
    ("regression_count", "verdict_prefix"), [(5, "This may be noise"), (6, "Worse, beyond noise")]
)
def test_regression_fails_run_and_reports_significance(build_run, regression_count, verdict_prefix):
    baseline = build_run_baseline(build_run({f"t{index}": "P" for index in range(20)}))
    run = build_run(
        {f"t{index}": "F" if index < regression_count else "P" for index in range(20)},
        baseline=baseline,
        thresholds={"pass_rate": 0},
    )
    assert run.summary.agents[0].comparison.verdict.startswith(verdict_prefix)
    assert (run.exit_code, set(list_violated_thresholds(run))) == (1, {"fail_on_regression"})
    assert ("may be noise" in run.summary.breaches[0].detail) == (regression_count == 5)


@pytest.mark.parametrize(
    ("tasks", "thresholds", "exit_code", "violated_thresholds"),
    [
        ("PP", {}, 0, []),
        ("PF", {}, 1, ["pass_rate"]),
        ("PPPPPPPFFF", {"pass_rate": 0.7}, 0, []),
        ("PFE", {}, 3, ["max_error_rate", "pass_rate"]),
        *[(f"P{status_code}", {}, 3, ["max_error_rate"]) for status_code in "ECS-"],
        ("PE", {"max_error_rate": 0.5}, 0, []),
        ("EE", {"max_error_rate": 1, "pass_rate": 0}, 3, ["max_error_rate"]),
        ("PPP", {"max_cost_usd": 0.3, "max_p95_latency_ms": 50}, 0, []),
        ("PPP", {"max_cost_usd": 0.29, "max_p95_latency_ms": 49}, 1, ["max_cost_usd", "max_p95_latency_ms"]),
    ],
)
def test_thresholds_determine_exit_code(build_run, tasks, thresholds, exit_code, violated_thresholds):
    tasks = {f"t{index}": status_code for index, status_code in enumerate(tasks)}
    run = build_run(
        tasks,
        thresholds=thresholds,
        result_fields={task_id: {"cost_usd": 0.1, "latency_ms": 50} for task_id in tasks},
    )
    assert (run.exit_code, list_violated_thresholds(run)) == (exit_code, violated_thresholds)


def test_unknown_cost_violates_max_cost(build_run):
    run = build_run({"a": "P"}, thresholds={"max_cost_usd": 5}, result_fields={"a": {"input_tokens": 9}})
    assert list_violated_thresholds(run) == ["max_cost_usd"]


def test_thresholds_apply_to_each_suite_separately(build_run):
    run = build_run(
        dict(zip("abcd", "PPPF", strict=True)),
        thresholds={"pass_rate": 0.5},
        task_fields={"d": {"suite": "t"}},
    )
    assert [violation.suite for violation in run.summary.breaches] == ["t"]


@pytest.mark.parametrize(("max_score_drop", "exit_code"), [(0.3, 0), (0.29, 1)])
def test_score_drop_includes_changed_tasks_and_excludes_new_tasks(build_run, max_score_drop, exit_code):
    baseline = build_run_baseline(build_run({f"t{index}": "P" for index in range(10)}))
    tasks = {f"t{index}": "F" if index < 3 else "P" for index in range(10)} | {"new": "F"}
    edited_fields = {name: {"digest": "e"} for name in tasks}
    thresholds = {"pass_rate": 0, "fail_on_regression": False, "max_score_drop": max_score_drop}
    run = build_run(tasks, baseline=baseline, task_fields=edited_fields, thresholds=thresholds)
    assert run.exit_code == exit_code


def expand_tasks(status_codes):
    return {f"t{index}": codes for index, codes in enumerate(status_codes)}


@pytest.mark.parametrize(
    ("before", "after", "required_passes", "detail"),
    [
        (["P", "F"], ["P", "F"], None, None),
        (["PPF", "P"], ["FFF", "P"], None, None),
        (["H"], ["H"], None, None),
        (
            ["P" * 10] * 20,
            ["P" * 9 + "F", "P" * 8 + "FF"] * 10,
            5,
            "success fell from 100.0% to 85.0%, p < 0.001",
        ),
        (["P" * 30] * 3, ["P" * 24 + "F" * 6] * 3, 15, "success fell from 100.0% to 80.0%"),
        (["P"] * 10, ["P" * 49 + "F"] * 10, 1, None),
        (["H"], ["F"], None, "t0 lost half or more of the baseline's reward"),
        (["HHH"] * 8, ["HHF"] * 8, None, "the mean reward fell from 50.0% to 33.3%"),
        (["P" * 19 + "F", "F" * 20], ["F" * 20, "P" * 19 + "F"], None, "t0 passed far fewer trials"),
        (["P", "F"], ["P"], None, "the baseline has t1, and the run does not"),
    ],
)
@pytest.mark.parametrize("digest", ["d" * 64, "edited"])
def test_gate_fails_only_on_regression_from_baseline(
    build_run, before, after, required_passes, detail, digest
):
    baseline = build_run_baseline(build_run(expand_tasks(before), required_passes=required_passes and 1))
    tasks = expand_tasks(after)
    fields = {
        "required_passes": required_passes,
        "baseline": baseline,
        "task_fields": {task_id: {"digest": digest} for task_id in tasks},
    }
    run = build_run(tasks, **fields)
    assert run.exit_code == int(detail is not None)
    assert ("<failure" in EXPORT_FORMATS["junit"].render(run)) == (detail is not None)
    if detail:
        assert detail in run.summary.breaches[0].detail
        assert build_run(tasks, thresholds={"fail_on_regression": False}, **fields).exit_code == 0


def test_gain_in_one_suite_does_not_hide_drop_in_another(build_run):
    fields = {"required_passes": 1, "task_fields": {"b": {"suite": "t"}}}
    baseline = build_run_baseline(build_run({"a": "P" * 60, "b": "PPPF" * 15}, **fields))
    run = build_run({"a": "PPPF" * 15, "b": "P" * 60}, baseline=baseline, **fields)
    assert [violation.suite for violation in run.summary.breaches] == ["s"]


def test_explicit_pass_rate_applies_despite_baseline(build_run):
    tasks = {"a": "P", "b": "F"}
    run = build_run(tasks, baseline=build_run_baseline(build_run(tasks)), thresholds={"pass_rate": 1})
    assert list_violated_thresholds(run) == ["pass_rate"]


def test_run_stored_by_earlier_release_keeps_its_exit_code(build_run):
    run = build_run({"a": "P"}, baseline=build_run_baseline(build_run({"a": "P", "b": "P"})))
    run.record.gate_version = 1
    assert run.exit_code == 0


def test_none_disables_each_gate_threshold(build_run):
    names = "pass_rate", "max_error_rate", "fail_on_regression", "max_score_drop", "max_cost_usd"
    thresholds = dict(override_thresholds(Thresholds(), dict.fromkeys(names, "none")))
    for baseline in None, build_run_baseline(build_run({"a": "P", "b": "P"})):
        assert build_run({"a": "F", "b": "E"}, thresholds=thresholds, baseline=baseline).exit_code == 0


def test_every_export_counts_checks_that_did_not_run(build_run):
    run = build_run({"a": "PP"}, result_fields={"a": {"not_run": ["judge: tone"]}})
    expected_text_by_format = {
        "json": '"checks_not_run": 2',
        "junit": 'name="checks_not_run" value="2"',
        "markdown": "2 optional judge checks did not run",
        "csv": "judge: tone",
    }
    for name, export_format in EXPORT_FORMATS.items():
        assert expected_text_by_format[name] in export_format.render(run)
