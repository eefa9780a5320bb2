"""Locates an unmodified image's programs, and the directories in which they search for libraries."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from proctor.guest.files import iter_parents
from proctor.sandbox.base import Sandbox

MAX_CACHED_TOOLCHAINS = 100
QUERY_TIMEOUT_SEC = 60
PYTHON_PROGRAM_NAME = re.compile(r"python[\d.]*")
STDLIB_DIRECTORY_NAME = re.compile(r"python3\.\d+t?")
DYNAMIC_LOADER_NAME = re.compile(r"ld-.*\.so\.\d+")

# Prints the shared library directories, then the module search path of each interpreter, one to a line.
_SEARCH_PATHS_SCRIPT = """
echo $LD_LIBRARY_PATH /lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /usr/local/lib64 \
    /lib/$(uname -m)-linux-* /usr/lib/$(uname -m)-linux-* | tr ' ' :
for python in "$@"; do "$python" -B -c 'import site, sys
first = [path for path in sys.path if "-packages" not in path]
print(":".join(first + [site.getusersitepackages()] + site.getsitepackages() + sys.path))'; done 2>/dev/null
perl -e 'print join(":", @INC), "\\n"' 2>/dev/null
ruby -e 'puts $:.join(":")' 2>/dev/null
"""


@dataclass(frozen=True)
class Toolchain:
    """The programs on PATH, as they are before any change by the agent."""

    path_directories: Sequence[str] = ()
    """The real path of each directory on PATH, in order."""
    traversed_paths: frozenset[str] = frozenset()
    """Every link and directory that is traversed to reach those directories, Python or /bin/sh."""
    python_programs: Sequence[str] = ()
    stdlib_directories: Sequence[str] = ()
    """The standard library directory of each Python."""
    dynamic_loaders: Sequence[str] = ()
    program_names: frozenset[str] = frozenset()


@dataclass(frozen=True)
class SearchPaths:
    """Where an image's programs look for code."""

    shared_library_directories: Sequence[str] = ()
    module_paths: Sequence[Sequence[str]] = ()
    """The directories that each interpreter searches, in order."""


_toolchain_cache: dict[tuple[str, str], Toolchain] = {}


async def inspect_toolchain(sandbox: Sandbox, env: Mapping[str, str]) -> Toolchain:
    """Return the toolchain on the PATH of `env`, cached by image. `sandbox` must be unmodified."""
    key = sandbox.image.id, env["PATH"]
    if key not in _toolchain_cache:
        toolchain = await _find_toolchain(sandbox, env["PATH"])
        if len(_toolchain_cache) > MAX_CACHED_TOOLCHAINS:
            _toolchain_cache.clear()
        _toolchain_cache[key] = toolchain
    return _toolchain_cache[key]


async def _find_toolchain(sandbox: Sandbox, search_path: str) -> Toolchain:
    directories = [
        posixpath.normpath(path)
        for path in search_path.split(":")
        if path.startswith("/") and path != "/.proctor/bin"
    ]
    program_paths = await _list_matching_paths(sandbox, directories, re.compile(".*"))
    pythons = [path for path in program_paths if PYTHON_PROGRAM_NAME.fullmatch(posixpath.basename(path))]
    loaders = await _list_matching_paths(sandbox, ["/lib", "/lib64"], DYNAMIC_LOADER_NAME)
    traces = await sandbox.resolve_symlink_chains([*directories, *pythons, "/bin/sh", *loaders])
    real_paths = {path: trace[-1] for path, trace in traces.items()}
    traversed_paths = {path for trace in traces.values() for path in trace}
    for directory in set(directories) - set(traces):  # The agent could create it as a link.
        traversed_paths.update((directory, *iter_parents(directory)))
    prefixes = {real_paths[path].rpartition("/bin/")[0] for path in pythons if path in real_paths}
    libraries = [f"{prefix}/{library}" for prefix in prefixes for library in ("lib", "lib64")]
    candidates = await _list_matching_paths(sandbox, libraries, STDLIB_DIRECTORY_NAME)
    landmarks = await sandbox.resolve_symlink_chains([f"{directory}/os.py" for directory in candidates])
    # A virtual environment's Python has the same real path as its base, and another search path.
    programs = {(posixpath.dirname(path), real_paths[path]): path for path in pythons if path in real_paths}
    return Toolchain(
        path_directories=[*dict.fromkeys(real_paths.get(directory, directory) for directory in directories)],
        traversed_paths=frozenset(traversed_paths),
        python_programs=list(programs.values()),
        stdlib_directories=sorted({posixpath.dirname(trace[-1]) for trace in landmarks.values()}),
        dynamic_loaders=loaders,
        program_names=frozenset(map(posixpath.basename, program_paths)),
    )


async def _list_matching_paths(
    sandbox: Sandbox, directories: Sequence[str], pattern: re.Pattern[str]
) -> list[str]:
    listing = await sandbox.list_directories(directories)
    return [
        f"{directory}/{name}"
        for directory, names in listing.items()
        for name in sorted(names)
        if pattern.fullmatch(name)
    ]


async def find_search_paths(sandbox: Sandbox, toolchain: Toolchain, env: Mapping[str, str]) -> SearchPaths:
    """Ask the interpreters in the unmodified `sandbox` for their search paths, and resolve those."""
    argv = ["/bin/sh", "-c", _SEARCH_PATHS_SCRIPT, "sh", *toolchain.python_programs]
    _, output = await sandbox.capture_output(argv, "root", QUERY_TIMEOUT_SEC, env=env, cwd="/")
    rows = [[path for path in line.split(":") if path.startswith("/")] for line in output.splitlines()]
    traces = await sandbox.resolve_symlink_chains({path for row in rows for path in row})
    libraries, *modules = [
        tuple(dict.fromkeys(traces.get(path, [path])[-1] for path in row)) for row in rows or [[]]
    ]
    # A Python outside the system's prefix finds its libraries beside its standard library.
    libraries += tuple(map(posixpath.dirname, toolchain.stdlib_directories))
    return SearchPaths(libraries, list(dict.fromkeys(modules)))
