"""Parsing of reward.json, and detection of a verifier that could not run."""

import pytest

from proctor.errors import VerifierError
from proctor.trial.verification.pytest_records import parse_pytest_log
from proctor.trial.verification.rewards import parse_script_result


def test_reward_json_takes_precedence_and_missing_dependency_is_an_error(run_harbor_tasks):
    script = """
        cd /logs/verifier; echo 0 > reward.txt
        [ -e /app/out ] && cp /app/out reward.json || uvx pytest
    """
    reward_documents = {
        "named": '{"reward": 0.25, "speed": 1}',
        "mean": '{"a": 1, "b": 0}',
        "nan": '{"reward": NaN}',
    }
    results = run_harbor_tasks(
        {name: f"echo '{content}' > /app/out" for name, content in reward_documents.items()}
        | {"bare": "true"},
        script,
    )
    assert {name: result.reward for name, result in results.items()} == {
        "named": 0.25,
        "mean": 0.5,
        "nan": None,
        "bare": None,
    }
    assert "failed to install a dependency" in results["bare"].reason


def parse_reward_file(tmp_path, name, content):
    log_path = tmp_path / "log.txt"
    log_path.touch()
    reports = {f"/logs/verifier/{name}": content.encode()}
    return parse_script_result(reports, parse_pytest_log(b""), log_path, tmp_path, (0, 1)).reward


@pytest.mark.parametrize(
    ("raw_reward", "expected_reward"),
    [
        (0.7 + 0.2 + 0.1, 1),
        (1.0000000000000002, 1),
        (0.3 - 0.2 - 0.1, 0),
        (0.1 + 0.2 - 0.3, 0),
        (0.999, 0.999),
    ],
)
def test_rounding_error_at_a_bound_is_ignored(tmp_path, raw_reward, expected_reward):
    assert parse_reward_file(tmp_path, "reward.txt", repr(raw_reward)) == expected_reward


@pytest.mark.parametrize(
    "content",
    ['{"passed": 0, "total": 2}', '{"passed": 0, "total": 1}', '{"a": 2, "b": 0}', '{"a": "1"}', "{}", "[1]"],
)
def test_reward_json_without_a_reward_is_an_error(tmp_path, content):
    with pytest.raises(VerifierError, match='as the key "reward"'):
        parse_reward_file(tmp_path, "reward.json", content)
