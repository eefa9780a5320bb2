"""The sequence of a trial's phases and steps."""

import json

from tests.support.harbor_tasks import build_reward_script
from tests.support.script_tasks import ERROR, build_expected_files, build_mock_files


def test_verifier_error_preserves_partial_evidence_and_artifacts(run_scripts, any_sandbox):
    files = build_mock_files(lookup={"response": 1}) | build_expected_files(answer="done")
    files["verifier/test.sh"] = "echo 'no reward is written'"
    trial = run_scripts(any_sandbox, {"task": "tool lookup > out.txt; echo done"}, files)["task"]
    evidence = json.loads(trial.read_text("evidence.json"))
    assert trial.outcome == ERROR
    assert evidence["answer"] == "done\n"
    assert [call["tool"] for call in evidence["calls"]] == ["lookup"]
    assert trial.result.tool_calls == 1
    assert trial.result.latency_ms > 0
    assert [entry["source"] for entry in trial.manifest["files"]] == ["/app/out.txt"]
    [verify_span] = [span for span in trial.spans if span["name"] == "verify"]
    assert verify_span["attributes"]["error.type"] == "VerifierError"


def test_steps_share_a_sandbox_and_stop_below_min_reward(write_files, run_evaluation, base_image):
    files = {
        "task.toml": """
            [[steps]]
            name = "one"
            [[steps]]
            name = "two"
            min_reward = 1
            [[steps]]
            name = "three"
        """,
        "environment/Dockerfile": f"FROM {base_image}",
        "steps/one/workdir/setup.sh": "touch ready",
    }
    for step, condition in {"one": "-e ready -a -e one", "two": "-e never", "three": "-e one"}.items():
        files[f"steps/{step}/instruction.md"] = step
        files[f"steps/{step}/tests/test.sh"] = build_reward_script(f"[ {condition} ]")
    files["steps/two/tests/test.sh"] = "[ -e one -a -e two ] && echo 0.5 > /logs/verifier/reward.txt"
    task_directory = write_files({f"t/{name}": content for name, content in files.items()}) / "t"
    run = run_evaluation(
        task_directory,
        agent_cmd="[ ! -e /tests ] && read name; touch $name; echo did $name",
        sandbox="docker",
    )
    [result] = run.results
    assert result.reward == 0.75, result.why
    assert [check.name for check in result.checks] == ["one: test.sh", "two: test.sh"]
    assert (run.folder / result.folder / "steps/two/agent/stdout.txt").read_text() == "did two\n"
