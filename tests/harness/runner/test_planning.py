"""Validation of a run's options."""

from pathlib import Path

import pytest

import proctor
from proctor import UsageError
from tests.support.run_builders import FILTER_FIELDS_BY_CASE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--baseline", ""], "--baseline is empty"),
        (["--rerun-failed", ""], "--rerun-failed is empty"),
        (["--threshold", "max_score_drop=0"], "requires --baseline"),
    ],
)
def test_unusable_baseline_options_are_rejected(write_answer_suite, run_without_sandbox, arguments, message):
    exit_code, output = run_without_sandbox(write_answer_suite({"a": "yes"}), *arguments)
    assert exit_code == 2 and message in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--task a1 --task a22", "'a22' selects nothing; try 'a2'"),
        ("--tag z", "--tag 'z' selects nothing"),
        ("--tag y --difficulty easy", "no task matches all"),
        ("--rerun-failed nowhere", "there is no run nowhere"),
        *[(f"--shard {shard}", "expected I/N") for shard in ("0/2", "3/2", "x")],
        ("--shard 1/5", "only 4 tasks"),
        ("--timeout soon", "90s, 30m or 2h"),
        ("--timeout 0", "more than 0"),
        ("--threshold pass_rate=2", "--threshold pass_rate=2: the value should be less"),
        ("--threshold speed=2", "unknown --threshold speed; expected one of"),
        ("--attempts 9999999", "limit of 1,000,000"),
        ("--baseline baseline.json", "proctor baseline RUN"),
        ("--baseline s.json --update-baseline", "not a baseline"),
        ("--update-baseline", "requires --baseline"),
    ],
)
def test_invalid_arguments_are_rejected_before_run_directory_is_created(
    write_answer_suite, run_without_sandbox, tmp_path, arguments, message
):
    write_answer_suite(dict.fromkeys(FILTER_FIELDS_BY_CASE, "yes"), case_fields=FILTER_FIELDS_BY_CASE)
    exit_code, output = run_without_sandbox("s.json", *arguments.split(), "--out", "r")
    assert exit_code == 2 and message in output
    assert not (tmp_path / "r").exists()


@pytest.mark.parametrize("name", [None, "out", "replay", "record", "prices", "agent-dir", "allow-mount"])
def test_empty_path_argument_is_rejected(name, write_answer_suite, run_without_sandbox, tmp_path):
    flags = [f"--{name}"] if name else []
    exit_code, output = run_without_sandbox(write_answer_suite({"a": "yes"}), *flags, "")
    assert exit_code == 2 and "is empty" in output and (name or "paths") in output.lower()
    assert [path.name for path in tmp_path.iterdir()] == ["s.json"]


def test_empty_out_option_is_rejected_by_python_api(write_answer_suite, run_evaluation):
    with pytest.raises(UsageError, match="--out is empty"):
        run_evaluation(write_answer_suite({"a": "yes"}), agent="oracle", out="")


@pytest.mark.parametrize(
    ("options", "expected_fragment"),
    [
        ({"agent": None}, "--agent"),
        ({"agent": "orakel"}, "oracle"),
        ({"agent_cmd": "true"}, "--agent-cmd"),
        ({"agent": None, "agent_cmd": "true", "agent_dir": Path("absent")}, "--agent-dir"),
        ({"jobs": 0}, "--jobs"),
        ({"attempts": -1}, "--attempts"),
        ({"latency_scale": float("nan")}, "--latency-scale"),
        ({"thresholds": {"pass_rat": 1}}, "pass_rate"),
        ({"thresholds": {"pass_rate": 90}}, "pass_rate"),
        ({"image": "any"}, "--image"),
        ({"sandbox": "dokcer"}, "docker"),
        ({"resume": True, "out": None}, "--out"),
    ],
    ids=str,
)
def test_invalid_option_is_named_and_nothing_runs(
    run_evaluation, small_suite, tmp_path, options, expected_fragment
):
    with pytest.raises(proctor.UsageError, match=expected_fragment):
        run_evaluation(small_suite, **{"agent": "oracle", "sandbox": "none"} | options)
    assert not (tmp_path / "runs").exists()
