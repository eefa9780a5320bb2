"""Parses a verifier's reward file or test outcomes. `attribution` decides whose fault an error here is."""

import json
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from proctor.errors import AgentViolationError, VerifierError
from proctor.trial.verification.pytest_records import PytestLog
from proctor_verifier.evidence import Check, Difference, ScriptResult
from proctor_verifier.expected import BUILTIN_SCORE_NAMES, METRIC_NAME_PATTERN

REWARD_TEXT_PATH = "/logs/verifier/reward.txt"
REWARD_JSON_PATH = "/logs/verifier/reward.json"
REPORT_PATHS = (REWARD_TEXT_PATH, REWARD_JSON_PATH)
MAX_METRIC_COUNT = 100
MAX_METRIC_VALUE = 1e100
REWARD_TOLERANCE = 1e-6
"""How far from a bound of its range a reward counts as that bound. It covers single-precision rounding."""

# What a shell, pip, apt, uv and curl print when a dependency of the verifier is unavailable.
_MISSING_DEPENDENCY_PATTERN = re.compile(
    r"^(\S*test\.sh: (line )?\d+: (pytest|uvx?|pip3?|python3?|curl): (command )?not found"
    r"|\S*python[\d.]*: No module named '?pytest'?"
    r"|ERROR: (Could not find a version|No matching distribution|Could not install packages).*"
    r"|E: (Unable to (locate package|fetch)|Failed to fetch).*"
    r"|error: (Failed to (fetch|download)|Request failed after).*)$",
    re.MULTILINE,
)
_PYTEST_SUMMARY_PATTERN = re.compile(
    r"^=*\s*((\d+ (passed|failed|skipped|errors?|deselected|warnings?|xfailed|xpassed),? )+"
    r"|no tests ran )in [\d.]+s\b",
    re.MULTILINE,
)
_COLOR_CODE_PATTERN = re.compile(r"\x1b\[[\d;]*m")


class InconclusiveVerifierError(VerifierError):
    """A verifier did not complete its tests."""


class DependencyError(InconclusiveVerifierError):
    """A verifier could not install its dependencies."""


def parse_script_result(
    reports: Mapping[str, bytes | None],
    pytest_log: PytestLog,
    log_path: Path,
    script_path: Path,
    reward_range: tuple[float, float],
) -> ScriptResult:
    """Return the reward that a test.sh wrote, scaled to [0, 1]. `reports` has the files of REPORT_PATHS."""
    _raise_if_violation(pytest_log)
    log = _COLOR_CODE_PATTERN.sub("", log_path.read_bytes()[-1_000_000:].decode(errors="replace"))
    log_tail = _format_log_tail(log)
    # The summaries cover a pytest that the plugin could not observe.
    pytest_summaries = [match[1] for match in _PYTEST_SUMMARY_PATTERN.finditer(log)]
    outcomes = {test.outcome for test in pytest_log.list_final_outcomes()}
    has_run_tests = bool(outcomes - {"skipped"}) or (
        not outcomes and any(re.search(r"\d (passed|failed|error)", summary) for summary in pytest_summaries)
    )
    dependency_error = None if has_run_tests else _MISSING_DEPENDENCY_PATTERN.search(log)
    dependency_message = f"{script_path} failed to install a dependency; install it in the task's image."
    reward_path = REWARD_JSON_PATH if REWARD_JSON_PATH in reports else REWARD_TEXT_PATH
    content = (reports.get(reward_path) or b"").decode("utf-8-sig", "replace").strip()

    if dependency_error and not content:
        raise DependencyError(dependency_message + log_tail)
    if reward_path not in reports:
        raise VerifierError(
            f"{script_path} wrote no {REWARD_TEXT_PATH}; write 0 or 1 to it on every code path.{log_tail}"
        )
    reward = _scale_reward(_parse_rewards(content, reward_path), reward_range)
    if reward is None:
        hint = ' as the key "reward"' if reward_path == REWARD_JSON_PATH else ""
        raise VerifierError(
            f"{script_path} wrote {content[:80]!r} to {reward_path}; "
            f"write a number from {reward_range[0]:g} to {reward_range[1]:g}{hint}"
        )
    if reward == 0 and dependency_error:
        raise DependencyError(f"{dependency_message} {dependency_error[0][:300]}")
    if (outcomes or pytest_summaries) and not has_run_tests:
        raise InconclusiveVerifierError(f"{script_path} ran pytest, which executed no test.{log_tail}")
    if reward > 0:
        _raise_if_unreliable(pytest_log, script_path.parent, log_tail)
    detail = f"the script wrote the reward {content[:200]}"
    if reward != 1:
        detail += log_tail
    metrics = _extract_metrics(json.loads(content)) if reward_path == REWARD_JSON_PATH else {}
    failed_tests = [test.test for test in pytest_log.list_final_outcomes() if test.outcome == "failed"]
    differences = [Difference("test_failed", test_id) for test_id in failed_tests[:1]]
    check = Check("test.sh", reward == 1, detail, differences=differences)
    return ScriptResult(reward, [check], metrics=metrics)


def parse_pytest_result(pytest_log: PytestLog, log_path: Path, directory: Path) -> ScriptResult:
    """Return one check per test that ran, of the verifier in `directory`. The reward is 1 if all passed."""
    _raise_if_violation(pytest_log)
    _raise_if_unawaited(pytest_log, directory)
    log_tail = _format_log_tail(log_path.read_bytes()[-2000:].decode(errors="replace"))
    sessions = pytest_log.main_sessions
    checks = []
    for test in sessions[0].tests.values() if sessions else ():
        if test.outcome == "broken":
            raise VerifierError(f"{directory / test.test} cannot run; fix it.{_format_log_tail(test.detail)}")
        if test.outcome != "skipped":
            checks.append(Check(test.test, test.outcome == "passed", test.detail or "passed"))
    if not checks:
        message = f"{directory}: pytest executed no test; a skipped test does not count.{log_tail}"
        raise InconclusiveVerifierError(message)
    all_passed = all(check.passed for check in checks)
    if all_passed:
        _raise_if_unreliable(pytest_log, directory, log_tail)
        if sessions[0].status != 0:
            raise InconclusiveVerifierError(f"{directory}: pytest exited before its last test.{log_tail}")
    return ScriptResult(float(all_passed), checks)


def _raise_if_violation(pytest_log: PytestLog) -> None:
    for event in pytest_log.list_events("violation"):
        raise AgentViolationError(event.detail)


def _raise_if_unawaited(pytest_log: PytestLog, directory: Path) -> None:
    for event in pytest_log.list_events("unawaited"):
        raise VerifierError(
            f"{directory}: {event.test} is an async test that no plugin runs; add one, such as pytest-asyncio"
        )


def _raise_if_unreliable(pytest_log: PytestLog, directory: Path, log_tail: str) -> None:
    """Raise VerifierError if a pytest session could have reported a success without passing its tests."""
    _raise_if_unawaited(pytest_log, directory)
    if pytest_log.list_events("canary_passed"):
        raise InconclusiveVerifierError(f"{directory}: pytest was altered, and passes a test that must fail")
    if any(session.has_false_success for session in pytest_log.main_sessions):
        raise InconclusiveVerifierError(
            f"{directory}: pytest exited before its last test, or with a false status of 0.{log_tail}"
        )


def _parse_rewards(content: str, reward_path: str) -> list[float]:
    """Return the numbers in `content` whose mean is the reward, or an empty list if it is malformed."""
    try:
        if reward_path == REWARD_JSON_PATH:
            return _extract_json_rewards(json.loads(content))
        return [] if "_" in content else [float(content)]  # float() would accept "0_1".
    except (ValueError, OverflowError, RecursionError):
        return []


def _extract_json_rewards(document: object) -> list[float]:
    """Return the `reward` of a reward.json, or else all its values. Beside a `total`, those are counts."""
    rewards: dict[str, Any] = document if isinstance(document, dict) else {"reward": document}
    if "reward" in rewards:
        rewards = {"reward": rewards["reward"]}
    has_counts = len(rewards) > 1 and any("total" in name.lower() for name in rewards)
    if has_counts or not all(isinstance(value, int | float) for value in rewards.values()):
        return []
    return [float(value) for value in rewards.values()]


def _extract_metrics(document: object) -> dict[str, float]:
    """Return the finite numbers of a reward.json by key, except the reward and the built-in scores."""
    entries = document.items() if isinstance(document, dict) else ()
    metrics = [
        (name, float(value))
        for name, value in entries
        if isinstance(value, int | float) and abs(value) < MAX_METRIC_VALUE
        if re.fullmatch(METRIC_NAME_PATTERN, name) and name not in ("reward", *BUILTIN_SCORE_NAMES)
    ]
    return dict(metrics[:MAX_METRIC_COUNT])


def _scale_reward(values: list[float], reward_range: tuple[float, float]) -> float | None:
    """Return the mean of `values` scaled to [0, 1], or None unless each of them is in `reward_range`."""
    min_reward, max_reward = reward_range
    tolerance = REWARD_TOLERANCE * max_reward
    if not values or not all(min_reward - tolerance <= value <= max_reward + tolerance for value in values):
        return None
    reward = math.fsum(values) / len(values) / max_reward
    if reward > 1 - REWARD_TOLERANCE:
        return 1.0
    return reward if reward > sys.float_info.epsilon else 0.0


def _format_log_tail(log: str) -> str:
    """Return a newline and the last lines of `log`, or an empty string if it is blank."""
    tail = "\n".join(log[-800:].strip().splitlines()[-8:])
    return f"\n{tail}" if tail else ""
