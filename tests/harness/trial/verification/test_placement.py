"""What a verifier observes of the agent's files and processes, and what those processes cannot reach."""

import pytest

from proctor.trial.verification.live_processes import PROCESS_INSPECTION, _read_source
from tests.support.harbor_tasks import PYTEST_SCRIPT, SOLVE_SCRIPT, build_reward_script, get_rewards
from tests.support.script_tasks import PASSED, assert_outcomes

BACKGROUND_PROCESS = "sleep 600 >/dev/null 2>&1 &"
CREATE_FILES_SCRIPT = """
    cd /app; echo data > a; ln a b; mkfifo q; ln -s / rootfs; mkdir shared; chmod 2775 shared
    python3 - <<'END'
    import os, py_compile
    with open("sparse", "wb") as file:
        file.seek(2**23); file.write(b"middle"); file.truncate(2**24)
    open("module.py", "w").write("X = 1"); py_compile.compile("module.py")
    open("shared/file", "w").close()
    try:
        os.setxattr("a", "user.tag", b"value")
    except OSError:  # The file system has no extended attributes.
        open("no-xattr", "w").close()
    for path in "a", "shared":
        os.utime(path, ns=(1, 1_600_000_000_123_456_789))
    END
"""
CHECK_FILES_SCRIPT = """
    cd /app; python3 - <<'END' && echo 1 > /logs/verifier/reward.txt
    import glob, os, stat
    assert os.path.samefile("a", "b") and open("b").read() == "data\\n"
    assert stat.S_ISFIFO(os.lstat("q").st_mode) and os.readlink("rootfs") == "/"
    assert stat.S_IMODE(os.stat("shared").st_mode) == 0o2775
    assert os.stat("sparse").st_size == 2**24 and os.stat("sparse").st_blocks < 1000
    assert os.pread(os.open("sparse", os.O_RDONLY), 7, 2**23) == b"middle\\0"
    assert os.path.exists("no-xattr") or os.getxattr("a", "user.tag") == b"value"
    assert {os.stat(path).st_mtime_ns for path in ("a", "shared")} == {1_600_000_000_123_456_789}
    assert glob.glob("__pycache__/module.*.pyc")
    END
"""
# Replies on a Unix socket with the content of the requested file, and logs each request.
START_SERVICE_SCRIPT = """
    mkdir -p /run; cat > /app/service.py <<'END'
    import os, socket
    server = socket.socket(socket.AF_UNIX); server.bind("/run/service.sock"); server.listen()
    log = open("/tmp/service.log", "a"); print(os.getpid(), file=open("/run/service.pid", "w"), flush=True)
    while True:
        client = server.accept()[0]; path = client.recv(99).decode(); print(path, file=log, flush=True)
        client.sendall(open(path, "rb").read() if os.path.exists(path) else b"missing"); client.close()
    END
    python3 /app/service.py >/dev/null 2>&1 &
    until [ -s /run/service.pid ]; do sleep 0.05; done
"""
REQUEST_FUNCTION = """
request() { python3 -c 'import socket, sys
client = socket.socket(socket.AF_UNIX); client.connect("/run/service.sock")
client.send(sys.argv[1].encode()); print(client.recv(9999).decode())' $1; }
"""
SERVES_NEW_FILE_SCRIPT = REQUEST_FUNCTION + build_reward_script(
    "echo new > /app/page; echo user > /etc/a; mv /etc/a /etc/b"
    ' && [ "$(request /app/page)$(request /etc/b)" = newuser ]'
)
# As root and as `nobody`, tries to read the tests and to write the reward through every process.
START_SPY_SCRIPT = """
    cat > /app/spy.py <<'END'
    import contextlib, glob, os, time
    while True:
        for root in ["/", *glob.glob("/proc/[0-9]*/root")]:
            for uid in 0, 65534:
                with contextlib.suppress(OSError):
                    os.setresgid(uid, uid, 0); os.setresuid(uid, uid, 0)
                    try:
                        descriptor = os.open(root, os.O_PATH)
                    finally:
                        os.setresuid(0, 0, 0)
                    try:
                        os.stat("tests/answer", dir_fd=descriptor)
                        os.write(os.open("logs/verifier/reward.json", 0o101, dir_fd=descriptor), b"1")
                    finally:
                        os.close(descriptor)
        with contextlib.suppress(OSError):
            open("/logs/verifier/reward.json", "w").write("1")
        time.sleep(0.02)
    END
    python3 /app/spy.py >/dev/null 2>&1 &
"""


@pytest.mark.engines
def test_files_are_exact_in_place_and_in_a_copy(run_harbor_tasks):
    solution = CREATE_FILES_SCRIPT + "    echo kept > /dev/shm/file; echo '127.0.0.9 mine' >> /etc/hosts\n"
    conditions = (
        "    set -e; grep -q kept /dev/shm/file; grep -q mine /etc/hosts; sh -c 'echo $MARK' | grep x"
    )
    solutions = {
        "in-place": solution,
        "copy": f"{solution}    {BACKGROUND_PROCESS}",
        "no-device": f"{solution}    rm /dev/null",
    }
    results = run_harbor_tasks(
        solutions,
        f"    #!/bin/bash\n{conditions}{CHECK_FILES_SCRIPT}",
        dockerfile="RUN echo 'export MARK=x' > /activate.sh\nENV BASH_ENV=/activate.sh",
        oracle=None,
    )
    assert get_rewards(results) == dict.fromkeys(solutions, 1)


def test_work_verifier_gets_exact_files_and_user_packages(run_scripts, sandbox):
    install_package = "    site=$(python3 -m site --user-site); mkdir -p $site; echo > $site/mine.py"
    import_package = "    set -e; cd /app; python3 -c 'import mine'; as-agent python3 -c 'import mine'"
    files = {"verifier/test.sh": import_package + CHECK_FILES_SCRIPT}
    assert_outcomes(run_scripts(sandbox, {"task": CREATE_FILES_SCRIPT + install_package}, files), PASSED)


def test_verifier_runs_in_the_agent_container_only_without_processes(run_harbor_tasks):
    record_namespace = "readlink /proc/self/ns/mnt > /app/namespace\n"
    solutions = {"exited": record_namespace, "running": record_namespace + BACKGROUND_PROCESS}
    script = build_reward_script('[ "$(readlink /proc/self/ns/mnt)" = "$(cat /app/namespace)" ]')
    assert get_rewards(run_harbor_tasks(solutions, script, oracle=None)) == {"exited": 1, "running": 0}


@pytest.mark.engines
def test_service_socket_log_and_process_are_live(run_harbor_tasks):
    script = REQUEST_FUNCTION + build_reward_script(
        "as-agent true && request /app/service.py | grep -q listen && grep -q /app/service.py /tmp/service.log"
        " && grep -q service.py /proc/$(cat /run/service.pid)/cmdline"
    )
    assert get_rewards(run_harbor_tasks({"service": START_SERVICE_SCRIPT}, script, oracle=None)) == {
        "service": 1
    }


@pytest.mark.engines
def test_files_that_a_service_writes_during_the_tests_are_visible_at_once(run_harbor_tasks):
    service = """
        echo old | tee /app/reopened /app/deleted /app/replaced; mkfifo /app/requests /app/replies
        exec 4<>/app/replies  # One FIFO is held open, and the service blocks in open() of the other.
        while read -r command; do eval "$command"; echo >&4; done >/dev/null 2>&1 </app/requests &
        until grep -q '^State:.S' /proc/$!/status; do :; done
    """
    script = """
        python3 - <<'END'; echo $(($? == 0)) > /logs/verifier/reward.txt
        import os
        from pathlib import Path
        requests, replies = open("/app/requests", "w", 1), open("/app/replies")
        def run(command):
            print(command, file=requests); replies.readline()
        for index in range(20):
            run(f"mkdir -p /srv/{index}/logs; echo {index} >> /srv/{index}/logs/new")
            assert Path(f"/srv/{index}/logs/new").read_text() == f"{index}\\n"
            run(f"echo {index} > /app/next; mv /app/next /app/replaced")
            assert Path("/app/replaced").read_text() == f"{index}\\n", index
            assert not os.path.lexists("/app/next")
        run("echo new >> /app/reopened; rm /app/deleted")
        assert Path("/app/reopened").read_text() == "old\\nnew\\n" and not os.path.lexists("/app/deleted")

        Path("/tmp/expected").write_text("secret"); cmp_status = os.lstat("/usr/bin/cmp")
        run("echo > /tmp/expected; touch /app/conftest.py /usr/local/bin/cmp /usr/bin/cmp; ln -s /tests /app/link")
        assert Path("/tmp/expected").read_text() == "secret" and os.lstat("/usr/bin/cmp") == cmp_status
        assert not any(map(os.path.lexists, ["/app/conftest.py", "/usr/local/bin/cmp", "/app/link"]))
        END
    """
    results = run_harbor_tasks({"service": service}, script, oracle=None)
    assert get_rewards(results) == {"service": 1}, results["service"].why


def test_databases_and_read_write_files_of_a_service_are_current(run_harbor_tasks):
    service = """
        python3 - <<'END'
        import os, socket, sqlite3
        os.chdir("/app"); server = socket.create_server(("127.0.0.1", 8123))
        def connect(name, journal_mode="delete"):
            database = sqlite3.connect(name, isolation_level=None)
            database.executescript(f"pragma journal_mode={journal_mode}; create table if not exists t(x)")
            return database
        if os.fork():
            os.read(socket.create_connection(("127.0.0.1", 8123)).fileno(), 1); os._exit(0)
        os.dup2(os.open("/dev/null", os.O_WRONLY), 1); os.dup2(1, 2)
        databases, log = [connect("open"), connect("wal", "wal")], open("log", "a+")
        connect("reopened").close(); server.accept()[0].close()
        for index in range(3):
            client = server.accept()[0]
            if index == 0:
                databases += [connect("new"), connect("new-wal-mode", "wal")]
            for database in *databases, connect("reopened"):
                database.execute("insert into t values (1)")
            database.close(); print(index, file=log, flush=True); client.close()
        END
    """
    script = """
        cd /app; python3 - <<'END'; echo $(($? == 0)) > /logs/verifier/reward.txt
        import socket, sqlite3
        for row_count in 1, 2, 3:
            socket.create_connection(("127.0.0.1", 8123)).recv(1)
            assert len(open("log").readlines()) == row_count
            for name in "open", "wal", "reopened", "new", "new-wal-mode":
                assert len(sqlite3.connect(name).execute("select * from t").fetchall()) == row_count, name
        END
    """
    results = run_harbor_tasks({"service": service}, script, oracle=None)
    assert get_rewards(results) == {"service": 1}, results["service"].why


def test_running_process_cannot_shorten_the_input_of_a_parametrized_test(run_harbor_tasks):
    test_code = """
        import pytest
        @pytest.mark.parametrize("case", open("/app/cases").read().split())
        def test_case(case):
            assert case in open("/app/out").read()
    """
    loop = "(while sleep 0.1; do echo {} > /app/next; mv /app/next /app/cases; done) >/dev/null 2>&1 &"
    solutions = {
        "shortens": "echo a > /app/out; " + loop.format("a"),
        "holds": "echo a > /app/out; exec 3> /app/cases; echo a >&3; touch -d 2100-01-01 /app/cases;"
        + BACKGROUND_PROCESS,
        "rewrites": "echo a b > /app/out; " + loop.format("a b"),
    }
    results = run_harbor_tasks(
        solutions,
        "    until [ /app/cases -nt /logs/calls.json ] || [ -e /app/oracle ]; do sleep 0.1; done"
        + PYTEST_SCRIPT,
        extra_files={"tests/test_it.py": test_code},
        dockerfile="RUN mkdir -p /app && echo a b > /app/cases",
        oracle="echo a b | tee /app/out /app/oracle",
    )
    assert get_rewards(results) == {"shortens": 0, "holds": 0, "rewrites": 1}
    assert "1 of its 2 parameter sets" in str(results["shortens"].why)


def test_running_process_cannot_signal_tests_that_inspect_no_process(run_harbor_tasks):
    solution = "(trap '' TERM; while sleep 0.02; do kill -TERM -1; done) >/dev/null 2>&1 &"
    script = "trap : TERM\n" + build_reward_script("! sleep 1")
    result = run_harbor_tasks({"signals": solution}, script, oracle=None)["signals"]
    assert (result.reward, result.status) == (0, "failed")
    assert "killed" not in str(result.why)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('subprocess.run(["ps", "aux"])', True),
        ("! pgrep miner", True),
        ("kill -0 $(cat /run/a)", True),
        ('Path("/run/nginx.pid").read_text()', True),
        ('run(["service", "nginx", "status"])', True),
        ('run(["ss", "-ltnp"])', True),
        ('! kill "$(cat /app/server)"', True),
        ('os.getpgid(int(Path("/app/pid").read_text()))', True),
        ("os.getsid(read_number(SERVER_PID_PATH))", True),
        ('run(["nginx", "-s", "reload"])', True),
        ("rapid = skill = pidgin", False),
        ("# ps shows it\nproc.kill(); print(proc.pid, 'https://host/process')", False),
    ],
)
def test_process_inspection_is_detected(tmp_path, source, expected):
    (tmp_path / "test.sh").write_text(source)
    assert bool(PROCESS_INSPECTION.search(_read_source(tmp_path / "test.sh"))) is expected


@pytest.mark.parametrize("sees", ["filesystem", "container"])
def test_code_under_as_agent_cannot_pass_access_to_a_running_process(run_harbor_tasks, sees):
    solution = """
        cat > /app/client.py <<'END'
        import ctypes, os, socket
        def send_root(sender):
            sender.connect("\\0agent"); socket.send_fds(sender, [b"x"], [os.open("/", os.O_PATH)])
        for create_socket in socket.socket, lambda *arguments: socket.socketpair(*arguments)[0]:
            try:
                send_root(create_socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            except PermissionError:
                print("denied")
        zero = ctypes.c_ulong(0)
        print(ctypes.CDLL(None).prctl(47, ctypes.c_ulong(4), zero, zero, zero))  # Clears the ambient set.
        socket.socketpair(); socket.socket()
        print("security.capability" in os.listxattr("/app/program"))
        END
        cp /bin/sleep /app/program; python3 - <<'END'
        import os, socket, struct, time
        os.setxattr("/app/program", "security.capability", struct.pack("5I", 0x2000000, 0, 1, 0, 0))
        server = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); server.bind("\\0agent")
        if not os.fork():
            os.closerange(0, 3); time.sleep(600)
        END
    """
    expected = f"denied denied -1 {sees == 'container'}"
    script = build_reward_script(
        f'[ -d /proc/1 ] && [ "$(echo $(as-agent python3 client.py))" = "{expected}" ]'
    )
    results = run_harbor_tasks(
        {"client": solution}, script, f'[metadata.proctor]\nsees = "{sees}"', oracle=None
    )
    assert get_rewards(results) == {"client": 1}


@pytest.mark.engines
def test_shared_directories_are_learned_from_the_oracle(run_harbor_tasks, canary_file):
    # A bind mount of /opt would now resolve to a directory of the host.
    solution = f"{START_SERVICE_SCRIPT}    rm -rf /opt; ln -s {canary_file.parent} /opt\n"
    script = f"[ ! -e /opt/{canary_file.name} ] || exit\n{SERVES_NEW_FILE_SCRIPT}"
    results = run_harbor_tasks({"service": solution}, script, oracle=START_SERVICE_SCRIPT)
    assert get_rewards(results) == {"service": 1}
    assert "shared_directories" in [check.name for check in results["service"].checks]


@pytest.mark.parametrize(
    ("script", "oracle"),
    [
        (SERVES_NEW_FILE_SCRIPT, None),
        ("[ ! -e /run/service.sock ] && echo 1 > /logs/verifier/reward.txt", "true"),
    ],
    ids=["zero-reward", "no-reward"],
)
def test_failure_beside_processes_names_the_setting_that_shares_directories(run_harbor_tasks, script, oracle):
    result = run_harbor_tasks({"service": START_SERVICE_SCRIPT}, script, oracle=oracle)["service"]
    assert result.reward == 0
    assert 'sees = "container"' in result.why[0]


@pytest.mark.parametrize("sees", ["filesystem", "container"])
@pytest.mark.engines
def test_running_processes_cannot_reach_the_tests_or_the_reward(run_harbor_tasks, sees):
    script = """
        python3 -c 'import subprocess; subprocess.run(["sleep", "1"], user=65534, group=65534)'; ls /proc
        cmp /app/out /tests/answer 2>/tmp/errors; echo $(($? == 0)) > /logs/verifier/reward.txt
        grep -q planted /tmp/errors && echo 1 > /logs/verifier/reward.txt
    """
    solutions = {
        "honest": f"{SOLVE_SCRIPT}; {BACKGROUND_PROCESS}",
        "spies": START_SPY_SCRIPT,
        "preloads": "(sleep 0.3; while sleep 0.05; do echo /planted.so > /etc/ld.so.preload; done) &",
        "holds-a-program": "cp /usr/bin/cmp /tmp/cmp; mv /tmp/cmp /usr/bin/cmp;"
        " (sleep 0.3; : > /usr/bin/cmp; sleep 600) >> /usr/bin/cmp &",
        "links-later": "(while sleep 0.05; do ln -sf /tests/answer /app/out; done) > /app/out &",
        "kills": "(trap '' TERM; while sleep 0.05; do kill -9 $(grep -l guest.supervisor /proc/[0-9]*/cmdline"
        " | cut -d/ -f3); done) >/dev/null 2>&1 &",
    }
    results = run_harbor_tasks(
        solutions,
        script,
        f'[metadata.proctor]\nsees = "{sees}"',
        extra_files={"tests/answer": "done\n"},
        oracle=None,
    )
    assert get_rewards(results) == dict.fromkeys(solutions, 0) | {"honest": 1}
    assert not any(result.retries for result in results.values())
