"""Files copied from the sandbox for review, and their manifest."""

import hashlib
import os

from tests.support.script_tasks import (
    EXPECT_DONE_FILES,
    FAILED,
    PASSED,
    assert_outcomes,
    build_python_command,
)

MB = 1024**2


def get_copied_paths(trial):
    return {entry["source"] for entry in trial.manifest["files"]}


def get_omission_reasons(trial):
    return {entry["source"]: entry["reason"] for entry in trial.manifest["left_out"]}


def test_new_and_changed_files_are_copied_for_passed_and_failed_trials(run_scripts, sandbox):
    files = {
        "environment/same.txt": "same",
        "environment/edited.txt": "before",
        "verifier/test.sh": """
            echo seen > /logs/verifier/notes.txt
            grep -c done /logs/agent/answer.txt > /logs/verifier/reward.txt
        """,
    }
    script = """
        cat same.txt > /dev/null; echo after > edited.txt
        mkdir sub; head -c 600000 /dev/urandom > 'sub/é b.bin'; chmod 4777 sub/*
        echo > /logs/artifacts/plot.png; echo > /logs/agent/log.txt; echo > /tmp/scratch
        ln -s same.txt link; mkfifo pipe
    """
    trials = run_scripts(sandbox, {"passes": script + "echo done", "fails": script + "exit 1"}, files)
    assert_outcomes(trials, PASSED, fails=FAILED)
    for trial in trials.values():
        assert get_copied_paths(trial) == {
            *("/app/edited.txt", "/app/sub/é b.bin", "/logs/artifacts/plot.png", "/logs/agent/log.txt"),
            *("/logs/verifier/notes.txt", "/logs/verifier/reward.txt"),
        }
        for entry in trial.manifest["files"]:
            path = trial.directory / entry["path"]
            data = path.read_bytes()
            assert (entry["size"], entry["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())
            assert not path.stat().st_mode & 0o7111
        assert (trial.directory / "artifacts/app/sub/é b.bin").stat().st_size == 600_000
        assert get_omission_reasons(trial) == {
            "/app/link": "the file is a symbolic link",
            "/app/pipe": "the file is not a regular file",
        }


def test_declared_artifacts_replace_the_default_selection(run_scripts, any_sandbox):
    script = "mkdir -p out/deep; touch out/deep/a other.txt /tmp/b; echo done"
    files = EXPECT_DONE_FILES | {"environment/same.txt": "same"}
    trial = run_scripts(
        any_sandbox, {"task": script}, files, artifacts=["out/", "/tmp/b", "same.txt", "absent"]
    )["task"]
    assert trial.outcome == PASSED
    assert get_copied_paths(trial) == {"/app/out/deep/a", "/tmp/b", "/app/same.txt"}
    assert "does not exist" in get_omission_reasons(trial)["/app/absent"]


def test_files_over_the_size_or_count_limit_are_listed_but_not_copied(run_scripts, any_sandbox):
    scripts = {
        "large": f"truncate -s {100 * MB + 1} large; echo > small; echo done",
        "many": build_python_command("for n in range(2010): open(str(n), 'w').close()\nprint('done')"),
    }
    trials = run_scripts(any_sandbox, scripts)
    assert_outcomes(trials, PASSED)
    assert get_copied_paths(trials["large"]) == {"/app/small"}
    assert trials["large"].manifest["left_out"] == [
        {"source": "/app/large", "size": 100 * MB + 1, "reason": "the file size exceeds 100 MB"}
    ]
    assert (
        len(os.listdir(trials["many"].directory / "artifacts/app"))
        == len(get_copied_paths(trials["many"]))
        == 2000
    )
    assert list(get_omission_reasons(trials["many"]).values()) == ["the file count exceeds 2,000"] * 10


def test_files_over_the_total_size_limit_are_listed_but_not_copied(run_scripts, any_sandbox):
    trial = run_scripts(any_sandbox, {"task": "truncate -s 90M a b c; echo > d; echo done"})["task"]
    assert trial.outcome == PASSED
    assert get_copied_paths(trial) == {"/app/a", "/app/b", "/app/d"}
    assert get_omission_reasons(trial) == {"/app/c": "the total size exceeds 250 MB"}


def test_artifact_limits_do_not_apply_to_the_verifier(run_scripts, any_sandbox):
    files = {"verifier/test.sh": "ls | wc -l | grep -c 2010 > /logs/verifier/reward.txt"}
    assert_outcomes(run_scripts(any_sandbox, {"many": "seq 2010 | xargs touch"}, files), PASSED)


def test_artifacts_do_not_overwrite_trial_files(run_scripts, any_sandbox):
    script = """
        mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt
        echo forged | tee /manifest.json /logs/agent/stdout.txt > /logs/agent/stderr.txt
        echo real
    """
    trial = run_scripts(any_sandbox, {"task": script}, artifacts=["/manifest.json", "/logs/verifier"])["task"]
    assert (trial.outcome, trial.stdout) == (FAILED, "real\n")
    assert "/logs/agent/stdout.txt" in get_omission_reasons(trial)


def test_outputs_are_copied_before_a_large_directory(run_scripts, bubblewrap):
    script = (
        "mkdir -p .venv/lib z/a/b; (cd .venv/lib; seq {} | xargs touch); touch report.txt z/a/b/c; echo done"
    )
    trials = run_scripts(bubblewrap, {str(count): script.format(count) for count in (2100, 10_100)})
    for trial in trials.values():
        copied_paths = get_copied_paths(trial)
        assert {"/app/report.txt", "/app/z/a/b/c"} <= copied_paths
        assert len(copied_paths) == 2000
