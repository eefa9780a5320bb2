"""What a verifier script and a persona contribute to a run that has no model."""

import json

STATEFUL_MOCKS = "{state: {count: 0}, tools: {increment: {add: {state.count: 1}}}}"


def test_reward_json_keys_become_metrics_and_scripts_get_the_final_state(
    write_files, run_evaluation, any_sandbox
):
    rewards = json.dumps({"reward": 1, "style": 0.5})
    shared_files = {
        "task.md": "Count.",
        "mocks.yaml": STATEFUL_MOCKS,
        "oracle/solve.sh": "tool increment '{}'",
    }
    verifiers = {
        "script/verifier/test.sh": f"echo '{rewards}' > /logs/verifier/reward.json",
        "fixture/verifier/test_state.py": "def test_count(final_state):\n    assert final_state == {'count': 1}\n",
    }
    files = {f"{task}/{name}": text for task in ("script", "fixture") for name, text in shared_files.items()}
    directory = write_files({f"suite/{name}": text for name, text in (files | verifiers).items()})
    run = run_evaluation(directory / "suite", agent="oracle", sandbox=any_sandbox)
    results = {result.task: result for result in run.results}
    assert {task: result.reward for task, result in results.items()} == {"script": 1, "fixture": 1}
    assert results["script"].scores["style"] == 0.5
    assert "style" in (run.folder / "summary.md").read_text()


def test_oracle_and_nop_need_no_user_model(write_files, run_evaluation):
    case = {
        "id": "confirm",
        "prompt": "Refund it.",
        "user": {"persona": "You want a refund."},
        "expected": {"must_call": ["ask_user"]},
        "oracle": {"calls": [{"tool": "ask_user", "args": {"message": "Sure?"}}]},
    }
    path = write_files({"suite.json": json.dumps({"cases": [case]})}) / "suite.json"
    rewards = [
        run_evaluation(path, agent=agent, sandbox="none").results[0].reward for agent in ("oracle", "nop")
    ]
    assert rewards == [1, 0]
