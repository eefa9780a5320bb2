import fcntl
import os
import select
import signal
import subprocess
import termios
import time

from proctor import Run
from tests.support.authoring_fixtures import PROCTOR_COMMAND


class PseudoTerminal:
    """Runs a `proctor` command on a pseudo-terminal."""

    def __init__(self, *arguments):
        self.master_fd, self.slave_fd = os.openpty()
        self.original_attributes = termios.tcgetattr(self.slave_fd)
        self.unread_output = b""
        termios.tcsetwinsize(self.master_fd, (30, 100))
        self.process = subprocess.Popen(
            [*PROCTOR_COMMAND, *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave_fd),
            env=os.environ | {"TERM": "xterm-unheard-of"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def send_keys(self, keys, until):
        """Write `keys`, then consume the output up to and including the string `until`."""
        os.write(self.master_fd, keys.encode())
        deadline = time.monotonic() + 90  # The shell's own timeout is 24 hours.
        while until.encode() not in self.unread_output:
            is_running = self.process.poll() is None and time.monotonic() < deadline
            if select.select([self.master_fd], [], [], 0.1)[0]:
                self.unread_output += os.read(self.master_fd, 65536)
            else:
                assert is_running, self.unread_output
        self.unread_output = self.unread_output.partition(until.encode())[2]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        os.close(self.master_fd)
        os.close(self.slave_fd)


def test_terminal_supports_line_editing_interrupts_and_resizing(orders_suite, sandbox, tmp_path):
    with PseudoTerminal(
        "shell", orders_suite, "status", "--sandbox", sandbox, "--out", tmp_path / "out"
    ) as terminal:
        terminal.send_keys("", until="What is the status of order A?")
        terminal.send_keys("", until="/app$ ")
        terminal.send_keys("echo $LINES $COLUMNS\r", until="30 100")
        termios.tcsetwinsize(terminal.master_fd, (40, 120))
        terminal.send_keys(
            "until [ $LINES = 40 ]; do sleep 0.1; done; echo $LINES $COLUMNS\r", until="40 120"
        )
        terminal.send_keys("$((6 * 7))\x01echo is \r", until="is 42")
        terminal.send_keys("sh -c 'echo $((1 + 1))nd; exec sleep 600'\r", until="2nd")
        terminal.send_keys("\x03", until="/app$ ")
        terminal.send_keys("""tool get_order '{"id": "A"}' | tee $ANSWER\r""", until='"status":"open"')
        terminal.send_keys("sleep 600 & false; exit\r", until="1 passed")
        assert terminal.process.wait(60) == 0
        assert termios.tcgetattr(terminal.slave_fd) == terminal.original_attributes
    assert Run.open(tmp_path / "out").results[0].reward == 1


def test_terminal_output_is_not_graded_as_answer(orders_suite, any_sandbox, tmp_path):
    with PseudoTerminal(
        "shell", orders_suite, "status", "--sandbox", any_sandbox, "--out", tmp_path / "out"
    ) as terminal:
        terminal.send_keys("", until="/app$ ")
        terminal.send_keys("""tool get_order '{"id": "A"}'\r""", until='"status":"open"')
        terminal.send_keys("", until="/app$ ")
        terminal.send_keys("\x04", until="1 failed")
        assert terminal.process.wait(60) == 1


def test_sigterm_restores_terminal_attributes(orders_suite, any_sandbox, tmp_path):
    with PseudoTerminal(
        "shell", orders_suite, "status", "--sandbox", any_sandbox, "--out", tmp_path / "out"
    ) as terminal:
        terminal.send_keys("", until="/app$ ")
        terminal.process.send_signal(signal.SIGTERM)
        assert terminal.process.wait(60) == 130
        assert termios.tcgetattr(terminal.slave_fd) == terminal.original_attributes


def test_stdout_of_piped_commands_is_graded_as_answer(orders_suite, sandbox, run_cli):
    commands = "printf '\\033[2J' >&2\n" + "#" * 100_000 + """\ntool get_order '{"id": "A"}'\nfalse"""
    process = run_cli("shell", orders_suite, "status", "--sandbox", sandbox, input=commands)
    assert (process.returncode, process.stdout.splitlines()[0]) == (0, '{"status":"open"}')
    assert "\\x1b[2J" in process.stderr
