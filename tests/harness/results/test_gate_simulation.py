"""A seeded simulation of the gate. Only the trials' rewards are simulated."""

import random

import pytest

from proctor.results.comparison import build_baseline
from proctor.results.flips import MAX_NOISY_CONFIRMATIONS
from proctor.results.schema import GATE_VERSION, AgentRecord, RunRecord, TaskRecord, TrialResult
from proctor.results.summary import plan_confirmations, summarize_run
from proctor.tasks.model import Thresholds
from tests.support.run_builders import TIMESTAMP

MAX_FALSE_ALARM_RATE = 0.05


class SimulatedSuite:
    def __init__(self, task_count, seed):
        self.random = random.Random(seed)
        self.task_count = task_count
        self._results = {}

    def run(self, attempts, draw_reward, baseline=None):
        """Return the summary of a run whose trials earn `draw_reward(task_index)`, with its extra attempts."""
        task_fields = {"suite": "s", "digest": "d", "source": "s.yaml", "format": "proctor", "prompt": ""}
        record = RunRecord(
            id="r",
            started_at=TIMESTAMP,
            seed=0,
            sandbox="none",
            agents=[AgentRecord(name="bot", digest="")],
            thresholds={"s": Thresholds()},
            tasks=[
                TaskRecord(id=str(index), attempts=attempts, required_passes=attempts, **task_fields)
                for index in range(self.task_count)
            ],
            baseline=baseline,
            gate_version=GATE_VERSION,
        )
        results = [
            self._get_result(index, attempt, draw_reward(index), False)
            for index in range(self.task_count)
            for attempt in range(1, attempts + 1)
        ]
        while baseline and (confirmations := plan_confirmations(record, results)):
            for outcome, attempt in confirmations:
                assert attempts < attempt <= attempts + MAX_NOISY_CONFIRMATIONS
                index = int(outcome.task.id)
                results.append(self._get_result(index, attempt, draw_reward(index), True))
        return summarize_run(record, results)

    def record_baseline(self, attempts, draw_reward):
        return build_baseline("before", self.run(attempts, draw_reward).outcomes)

    def _get_result(self, index, attempt, reward, is_confirmation):
        key = index, attempt, reward, is_confirmation
        if key not in self._results:
            self._results[key] = TrialResult(
                agent="bot",
                suite="s",
                task=str(index),
                attempt=attempt,
                status="passed" if reward == 1 else "failed",
                reward=reward,
                sandbox="none",
                started_at=TIMESTAMP,
                is_confirmation=is_confirmation,
            )
        return self._results[key]


@pytest.mark.parametrize(
    ("task_count", "baseline_attempts", "attempts", "run_count"),
    [
        (10, 1, 1, 200),
        (10, 3, 3, 200),
        (10, 10, 10, 200),
        (10, 50, 50, 200),
        (10, 1, 50, 100),
        (10, 50, 1, 100),
        (200, 1, 1, 60),
        (200, 3, 3, 40),
        (200, 20, 20, 20),
        (200, 1, 10, 20),
    ],
)
def test_unchanged_agent_rarely_fails_the_gate(task_count, baseline_attempts, attempts, run_count):
    suite = SimulatedSuite(task_count, seed=1)

    def draw_reward(index):
        return float(suite.random.random() < 0.97)

    exit_codes = [
        suite.run(attempts, draw_reward, suite.record_baseline(baseline_attempts, draw_reward)).exit_code
        for _ in range(run_count)
    ]
    assert sum(exit_codes) <= MAX_FALSE_ALARM_RATE * run_count


@pytest.mark.parametrize("noise", ["in a few tasks", "in partial credit"])
def test_other_distributions_of_noise_rarely_fail_the_gate(noise):
    suite = SimulatedSuite(30, seed=1)

    def draw_reward(index):
        if noise == "in a few tasks":
            return float(index % 10 > 0 or suite.random.random() < 0.7)
        return suite.random.choice([0.25, 0.5, 0.75])

    exit_codes = [
        suite.run(2, draw_reward, suite.record_baseline(2, draw_reward)).exit_code for _ in range(100)
    ]
    assert sum(exit_codes) <= MAX_FALSE_ALARM_RATE * 100


def test_agent_that_passes_40_percent_of_trials_rarely_fails_the_gate():
    suite = SimulatedSuite(50, seed=1)

    def draw_reward(index):
        return float(suite.random.random() < 0.4)

    exit_codes = [
        suite.run(1, draw_reward, suite.record_baseline(1, draw_reward)).exit_code for _ in range(100)
    ]
    assert sum(exit_codes) <= MAX_FALSE_ALARM_RATE * 100


@pytest.mark.parametrize(("task_count", "attempts"), [(10, 1), (10, 3), (10, 20), (200, 1), (200, 3)])
def test_task_that_now_always_fails_is_always_caught(task_count, attempts):
    suite = SimulatedSuite(task_count, seed=2)
    for _ in range(10):
        baseline = suite.record_baseline(attempts, lambda index: float(suite.random.random() < 0.97))
        passed_keys = [key for key, entry in baseline.agents["bot"].items() if entry.status == "passed"]
        broken_key = suite.random.choice(passed_keys)

        def draw_reward(index, broken_key=broken_key):
            return float(f"s/{index}" != broken_key and suite.random.random() < 0.97)

        summary = suite.run(attempts, draw_reward, baseline)
        assert summary.exit_code == 1
        assert any(broken_key in violation.tasks for violation in summary.breaches)
