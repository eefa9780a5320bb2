"""Compares the agent's files with a reference sandbox, which has the unmodified image."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from proctor.sandbox.base import Sandbox
from proctor.sandbox.bundle import TransferLimits, make_file_item
from proctor.trial.verification.package_replay import find_packages
from proctor.trial.verification.protection import (
    CONFIGURATION_DIRECTORIES,
    Change,
    ImageFacts,
    Policy,
    Protection,
    classify_change,
    is_in_agent_environment,
    list_fact_paths,
    may_be_protected,
)
from proctor.trial.verification.toolchain import QUERY_TIMEOUT_SEC, find_search_paths

LOADER_CACHE_PATH = "/etc/ld.so.cache"
CONFIG_FILE_LIMITS = TransferLimits(max_file_bytes=2**24, max_total_bytes=2**26, max_entries=10_000)

# Lists the libraries that the loader finds in the image, a blank line, and those in the cache file $1.
_LOADER_CACHE_SCRIPT = """set -e; PATH=$PATH:/sbin
ldconfig -X -C /image.cache; ldconfig -p -C /image.cache; echo; ldconfig -p -C "$1"
"""


@dataclass(frozen=True)
class Comparison:
    """The protected paths that the agent changed."""

    protections: Mapping[str, Protection]
    image: ImageFacts
    agent_environment_paths: Collection[str]
    """The changed paths that turned out to be in a new virtual environment or library directory."""


async def compare_with_image(
    sandbox: Sandbox, reference: Sandbox, changes: Sequence[Change], policy: Policy, env: Mapping[str, str]
) -> Comparison:
    """Classify `changes`, which were made in `sandbox`, and the deletions that they imply."""
    changes = [*changes, *await _find_deletions(sandbox, reference, changes, policy)]
    search_paths = await find_search_paths(reference, policy.toolchain, env)
    fact_paths = list_fact_paths(changes, policy, search_paths)
    descriptions = await reference.query_paths("descriptions", fact_paths, with_digest=False)
    image = ImageFacts(
        kinds={path: kind for path, (kind, _, _) in descriptions.items()},
        programs={path for path, (_, is_program, _) in descriptions.items() if is_program},
        search_paths=search_paths,
    )
    new_directories = fact_paths - image.kinds.keys()
    agent_environment_paths = {
        change.path for change in changes if is_in_agent_environment(change.path, policy, new_directories)
    }
    file_paths = {path for path, kind in image.kinds.items() if kind != "dir"}
    packages = await find_packages(reference, file_paths.union(change.path for change in changes))
    path_programs = [
        path
        for path in image.programs
        if image.kinds[path] == "file" and policy.is_program_directory(posixpath.dirname(path))
    ]
    image = replace(
        image,
        scripts=(await reference.query_paths("scripts", path_programs)).keys(),
        packaged_paths=packages.keys(),
        damaged_packages={
            path: package.name
            for path, package in packages.items()
            if not (package.matches_record or path.startswith(CONFIGURATION_DIRECTORIES))
        },
    )
    protections = {
        change.path: protection
        for change in changes
        if (change.path not in agent_environment_paths or policy.is_reserved(change.path))
        and (protection := classify_change(change, policy, image))
    }
    has_changed_cache = any(change.path == LOADER_CACHE_PATH for change in changes)
    if has_changed_cache and await _redirects_libraries(sandbox, reference, env):
        protections[LOADER_CACHE_PATH] = Protection.INSTALLED
    return Comparison(protections, image, agent_environment_paths)


async def read_digests(sandbox: Sandbox, paths: Collection[str]) -> dict[str, str]:
    """Return a digest of the kind, content and execute bits of each of `paths`. It is empty if missing."""
    descriptions = await sandbox.query_paths("descriptions", paths, with_digest=True)
    return {path: descriptions[path][2] if path in descriptions else "" for path in paths}


async def find_differences(sandbox: Sandbox, reference: Sandbox, digests: Mapping[str, str]) -> list[str]:
    """Return the keys of `digests` at which `reference` differs. The digests are those in `sandbox`."""
    reference_digests = await read_digests(reference, digests)
    return [path for path, digest in digests.items() if digest != reference_digests[path]]


async def read_files(sandbox: Sandbox, paths: Sequence[str]) -> dict[str, bytes]:
    """Return the content of each of `paths` that is a regular file. An oversized file has none."""
    if not paths:
        return {}
    with closing(await sandbox.download_files(paths, CONFIG_FILE_LIMITS)) as bundle:
        return {path: content or b"" for path, content in bundle.read_contents().items()}


async def _find_deletions(
    sandbox: Sandbox, reference: Sandbox, changes: Sequence[Change], policy: Policy
) -> list[Change]:
    """Return a deletion for each path of the image that is missing from, or below, one of `changes`."""
    old_changes = [change for change in changes if not change.is_new]
    image_listing = await reference.list_directories(
        [change.path for change in old_changes if change.kind == "dir"]
    )
    agent_listing = await sandbox.list_directories(image_listing)
    roots = [change.path for change in old_changes if change.kind != "dir"]
    for directory, names in agent_listing.items():
        roots += [posixpath.join(directory, name) for name in image_listing[directory] - names]
    descendants = await reference.query_paths("descendants", roots)
    deleted_paths = {path for paths in descendants.values() for path in paths}
    deleted_paths -= {change.path for change in changes}
    deletions = (Change(path, "gone") for path in sorted(deleted_paths) if "/__pycache__" not in path)
    return [deletion for deletion in deletions if may_be_protected(deletion, policy, ())]


async def _redirects_libraries(sandbox: Sandbox, reference: Sandbox, env: Mapping[str, str]) -> bool:
    """Return True unless the loader's cache in `sandbox` leaves each library of the image at its path."""
    content = (await read_files(sandbox, [LOADER_CACHE_PATH])).get(LOADER_CACHE_PATH, b"")
    await reference.upload_files([make_file_item("/agent.cache", content)])
    argv = ["/bin/sh", "-c", _LOADER_CACHE_SCRIPT, "sh", "/agent.cache"]
    status, output = await reference.capture_output(argv, "root", QUERY_TIMEOUT_SEC, env=env, cwd="/")
    if status.code:
        return True
    image_entries, agent_entries = (
        set(re.findall(r"(?m)^\t(\S+) \(([^,)]*(?:,[\w-]+)?).*\) => (.*)", listing))
        for listing in output.partition("\n\n")[::2]
    )
    image_libraries = {(name, architecture) for name, architecture, _ in image_entries}
    return any(
        (name, architecture) in image_libraries for name, architecture, _ in agent_entries - image_entries
    )
