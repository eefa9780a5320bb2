"""Behaviour that is specific to the bubblewrap backend."""

from tests.support.script_tasks import EXPECT_DONE_FILES, FAILED, get_trials_by_task


def test_agent_does_not_map_to_root_on_the_host(run_scripts, bubblewrap):
    """If it did, it would appear to own root's files."""
    trial = run_scripts(bubblewrap, {"task": "stat -c %u /usr; id -u"})["task"]
    usr_owner_uid, agent_uid = trial.stdout.split()
    assert usr_owner_uid != agent_uid


def test_sparse_file_copied_to_the_verifier_stays_within_the_memory_limit(run_scripts, bubblewrap):
    """Bubblewrap stores files in memory, so the copy must either stay sparse or be rejected."""
    files = {"verifier/test.sh": "du -sm /app > /logs/verifier/used; echo 1 > /logs/verifier/reward.txt"}
    trials = run_scripts(bubblewrap, {"task": "truncate -s 80M a"}, files, environment={"memory_mb": 48})
    [trial] = trials.values()
    assert trial.outcome == FAILED or int(trial.read_text("verifier/used").split()[0]) <= 48


def test_tasks_that_need_unsupported_features_are_skipped(write_script_tasks, run_evaluation, bubblewrap):
    suites = [
        write_script_tasks({"image": "Go."}, EXPECT_DONE_FILES | {"environment/Dockerfile": "FROM scratch"}),
        write_script_tasks({"CPUs": "Go."}, environment={"cpus": 1}),
        write_script_tasks({"user": "Go."}, agent={"user": "root"}),
    ]
    run = run_evaluation(suites, agent_cmd="echo done", sandbox=bubblewrap)
    assert run.exit_code == 3
    for feature, trial in get_trials_by_task(run).items():
        assert trial.outcome == ("skipped", None)
        assert feature in trial.failure_reasons
        assert "--sandbox docker" in trial.failure_reasons
