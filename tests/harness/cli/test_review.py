"""`proctor review`."""

import json

from proctor.results.store import Run, save_result


def load_verdicts(run_directory):
    entries = json.loads((run_directory / "summary.json").read_text())["reviews"]
    return {entry["task"]: (entry["status"], entry["verdict"], entry["disputed"]) for entry in entries}


def test_reviews_survive_merge_resume_and_regrade(
    write_answer_suite, run_without_sandbox, run_main, tmp_path
):
    answers = {"a": "yep", "b": "yes"}
    write_answer_suite(answers)
    for index in 1, 2:
        run_without_sandbox("s.json", "--shard", f"{index}/2", "--out", f"parts/{index}")
        [result] = Run.open(f"parts/{index}").results
        result_path = tmp_path / f"parts/{index}" / result.folder / "result.json"
        original_content = result_path.read_bytes()
        assert run_main("review", f"parts/{index}", result.task, "--verdict", "pass")[0] == 0
        assert result_path.read_bytes() == original_content
    run_main("merge", "parts", "--out", "all")
    assert load_verdicts(tmp_path / "all") == {"a": ("failed", "pass", True), "b": ("passed", "pass", False)}

    unfinished_result = Run.open("all").results[1].model_copy(update={"status": "error", "reward": None})
    save_result(tmp_path / "all" / unfinished_result.folder, unfinished_result)
    run_without_sandbox("s.json", "--resume", "--out", "all")
    assert load_verdicts(tmp_path / "all") == {"a": ("failed", "pass", True)}

    write_answer_suite(answers, case_fields={"a": {"expected": {"answer": "yep"}}})
    run_main("regrade", "all")
    assert load_verdicts(tmp_path / "all") == {"a": ("passed", "pass", False)}


def test_review_selects_one_trial_and_updates_only_the_given_field(
    write_answer_suite, run_without_sandbox, run_main
):
    run_without_sandbox(write_answer_suite({"a": "no"}), "--attempts", 2)
    for arguments, message in [
        (["--verdict", "pass"], "require a TASK"),
        (["a", "--verdict", "pass"], "2 trials match"),
        (["a", "--attempt", 3, "--note", "x"], "no finished trial matches"),
        (["a", "--attempt", 1, "--save"], "no reviewer's verdict"),
    ]:
        exit_code, output = run_main("review", "latest", *arguments)
        assert exit_code == 2 and message in output
    selection = ("review", "latest", "a", "--attempt", 2, "--reviewer", "ada")
    run_main(*selection, "--verdict", "pass")
    run_main(*selection, "--note", "Fine\x1b[2J")
    for command in ("review", "latest"), ("results", "latest"), ("results", "latest", "a"):
        assert (
            "attempt 2)  failed  verdict: pass (disputed)\n  ada: pass: Fine\\x1b[2J" in run_main(*command)[1]
        )
    assert "The reward agrees with reviewers on 0 of 1 trial" in run_main("review", "latest")[1]
    assert "verdict: none\n  ada: Fine" in run_main(*selection, "--verdict", "none")[1]
    run_main(*selection, "--note", "")
    assert "No trial has a review" in run_main("review", "latest")[1]
