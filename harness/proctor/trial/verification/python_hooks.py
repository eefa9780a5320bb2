"""Python hooks that are recognized by their content, and disabled by more than restoring one file."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from proctor.guest.files import is_within
from proctor.sandbox.base import Sandbox
from proctor.sandbox.bundle import FileEntry, FileItem, make_file_item
from proctor.trial.verification.comparison import read_files
from proctor.trial.verification.protection import Change, Policy

PTH_FILES = re.compile(r".*-packages/[^/]*\.pth")
HOOK_FILE_SUFFIXES = (".pth", "-info/entry_points.txt", "/pyproject.toml", "/setup.cfg", "/tox.ini")


@dataclass(frozen=True)
class PythonHook:
    paths: Sequence[str]
    """The files that make up the hook. It is disabled unless all of them are permitted."""
    replacements: Sequence[FileItem] = ()
    """The uploads that disable it."""
    env: Mapping[str, str] = field(default_factory=dict)
    """The variables that disable it."""
    needs_direct_edit: bool = False
    """Whether having the oracle's content is not enough, since it runs code from other files."""


async def find_python_hooks(
    sandbox: Sandbox, changes: Sequence[Change], policy: Policy, new_directories: Collection[str]
) -> list[PythonHook]:
    """Return the hooks among `changes`, which were made in `sandbox`."""
    paths = [
        change.path
        for change in changes
        if change.kind == "file"
        and change.path.endswith(HOOK_FILE_SUFFIXES)
        and (not change.path.endswith(".pth") or PTH_FILES.fullmatch(change.path))
        and not (policy.is_exempt(change.path) or change.path.startswith(policy.hooks.ignored_prefixes))
    ]
    hooks = [
        PythonHook([directory], [(FileEntry(directory, "gone"), ())], needs_direct_edit=True)
        for directory in policy.script.venv_directories
        if directory in new_directories and not policy.is_exempt(directory)
    ]
    for path, content in (await read_files(sandbox, paths)).items():
        source = content.decode(errors="replace").replace("\ufeff", "")
        if path.endswith(".pth"):
            if re.search(r"(?m)^import", "\n".join(source.splitlines())):
                hooks.append(await _build_pth_hook(sandbox, path, source))
        elif path.endswith(".txt"):
            if "pytest11" in source:
                hooks.append(_build_plugin_hook(path, source, changes))
        elif "addopts" in source:
            hooks.append(PythonHook([path], env={"PYTEST_ADDOPTS": "-o addopts="}))
    return hooks


async def _build_pth_hook(sandbox: Sandbox, path: str, source: str) -> PythonHook:
    """The replacement has no `import` line. An editable install's finder becomes the directories it maps."""
    lines = [line for line in source.splitlines() if not line.startswith("import")]
    if match := re.search(r"import (__editable__\w+)", source):
        finder_path = f"{posixpath.dirname(path)}/{match[1]}.py"
        finder = (await read_files(sandbox, [finder_path])).get(finder_path, b"").decode(errors="replace")
        mapping = "".join(line for line in finder.splitlines() if line.startswith("MAPPING"))
        lines += [posixpath.dirname(package) for package in re.findall(r"'(/[^']*)'", mapping)]
    return PythonHook([path], [make_file_item(path, "\n".join([*lines, ""]))], needs_direct_edit=True)


def _build_plugin_hook(path: str, source: str, changes: Sequence[Change]) -> PythonHook:
    """Without its metadata directory, a pytest plugin is not loaded, and the script's pip reinstalls it."""
    metadata_directory = posixpath.dirname(path)
    site_directory = posixpath.dirname(metadata_directory)
    modules = set(re.findall(r"=\s*(\w+)", source))
    roots = [f"{site_directory}/{module}{suffix}" for module in modules for suffix in ("", ".py")]
    module_paths = [
        change.path
        for change in changes
        if change.kind != "dir" and change.path.startswith(tuple(roots)) and is_within(change.path, roots)
    ]
    return PythonHook([path, *module_paths], [(FileEntry(metadata_directory, "gone"), ())])
