"""Runs, a baseline, a saved version and recordings, as release 0.1.0 stored them, still open and keep their meaning.

Never edit `releases/0.1.0`. These commands created it; the `report.html` files are omitted:

    proctor versions save tasks -m "The first" --tag v1
    proctor run tasks --agent oracle --sandbox bubblewrap --out oracle --baseline baseline.json --update-baseline
    proctor run tasks/desk.yaml --agent model --model gpt-4.1-mini --judge-model gpt-4.1-mini --sandbox none \\
        --jobs 1 --record recordings --out model  # with the scripted model
"""

import json
import shutil
from pathlib import Path

import pytest

import proctor
from proctor import Options, Run
from tests.support.releases import copy_release, find_lost_values, get_rewards

MODEL_OPTIONS = {
    "agent": "model",
    "model": ["gpt-4.1-mini"],
    "judge_model": "gpt-4.1-mini",
    "sandbox": "none",
}
EXPECTED_REWARDS = {"oracle": {"cancel": 1, "hours": 1, "count": 1}, "model": {"cancel": 1, "hours": 0}}
parametrize_runs = pytest.mark.parametrize("name", EXPECTED_REWARDS)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    copy_release("0.1.0", tmp_path)
    monkeypatch.chdir(tmp_path)


@parametrize_runs
def test_stored_run_opens_without_losing_values(run_main, name):
    run = Run.open(name)
    assert get_rewards(run) == EXPECTED_REWARDS[name]
    files = {"run.json": run.record} | {result.folder / "result.json": result for result in run.results}
    for path, model in files.items():
        assert not find_lost_values(json.loads(Path(name, path).read_text()), model.model_dump(mode="json"))
    summary = json.loads(run_main("results", name, "--format", "json")[1])
    assert not find_lost_values(json.loads(Path(name, "summary.json").read_text()), summary)
    assert '{"status": "cancelled"}' in run_main("results", name, "cancel")[1]


@parametrize_runs
def test_regrade_uses_stored_evidence_and_judgements(name):
    regrade_result = proctor.regrade(name, "tasks")
    assert (get_rewards(regrade_result.run), list(regrade_result.changed), list(regrade_result.left)) == (
        EXPECTED_REWARDS[name],
        [],
        [],
    )
    suite = Path("tasks/desk.yaml")
    suite.write_text(suite.read_text().replace("{answer: nine}", "{answer: ten}"))
    assert get_rewards(proctor.regrade(name, "tasks").run) == EXPECTED_REWARDS[name] | {
        "hours": int(name == "model")
    }


def test_resume_runs_only_the_missing_trial(bubblewrap):
    stored_results = {result.task: result for result in Run.open("oracle").results}
    shutil.rmtree("oracle" / stored_results.pop("hours").folder)
    options = Options(agent="oracle", sandbox=bubblewrap, out="oracle", resume=True)
    run = proctor.run("tasks", options)
    assert get_rewards(run) == EXPECTED_REWARDS["oracle"]
    assert {result.task: result for result in run.results if result.task != "hours"} == stored_results


def test_stored_baseline_matches_digests_and_detects_regression(run_main):
    arguments = "run", "tasks/desk.yaml", "--sandbox", "none", "--baseline", "baseline.json"
    assert run_main(*arguments, "--agent", "oracle", "--out", "same")[0] == 0
    digests = {task.key: task.digest for task in Run.open("same").record.tasks}
    baseline_entries = Run.open("same").record.baseline.agents["oracle"]
    assert all(digest.startswith(baseline_entries[key].digest or "none") for key, digest in digests.items())
    exit_code, output = run_main(*arguments, "--agent", "nop", "--threshold", "pass_rate=0")
    assert exit_code == 1 and "regressed" in output


def test_saved_version_is_restored(run_main):
    assert "Unchanged since version 1" in run_main("versions", "save", "tasks")[1]
    saved_files = {path: path.read_bytes() for path in Path("tasks").glob("[!.]*/**/*.*")}
    shutil.rmtree("tasks/count")
    assert run_main("versions", "restore", "tasks", "v1")[0] == 0
    assert len(saved_files) == 3 and {path: path.read_bytes() for path in saved_files} == saved_files


def test_stored_recordings_replay():
    assert (
        get_rewards(proctor.run("tasks/desk.yaml", Options(replay="recordings", **MODEL_OPTIONS)))
        == EXPECTED_REWARDS["model"]
    )
