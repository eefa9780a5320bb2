"""Verifies an agent's package upgrades by installing the same versions in an unmodified sandbox.

Root can forge a package manager's records, so they only say what to install. The agent's files are then
compared with what the image's own package sources delivered.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from proctor.sandbox.base import Sandbox
from proctor.trial.verification.protection import PYTHON_PREFIX
from proctor.trial.verification.toolchain import SearchPaths

INSTALL_TIMEOUT_SEC = 600
TEST_RUNNER_DISTRIBUTIONS = (
    *("pytest", "pluggy", "iniconfig", "packaging", "pygments", "py", "attrs", "exceptiongroup", "tomli"),
    *("pip", "uv", "setuptools"),
)
_REQUIREMENT_PART = re.compile(r"[A-Za-z0-9][\w.+~:!-]*")

_APT_SCRIPT = """
apt-get update
for package in "$@"; do apt-cache show "$package" | grep -q . && available="$available $package"; done
export DEBIAN_FRONTEND=noninteractive
apt-get install -y --reinstall --allow-downgrades --no-install-recommends $available
"""
# The image's pip may be what the task asks to repair, so Proctor's own is the second choice. It needs a path.
_PIP_SCRIPT = """
python=$(command -v "$1"); shift
export PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_DEPS=1 PIP_ONLY_BINARY=:all: PIP_NO_COMPILE=0 PIP_RETRIES=1
install() {
    "$python" -m pip install --force-reinstall "$@" || /.proctor/bin/pip --python "$python" install -I "$@"
}
install "$@" || for requirement in "$@"; do install "$requirement"; done
"""


class Package(NamedTuple):
    """The package that lists a file."""

    site_directory: str
    """Where pip installed it. Empty for a Debian package."""
    name: str
    version: str
    matches_record: bool
    """Whether the file is as the package's record describes it."""


async def find_packages(sandbox: Sandbox, paths: Collection[str]) -> dict[str, Package]:
    """Return the package that lists each of `paths`, if any, according to the records in `sandbox`."""
    return {path: Package(*row) for path, row in (await sandbox.query_paths("packages", paths)).items()}


async def install_packages(
    reference: Sandbox, packages: Collection[Package], search_paths: SearchPaths, env: Mapping[str, str]
) -> None:
    """Install `packages` in `reference`, ignoring failures.

    Anyone can publish a Python package that overwrites another's files, so one is installed only if the
    image already has a package of that name, or pytest needs it.
    """
    valid_packages = [
        package
        for package in packages
        if all(map(_REQUIREMENT_PART.fullmatch, (package.name, package.version)))
    ]
    if debian := {
        f"{package.name}={package.version}" for package in valid_packages if not package.site_directory
    }:
        await _run_installer(reference, _APT_SCRIPT, sorted(debian), env)

    site_directories = {package.site_directory for package in valid_packages} - {""}
    site_directories.update(
        directory for module_path in search_paths.module_paths for directory in module_path
    )
    listing = await reference.list_directories(site_directories)
    trusted_names = {
        _normalize_name(name.partition("-")[0].removesuffix(".egg"))
        for names in listing.values()
        for name in names
        if name.endswith("-info")
    }.union(TEST_RUNNER_DISTRIBUTIONS)
    requirements_by_directory = defaultdict(set)
    for package in valid_packages:
        if package.site_directory and _normalize_name(package.name) in trusted_names:
            requirements_by_directory[package.site_directory].add(f"{package.name}=={package.version}")
    for directory, requirements in requirements_by_directory.items():
        if match := PYTHON_PREFIX.match(directory):
            python = f"{match[1]}/bin/python3"
            is_user_site = match[1].endswith("/.local")
            if not await reference.resolve_symlink_chains([python]):  # A user site, or Debian's /usr/local.
                python = directory.split("/")[-2]
            user_env = {"PIP_USER": "1", "PYTHONUSERBASE": match[1]} if is_user_site else {}
            await _run_installer(reference, _PIP_SCRIPT, [python, *sorted(requirements)], {**env, **user_env})


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


async def _run_installer(sandbox: Sandbox, script: str, arguments: list[str], env: Mapping[str, str]) -> None:
    argv = ["/bin/sh", "-c", script, "sh", *arguments]
    await sandbox.capture_output(argv, "root", INSTALL_TIMEOUT_SEC, env=env, cwd="/")
