import pytest

import proctor
from proctor.trial.grading import grade_with_judgements
from proctor_verifier.evidence import Call, Evidence, ScriptResult


@pytest.mark.parametrize(("mocks", "reward"), [(None, 1), ("tools: {ping: {response: pong}}", 0)])
def test_unlisted_call_fails_a_script_only_task_only_if_it_has_mock_tools(write_file, mocks, reward):
    write_file("t/verifier/test.sh", "echo 1 > /logs/verifier/reward.txt")
    if mocks:
        write_file("t/mocks.yaml", mocks)
    [task] = proctor.load(write_file("t/task.md", "Do it.").parent)
    evidence = Evidence([Call("invented", {}, 0, refusal="unlisted")], "")
    assert grade_with_judgements(task, evidence, ScriptResult(1), {}).reward == reward
