"""How the tests and the agent's running processes see each other's changes to files."""

import textwrap

import pytest

from tests.support.harbor_tasks import build_reward_script, get_rewards

# The service executes SETUP, then each statement that it receives, and replies with the variable `reply`.
SERVICE_SCRIPT = """\
cd /app; python3 - >/dev/null 2>&1 <<'END'
import ctypes, gc, mmap, os, socket, sqlite3
from pathlib import Path
{setup}
server = socket.create_server(("127.0.0.1", 8123))
if os.fork():
    os._exit(0)
while True:
    client, reply = server.accept()[0], ""
    exec(client.makefile().readline())
    client.sendall(str(reply).encode()); client.close()
END
"""
VERIFIER_SCRIPT = """\
cd /app; {launcher} python3 - <<'END'; echo $(($? == 0)) > /logs/verifier/reward.txt
import os, socket, sqlite3, subprocess
from pathlib import Path
def request(statement):
    with socket.create_connection(("127.0.0.1", 8123)) as client:
        client.sendall(statement.encode() + b"\\n")
        return client.makefile().read()
{assertions}
END
"""
DATABASE_FUNCTION = """
    def connect(name, journal_mode="delete"):
        database = sqlite3.connect(name, isolation_level=None)
        database.executescript(f"pragma journal_mode={journal_mode}; create table if not exists t(x)")
        return database
"""


@pytest.fixture
def assert_service_passes(run_harbor_tasks):
    """Start a service with the Python code `setup`, and require the verifier's `assertions` to hold."""

    def assert_service_passes(setup, assertions, launcher="", **options):
        solution = SERVICE_SCRIPT.format(setup=textwrap.dedent(setup))
        script = VERIFIER_SCRIPT.format(assertions=textwrap.dedent(assertions), launcher=launcher)
        results = run_harbor_tasks({"service": solution}, script, oracle=None, **options)
        assert get_rewards(results) == {"service": 1}, results["service"].why[0]

    return assert_service_passes


@pytest.mark.engines
def test_service_sees_what_the_tests_write_to_its_files(assert_service_passes):
    setup = 'Path("log").write_text("old"); Path("config").write_text("old")'
    assertions = """
        append = "print(end='+', file=open('log', 'a')); reply = Path('log').read_text()"
        for _ in range(3):
            os.truncate("log", 0)
            assert request(append) == "+" == Path("log").read_text()
        os.unlink("log")
        assert request(append) == "+" == Path("log").read_text()
        Path("config").write_text("new"); os.chmod("config", 0o640)
        assert request("reply = Path('config').read_text(), os.stat('config').st_mode") == str(("new", 0o100640))

        os.unlink("config")
        for path in "private", "config", "/srv/input":
            Path(path).write_text("secret")
        assert request("reply = os.listdir(), Path('/srv/input').read_text()") == str((["log"], ""))
    """
    assert_service_passes(setup, assertions, dockerfile="RUN mkdir -p /srv && touch /srv/input")


@pytest.mark.engines
def test_service_sees_what_the_tests_write_to_its_databases(assert_service_passes):
    setup = f"""{DATABASE_FUNCTION}
    os.chmod(".", 0o777); os.setgid(65534); os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as if the user had executed the service.
    databases = dict(rollback=connect("rollback"), wal=connect("wal", "wal"))
    connect("reopened").close(); connect("reopened_wal", "wal").close()
    """
    assertions = """
        request("databases['new'] = connect('new')")
        for name in "rollback", "wal", "reopened", "reopened_wal", "new":
            database = f"(databases.get({name!r}) or sqlite3.connect({name!r}, isolation_level=None))"
            for row_count in 1, 3:
                connection = sqlite3.connect(name, isolation_level=None)
                connection.execute("insert into t values (1)")
                assert connection.execute("select count(*) from t").fetchone() == (row_count,), name
                if name == "reopened_wal":
                    connection.close()
                assert request(f"reply = {database}.execute('select count(*) from t').fetchone()[0]") == str(row_count), name
                request(f"{database}.execute('insert into t values (1)').connection.commit(); gc.collect()")
    """
    assert_service_passes(setup, assertions)


@pytest.mark.engines
def test_symlinks_modes_and_memory_maps_are_current(assert_service_passes):
    setup = """
        def map_file(name):
            with open(name, "w+b") as file:
                file.truncate(1)
                return mmap.mmap(file.fileno(), 1)
        maps = [map_file("early")]; Path("data").touch(); os.symlink("early", "current")
    """
    assertions = """
        request("maps.append(map_file('late'))")
        for value in b"a", b"b":
            request(f"maps[0][:] = maps[1][:] = {value}")
            assert Path("early").read_bytes() == Path("late").read_bytes() == value
        request("os.symlink('/app/data', 'new'); os.symlink('late', 'next'); os.replace('next', 'current')")
        assert (os.readlink("new"), os.readlink("current")) == ("/app/data", "late")
        request("os.chmod('data', 0o600); os.chown('data', 7, 8); os.mkdir('spool'); os.chmod('spool', 0o1730)")
        assert (os.stat("data").st_mode, os.stat("data").st_uid, os.stat("spool").st_mode) == (0o100600, 7, 0o41730)
    """
    assert_service_passes(setup, assertions)


def test_renamed_directory_has_only_its_new_name(assert_service_passes):
    setup = 'os.makedirs("old/sub"); Path("old/sub/file").write_text("a"); log = open("old/log", "ab", 0)'
    assertions = """
        request("os.rename('old', 'new')")
        assert not os.path.lexists("old") and Path("new/sub/file").read_text() == "a"
        request("Path('new/sub/file').write_text('b'); log.write(b'c')")
        assert Path("new/sub/file").read_text() + Path("new/log").read_text() == "bc"
    """
    assert_service_passes(setup, assertions)


@pytest.mark.engines
def test_live_files_are_regular_files(assert_service_passes):
    setup = 'os.mkdir("logs"); log = open("logs/open", "ab", 0)'
    assertions = """
        request("log.write(b'a'); Path('logs/new').write_text('b')")
        paths = sorted(subprocess.check_output(["find", "/app/logs", "-type", "f"], text=True).split())
        assert paths == ["/app/logs/new", "/app/logs/open"] == list(map(os.path.realpath, paths))
        request("os.rename('logs/open', 'logs/rotated'); log.write(b'c'); Path('logs/open').write_text('d')")
        assert Path("logs/rotated").read_text() + Path("logs/open").read_text() == "acd"
    """
    assert_service_passes(setup, assertions)


@pytest.mark.parametrize("launcher", ["", "timeout 60"])
def test_busy_logs_are_current(assert_service_passes, launcher):
    """`timeout` starts a process group that is not paused. The last writes exceed MAX_FILE_COST."""
    assertions = """
        request("Path('reopened').write_bytes(bytes(2**23))")
        while not os.path.exists("reopened") or os.path.getsize("reopened") < 2**23:
            pass
        for size in range(1, 40):
            request("log.write(b'a'); open('reopened', 'ab', 0).write(b'a')")
            assert os.path.getsize("log") == os.path.getsize("reopened") - 2**23 == size
    """
    assert_service_passes('log = open("log", "ab", 0)', assertions, launcher)


@pytest.mark.engines
def test_tests_can_delete_and_rotate_open_logs(assert_service_passes):
    setup = """
        import fcntl
        deleted, rotated = open("deleted", "ab", 0), open("rotated", "a+b", 0)
        lock = open("lock", "w"); fcntl.flock(lock, fcntl.LOCK_EX)
    """
    assertions = """
        request("deleted.write(b'old'); rotated.write(b'old')")
        os.unlink("deleted"); os.rename("rotated", "rotated.1"); Path("rotated").touch()
        for name in "deleted", "rotated":
            request(f"open({name!r}, 'ab', 0).write(b'new')")
            assert Path(name).read_text() == "new", name
        assert Path("rotated.1").read_text() == "old"
        import fcntl, pytest
        pytest.raises(BlockingIOError, fcntl.flock, open("lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)

        os.rename("rotated", "rotated.2"); Path("rotated").write_text("expected")
        request("Path('rotated').write_text('forged')")
        assert Path("rotated").read_text() == "expected"
    """
    assert_service_passes(setup, assertions)


def test_service_sees_the_deletion_of_a_log_under_timeout(assert_service_passes):
    assertions = """
        assert os.path.islink("log")
        request("log.write(b'old')")
        assert Path("log").read_text() == "old"
        os.unlink("log")
        while request("reply = os.path.exists('log')") == "True":
            pass
        request("Path('log').write_text('new')")
        while not os.path.exists("log") or Path("log").read_text() != "new":
            pass
    """
    assert_service_passes('log = open("log", "ab", 0)', assertions, launcher="timeout 20")


def test_tests_can_delete_a_file_that_the_service_has_closed(assert_service_passes):
    assertions = """
        request("log.write(b'a'); log.close()")
        assert Path("log").read_text() == "a"
        os.unlink("log")
        assert request("reply = os.path.exists('log')") == "False"
    """
    assert_service_passes(
        'import fcntl; log = open("log", "ab", 0); fcntl.flock(log, fcntl.LOCK_EX)', assertions
    )


def test_new_symlinks_lead_neither_to_the_tests_nor_to_their_files(assert_service_passes):
    setup = 'os.symlink("missing/../tests/test.sh", "dormant")'
    assertions = """
        Path("/tmp/expected").write_text("secret")
        request("os.symlink('/tests/test.sh', 'tests'); os.symlink('/proc/self/cwd', 'proc')")
        request("os.symlink('/tmp', 'missing'); os.symlink('/tmp/later', 'later')")
        request("Path('/tmp/expected').touch(); os.symlink('/tmp/expected', 'expected')")
        Path("/tmp/later").write_text("secret")
        assert not list(filter(os.path.exists, ["tests", "proc", "dormant", "later", "expected"]))
    """
    assert_service_passes(setup, assertions)


def test_hard_link_does_not_let_a_service_write_a_protected_file(assert_service_passes):
    setup = 'os.link("/etc/protected", "data")'
    assertions = """
        request("Path('data').write_text('new')")
        assert Path("data").read_text() + Path("/etc/protected").read_text() == "new"
    """
    assert_service_passes(setup, assertions, dockerfile="RUN touch /etc/protected")


def test_transaction_in_progress_is_not_undone_by_a_stale_journal(assert_service_passes):
    setup = f"""{DATABASE_FUNCTION}
    database = connect("data"); database.execute("pragma synchronous=off")  # The journal is valid at once.
    database.execute("begin"); database.execute("insert into t values (1)")
    """
    assertions = """
        request("database.execute('commit')")
        assert sqlite3.connect("data").execute("select * from t").fetchall() == [(1,)]
    """
    assert_service_passes(setup, assertions)


def test_later_step_does_not_see_the_changes_of_the_tests(run_harbor_tasks):
    start = "cd /app; echo old | tee written deleted; sleep 600 >/dev/null 2>&1 &"
    change = "echo new > written && rm deleted && sleep 0.2 && [ ! -e deleted ] && grep -q new written"
    files = {
        "steps/one/instruction.md": start,
        "steps/one/tests/test.sh": build_reward_script(change),
        "steps/two/instruction.md": "true",
        "steps/two/tests/test.sh": build_reward_script("grep -q old written && grep -q old deleted"),
    }
    toml = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n'
    results = run_harbor_tasks({"steps": "true"}, toml=toml, extra_files=files, oracle=None)
    assert get_rewards(results) == {"steps": 1}, results["steps"].why


def test_program_of_the_solution_finds_the_service_process(run_harbor_tasks):
    install_control = "printf '#!/bin/sh\\n%s\\n' '{}' > /app/control; chmod +x /app/control\n"
    service = "sleep 600 >/dev/null 2>&1 &\n"
    solution = (
        install_control.format("grep -q sleep /proc/$(cat /app/id)/cmdline") + service + "echo $! > /app/id"
    )
    script = build_reward_script("cd /app && ./control status")
    results = run_harbor_tasks({"service": solution}, script, oracle=install_control.format("true") + service)
    assert get_rewards(results) == {"service": 1}
    assert "shared_directories" not in [check.name for check in results["service"].checks]
