"""Extra attempts for flipped tasks, and the errors that --resume replaces, through the commands."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from proctor import Options, Run, run
from proctor.agents.reference import OracleAgent
from proctor.errors import TrialError
from proctor.results.flips import MAX_CONFIRMATIONS
from tests.support.run_builders import load_marks

BASELINE_ARGUMENTS = "--baseline", "baseline.json"


@pytest.fixture
def failing_attempts(monkeypatch, write_answer_suite, run_without_sandbox):
    """Record a baseline in which only `known` fails. Return the attempts, by task, that the oracle now fails.

    An attempt is a number, or `("error", number)` for one that ends in an error.
    """
    attempts_by_task = {}
    run_oracle = OracleAgent.run_task

    async def run_task(self, context):
        *_, task_id, attempt = context.log_directory.parent.parts
        if ("error", int(attempt)) in attempts_by_task.get(task_id, ()):
            raise TrialError("the provider is down")
        result = await run_oracle(self, context)
        return type(result)("no") if int(attempt) in attempts_by_task.get(task_id, ()) else result

    monkeypatch.setattr(OracleAgent, "run_task", run_task)
    write_answer_suite({"a": "yes", "b": "yes", "known": "no"})
    assert run_without_sandbox("s.json", *BASELINE_ARGUMENTS, "--update-baseline")[0] == 1
    return attempts_by_task


def list_confirmations(run_directory):
    return [(trial.task, trial.attempt, trial.status) for trial in Run.open(run_directory).confirmations]


def test_cleared_flip_passes_the_gate_and_keeps_the_pass_rate(
    failing_attempts, run_without_sandbox, run_main
):
    failing_attempts["a"] = [1, 2]
    exit_code, output = run_without_sandbox("s.json", *BASELINE_ARGUMENTS, "--out", "r")
    assert (exit_code, load_marks("r")) == (0, {"s/a": "flaky"})
    assert list_confirmations("r") == [("a", 2, "failed"), ("a", 3, "passed"), ("a", 4, "passed")]
    for text in output, Path("r/summary.md").read_text():
        assert "3 extra attempts cleared 1 of 1 flipped task" in text and "1 passed, 2 failed" in text
    [agent] = json.loads(Path("r/summary.json").read_text())["agents"]
    assert (agent["rates"]["trials"], agent["rates"]["pass_rate"]) == (3, 1 / 3)
    assert agent["tolerated_failures"] == ["s/a", "s/known"] and agent["flips"][0]["cleared"]
    assert len(Run.open("r").results) == len(list(Path("r/trials").rglob("reward.txt"))) == 3
    assert ElementTree.parse("r/junit.xml").getroot().get("failures") == "0"
    assert "3 (extra)  passed" in run_main("results", "r", "a")[1]
    assert "confirmations/trials/oracle/s/a/3" in run_main("results", "r", "a", "--attempt", "3")[1]
    assert run_main("compare", "baseline.json", "r")[0] == run_main("regrade", "r")[0] == 0


def test_update_does_not_accept_a_flaky_failure(failing_attempts, run_without_sandbox):
    arguments = "s.json", *BASELINE_ARGUMENTS, "--update-baseline"
    failing_attempts["a"] = [1]
    assert run_without_sandbox(*arguments)[0] == run_without_sandbox(*arguments)[0] == 0
    assert json.loads(Path("baseline.json").read_text())["agents"]["oracle"]["s/a"]["flaky"]
    failing_attempts["a"] = range(100)
    assert run_without_sandbox(*arguments)[0] == 1


def test_confirmed_flip_fails_until_it_is_accepted(failing_attempts, run_without_sandbox, run_main):
    failing_attempts["a"] = range(100)
    arguments = "s.json", *BASELINE_ARGUMENTS, "--update-baseline"
    baseline_content = Path("baseline.json").read_text()
    exit_code, output = run_without_sandbox(*arguments, "--out", "r")
    assert exit_code == 1 and "a went from passed to failed (confirmed by 7 extra attempts)" in output
    assert Path("baseline.json").read_text() == baseline_content
    assert run_without_sandbox(*arguments, "--out", "r", "--resume")[0] == 1
    assert len(list_confirmations("r")) == MAX_CONFIRMATIONS
    root = ElementTree.parse("r/junit.xml").getroot()
    assert [case.get("name") for case in root.iter("testcase") if case.find("failure") is not None] == ["a"]
    assert run_main("baseline", "r")[0] == run_without_sandbox(*arguments)[0] == 0


def test_new_task_fails_once_confirmed(failing_attempts, write_answer_suite, run_without_sandbox):
    write_answer_suite({"a": "yes", "b": "yes", "known": "no", "new": "yes"})
    failing_attempts["new"] = [1]
    assert run_without_sandbox("s.json", *BASELINE_ARGUMENTS)[0] == 0
    failing_attempts["new"] = range(100)
    assert run_without_sandbox("s.json", *BASELINE_ARGUMENTS)[0] == 1
    assert run_without_sandbox("s.json", *BASELINE_ARGUMENTS, "--threshold", "pass_rate=0.5")[0] == 0


@pytest.mark.parametrize("options", [{"replay": "."}, {"attempt": 1}])
def test_reproduction_does_not_confirm(failing_attempts, options):
    failing_attempts["a"] = [1]
    finished_run = run("s.json", Options(agent="oracle", sandbox="none", baseline="baseline.json", **options))
    assert (finished_run.exit_code, finished_run.confirmations) == (1, [])
    assert "unconfirmed" in finished_run.summary.breaches[0].detail


def test_unconfirmed_flip_fails_and_resume_confirms_it(failing_attempts, run_without_sandbox, run_main):
    failing_attempts["a"] = [1, *(("error", attempt) for attempt in range(2, 100))]
    run_without_sandbox("s.json", "--out", "plain")
    assert run_main("compare", "baseline.json", "plain")[0] == 1
    assert run_without_sandbox("s.json", *BASELINE_ARGUMENTS, "--out", "r")[0] == 1
    failing_attempts["a"] = [1]
    assert run_without_sandbox("s.json", "--out", "r", "--resume")[0] == 0


def test_shards_confirm_their_own_flips(failing_attempts, write_answer_suite, run_without_sandbox, run_main):
    def merge_shards(name):
        for index in 1, 2:
            run_without_sandbox(
                "s.json", *BASELINE_ARGUMENTS, "--shard", f"{index}/2", "--out", f"{name}/{index}"
            )
        exit_code, _ = run_main("merge", name, "--out", f"{name}-merged")
        shutil.rmtree(name)
        return exit_code

    failing_attempts.update(a=[1], b=[1])
    assert merge_shards("noise") == Run.open("noise-merged").exit_code == 0
    assert list_confirmations("noise-merged") == [("a", 2, "passed"), ("b", 2, "passed")]
    failing_attempts["b"] = range(100)
    assert merge_shards("broken") == 1
    failing_attempts.clear()
    write_answer_suite({"a": "yes", "b": "yes"})
    assert merge_shards("removed") == 1


def test_regrade_applies_to_extra_attempts(
    failing_attempts, write_answer_suite, run_without_sandbox, run_main
):
    failing_attempts["a"] = [1]
    run_without_sandbox("s.json", *BASELINE_ARGUMENTS, "--out", "r")
    edited_fields = {"a": {"expected": {"answer": "maybe"}}}
    write_answer_suite({"a": "yes", "b": "yes", "known": "no"}, case_fields=edited_fields)
    assert run_main("regrade", "r")[0] == 1
    assert list_confirmations("r") == [("a", 2, "failed")]


def test_resume_records_and_counts_replaced_errors(failing_attempts, run_without_sandbox, run_main):
    failing_attempts["a"] = [("error", 1)]
    arguments = "s.json", "--task", "a", "--out", "r", "--resume"
    assert run_without_sandbox(*arguments)[0] == run_without_sandbox(*arguments)[0] == 3
    failing_attempts.clear()
    exit_code, output = run_without_sandbox(*arguments)
    assert exit_code == 0 and "--resume replaced 2 earlier errors" in output
    assert Run.open("r").summary.agents[0].rates.resumed_errors == 2
    assert "was an error before --resume: the provider is down" in run_main("results", "r", "a")[1]
