"""`proctor clean`: removes the orphaned resources of killed runs and, optionally, the cache."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from docker import APIClient
from docker.errors import APIError

from proctor.errors import UsageError
from proctor.sandbox.cache import get_cache_directory
from proctor.sandbox.docker import orphans
from proctor.sandbox.docker.engine import DockerEngine
from proctor.utils import temp_directories

CACHED_IMAGE_NAMES = ("proctor-layer", "proctor-service", "proctor-task", "proctor-default", "proctor-host")
CACHE_IN_USE_MESSAGE = "--cache: a run in progress is using the cache; retry after it ends"


def remove_unused_resources(*, cache: bool) -> Iterator[str]:
    """Remove orphaned resources and, with `cache`, all that can be rebuilt. Yield progress messages."""
    with ExitStack() as stack:
        if cache and get_cache_directory().is_dir():
            stack.enter_context(_lock_cache_exclusively(get_cache_directory()))
        temp_directories.remove_orphaned_directories()
        yield from _remove_docker_resources(cache=cache)
        if cache:
            for prefix in "runtime", "layer", "draft":
                for directory in get_cache_directory().glob(f"{prefix}-*"):
                    shutil.rmtree(directory)
            yield f"Emptied {get_cache_directory()}."


@contextmanager
def _lock_cache_exclusively(cache_directory: Path) -> Iterator[None]:
    """Lock `cache_directory`. Raise UsageError if a run holds its shared lock."""
    descriptor = os.open(cache_directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(CACHE_IN_USE_MESSAGE) from None
        yield
    finally:
        os.close(descriptor)


def _remove_docker_resources(*, cache: bool) -> Iterator[str]:
    try:
        api = DockerEngine().api
    except UsageError as error:
        yield f"Not cleaning Docker: {error}."
        return
    removed_count, live_count = orphans.remove_orphans(api, always_scan_networks_and_volumes=True)
    yield f"Removed {removed_count} containers, networks and volumes of terminated runs."
    if not cache:
        return
    if live_count:
        raise UsageError(CACHE_IN_USE_MESSAGE)
    _remove_cached_images_and_volumes(api)
    yield "Removed the cached images and runtimes."


def _remove_cached_images_and_volumes(api: APIClient) -> None:
    """Remove Proctor's images and runtime volumes, except those that other images or containers use."""
    tags = [tag for name in CACHED_IMAGE_NAMES for image in api.images(name) for tag in image["RepoTags"]]
    volumes = api.volumes({"name": "proctor-runtime-"})["Volumes"] or ()
    for tag in tags:
        with suppress(APIError):
            api.remove_image(tag)
    for volume in volumes:
        with suppress(APIError):
            api.remove_volume(volume["Name"])
