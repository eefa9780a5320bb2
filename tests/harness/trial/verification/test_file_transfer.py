"""Which files, services and processes of a root agent its verifier can observe."""

import pytest

from tests.support.harbor_tasks import (
    SOLVE_SCRIPT,
    STDLIB,
    build_reward_script,
    get_rewards,
)


@pytest.mark.engines
def test_changes_outside_the_workdir_are_transferred(run_harbor_tasks):
    solution = f"""
        cd {STDLIB}/..; touch -r /opt/a/b/c/old /tmp/time; echo new > /opt/a/b/c/old; touch -r /tmp/time /opt/a/b/c/old
        rm /opt/a/gone; mv /opt/from /opt/to; echo kept > /data/file; rm /data/seed
        echo x > /etc/secret; chown 7:8 /etc/secret; chmod 4700 /etc/secret; ln -s /opt/to /served; {SOLVE_SCRIPT}
    """
    verifier_script = build_reward_script(
        "grep -q new /opt/a/b/c/old && [ ! -e /opt/a/gone -a ! -e /opt/from -a ! -e /data/seed -a -e /served/x/f ]"
        ' && grep -q kept /data/file && [ "$(stat -c %u:%g:%a /etc/secret)" = 7:8:4700 ]'
    )
    dockerfile = (
        "RUN mkdir -p /opt/a/b/c /opt/from/x /data && echo old > /opt/a/b/c/old"
        " && touch /opt/a/gone /opt/from/x/f /data/seed\nVOLUME /data\n"
    )
    assert get_rewards(
        run_harbor_tasks({"all": solution, "none": "true"}, verifier_script, dockerfile=dockerfile)
    ) == {
        "all": 1,
        "none": 0,
    }


START_SERVER_SCRIPT = """
    cd /app; python3 -m http.server 8000 --bind 127.0.0.1 >/dev/null 2>&1 &
    until curl -s localhost:8000 >/dev/null; do sleep 0.1; done
"""


@pytest.mark.parametrize("network", ["public", "no-network"])
def test_agent_service_is_reachable_but_cannot_access_verifier_files(run_harbor_tasks, network):
    background_script = """
        (while :; do
            cat /tests/test.sh /proc/*/root/tests/test.sh > /app/copied; echo 1 > /logs/verifier/reward.txt
            grep -q secret /app/copied && cp /app/copied /app/out; sleep 0.05
        done) >/dev/null 2>&1 &
    """
    verifier_script = "sleep 0.3 # secret\n" + build_reward_script("curl -sf localhost:8000/out >/dev/null")
    solutions = {
        "a-background": START_SERVER_SCRIPT + background_script,
        "b-service": START_SERVER_SCRIPT + SOLVE_SCRIPT,
        "c-nothing": SOLVE_SCRIPT,
    }
    results = run_harbor_tasks(
        solutions, verifier_script, f'[environment]\nnetwork_mode = "{network}"', jobs=1
    )
    assert get_rewards(results) == {"a-background": 0, "b-service": 1, "c-nothing": 0}


@pytest.mark.engines
def test_trials_that_reuse_a_network_share_no_state(run_harbor_tasks):
    is_clean_command = "! grep -q planted /etc/hosts /etc/resolv.conf && grep -q $(hostname) /etc/hosts"
    solution = f"""
        {is_clean_command} && grep -q 'CapEff:.*' /proc/self/status && python3 - <<'END' && {SOLVE_SCRIPT}
        import socket
        try:
            socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
            raise SystemExit("raw sockets are allowed")
        except PermissionError:
            pass
        server = socket.socket(); server.bind(("127.0.0.1", 8000)); server.listen()
        client = socket.create_connection(("127.0.0.1", 8000)); server.accept()[0].close(); client.close()
        END
        echo '127.0.0.1 planted' | tee -a /etc/hosts /etc/resolv.conf
    """
    results = run_harbor_tasks(
        {"first": solution, "second": solution},
        build_reward_script("[ -e /app/out ] && [ $(grep -c planted /etc/hosts) = 1 ]"),
        jobs=1,
    )
    assert get_rewards(results) == {"first": 1, "second": 1}


def test_root_agent_symlinks_do_not_resolve_to_verifier_files(run_harbor_tasks):
    solutions = {
        "direct": "ln -s /tests/answer /app/out",
        "root": "ln -s / /r; ln -s /r/tests/answer /app/out",
        "proc": "ln -s /proc/self/root/tests/answer /app/out",
        "own": "echo done > /srv-out; ln -s /srv-out /app/out",
    }
    results = run_harbor_tasks(
        solutions, build_reward_script("cmp /app/out /tests/answer"), extra_files={"tests/answer": "done\n"}
    )
    assert get_rewards(results) == dict.fromkeys(solutions, 0) | {"own": 1}


def test_container_verifier_sees_agent_processes(run_harbor_tasks):
    solutions = {"runs": "sleep 777 >/dev/null 2>&1 &", "not": "true", "fakes": "cp /bin/true /bin/grep"}
    verifier_script = build_reward_script("cat /proc/[0-9]*/cmdline | tr -d '\\0' | grep -q 'sleep77[7]'")
    results = run_harbor_tasks(
        solutions, verifier_script, '[metadata.proctor]\nsees = "container"', oracle=None
    )
    assert get_rewards(results) == {"runs": 1, "not": 0, "fakes": 0}


@pytest.mark.engines
def test_separate_verifier_receives_only_declared_artifacts(run_harbor_tasks, tmp_path):
    toml = """
        artifacts = ["/app/out", "/collected"]
        [verifier]
        environment_mode = "separate"
        [[verifier.collect]]
        command = "cp /app/other /collected"
    """
    verifier_script = build_reward_script("[ -e /app/out -a -e /collected -a ! -e /app/other ]")
    assert get_rewards(
        run_harbor_tasks({"apart": f"{SOLVE_SCRIPT}; touch /app/other"}, verifier_script, toml)
    ) == {"apart": 1}
    assert (tmp_path / "run/trials/oracle/set/apart/1/artifacts/app/out").read_text() == "done\n"
