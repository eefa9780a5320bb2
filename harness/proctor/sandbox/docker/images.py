"""Finds, pulls or builds Docker images, and creates the volume that contains the runtime."""

import contextlib
import io
import json
import os
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from docker.errors import APIError

from proctor.errors import TrialError
from proctor.sandbox import runtime
from proctor.sandbox.base import Image
from proctor.sandbox.cache import AsyncCache, compute_cache_key
from proctor.sandbox.docker import host_image
from proctor.sandbox.docker.builder import BuildRequest, ImageBuilder
from proctor.sandbox.docker.engine import DockerEngine
from proctor.sandbox.docker.skills import copy_context_without_skills
from proctor.tasks.model import Environment

DEFAULT_DOCKERFILE = Path(__file__).with_name("Dockerfile")
DEFAULT_BUILD_TIMEOUT_SEC = 1200
BUILD_CACHE_VERSION = 2
"""Part of each built image's tag. An image of version 1 may lack the effects of its heredocs."""
ARCHITECTURE_ALIASES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64", "i386": "386"}

ImageInspection = dict[str, Any]
"""The engine's response to `docker image inspect`."""


class ImageStore:
    """Provides each image at most once per run. `default_image` replaces the built-in image for tasks."""

    def __init__(self, engine: DockerEngine, default_image: str | None, log: Callable[[str], None]) -> None:
        self.cache = AsyncCache()
        self.default_platform = os.environ.get("DOCKER_DEFAULT_PLATFORM") or None
        self._builder = ImageBuilder(engine, log)
        self._engine = engine
        self._api = engine.api
        self._default_image_override = default_image
        self._log = log

    async def find_image(self, name: str, platform: str | None = None) -> ImageInspection | None:
        """Return the local image `name`, or None if it is missing or is not for `platform`."""
        if not platform:
            return await self._engine.find_object(self._api.inspect_image, name)
        system, _, architecture = (
            platform.lower().partition("/") if "/" in platform else ("linux", "", platform)
        )
        architecture = architecture.partition("/")[0]
        architecture = ARCHITECTURE_ALIASES.get(architecture, architecture)

        def inspect_variant(name: str) -> ImageInspection:
            """The containerd store has several platforms under one name. Others ignore the parameter."""
            api: Any = self._api
            parameters = {"platform": json.dumps({"os": system, "architecture": architecture})}
            variant = api._result(api._get(api._url("/images/{0}/json", name), params=parameters), True)
            return dict(variant, Id=api.inspect_image(name)["Id"])

        image = await self._engine.find_object(inspect_variant, name)
        return image if image and image["Architecture"] == architecture else None

    async def _inspect_image(self, name: str) -> ImageInspection:
        return dict(await self._engine.call_api(self._api.inspect_image, name))

    async def get_base_image(self, environment: Environment, platform: str | None = None) -> ImageInspection:
        """Return the image that `environment` specifies, without any layers.

        `platform` overrides `default_platform`. The built-in image is always for the engine's platform.
        """
        platform = platform or self.default_platform
        context = environment.context
        if context and not environment.image:
            build_options = environment.compose.build if environment.compose else {}
            request = BuildRequest(context, environment.build_timeout_sec, platform, **build_options)
            directory = environment.compose.folder if environment.compose else context
            return await self.get_built_image(
                "proctor-task", request, directory, strip_skills=environment.strip_skills
            )
        if image_name := environment.image or self._default_image_override:
            return await self.cache.get_or_compute(
                (image_name, platform), lambda: self._find_or_pull_image(image_name, platform)
            )
        return await self.cache.get_or_compute("default-with-warning", self._get_default_image_with_warning)

    async def get_default_image(self) -> ImageInspection:
        """Return the built-in image, or the host image if the built-in one cannot be built."""
        return await self.cache.get_or_compute("default", self._find_or_build_default_image)

    async def _get_default_image_with_warning(self) -> ImageInspection:
        """Return the default image, and log a warning if it is the host image."""
        image = await self.get_default_image()
        host_tags = [tag for tag in image["RepoTags"] if f"{host_image.HOST_IMAGE_REPOSITORY}:" in tag]
        if host_tags:
            self._log(
                "The default image could not be pulled or built, so tasks run in one assembled from "
                f"this machine's Python and shell. To try again: docker rmi -f {host_tags[0]}"
            )
        return image

    async def _find_or_pull_image(self, name: str, platform: str | None = None) -> ImageInspection:
        if image := await self.find_image(name, platform):
            return image
        reason = "PROCTOR_PULL is `never`"
        if os.environ.get("PROCTOR_PULL") != "never":
            self._log(f"Pulling {name}")
            try:
                await self._builder.pull_image(name, platform)
            except TrialError as error:
                reason = str(error)
        if image := await self.find_image(name, platform):
            return image
        description = f"{name} for {platform}" if platform else name
        raise TrialError(
            f"image {description} was not found locally and cannot be pulled; build it or run `docker login` "
            f"({reason})"
        )

    async def get_built_image(
        self, repository: str, request: BuildRequest, directory: Path, *, strip_skills: bool = False
    ) -> ImageInspection:
        """Return the image for `request`. It is cached by the content of `directory`, which has its files."""
        cache_key = compute_cache_key(
            BUILD_CACHE_VERSION,
            await self.cache.get_tree_digest(directory),
            os.path.relpath(request.context, directory),
            replace(request, context=Path(), timeout_sec=0),
            strip_skills,
        )
        name = f"{repository}:{cache_key}"

        async def find_or_build_image() -> ImageInspection:
            if image := await self.find_image(name):
                return image
            with contextlib.ExitStack() as stack:
                context = request.context
                if strip_skills:
                    context = stack.enter_context(copy_context_without_skills(context))
                source_path = request.context / request.dockerfile
                await self._builder.build_image(name, replace(request, context=context), source_path)
            return await self._inspect_image(name)

        return await self.cache.get_or_compute(name, find_or_build_image)

    async def _find_or_build_default_image(self) -> ImageInspection:
        dockerfile_content = DEFAULT_DOCKERFILE.read_text()
        name = f"proctor-default:{compute_cache_key(dockerfile_content)}"
        if image := await self.find_image(name):
            return image
        host_image_name = host_image.get_host_image_name()
        if not await self.find_image(host_image_name):
            try:
                return await self._build_default_image(name, dockerfile_content)
            except TrialError:
                if not host_image.CAN_BUILD_HOST_IMAGE:
                    raise
            await self._engine.call_api(host_image.create_host_image, self._api, host_image_name)
        return await self._inspect_image(host_image_name)

    async def _build_default_image(self, name: str, dockerfile_content: str) -> ImageInspection:
        from_line = next(line for line in dockerfile_content.splitlines() if line.startswith("FROM "))
        await self._find_or_pull_image(from_line.split()[1])
        with tempfile.TemporaryDirectory() as context:
            Path(context, "Dockerfile").write_text(dockerfile_content)
            request = BuildRequest(Path(context), DEFAULT_BUILD_TIMEOUT_SEC)
            await self._builder.build_image(name, request, DEFAULT_DOCKERFILE)
        return await self._inspect_image(name)

    async def get_runtime_host_config(self) -> dict[str, Any]:
        """Return a new HostConfig that mounts the runtime volume read-only at /.proctor."""
        mount = {
            "Type": "volume",
            "Source": await self.get_runtime_volume(),
            "Target": "/.proctor",
            "ReadOnly": True,
            "VolumeOptions": {"NoCopy": True},
        }
        return {"Mounts": [mount]}

    async def get_runtime_volume(self) -> str:
        """Return the name of the volume that contains the runtime, creating it if necessary."""
        return await self.cache.get_or_compute("runtime", self._find_or_create_runtime_volume)

    async def _find_or_create_runtime_volume(self) -> str:
        """The runtime is copied from the default image, so it matches the engine's platform."""
        name = f"proctor-runtime-{runtime.compute_sources_key()}"
        listing = await self._engine.call_api(self._api.volumes, {"name": name})
        if len(listing["Volumes"] or ()) < 2:  # The `-ready` volume marks the first as complete.
            image = await self.get_default_image()
            await self._engine.call_api(self._populate_runtime_volume, name, image["Id"])
            await self._engine.call_api(self._api.create_volume, f"{name}-ready")
        return name

    def _populate_runtime_volume(self, volume_name: str, image_id: str) -> None:
        """Run guest/assemble.py in a container of `image_id`, with the volume as its target."""
        archive = io.BytesIO()
        with tempfile.TemporaryDirectory() as sources, tarfile.open(fileobj=archive, mode="w") as tar:
            runtime.copy_sources(Path(sources))
            tar.add(sources, "sources", filter=host_image.set_root_owner)
        command = ["python3", "-I", "/sources/guest/assemble.py", "/sources", "/.proctor"]
        mount = {"Type": "volume", "Source": volume_name, "Target": "/.proctor"}
        host_config = {"Mounts": [mount], "LogConfig": {"Type": "json-file"}}
        container_id = self._engine.create_container(Image(image_id, "/", {}), command, host_config)
        try:
            self._api.put_archive(container_id, "/", archive.getvalue())
            self._api.start(container_id)
            if self._api.wait(container_id)["StatusCode"]:
                output = self._api.logs(container_id, tail=20).decode(errors="replace")
                raise TrialError(f"cannot populate the runtime volume {volume_name}:\n{output}")
        finally:
            with contextlib.suppress(APIError):
                self._api.remove_container(container_id, force=True)
