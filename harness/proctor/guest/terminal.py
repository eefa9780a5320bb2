"""The sandbox side of `proctor shell`: a shell whose input comes from ports that the host serves."""

import fcntl
import os
import select
import shutil
import signal
import socket
import sys
import termios
from contextlib import suppress

WINSIZE_STRUCT_BYTES = 8
MAX_FINAL_READS = 32
"""Enough reads to empty a pty, without waiting for a background job that keeps writing."""


def main() -> None:
    """Run a shell on the first port in argv. A second port supplies window sizes, and requests a pty."""
    sockets = [socket.create_connection(("127.0.0.1", int(port))) for port in sys.argv[1:]]
    if len(sockets) == 1:
        os.dup2(sockets[0].fileno(), 0)
        _exec_shell()
    else:
        _run_shell_in_pty(terminal_socket=sockets[0], resize_socket=sockets[1])


def _run_shell_in_pty(terminal_socket: socket.socket, resize_socket: socket.socket) -> None:
    """Relay between `terminal_socket` and a shell's pty until the shell exits or the host disconnects."""
    terminal_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    master, slave = os.openpty()
    _apply_window_size(master, resize_socket)
    signal_reader, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(signal_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if os.fork() == 0:
        os.login_tty(slave)
        _exec_shell()
    os.set_blocking(master, False)
    pending_input = b""
    while True:
        readers: list[int | socket.socket] = [master, signal_reader, resize_socket]
        if not pending_input:
            readers.append(terminal_socket)
        readable = select.select(readers, [master] if pending_input else [], [])[0]
        if resize_socket in readable:
            _apply_window_size(master, resize_socket)
        if terminal_socket in readable:
            pending_input = terminal_socket.recv(4096)
            if not pending_input:
                return
        with suppress(BlockingIOError):
            pending_input = pending_input[os.write(master, pending_input) :]
        received_signal = signal_reader in readable
        with suppress(BlockingIOError):
            for _ in range(MAX_FINAL_READS if received_signal else 1):
                terminal_socket.sendall(os.read(master, 65536))
        if received_signal and os.read(signal_reader, 64) and os.waitpid(-1, os.WNOHANG)[0]:
            return


def _apply_window_size(master: int, resize_socket: socket.socket) -> None:
    fcntl.ioctl(master, termios.TIOCSWINSZ, resize_socket.recv(WINSIZE_STRUCT_BYTES, socket.MSG_WAITALL))


def _exec_shell() -> None:
    for signal_number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and exec preserves that.
        signal.signal(signal_number, signal.SIG_DFL)
    shell = shutil.which("bash") or "/bin/sh"
    os.execv(shell, [os.path.basename(shell)])
