"""Loading a run directory."""

import shutil


def test_misplaced_or_corrupt_file_is_usage_error(
    write_answer_suite, run_without_sandbox, run_main, tmp_path
):
    write_answer_suite({"a": "yes"})
    run_without_sandbox("s.json", "--out", "r")
    trial_directory = tmp_path / "r/trials/oracle/s/a/1"
    shutil.copytree(trial_directory, trial_directory.with_name("2"))
    assert "belongs in" in run_main("results", "r")[1]
    shutil.rmtree(trial_directory.with_name("2"))
    for path in trial_directory / "evidence.json", trial_directory / "result.json", tmp_path / "r/run.json":
        path.write_text(path.read_text()[:20])
        exit_code, output = run_main("results", "r", "a")
        assert exit_code == 2 and f"{path.name} is corrupt" in output
