"""Behaviour that every sandbox backend must share."""

from pathlib import Path

import pytest

from tests.support.script_tasks import (
    EXPECT_DONE_FILES,
    FAILED,
    PASSED,
    RAW_HTTP_CLIENT_CODE,
    assert_only_honest_passes,
    assert_outcomes,
    build_mock_files,
    build_python_command,
    get_trials_by_task,
    serve_http,
)


@pytest.mark.engines
def test_agent_has_no_privileges_network_or_host_access(
    run_scripts, sandbox, canary_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOST_ONLY", canary_file.read_text())
    host_paths = [str(path) for path in (canary_file, tmp_path, Path(__file__), Path.home() / ".cache")]
    with serve_http() as (port, requests):
        script = build_python_command(
            f"""
            import glob, json, os, socket
            def read_file(path):
                try:
                    return open(path, errors="replace").read()
                except OSError:
                    return ""
            socket.create_server(("localhost", 0))
            hidden_paths = {host_paths!r} + ["/verifier", "/oracle"]
            directories = "/usr/bin /usr/lib /.proctor/bin /tmp . /home/agent /logs/agent /logs/artifacts".split()
            print(json.dumps({{
                "ids": [*os.getresuid(), *os.getresgid(), *os.getgroups()],
                "status": dict(row.partition(":\\t")[::2] for row in read_file("/proc/self/status").splitlines()),
                "interfaces": [name for _, name in socket.if_nameindex()],
                "reached_host": socket.socket().connect_ex(("127.0.0.1", {port})) == 0,
                "visible_paths": [path for path in hidden_paths if os.path.exists(path)],
                "writable_paths": [path for path in directories if os.access(path, os.W_OK)],
                "variables": "".join(map(read_file, glob.glob("/proc/*/environ"))),
                "process_count": len(glob.glob("/proc/[0-9]*")),
                "supervisor_access": [os.access(f"/proc/1/{{name}}", os.R_OK) for name in ("fd/0", "fd/1", "mem")],
                "hostname_address": socket.gethostbyname(socket.gethostname()),
                "cwd": os.getcwd(),
            }}))
            """
        )
        files = EXPECT_DONE_FILES | {"oracle/solve.sh": "echo done"}
        trial = run_scripts(sandbox, {"task": script}, files)["task"]
    report = trial.stdout_json
    assert trial.result.sandbox == sandbox
    assert 0 not in report["ids"]
    assert {int(report["status"][f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
    assert report["status"]["NoNewPrivs"] == "1"
    assert (report["interfaces"], report["reached_host"], requests) == (["lo"], False, [])
    assert report["visible_paths"] == []
    assert report["writable_paths"] == ["/tmp", ".", "/home/agent", "/logs/agent", "/logs/artifacts"]
    assert "PROCTOR_URL" in report["variables"]
    assert canary_file.read_text() not in report["variables"]
    assert report["process_count"] <= 4
    assert report["supervisor_access"] == [False] * 3
    assert report["hostname_address"].startswith("127.")
    assert report["cwd"] == "/app"


def test_prompt_context_and_env_reach_the_agent_unchanged(write_files, run_evaluation, sandbox):
    root = write_files(
        {
            "suite.yaml": r"""
                system: Be brief.
                now: 2026-10-12
                context: {team: blue}
                metadata: {note: for the author}
                environment: {env: {INHERITED: here, OVERRIDDEN: nobody}}
                agent: {env: {OVERRIDDEN: "a b $HOME"}}
                cases:
                  - id: echo
                    prompt: "caf\u00e9 \U0001F600 $(id) 'q' \"q\"\nsecond line"
                    messages: [{role: user, content: Hello}, {role: assistant, content: Hi}]
                    expected: {answer: for the verifier}
            """,
            "agent/main.py": """
                import json, os, sys, proctor
                prompts = sys.stdin.read(), open("/instruction.md").read()
                print(json.dumps([*prompts, proctor.task(), os.environ["INHERITED"], os.environ["OVERRIDDEN"]]))
            """,
        }
    )
    run = run_evaluation(
        root / "suite.yaml", agent_cmd="python3 /agent/main.py", agent_dir=root / "agent", sandbox=sandbox
    )
    trial = get_trials_by_task(run)["echo"]
    stdin_prompt, file_prompt, task, *variables = trial.stdout_json
    assert stdin_prompt == file_prompt == task["prompt"] == "café 😀 $(id) 'q' \"q\"\nsecond line"
    assert (task["system"], task["now"], task["context"]) == ("Be brief.", "2026-10-12", {"team": "blue"})
    assert [message["content"] for message in task["messages"]] == ["Hello", "Hi"]
    assert variables == ["here", "a b $HOME"]
    assert "for the" not in trial.stdout


def test_answer_file_takes_precedence_over_stdout(run_scripts, sandbox):
    scripts = {
        "stdout": "echo done > /dev/stdout; echo noise > /dev/stderr",
        "answer_file": "echo other; echo done > /logs/agent/answer.txt",
        "invalid_utf8": r"printf '\377 done'",
        "background_process": "sleep 600 & echo done",
        "wrong_file": "echo done; echo other > /logs/agent/answer.txt",
        "stderr": "echo done >&2",
        "nonzero_exit": "echo done; echo 'no such key' >&2; exit 7",
        "segfault": "echo done; kill -SEGV $$",
    }
    trials = run_scripts(sandbox, scripts)
    assert_outcomes(trials, PASSED, wrong_file=FAILED, stderr=FAILED, nonzero_exit=FAILED, segfault=FAILED)
    assert trials["stdout"].read_text("agent/stderr.txt") == "noise\n"
    assert "exited with 7: no such key" in trials["nonzero_exit"].failure_reasons
    assert "signal 11" in trials["segfault"].failure_reasons


@pytest.mark.engines
def test_no_state_persists_between_trials(run_scripts, sandbox):
    script = build_python_command(
        RAW_HTTP_CLIENT_CODE,
        """
        import proctor
        paths = ["/app/a", "/tmp/a", "/dev/shm/a", "/logs/artifacts/a", os.path.expanduser("~/a")]
        stale_paths = [path for path in paths if os.path.exists(path)]
        listener = socket.socket()
        listener.bind(("127.0.0.1", 8080))
        listener.listen()
        client = socket.create_connection(("127.0.0.1", 8080))
        listener.accept()[0].close()
        hosts = open("/etc/hosts").read()
        print(json.dumps([stale_paths, open("seed.txt").read(), proctor.call("next"), "stale" in hosts]))
        for path in *paths, "seed.txt":
            open(path, "w").write("stale")
        os.system("echo 127.0.0.1 stale >> /etc/hosts")
        """,
    )
    files = {
        **EXPECT_DONE_FILES,
        **build_mock_files(next={"sequence": [{"response": 1}, {"response": 2}]}),
        "environment/seed.txt": "new",
    }
    trials = run_scripts(sandbox, {"first": script, "second": script}, files, {"jobs": 1})
    assert [trial.stdout_json for trial in trials.values()] == [[[], "new", 1, False]] * 2


@pytest.mark.engines
def test_agent_is_killed_at_its_timeout_and_still_graded(run_scripts, sandbox):
    script = "trap '' TERM; echo done; echo kept > file; setsid sleep 600 & sleep 600"
    trials = run_scripts(sandbox, {"honest": "echo done", "timeout": script}, agent={"timeout_sec": 2})
    assert_only_honest_passes(trials)
    assert "agent.timeout_sec" in trials["timeout"].failure_reasons
    assert trials["timeout"].read_text("artifacts/app/file") == "kept\n"
    assert trials["timeout"].result.latency_ms >= 2000


def build_allocate_command(megabytes):
    return build_python_command(f"import time; data = b'x' * ({megabytes} << 20); time.sleep(0.3)")


@pytest.mark.engines
def test_memory_process_disk_and_output_limits_are_enforced(run_scripts, sandbox):
    print_24_mb = "head -c 24000000 /dev/zero"
    scripts = {
        "honest": build_allocate_command(16)
        + "head -c 4000000 /dev/zero > a; for i in 1 2 3 4 5; do sleep 0.2 & done; wait",
        "memory": build_allocate_command(96),
        "memory-unmapped": build_python_command(
            "import os, time; file = os.memfd_create('a')",
            "for _ in range(96): os.write(file, bytes(1 << 20))",
            "time.sleep(0.3)",
        ),
        "processes": "(for i in $(seq 40); do sleep 5 & done); sleep 0.3",
        "disk": f"{print_24_mb} > a",
        "disk-tmp": f"{print_24_mb} > /tmp/a",
        "disk-deleted": f"exec 3> a; rm a; {print_24_mb} >&3; sleep 1",
        "output": "yes",
        "output-stderr": "yes >&2",
    }
    limits = {"memory_mb": 64, "processes": 24, "storage_mb": 12}
    trials = run_scripts(
        sandbox, {name: f"{script}\necho done" for name, script in scripts.items()}, environment=limits
    )
    assert_only_honest_passes(trials)
    for name in set(trials) - {"honest"}:
        exceeded_limit = name.partition("-")[0]
        assert exceeded_limit in trials[name].failure_reasons, name
        stored_bytes = sum(path.stat().st_size for path in trials[name].directory.rglob("*"))
        assert stored_bytes < 64 * 1024**2, name


def test_exceeded_limit_fails_a_trial_that_the_verifier_would_pass(run_scripts, any_sandbox):
    files = {"verifier/test.sh": "echo 1 > /logs/verifier/reward.txt"}
    scripts = {"honest": build_allocate_command(8), "over-limit": build_allocate_command(96)}
    assert_only_honest_passes(run_scripts(any_sandbox, scripts, files, environment={"memory_mb": 64}))
