"""Fixtures and helpers for tests of `proctor check` and `proctor lint`."""

import asyncio
import json

import pytest

from proctor import Options
from proctor.authoring.check.commands import check_paths, lint_paths

WRITE_REWARD_1 = "echo 1 > /logs/verifier/reward.txt"
WRITE_REWARD_0 = "echo 0 > /logs/verifier/reward.txt"
GRADE_BY_STATUS = f"if [ $? -eq 0 ]; then {WRITE_REWARD_1}; else {WRITE_REWARD_0}; fi"


def summarize_findings(report):
    """Return each finding of `report` as "RULE LEVEL"."""
    return [f"{finding.rule} {finding.level}" for finding in report.findings]


@pytest.fixture
def write_json_suite(write_files):
    """Return a function that writes a suite of its arguments, with a default id and prompt for each case."""

    def write_json_suite(*cases, **suite_fields):
        cases = [{"id": f"c{index}", "prompt": f"Do job {index}."} | case for index, case in enumerate(cases)]
        return write_files({"s.json": json.dumps(suite_fields | {"cases": cases}, indent=1)}) / "s.json"

    return write_json_suite


@pytest.fixture
def run_check():
    """Return a function that checks a path, by default with one attempt and no sandbox."""

    def run_check(path, include_notes=False, **overrides):
        options = Options(**{"sandbox": "none", "attempts": 1} | overrides)
        return asyncio.run(check_paths([path], options, include_notes=include_notes))

    return run_check


@pytest.fixture
def run_lint():
    """Return a function that lints a path, and returns the findings of all tasks as "RULE LEVEL"."""

    def run_lint(path):
        return [summary for report in lint_paths([path], Options()) for summary in summarize_findings(report)]

    return run_lint
