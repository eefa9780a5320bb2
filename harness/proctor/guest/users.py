"""Accounts and privileges. /etc/passwd is read directly, because NSS would load the image's libraries."""

from __future__ import annotations

import ctypes
import os
import struct

AGENT_NAME = "agent"
AGENT_ID = 1500

PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
SECCOMP_MODE_FILTER = 2
SECCOMP_RET_ALLOW = 0x7FFF0000
SECCOMP_RET_EPERM = 0x50001
BPF_LOAD_WORD = 0x20
BPF_AND = 0x54
BPF_JUMP_IF_EQUAL = 0x15
BPF_RETURN = 0x06
PRLIMIT_SYSCALL_NUMBERS = {"x86_64": (302, 340), "aarch64": (261, 369)}
"""The native and the 32-bit number, by architecture."""

libc = ctypes.CDLL(None)


def set_process_option(option: int, value: int) -> bool:
    """Call prctl(option, value). Return True on success."""
    zero = ctypes.c_ulong(0)
    return bool(libc.prctl(option, ctypes.c_ulong(value), zero, zero, zero) == 0)


class UserAccount:
    """The account for a `spec` in Docker's `name[:group]` form. The agent's is created if it is missing."""

    def __init__(self, spec: str) -> None:
        name, _, group = spec.partition(":")
        if os.getuid() != 0:  # Bubblewrap maps a single user.
            name = AGENT_NAME
            group = ""
        passwd_row = _resolve_passwd_row(name)
        group_rows = _read_account_table("/etc/group")
        self.name = passwd_row[0]
        self.uid = int(passwd_row[2])
        self.home = passwd_row[5]
        self.gid = int(next((row[2] for row in group_rows if row[0] == group), group or passwd_row[3]))
        self.groups = [int(row[2]) for row in group_rows if self.name in row[3].split(",")]

    def drop_privileges(self) -> None:
        """Switch the current process to this account. The agent's account can never regain a privilege."""
        if self.name == AGENT_NAME:
            set_process_option(PR_SET_NO_NEW_PRIVS, 1)
            capability = 0
            while set_process_option(PR_CAPBSET_DROP, capability):
                capability += 1
        if os.getuid() == 0:
            os.setgroups(self.groups)
            os.setresgid(self.gid, self.gid, self.gid)
            os.setresuid(self.uid, self.uid, self.uid)
        elif syscall_numbers := PRLIMIT_SYSCALL_NUMBERS.get(os.uname().machine):
            # With prlimit, a process that shares the supervisor's uid could make the kernel kill it,
            # which would look like an external kill.
            _block_syscall_on_supervisor(*syscall_numbers)


def _read_account_table(path: str) -> list[list[str]]:
    """Return the rows of /etc/passwd or /etc/group, split into fields."""
    if not os.path.isfile(path):
        return []
    with open(path, errors="replace") as file:
        rows = [line.rstrip("\n").split(":") for line in file]
    return [row for row in rows if len(row) >= 4]


def _resolve_passwd_row(name: str) -> list[str]:
    """Return the /etc/passwd fields for a user name or uid. The agent, root and uids need not be listed."""
    for row in _read_account_table("/etc/passwd"):
        if name in (row[0], row[2]):
            return row
    if name == AGENT_NAME:
        return _create_agent_account()
    if name.isdigit() or name == "root":
        uid = name if name.isdigit() else "0"
        return [name, "x", uid, "0", "", "/"]
    raise LookupError(f"the image has no user {name!r}; add it in the Dockerfile")


def _create_agent_account() -> list[str]:
    """Append the agent to /etc/passwd and /etc/group, and return its passwd fields."""
    passwd_row = [AGENT_NAME, "x", str(AGENT_ID), str(AGENT_ID), "", f"/home/{AGENT_NAME}", "/bin/sh"]
    os.makedirs("/etc", exist_ok=True)
    with open("/etc/passwd", "a") as file:
        file.write(":".join(passwd_row) + "\n")
    with open("/etc/group", "a") as file:
        file.write(f"{AGENT_NAME}:x:{AGENT_ID}:\n")
    return passwd_row


def _block_syscall_on_supervisor(native_number: int, compat_number: int) -> None:
    """Install a seccomp filter that fails a system call, by either number, if its first argument is PID 1."""
    instructions = [  # Opcode, jump if true, jump if false, operand.
        (BPF_LOAD_WORD, 0, 0, 0),  # The system call number.
        (BPF_AND, 0, 0, 0xFFFF),
        (BPF_JUMP_IF_EQUAL, 1, 0, native_number),
        (BPF_JUMP_IF_EQUAL, 0, 3, compat_number),
        (BPF_LOAD_WORD, 0, 0, 16),  # The first argument.
        (BPF_JUMP_IF_EQUAL, 0, 1, 1),
        (BPF_RETURN, 0, 0, SECCOMP_RET_EPERM),
        (BPF_RETURN, 0, 0, SECCOMP_RET_ALLOW),
    ]
    install_seccomp_filter(instructions)


def install_seccomp_filter(instructions: list[tuple[int, int, int, int]]) -> bool:
    """Apply the BPF `instructions` to this process and its descendants. Return True on success."""
    bytecode = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *fields) for fields in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(bytecode))
    return bool(libc.prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program) == 0)
