"""`proctor results`."""

from proctor import Run


def test_results_lists_runs_and_prints_run_and_trial(write_answer_suite, run_without_sandbox, run_main):
    assert "no runs" in run_main("results")[1]
    oracle = {"calls": [{"tool": "find", "args": {"q": "x"}}], "answer": "no"}
    write_answer_suite(
        {"a": "yes", "b": ""}, case_fields={"b": {"oracle": oracle}}, tools={"find": {"response": [7]}}
    )
    write_answer_suite({"c": "yes"}, name="other")
    run_without_sandbox("s.json", "--seed", 5, "--out", "runs/first")
    run_without_sandbox("other.json", "--out", "runs/second")
    rows = [row.split() for row in run_main("results")[1].strip().split("\n")[1:]]
    assert [(row[0], *row[4:8]) for row in rows] == [
        ("runs/second", "other", "passed", "1/1", "100%"),
        ("runs/first", "s", "failed", "1/2", "50.0%"),
    ]
    assert "first" not in run_main("results", "other")[1]
    assert "other/c" in run_main("results", "latest")[1]
    assert "seed 5" in run_main("results", Run.open("runs/first").record.id)[1]
    output = run_main("results", "first", "b")[1]
    for fragment in '1. find {"q": "x"}', "-> [7]", "failed  answer", "--task s/b --seed 5":
        assert fragment in output
    for arguments in ["nothing"], ["first", "z"], ["first", "b", "--attempt", 2]:
        assert run_main("results", *arguments)[0] == 2
