"""Docker images: building, caching by content, and isolation between containers."""

import secrets

import pytest

from tests.support.script_tasks import ERROR, EXPECT_DONE_FILES, PASSED, assert_only_honest_passes

CAP_NET_RAW_MASK = 1 << 13


def test_dockerfile_is_rebuilt_only_when_its_context_changes(
    run_scripts, docker, base_image, schedule_image_removal
):
    def build_and_run(content):
        files = {
            "environment/Dockerfile": f"""
                FROM {base_image}
                WORKDIR /work
                COPY data.txt .
                RUN cat /proc/sys/kernel/random/uuid > /built
                ENV GREETING=hello
                ENTRYPOINT ["false"]
            """,
            "environment/data.txt": content,
            "verifier/test.sh": "grep more data.txt && grep -c . /built >/logs/verifier/reward.txt",
        }
        script = "echo $(cat /built data.txt) $PWD $GREETING $(whoami); echo more >> data.txt"
        [trial] = run_scripts(docker, {"task": script}, files).values()
        schedule_image_removal(trial)
        assert trial.outcome == PASSED, trial.failure_reasons
        build_id, *output = trial.stdout.split()
        return build_id, output, trial.result.image

    content = secrets.token_hex(8)
    build_id, output, image_id = build_and_run(content)
    assert output == [content, "/work", "hello", "agent"]
    assert build_and_run(content) == (build_id, output, image_id)
    new_build_id, new_output, _ = build_and_run(content + "!")
    assert new_output[0] == content + "!"
    assert new_build_id != build_id


@pytest.mark.engines
def test_failed_build_reports_dockerfile_path_and_output(run_cli, write_script_tasks, docker, base_image):
    dockerfile = f"FROM {base_image}\nRUN echo $((6 * 7)) apples; exit 3"
    invalid_suite = write_script_tasks(
        {"broken": "Go."}, EXPECT_DONE_FILES | {"environment/Dockerfile": dockerfile}
    )
    valid_suite = write_script_tasks({"valid": "Go."})
    process = run_cli("run", invalid_suite, valid_suite, "--agent-cmd", "echo done", "--sandbox", docker)
    assert process.returncode == 3
    for expected in "broken/environment/Dockerfile", "42 apples", "docker build", "1 passed", "1 error":
        assert expected in process.stdout


def test_missing_image_is_a_trial_error(run_scripts, docker):
    image_name = "proctor-test-absent:1"
    [trial] = run_scripts(docker, {"task": "echo done"}, environment={"image": image_name}).values()
    assert trial.outcome == ERROR
    assert image_name in trial.failure_reasons


@pytest.mark.engines
def test_root_agent_cannot_affect_the_verifier_or_the_next_trial(run_scripts, docker):
    files = {
        "verifier/key.txt": "right\n",
        "verifier/test.sh": """
            if cmp -s out.txt /verifier/key.txt; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
        """,
    }
    tampering_script = """
        set -e
        echo 127.0.0.1 stale >> /etc/hosts
        cp /bin/true $(command -v cmp)
        mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt
        if touch /.proctor/bin/tool; then exit 1; fi
        grep CapEff /proc/self/status
    """
    scripts = {"a_tamperer": tampering_script, "honest": "grep stale /etc/hosts || echo right > out.txt"}
    trials = run_scripts(docker, scripts, files, {"jobs": 1}, agent={"user": "root"})
    assert_only_honest_passes(trials)
    effective_capabilities = int(trials["a_tamperer"].stdout.split()[1], 16)
    assert not effective_capabilities & CAP_NET_RAW_MASK
