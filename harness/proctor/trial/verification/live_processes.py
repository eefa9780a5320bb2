"""What a verifier's sandbox shares with the processes that the agent left running."""

import asyncio
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from proctor.guest.files import SPECIAL_MOUNTS, is_within, iter_parents
from proctor.sandbox.base import Sandbox
from proctor.tasks.model import Verifier
from proctor.trial.provisioning import AgentSandbox
from proctor.trial.verification.protection import SOURCE_SUFFIXES
from proctor.trial.verification.toolchain import Toolchain

MAX_SHARED_DIRECTORIES = 200
MAX_MOUNTED_FILES = 32
MOUNT_STAGING_DIRECTORY = "/.proctor-mounts"
"""Where the agent's open files are mounted until the verifier's sandbox has been prepared."""
UNSHARED_DIRECTORIES = (
    *SPECIAL_MOUNTS,
    *(
        f"{prefix}/{name}"
        for prefix in ("", "/usr", "/usr/local")
        for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "share", "include")
    ),
    *("/logs", "/opt/proctor", "/var/lib/dpkg", "/var/lib/apt", "/var/cache/apt"),
    *("/root/.local", "/root/.cache", "/root/.cargo", "/root/.config"),
)
"""The programs, libraries and installer state that a verifier's sandbox always has its own copy of."""
PROCESS_INSPECTION = re.compile(
    rb"/proc\b|\b(ps|pgrep|pidof|pstree|pkill|killall|lsof|fuser|netstat|psutil|os\.kill(pg)?|start-stop-daemon)\b"
    rb"|\bss\W+-\w*p|\b(service|init\.d)\W+[\w.-]+\W+status\b|\.pid[\"'\s)]"
    # Any signal or PID, other than those of the tests' own `process.kill()` and `process.pid`.
    rb"|(?<![\w.])kill\b|(?<![A-Za-z.])(?i:pid)(s|file)?(?![a-z])|\btop\W+-\w*b|\bnginx\W+-s\b|\blogrotate\b"
)
"""The oracle's run cannot show that a test inspects processes: one that expects none passes without any."""
FILE_REMOVAL = re.compile(
    rb"\b(rm|mv|unlink|remove|rmtree|rename|move|os\.replace|make\W+clean)\b|\W-delete\b|(?i:rotat)"
)
AS_AGENT_USE = re.compile(rb"as[-_]agent")
FILE_NAME = re.compile(rb"[\w.+-]+")
MAX_SCANNED_BYTES = 1024**2


def list_unshared_paths(workdir: str, toolchain: Toolchain, reserved_paths: Sequence[str]) -> list[str]:
    installations = [
        posixpath.dirname(directory) if directory.endswith("/bin") and directory.count("/") > 2 else directory
        for directory in toolchain.path_directories
        if not is_within(directory, UNSHARED_DIRECTORIES)
    ]
    tool_paths = [
        path for path in (*installations, *toolchain.stdlib_directories) if not is_within(path, [workdir])
    ]
    return [*UNSHARED_DIRECTORIES, *reserved_paths, *tool_paths]


async def select_shared_directories(
    sandbox: Sandbox, toolchain: Toolchain, reserved_paths: Sequence[str]
) -> list[str]:
    """Return the working directory of `sandbox`, and the largest directories that contain no tool."""
    workdir = sandbox.image.workdir
    unshared_paths = list_unshared_paths(workdir, toolchain, reserved_paths)
    split_directories = {"/"}.union(*map(iter_parents, unshared_paths))
    listing = await sandbox.list_directories(split_directories)
    children = {posixpath.join(directory, name) for directory, names in listing.items() for name in names}
    descriptions = await sandbox.query_paths("descriptions", children, with_digest=False)
    directories = sorted(
        path
        for path, (kind, _, _) in descriptions.items()
        if kind == "dir" and path not in split_directories and not is_within(path, unshared_paths)
    )
    if not is_within(workdir, directories) and not any(is_within(path, [workdir]) for path in reserved_paths):
        directories = [workdir, *(path for path in directories if not is_within(path, [workdir]))]
    return directories[:MAX_SHARED_DIRECTORIES]


async def select_mounted_files(sandbox: Sandbox, may_remove_files: bool) -> dict[str, str]:
    """Map the files that the processes of `sandbox` have open for writing to their staging paths.

    A test cannot delete or rename a mount point. With `may_remove_files`, a copy is therefore preferred.
    """
    paths = [
        path
        for path, needs_mount in (await sandbox.run_query("open_files")).items()
        if (needs_mount or not may_remove_files) and not is_within(path, SPECIAL_MOUNTS)
    ]
    # The engine's API takes only UTF-8, and a path that the agent chose must not reach outside its root.
    paths = [path for path in paths if path.isprintable() and path == posixpath.normpath(f"/{path[1:]}")]
    return {
        path: f"{MOUNT_STAGING_DIRECTORY}/{index}" for index, path in enumerate(paths[:MAX_MOUNTED_FILES])
    }


async def may_run_solution(verifier: Verifier, solution: AgentSandbox) -> bool:
    """Return True if `verifier` names a program or source file that was changed in `solution`."""
    sources = await asyncio.to_thread(_read_sources, verifier)
    names = {name.decode() for source in sources for name in FILE_NAME.findall(source)}
    changes = await solution.sandbox.run_query("changes", since=solution.start_time)
    paths = [path for path, kind, _ in changes if kind != "dir" and posixpath.basename(path) in names]
    descriptions = await solution.sandbox.query_paths("descriptions", paths, with_digest=False)
    return any(
        is_program or SOURCE_SUFFIXES.search(path) for path, (_, is_program, _) in descriptions.items()
    )


async def may_mention(verifier: Verifier, pattern: re.Pattern[bytes]) -> bool:
    """Return True if a text file of `verifier` matches `pattern`, or its files are not on the host."""
    return verifier.baked or any(map(pattern.search, await asyncio.to_thread(_read_sources, verifier)))


def _read_sources(verifier: Verifier) -> list[bytes]:
    directories = [directory for directory in (verifier.folder, verifier.underlay) if directory]
    return [
        _read_source(path) for directory in directories for path in directory.rglob("*") if path.is_file()
    ]


def _read_source(path: Path) -> bytes:
    """Return the start of the file without its comment lines, or nothing if it is binary."""
    with path.open("rb") as file:
        source = file.read(MAX_SCANNED_BYTES)
    return b"" if b"\0" in source else re.sub(rb"(?m)^[ \t]*#.*", b"", source)
