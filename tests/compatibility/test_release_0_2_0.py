"""A run with REST calls and its baseline, as release 0.2.0 stored them, still open and keep their verdicts.

Never edit `releases/0.2.0`. This command created it; `report.html` is omitted and `started_in` is anonymized:

    proctor run tasks --agent-cmd 'python3 /agent/agent.py' --agent-dir agent --sandbox bubblewrap \\
        --out rest --baseline baseline.json --update-baseline
"""

import json
import shutil
from pathlib import Path

import pytest

import proctor
from proctor import Options, Run
from tests.support.releases import copy_release, find_lost_values, get_rewards

EXPECTED_REWARDS = {"cancel": 1, "forbidden": 0, "lookup": 1}
AGENT_OPTIONS = {"agent_cmd": "python3 /agent/agent.py", "agent_dir": Path("agent")}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    copy_release("0.2.0", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_stored_run_opens_without_losing_values():
    run = Run.open("rest")
    assert get_rewards(run) == EXPECTED_REWARDS
    models = {"run.json": run.record} | {result.folder / "result.json": result for result in run.results}
    for path, model in models.items():
        assert not find_lost_values(json.loads(Path("rest", path).read_text()), model.model_dump(mode="json"))


def test_regrade_matches_stored_untyped_arguments_against_numbers():
    regrade_result = proctor.regrade("rest", "tasks")
    assert get_rewards(regrade_result.run) == EXPECTED_REWARDS
    assert (list(regrade_result.changed), list(regrade_result.left)) == ([], [])

    suite_path = Path("tasks/orders.yaml")
    suite_path.write_text(
        suite_path.read_text().replace("{id: 7}", "{id: 8}").replace("limit: 5", "limit: 6")
    )
    assert get_rewards(proctor.regrade("rest", "tasks").run) == {"cancel": 1, "forbidden": 1, "lookup": 0}


def test_resume_runs_only_the_missing_trial(bubblewrap):
    stored_results = {result.task: result for result in Run.open("rest").results}
    shutil.rmtree("rest" / stored_results.pop("lookup").folder)
    run = proctor.run("tasks", Options(sandbox=bubblewrap, out="rest", resume=True, **AGENT_OPTIONS))
    assert get_rewards(run) == EXPECTED_REWARDS
    assert {result.task: result for result in run.results if result.task != "lookup"} == stored_results


def test_stored_baseline_has_the_digests_of_unchanged_tasks(any_sandbox):
    run = proctor.run(
        "tasks", Options(sandbox=any_sandbox, out="new", baseline="baseline.json", **AGENT_OPTIONS)
    )
    baseline_entries = run.record.baseline.agents["command"]
    assert len(baseline_entries) == len(EXPECTED_REWARDS)
    for task in run.record.tasks:
        baseline_digest = baseline_entries[task.key].digest
        assert baseline_digest and task.digest.startswith(baseline_digest)
