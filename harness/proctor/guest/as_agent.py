"""`as-agent COMMAND...`: run the agent's code from a verifier, without access to the tests or the reward.

When the command exits, its descendants are killed and its symlinks to hidden files are removed.
"""

import json
import os
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from . import files, links
from .users import (
    AGENT_ID,
    AGENT_NAME,
    PR_SET_CHILD_SUBREAPER,
    PR_SET_NO_NEW_PRIVS,
    UserAccount,
    set_process_option,
)

EXIT_TERMINATED = 124
EXIT_CANNOT_EXECUTE = 127
DENIED_GROUP_ID = 65531
"""The group of the hidden directories. It has no permissions, even where all other users have some."""


def main() -> None:
    command = sys.argv[1:]
    if not command:
        sys.exit("usage: as-agent COMMAND [ARGUMENT...]")
    agent_config = json.loads(Path("/run/verifier/agent.json").read_bytes())
    agent_roots = agent_config["roots"]
    hidden_paths = agent_config["hidden"]
    writable_roots = [*agent_roots, "/tmp"]
    user = UserAccount(agent_config["user"])
    if user.uid == 0:
        user = UserAccount(AGENT_NAME)
        user.uid = user.uid or AGENT_ID  # A root agent may have added this account itself.
    if os.getuid() != 0:  # Bubblewrap maps a single user, so a nested sandbox provides the isolation.
        command = _wrap_in_nested_sandbox(command, user, agent_roots, hidden_paths)
    else:
        _deny_access(user, hidden_paths)
    set_process_option(PR_SET_NO_NEW_PRIVS, 1)  # A root agent may have left a setuid program.
    if agent_config["peer"]:
        from .seccomp import deny_passing_access

        deny_passing_access(needs_unix_sockets=agent_config["peer"]["shares_directories"])
    set_process_option(PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_TERMINATED))
    try:
        exit_code = subprocess.call(
            command,
            env={"HOME": user.home, "USER": user.name, **agent_config["env"]},
            cwd=None if files.is_within(os.getcwd(), writable_roots) else agent_roots[0],
            preexec_fn=user.drop_privileges,
        )
    except OSError as error:
        print(f"as-agent: {error}", file=sys.stderr)
        exit_code = EXIT_CANNOT_EXECUTE
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            _kill_descendants()
            paths = [path for root in writable_roots for path, _ in files.walk_tree(root)]
            if agent_config["peer"] and not agent_config["peer"]["shares_directories"]:
                paths = [path for path in paths if not _is_live_link(path)]
            links.remove_unsafe_links(paths, hidden_paths, user)
        except Exception:
            # The host gives no reward if it finds this marker.
            os.makedirs(f"/run/verifier/unsafe/{os.getpid()}")
            raise
    sys.exit(exit_code if exit_code >= 0 else 128 - exit_code)


def _is_live_link(path: str) -> bool:
    """Return True for a link that `mirror_files` made. The command cannot create one that root owns."""
    return os.path.islink(path) and os.lstat(path).st_uid == 0 and os.readlink(path).startswith("/proc/")


def _deny_access(user: UserAccount, hidden_paths: list[str]) -> None:
    """Make `hidden_paths` inaccessible to the processes that this command starts as `user`, and no others."""
    user.groups.append(DENIED_GROUP_ID)
    for path in hidden_paths:
        os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) & ~stat.S_IRWXG)
        os.chown(path, -1, DENIED_GROUP_ID)


def _wrap_in_nested_sandbox(
    command: list[str], user: UserAccount, agent_roots: list[str], hidden_paths: list[str]
) -> list[str]:
    """Return `command` wrapped in bubblewrap, with `agent_roots` writable and `hidden_paths` masked."""
    argv = ["/.proctor/bin/bwrap", "--unshare-user", "--unshare-pid", "--die-with-parent", "--new-session"]
    argv += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    argv += ["--bind", "/tmp", "/tmp", "--bind", user.home, user.home]
    for root in agent_roots:
        argv += ["--bind-try", root, root]
    for path in hidden_paths:
        argv += ["--tmpfs", path, "--remount-ro", path]
    return [*argv, "--", *command]


def _kill_descendants() -> None:
    """Kill and reap child processes until none remain.

    As a subreaper, this process adopts orphans, so having no children means having no descendants.
    """
    with suppress(ChildProcessError):
        while True:
            for stat_path in Path("/proc").glob("[0-9]*/stat"):
                with suppress(OSError):
                    parent_pid = int(stat_path.read_bytes().rpartition(b")")[2].split()[1])
                    if parent_pid == os.getpid():
                        os.kill(int(stat_path.parent.name), signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
