"""A system call filter that keeps the agent's code from giving another process access to its sandbox.

A root process that receives the descriptor of any directory can reach every file from there.
"""

import errno
import os
from socket import AF_UNIX, SOCK_DGRAM, SOCK_RAW

from .peer import PR_CAP_AMBIENT
from .users import (
    BPF_AND,
    BPF_JUMP_IF_EQUAL,
    BPF_LOAD_WORD,
    BPF_RETURN,
    SECCOMP_RET_ALLOW,
    install_seccomp_filter,
)

BPF_JUMP_IF_AT_LEAST = 0x35
SECCOMP_RET_ERRNO = 0x50000
X32_SYSCALL_BIT = 0x40000000
CLONE_NEWUSER = 0x10000000
SOCKET_TYPE_MASK = 0xF
ALL_BITS = 0xFFFFFFFF
ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""The index in SYSCALL_NUMBERS, and the AUDIT_ARCH value."""
SYSCALL_NUMBERS = {
    "capset": (126, 91),
    "clone": (56, 220),
    "clone3": (435, 435),
    "io_uring_setup": (425, 425),
    "prctl": (157, 167),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "unshare": (272, 97),
}

Rule = tuple[str, int, int, int, int]
"""A system call, an argument's index, a mask, the masked value that is denied, and the error number."""

# Losing a capability, or entering a user namespace, would open this process's /proc/PID/root to the agent.
COMMON_RULES: list[Rule] = [
    ("capset", 0, 0, 0, errno.EPERM),
    ("prctl", 0, ALL_BITS, PR_CAP_AMBIENT, errno.EPERM),
    ("unshare", 0, CLONE_NEWUSER, CLONE_NEWUSER, errno.EPERM),
    ("clone", 0, CLONE_NEWUSER, CLONE_NEWUSER, errno.EPERM),
    ("clone3", 0, 0, 0, errno.ENOSYS),
    ("io_uring_setup", 0, 0, 0, errno.ENOSYS),
]
UNIX_SOCKET_RULES: list[Rule] = [
    ("socket", 0, ALL_BITS, AF_UNIX, errno.EACCES),
    # Unlike a stream pair, a datagram pair can send to any address.
    ("socketpair", 1, SOCKET_TYPE_MASK, SOCK_DGRAM, errno.EACCES),
    ("socketpair", 1, SOCKET_TYPE_MASK, SOCK_RAW, errno.EACCES),
]
SENDMSG_RULES: list[Rule] = [("sendmsg", 0, 0, 0, errno.EACCES), ("sendmmsg", 0, 0, 0, errno.EACCES)]


def deny_passing_access(needs_unix_sockets: bool) -> None:
    """Filter this process and its descendants. With `needs_unix_sockets`, deny sendmsg() in their place."""
    index, architecture = ARCHITECTURES[os.uname().machine]
    deny_abi = (BPF_RETURN, 0, 0, SECCOMP_RET_ERRNO | errno.ENOSYS)
    instructions = [(BPF_LOAD_WORD, 0, 0, 4), (BPF_JUMP_IF_EQUAL, 1, 0, architecture), deny_abi]
    instructions += [(BPF_LOAD_WORD, 0, 0, 0), (BPF_JUMP_IF_AT_LEAST, 0, 1, X32_SYSCALL_BIT), deny_abi]
    rules = [*COMMON_RULES, *(SENDMSG_RULES if needs_unix_sockets else UNIX_SOCKET_RULES)]
    for name, argument_index, mask, value, error_number in rules:
        instructions += [
            (BPF_LOAD_WORD, 0, 0, 0),
            (BPF_JUMP_IF_EQUAL, 0, 4, SYSCALL_NUMBERS[name][index]),
            (BPF_LOAD_WORD, 0, 0, 16 + 8 * argument_index),
            (BPF_AND, 0, 0, mask),
            (BPF_JUMP_IF_EQUAL, 0, 1, value),
            (BPF_RETURN, 0, 0, SECCOMP_RET_ERRNO | error_number),
        ]
    if not install_seccomp_filter([*instructions, (BPF_RETURN, 0, 0, SECCOMP_RET_ALLOW)]):
        raise PermissionError("cannot install the seccomp filter of as-agent")
