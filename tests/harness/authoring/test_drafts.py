from proctor import load


def test_case_drafted_from_trial_passes_without_original_suite(
    orders_suite, run_evaluation, run_cli, tmp_path
):
    run = run_evaluation(orders_suite, agent="oracle", sandbox="none")
    trial_directory = run.folder / "trials/oracle/orders/cancel/1"
    assert "name a trial directory" in run_cli("draft", tmp_path).stderr
    assert run_cli("draft", trial_directory, "--out", "draft.yaml").returncode == 0
    [task] = load([tmp_path / "draft.yaml"])
    assert (task.prompt, task.system, task.expected.answer) == ("Cancel order A.", "Be brief.", ["cancelled"])
    assert [reply.response for reply in task.tools["get_order"].rules[0].sequence] == [
        {"status": "open"},
        {"status": "cancelled"},
    ]
    assert task.tools["cancel"].writes
    assert run_evaluation(tmp_path / "draft.yaml", agent="oracle", sandbox="none").exit_code == 0

    orders_suite.unlink()
    (tmp_path / "bare.yaml").write_text(draft_source := run_cli("draft", trial_directory).stdout)
    assert "has moved or changed" in draft_source
    assert run_evaluation(tmp_path / "bare.yaml", agent="oracle", sandbox="none").exit_code == 0
