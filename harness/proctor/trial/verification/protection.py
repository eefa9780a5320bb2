"""The rule that decides which of an agent's changes are reverted before verification. It does no I/O.

The verifier's programs and libraries are the image's, unless changing them is the task. `classify_change`
says whether a change touches one, and `is_permitted` whether the oracle shows it to be the task.
"""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from proctor.guest.files import is_within, iter_parents
from proctor.trial.verification.configuration import UNKNOWN_TOOL, ConfigurationFinder, iter_configured_tools
from proctor.trial.verification.hooks import CA_BUNDLE_PATH, HookFinder, is_pytest_config
from proctor.trial.verification.script_analysis import ScriptAnalysis
from proctor.trial.verification.task_text import TaskText
from proctor.trial.verification.toolchain import PYTHON_PROGRAM_NAME, SearchPaths, Toolchain

# What a distribution installs here counts as packaged even if the image has no package database.
SYSTEM_PATHS = re.compile(r"(/usr)?/(s?bin|lib\w*)/|/usr/share/(?!nginx/html/)|/etc/alternatives/")
# Group 1 is a directory of installed libraries. Dot directories in node_modules hold caches.
LIBRARY_PATHS = re.compile(
    r"(.*?/(?:(?:site|dist)-packages|gems|node_modules(?!/\.(?!bin|pnpm))"
    r"|lib(?:64)?/python\d\.\d+(?=/)(?!/(?:site|dist)-packages|/EXTERNALLY-MANAGED)))/"
)
PYTHON_PREFIX = re.compile(r"(.*?)/lib(?:64)?/python\d\.\d+/")
CONFIGURATION_DIRECTORIES = ("/etc/", "/var/")
VENV_STARTUP_NAMES = ("activate", "pyvenv.cfg")
USER_BIN_DIRECTORIES = re.compile(r".*/\.(local|cargo)/bin")
SOURCE_SUFFIXES = re.compile(r"\.(pyc?|so(\.[\d.]+)?|[cm]?js|p[lm]|rb|(ba)?sh|php|lua|tcl|awk|jar|class|R)$")
# The dynamic loader prefers these subdirectories of a library directory.
HARDWARE_SUBDIRECTORIES = re.compile(r"(/(glibc-hwcaps/[^/]+|tls|x86_64|aarch64|haswell|avx512_1))+$")
# Python prefers these forms of the module in group 1 to its source file.
PREFERRED_MODULE_FORMS = re.compile(r"(.*?)(/__init__\.[^/]+|(\.[^/]*)?\.so)")
BYTECODE_PATHS = re.compile(r"(.*)/__pycache__/([^/.]*)\.[^/]*")


class Change(NamedTuple):
    path: str
    kind: str
    """One of `bundle.EntryKind`."""
    is_new: bool = False
    """Whether the path is known not to have existed before the agent ran."""


class Protection(Enum):
    """Why a path is protected."""

    RESERVED = auto()
    """It belongs to the verifier."""
    CACHE = auto()
    """A program would run it in place of a protected file, and can recreate it."""
    INSTALLED = auto()
    """It is part of an installed package, or shadows one, or a verifier's tool loads it automatically."""
    UNPACKAGED = auto()
    """It is any other program or library of the image, outside the working directory."""
    MISSING_PROGRAM = auto()
    """It is a program that the script runs, but that neither the image nor the script provides."""
    SCRIPT_TOOL = auto()
    """The script sources it, or it replaces a program of the image in one of the script's own directories."""
    DAMAGED = auto()
    """The image's copy differs from its package's record, and the prompt names that package."""
    CONFIGURATION = auto()
    """A tool of the verifier's may read it as configuration, and the task does not name it."""


@dataclass(frozen=True)
class ImageFacts:
    """What the unmodified image has at the changed paths, their parents and the paths that they shadow."""

    kinds: Mapping[str, str] = field(default_factory=dict)
    programs: Collection[str] = ()
    """The paths that lead to a script with a #! line, or to a binary."""
    scripts: Collection[str] = ()
    """The regular files among `programs` that are not binaries."""
    packaged_paths: Collection[str] = ()
    damaged_packages: Mapping[str, str] = field(default_factory=dict)
    """The name of the package of each path that is missing, or differs from that package's record."""
    search_paths: SearchPaths = field(default_factory=SearchPaths)


@dataclass(frozen=True)
class Policy:
    """What the task, its verifier script and its image say about each path."""

    workdir: str
    reserved_paths: Sequence[str]
    may_change: Sequence[str]
    toolchain: Toolchain
    script: ScriptAnalysis
    hooks: HookFinder
    configuration: ConfigurationFinder

    @property
    def text(self) -> TaskText:
        return self.configuration.text

    def is_configuration(self, change: Change) -> bool:
        return (
            change.kind in ("file", "link", "gone") and self.configuration.find_owner(change.path) is not None
        )

    def is_exempt(self, path: str) -> bool:
        return any(fnmatchcase(path, pattern) for pattern in self.may_change)

    def is_reserved(self, path: str) -> bool:
        return f"{path}/".startswith(self._reserved_prefixes)

    def is_in_workdir(self, path: str) -> bool:
        """Return True if `path` is within the working directory. A working directory of `/` has nothing."""
        return f"{path}/".startswith(f"{self.workdir}/")

    def is_program_directory(self, directory: str) -> bool:
        """Return True if `directory` is on PATH, or is one that installers tell scripts to add to it."""
        return directory in self.toolchain.path_directories or (
            directory.endswith("/bin") and bool(USER_BIN_DIRECTORIES.fullmatch(directory))
        )

    def get_key(self, path: str) -> str:
        """Return what identifies `path` in the oracle's changes. Some files work from several directories."""
        directory, _, name = path.rpartition("/")
        if self.is_program_directory(directory):
            return f"PATH:{name}"
        return f"workdir:{name}" if self.is_in_workdir(path) and is_pytest_config(path) else path

    @cached_property
    def _reserved_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{path}/" for path in self.reserved_paths)


def is_in_agent_environment(path: str, policy: Policy, new_directories: Collection[str]) -> bool:
    """Return True if `path` is in an off-PATH Python installation or library directory that is new."""
    if match := PYTHON_PREFIX.match(path):
        return match[1] in new_directories and not policy.is_program_directory(f"{match[1]}/bin")
    match = LIBRARY_PATHS.match(path)
    return match is not None and match[1] in new_directories and policy.is_in_workdir(path)


def may_be_protected(change: Change, policy: Policy, new_directories: Collection[str]) -> bool:
    """Return False if `change` is unprotected whatever the image contains, so it need not be inspected."""
    path = change.path
    if policy.is_reserved(path):
        return True
    if policy.is_exempt(path) or is_in_agent_environment(path, policy, new_directories):
        return False
    directory = path.rpartition("/")[0]
    if (
        policy.hooks.is_hook(path, change.kind)
        or policy.hooks.is_cache(path)
        or policy.is_program_directory(directory)
        or (path in policy.toolchain.traversed_paths and change.kind != "dir")
        or LIBRARY_PATHS.match(path)
        or SYSTEM_PATHS.match(path)
        or directory in policy.script.library_directories
        or directory in policy.script.program_directories
        or path in policy.script.loaded_paths
        or policy.is_configuration(change)
    ):
        return True
    if policy.is_in_workdir(path):
        return change.kind == "link" and not change.is_new  # It may have replaced a directory of packages.
    return not change.is_new or (path.startswith(("/etc/", "/usr/", "/opt/")) and change.kind != "dir")


def list_shadowed_paths(path: str, policy: Policy, search_paths: SearchPaths) -> Iterator[str]:
    """Yield each path that a new file at `path` would take precedence over, if it exists."""
    directory, _, name = path.rpartition("/")
    if policy.is_program_directory(directory):
        directories = list(policy.toolchain.path_directories)
        start = directories.index(directory) + 1 if directory in directories else 0
        yield from (f"{later}/{name}" for later in directories[start:])
    libraries = search_paths.shared_library_directories
    if ".so" in name and HARDWARE_SUBDIRECTORIES.sub("", directory) in libraries:
        yield from (f"{other}/{name}" for other in libraries)
    if match := BYTECODE_PATHS.fullmatch(path):
        yield f"{match[1]}/{match[2]}.py"
        return
    if match := PREFERRED_MODULE_FORMS.fullmatch(path):
        yield f"{match[1]}.py"
    if policy.is_in_workdir(path) and not LIBRARY_PATHS.match(path):
        return  # The import guard gives these modules the lowest priority.
    for module_path in search_paths.module_paths:
        for index, root in enumerate(module_path):
            if path.startswith(f"{root}/"):
                relative_path = path.removeprefix(f"{root}/")
                module = re.split(r"[/.]", relative_path)[0]
                for later in module_path[index + 1 :]:
                    yield from (f"{later}/{relative_path}", f"{later}/{module}.py")
                    yield f"{later}/{module}/__init__.py"


def classify_change(change: Change, policy: Policy, image: ImageFacts) -> Protection | None:
    """Return why the path of `change` is protected, or None if the agent may change it freely."""
    path = change.path
    if policy.is_reserved(path):
        return Protection.RESERVED
    if policy.is_exempt(path):
        return None
    if policy.hooks.is_cache(path):
        return Protection.CACHE
    package = image.damaged_packages.get(path)
    if package and policy.text.prompt.has_word(re.sub(r"^python3?-", "", package)):
        return Protection.DAMAGED
    protection = _classify_code(change, policy, image)
    return protection or (Protection.CONFIGURATION if policy.is_configuration(change) else None)


def _classify_code(change: Change, policy: Policy, image: ImageFacts) -> Protection | None:
    path = change.path
    # No package lists the certificate bundle, so removing a new one would break the script's downloads.
    if policy.hooks.is_hook(path, change.kind) and (path in image.kinds or path != CA_BUNDLE_PATH):
        return Protection.INSTALLED
    if path in policy.toolchain.traversed_paths and change.kind != "dir":
        return Protection.INSTALLED
    if path in image.kinds:
        protection = _classify_image_path(path, policy, image)
        # Unrelated programs share these directories, so the rule for UNPACKAGED would permit too much.
        is_on_script_path = posixpath.dirname(path) in policy.script.program_directories
        if protection is None or (protection is Protection.UNPACKAGED and is_on_script_path):
            return Protection.SCRIPT_TOOL if _is_script_tool(change, policy, image) else protection
        return protection
    if change.kind == "gone":
        return None
    shadowed_protections = {
        _classify_image_path(shadowed_path, policy, image)
        for shadowed_path in list_shadowed_paths(path, policy, image.search_paths)
        if image.kinds.get(shadowed_path, "dir") != "dir"
    }
    if Protection.INSTALLED in shadowed_protections or _extends_installed_library(change, policy, image):
        return Protection.INSTALLED
    if Protection.UNPACKAGED in shadowed_protections:
        return Protection.UNPACKAGED
    directory, _, name = path.rpartition("/")
    if policy.is_program_directory(directory) and change.kind != "dir":
        if policy.script.may_install(name):
            return Protection.INSTALLED
        if policy.script.may_run(name):
            return Protection.MISSING_PROGRAM
    return Protection.SCRIPT_TOOL if _is_script_tool(change, policy, image) else None


def _is_script_tool(change: Change, policy: Policy, image: ImageFacts) -> bool:
    """Return True if `change` is to a SCRIPT_TOOL. A directory that the image lacks is the agent's own."""
    path = change.path
    directory, _, name = path.rpartition("/")
    if directory not in image.kinds or image.kinds.get(path, change.kind) == "dir":
        return False
    if path in policy.script.loaded_paths:
        return not policy.is_in_workdir(path) or (name in VENV_STARTUP_NAMES and path in image.kinds)
    if directory not in policy.script.program_directories or policy.is_program_directory(directory):
        return False
    return any(f"{other}/{name}" in image.kinds for other in policy.toolchain.path_directories)


def _classify_image_path(path: str, policy: Policy, image: ImageFacts) -> Protection | None:
    directory, _, name = path.rpartition("/")
    is_packaged = path in image.packaged_paths and not path.startswith(CONFIGURATION_DIRECTORIES)
    if is_packaged or SYSTEM_PATHS.match(path) or LIBRARY_PATHS.match(path):
        return Protection.INSTALLED
    if policy.is_program_directory(directory):
        # An agent can find and fix a faulty script that the prompt does not name, but not a binary.
        is_task_program = path in image.scripts or policy.text.prompt.has_word(name)
        wraps_tool = any(
            SYSTEM_PATHS.match(other) and other in image.kinds
            for other in list_shadowed_paths(path, policy, image.search_paths)
        )
        is_tool = wraps_tool or PYTHON_PROGRAM_NAME.fullmatch(name) or policy.script.may_install(name)
        if is_tool or not is_task_program:
            return Protection.INSTALLED
    if (
        ".so" in name
        and directory in image.search_paths.shared_library_directories
        and not policy.is_in_workdir(path)
    ):
        return Protection.INSTALLED
    if policy.is_in_workdir(path):
        return None
    is_code = path in image.programs or SOURCE_SUFFIXES.search(name) or policy.is_program_directory(directory)
    return Protection.UNPACKAGED if is_code and image.kinds[path] != "dir" else None


def _extends_installed_library(change: Change, policy: Policy, image: ImageFacts) -> bool:
    """Return True for a new file in an installed package, or in the standard library of a Python on PATH."""
    match = LIBRARY_PATHS.match(change.path)
    if not match:
        return False
    if posixpath.basename(match[1]).startswith("python"):
        prefix = match[1].rpartition("/lib")[0]
        is_on_path = any(map(policy.is_program_directory, (prefix, f"{prefix}/bin")))
        return is_on_path or match[1] in policy.toolchain.stdlib_directories
    directory = posixpath.dirname(change.path)
    is_top_level = directory == match[1] or posixpath.basename(directory) in ("node_modules", ".bin")
    return change.kind != "dir" and not is_top_level and directory in image.kinds


@dataclass(frozen=True)
class OracleChanges:
    """What the oracle changed in one step."""

    digests: Mapping[str, str] = field(default_factory=dict)
    """The resulting digest of each protected path, which is empty for a deletion."""
    edited_keys: Collection[str] = ()
    """`Policy.get_key` of each protected path that it changed other than by installing a package."""
    paths: Collection[str] = ()
    """Each file that it changed, protected or not."""
    link_targets: Collection[str] = ()
    """The real path of each link that it made."""
    has_programs: bool = False
    """Whether one of `paths` is a program or a source file, which the tests may run."""

    @cached_property
    def directories(self) -> set[str]:
        return set(map(posixpath.dirname, self.paths))

    @cached_property
    def configured_tools(self) -> set[str]:
        return {tool for path in self.paths for tool in iter_configured_tools(path)}

    def includes_path(self, path: str) -> bool:
        """Return True if the oracle changed `path` or a file below it, or made a link to it."""
        return path in self.paths or path in self.link_targets or path in self._parents

    @cached_property
    def _parents(self) -> set[str]:
        return self.directories.union(*map(iter_parents, self.directories))


def is_permitted(
    path: str, digest: str, protection: Protection, policy: Policy, oracle: OracleChanges | None
) -> bool:
    """Return True if the change that left `path` with `digest` stays. `oracle` is None without one."""
    if protection in (Protection.RESERVED, Protection.CACHE):
        return False
    if oracle and oracle.digests.get(path) == digest:
        return True
    if protection is Protection.CONFIGURATION:
        return _is_configuration_permitted(path, policy, oracle)
    if oracle is None:
        return protection is not Protection.INSTALLED
    if policy.get_key(path) in oracle.edited_keys:
        return True
    directory, name = posixpath.split(path)
    if protection is Protection.DAMAGED:  # The oracle may install a new copy of the package elsewhere.
        return any(other.endswith(f"/{posixpath.basename(directory)}/{name}") for other in oracle.paths)
    # Unrelated programs share a directory on PATH, so there only a change to the same program counts.
    is_task_directory = directory in oracle.directories and not policy.is_program_directory(directory)
    return protection is Protection.UNPACKAGED and is_task_directory


def _is_configuration_permitted(path: str, policy: Policy, oracle: OracleChanges | None) -> bool:
    """Return True if configuring the owner of `path` is the task, or if the solution may need the file."""
    tool = policy.configuration.find_owner(path) or UNKNOWN_TOOL
    if oracle is None:
        is_named = any(word.rstrip("0123456789.") == tool for word in policy.text.prompt.words)
        return tool == UNKNOWN_TOOL or (is_named and not policy.script.may_download_with(tool))
    if tool != UNKNOWN_TOOL:
        return tool in oracle.configured_tools or path in oracle.paths
    return oracle.has_programs or any(map(policy.configuration.is_user_configuration, oracle.paths))


def is_protected_bytecode(path: str, policy: Policy) -> bool:
    """Return True for the bytecode of an installed library or of a file that pytest loads. It is a cache."""
    if "/__pycache__" not in path or policy.is_exempt(path):
        return False
    return bool(LIBRARY_PATHS.match(path) or re.search(r"/conftest\.[^/]*$|-pytest-[^/]*$", path))


def list_fact_paths(changes: Collection[Change], policy: Policy, search_paths: SearchPaths) -> set[str]:
    """Return the paths that `ImageFacts` must cover for `classify_change`."""
    paths = {change.path for change in changes}
    paths.update(parent for change in changes for parent in iter_parents(change.path))
    for change in changes:
        if change.kind != "gone" and not is_within(change.path, policy.reserved_paths):
            paths.update(list_shadowed_paths(change.path, policy, search_paths))
        directory, _, name = change.path.rpartition("/")
        if directory in policy.script.program_directories:
            paths.update(f"{other}/{name}" for other in policy.toolchain.path_directories)
    return paths
