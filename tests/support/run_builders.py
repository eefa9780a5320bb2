"""Fixtures and helpers that build runs: in memory, or by running the oracle without a sandbox."""

import json
import re
from datetime import UTC, datetime

import pytest

from proctor.results.comparison import build_baseline
from proctor.results.schema import GATE_VERSION, AgentRecord, RunRecord, TaskRecord, TrialResult
from proctor.results.store import Run
from proctor.tasks.model import Thresholds
from proctor_verifier.evidence import Check

TIMESTAMP = datetime(2026, 10, 12, tzinfo=UTC)
STATUS_BY_CODE = {"P": "passed", "F": "failed", "H": "failed", "E": "error", "C": "cancelled", "S": "skipped"}
REWARD_BY_CODE = {"P": 1, "F": 0, "H": 0.5}
MISSING_TRIAL_CODE = "-"

UNSANDBOXED_ORACLE_ARGUMENTS = ("--agent", "oracle", "--sandbox", "none")
SMALL_SUITE = """
id: small
cases:
  - id: sum
    prompt: What is 6 times 7?
    expected: {answer: "42"}
    oracle: {answer: It is 42.}
"""
FILTER_FIELDS_BY_CASE = {
    "a1": {"tags": ["x"], "difficulty": "easy"},
    "a2": {"tags": ["x", "y"], "difficulty": "hard"},
    "b[1]": {"tags": ["y"], "difficulty": "hard"},
    "b1": {},
}
# Terminal escapes, CI commands, Markdown and HTML, XML, and spreadsheet formulas.
UNTRUSTED_STRINGS = [
    "\x1b[2J\x1b]0;title\x07\x9b31m\x00\x08\r\u202e\ufffe",
    "\n::error::forged\n##vso[task.complete]\n##[error]x",
    "` ``` <img src=x onerror=alert(1)> [a](http://x.invalid) @team | x |\n\n# Heading\n</details>",
    "]]></failure><testcase name='forged'/>&amp;",
    '=HYPERLINK("http://x.invalid");-1+1; @SUM(A1)',
    "\t+1",
]
CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.fixture
def build_run(tmp_path):
    """build_run({"a": "PPF"}) returns an in-memory run in which task `a` passed twice and failed once.

    `task_fields` and `result_fields` map a task id to extra fields of its record and of its results.
    """

    def build_run(
        status_codes_by_task,
        *,
        required_passes=None,
        thresholds=None,
        baseline=None,
        task_fields=None,
        result_fields=None,
        agents=("bot",),
    ):
        task_records = []
        for task_id, status_codes in status_codes_by_task.items():
            default_fields = {
                "suite": "s",
                "id": task_id,
                "digest": "d" * 64,
                "source": "s.yaml",
                "format": "proctor",
                "prompt": "Go.",
                "attempts": len(status_codes),
                "required_passes": required_passes or len(status_codes),
            }
            task_records.append(TaskRecord(**default_fields | (task_fields or {}).get(task_id, {})))
        results = [
            TrialResult(
                agent=agent,
                suite=task.suite,
                task=task.id,
                attempt=attempt,
                sandbox="none",
                status=STATUS_BY_CODE[status_code],
                reward=REWARD_BY_CODE.get(status_code),
                started_at=TIMESTAMP,
                **(result_fields or {}).get(task.id, {}),
            )
            for agent in agents
            for task in task_records
            for attempt, status_code in enumerate(status_codes_by_task[task.id], 1)
            if status_code != MISSING_TRIAL_CODE
        ]
        record = RunRecord(
            id="r",
            started_at=TIMESTAMP,
            finished_at=TIMESTAMP,
            seed=1,
            sandbox="none",
            agents=[AgentRecord(name=agent, digest="") for agent in agents],
            thresholds={task.suite: Thresholds(**thresholds or {}) for task in task_records},
            tasks=task_records,
            baseline=baseline,
            gate_version=GATE_VERSION,
        )
        return Run(tmp_path, record, results)

    return build_run


@pytest.fixture
def run_with_untrusted_strings(build_run):
    """A run with one failed task for each of UNTRUSTED_STRINGS, used as its tag, reason and check."""
    strings_by_task = {f"t{index}": string for index, string in enumerate(UNTRUSTED_STRINGS)}
    return build_run(
        dict.fromkeys(strings_by_task, "F"),
        task_fields={task_id: {"tags": [string]} for task_id, string in strings_by_task.items()},
        result_fields={
            task_id: {"reason": string, "checks": [Check(string, False, string + "!")]}
            for task_id, string in strings_by_task.items()
        },
    )


@pytest.fixture
def write_answer_suite(tmp_path):
    """write_answer_suite({"a": "no"}) writes s.json, whose case `a` expects "yes" and whose oracle says "no".

    `case_fields` maps a case id to fields that override the defaults.
    """

    def write_answer_suite(oracle_answers, name="s", case_fields=None, **suite_fields):
        cases = [
            {"id": case_id, "prompt": "Say yes.", "expected": {"answer": "yes"}, "oracle": {"answer": answer}}
            | (case_fields or {}).get(case_id, {})
            for case_id, answer in oracle_answers.items()
        ]
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps({"id": name, "cases": cases, **suite_fields}))
        return path

    return write_answer_suite


@pytest.fixture
def small_suite(write_files):
    """The path of SMALL_SUITE."""
    return write_files({"small.yaml": SMALL_SUITE}) / "small.yaml"


@pytest.fixture
def run_without_sandbox(run_main):
    """run_without_sandbox("s.json", ...) is `proctor run --sandbox none` with `agent`, through `run_main`."""

    def run_without_sandbox(*arguments, agent="oracle"):
        return run_main("run", *arguments, "--agent", agent, "--sandbox", "none")

    return run_without_sandbox


def build_run_baseline(run):
    return build_baseline("before", run.summary.outcomes)


def load_marks(run_directory):
    """Return the baseline marks of the first agent in the stored run."""
    return Run.open(run_directory).summary.agents[0].comparison.marks


def load_task_statuses(run_directory):
    return {outcome.task.id: outcome.status for outcome in Run.open(run_directory).summary.outcomes}
