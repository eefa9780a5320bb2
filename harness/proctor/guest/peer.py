"""What a verifier's sandbox needs when it runs beside the agent's processes.

In a shared PID namespace, a process can open /proc/PID/root of another only if it has all its capabilities.
"""

import ctypes
import errno
import os
import socket
from contextlib import ExitStack, suppress

from .loop import EventLoop
from .users import PR_SET_CHILD_SUBREAPER, libc, set_process_option

PR_SET_SECUREBITS = 28
PR_CAP_AMBIENT = 47
PR_CAP_AMBIENT_RAISE = 2
SECBIT_NO_SETUID_FIXUP = 4
CAPABILITY_VERSION_3 = 0x20080522
CAP_WAKE_ALARM = 35
RENAME_TIMEOUT_SEC = 30
MAX_MESSAGE_BYTES = 1024
PRIVATE_LOADER_PATHS = {
    b"/etc/ld.so.preload": b"/.proctor/preloads",
    b"/etc/ld.so.cache": b"/usr/ld.so.cache",
}
"""Replacements of the same length."""


def isolate_from_peer() -> None:
    """Make every descendant keep CAP_WAKE_ALARM, which the agent lacks, even after it changes its user."""
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable: the low words, then the high.
    libc.capget(header, sets)
    sets[5] |= 1 << (CAP_WAKE_ALARM - 32)
    arguments = map(ctypes.c_ulong, (PR_CAP_AMBIENT_RAISE, CAP_WAKE_ALARM, 0, 0))
    if (
        libc.capset(header, sets)
        or libc.prctl(PR_CAP_AMBIENT, *arguments)
        or not set_process_option(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP)
    ):
        raise PermissionError("cannot make CAP_WAKE_ALARM an ambient capability of the verifier")
    set_process_option(PR_SET_CHILD_SUBREAPER, 1)


def serve_verifier(loop: EventLoop, address: str, token: str) -> None:
    """Answer the `AgentConnection` at the abstract socket `address`, and then its requests to rename."""
    server, client = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with client, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
        sender.connect(f"\0{address}")
        root = os.open("/", os.O_PATH)
        socket.send_fds(sender, [token.encode()], [root, client.fileno()])
        os.close(root)

    def handle_request() -> None:
        names, directories, _, _ = socket.recv_fds(server, MAX_MESSAGE_BYTES, 2)
        if len(directories) != 2:
            raise ConnectionResetError
        error_number = 0
        try:
            os.rename(*names.split(b"/"), src_dir_fd=directories[0], dst_dir_fd=directories[1])
        except OSError as error:
            error_number = error.errno or errno.EIO
        for directory in directories:
            os.close(directory)
        server.send(bytes([error_number]))

    def handle_readable() -> None:
        try:
            handle_request()
        except OSError:
            del loop.readers[server.fileno()]
            server.close()

    loop.readers[server.fileno()] = handle_readable


class AgentConnection:
    """The verifier's access to the agent's sandbox, whose root directory has the descriptor `root`."""

    root: int

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(f"\0{address}")

    def accept_agent(self, token: str | None) -> None:
        """Receive what `serve_verifier` sent. The agent can see the address, but does not know `token`.

        `token` is None on another network. The agent's supervisor is then PID 1, and renames nothing.
        """
        with self._socket:
            if not token:
                self.root = os.open("/proc/1/root", os.O_PATH)
                return
            message, descriptors, _, _ = socket.recv_fds(self._socket, len(token), 2)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if message != token.encode():
            raise PermissionError("a process of the agent's wrote to the supervisor's socket")
        self.root = descriptors[0]
        self._socket = socket.socket(fileno=descriptors[1])
        self._socket.settimeout(RENAME_TIMEOUT_SEC)

    def rename_path(self, source: str, target: str) -> None:
        """Have the agent's supervisor rename a file of this sandbox."""
        with ExitStack() as stack:
            directories = []
            for path in source, target:
                directories.append(os.open(os.path.dirname(path), os.O_PATH))
                stack.callback(os.close, directories[-1])
            names = os.fsencode(f"{os.path.basename(source)}/{os.path.basename(target)}")
            socket.send_fds(self._socket, [names], directories)
        reply = self._socket.recv(1)
        if reply != b"\0":
            raise OSError(reply[0] if reply else errno.EPIPE, f"cannot rename {source} to {target}")


def detach_loaders_from_etc(loader_paths: list[str]) -> None:
    """Patch the dynamic loaders, so that a process that shares /etc cannot inject a library."""
    if os.path.isfile("/etc/ld.so.cache"):
        _copy_file("/etc/ld.so.cache", "/usr/ld.so.cache", {})
    for path in {os.path.realpath(path) for path in loader_paths if os.path.isfile(path)}:
        _copy_file(path, path, PRIVATE_LOADER_PATHS)


def _copy_file(source: str, target: str, replacements: dict[bytes, bytes]) -> None:
    with open(source, "rb") as file:
        content = file.read()
    for original, replacement in replacements.items():
        content = content.replace(original, replacement)
    with suppress(FileNotFoundError):
        os.unlink(target)
    with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755), "wb") as file:
        file.write(content)
