"""Builds and pulls images. A build uses BuildKit if the client has buildx, and otherwise the engine's API."""

import asyncio
import contextlib
import os
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from docker import auth
from docker.credentials.errors import StoreError
from docker.errors import DockerException
from docker.types import CancellableStream
from docker.utils import version_lt

from proctor.errors import SandboxError, TrialError, UnsupportedTaskError
from proctor.sandbox.docker.dockerfile import find_buildkit_features
from proctor.sandbox.docker.engine import DockerEngine
from proctor.sandbox.docker.health import connect_to_engine
from proctor.utils.processes import open_process_group

PULL_TIMEOUT_SEC = 3600
MIN_HEREDOC_API_VERSION = "1.42"
MAX_OUTPUT_CHARS = 3000
OVERRIDDEN_VARIABLES = ("BUILDX_BUILDER", "DOCKER_DEFAULT_PLATFORM")
"""Another builder would not see the engine's images, and `BuildRequest.platform` selects the platform."""


@dataclass(frozen=True)
class BuildRequest:
    context: Path
    timeout_sec: float
    platform: str | None = None
    """None selects the engine's platform."""
    dockerfile: str = "Dockerfile"
    """Relative to `context`."""
    target: str | None = None
    args: Mapping[str, str] = field(default_factory=dict)


class ImageBuilder:
    def __init__(self, engine: DockerEngine, log: Callable[[str], None]) -> None:
        self._engine = engine
        self._log = log

    async def build_image(self, name: str, request: BuildRequest, source_path: Path) -> None:
        """Build `request` as the image `name`. `source_path` is the original of the request's Dockerfile."""
        # Podman's own builder implements BuildKit's syntax, but not its protocol.
        is_podman = await self._engine.is_podman()
        uses_buildx = not is_podman and await asyncio.to_thread(lambda: self._has_buildx)
        try:
            if not is_podman:
                self._raise_if_unsupported(source_path, uses_buildx)
            self._log(f"Building {source_path}")
            await (self._build_with_buildx if uses_buildx else self._build_with_api)(name, request)
        except (TrialError, OSError) as error:
            error_type = SandboxError if isinstance(error, SandboxError) else TrialError
            raise error_type(
                f"{source_path} failed to build; fix it, and test it with `docker build`.\n{error}"
            ) from None

    async def pull_image(self, name: str, platform: str | None) -> None:
        await self._consume_events(
            lambda api: api.pull(name, stream=True, decode=True, platform=platform), PULL_TIMEOUT_SEC
        )

    @cached_property
    def _has_buildx(self) -> bool:
        command = ["docker", "buildx", "version"]
        return bool(shutil.which("docker")) and subprocess.run(command, capture_output=True).returncode == 0

    def _raise_if_unsupported(self, dockerfile: Path, uses_buildx: bool) -> None:
        is_old_engine = version_lt(self._engine.api.api_version, MIN_HEREDOC_API_VERSION)
        for feature in find_buildkit_features(dockerfile):
            if feature.needs_newer_frontend and is_old_engine:
                remedy = "use Docker Engine 23 or later, with the `docker buildx` plugin"
            elif not uses_buildx:
                remedy = "install the `docker buildx` plugin"
            else:
                continue
            raise UnsupportedTaskError(f"{feature.location}: {feature.description} needs BuildKit; {remedy}")

    async def _build_with_buildx(self, name: str, request: BuildRequest) -> None:
        # `docker build` is `docker buildx build` with the engine's own builder, whichever one is selected.
        argv = ["docker", "build", "--progress=plain", "--provenance=false", f"--tag={name}"]
        options = {
            "file": request.context / request.dockerfile,
            "platform": request.platform,
            "target": request.target,
        }
        argv += [f"--{option}={value}" for option, value in options.items() if value]
        argv += [f"--build-arg={argument}={value}" for argument, value in request.args.items()]
        env = {name: value for name, value in os.environ.items() if name not in OVERRIDDEN_VARIABLES}
        output_tail = b""
        timeout_message = ""
        try:
            async with (
                asyncio.timeout(request.timeout_sec),
                open_process_group([*argv, str(request.context)], env | {"DOCKER_BUILDKIT": "1"}) as process,
            ):
                assert process.stdout
                while chunk := await process.stdout.read(65536):
                    output_tail = (output_tail + chunk)[-MAX_OUTPUT_CHARS:]
                if await process.wait() == 0:
                    return
        except TimeoutError:
            timeout_message = _describe_timeout(request.timeout_sec)
        await self._engine.raise_if_interrupted()
        raise TrialError(output_tail.decode(errors="replace") + timeout_message)

    async def _build_with_api(self, name: str, request: BuildRequest) -> None:
        options = {
            "dockerfile": request.dockerfile,
            "platform": request.platform,
            "target": request.target,
            "buildargs": dict(request.args),
        }
        await self._consume_events(
            lambda api: api.build(str(request.context), name, rm=True, forcerm=True, decode=True, **options),
            request.timeout_sec,
        )

    @cached_property
    def _credentials(self) -> auth.AuthConfig:
        """The user's registry credentials. The SDK would fail if any one credential helper fails."""
        config = auth.load_config()
        credentials = dict(config.auths)
        helper_configs: list[dict[str, Any]] = [{"credsStore": config.creds_store}]
        helper_configs += [{"credHelpers": dict([entry])} for entry in config.cred_helpers.items()]
        for helper_config in helper_configs:
            try:
                helper_credentials = auth.AuthConfig(helper_config).get_all_credentials()
            except (DockerException, StoreError, OSError, ValueError) as error:
                self._log(f"Ignoring a Docker credential helper that failed, {helper_config}: {error}")
            else:
                credentials |= {registry: entry for registry, entry in helper_credentials.items() if entry}
        return auth.AuthConfig({"auths": credentials})

    async def _consume_events(self, start_operation: Callable[[Any], Any], timeout: float) -> None:
        """Read the event stream of the build or pull that `start_operation(api)` begins.

        On a timeout or a cancellation, close the connection, which makes the engine abort the operation.
        """
        responses: list[Any] = []
        recent_output: deque[str] = deque(maxlen=25)

        def read_events() -> None:
            with connect_to_engine() as api:
                # The SDK reloads the configuration file if this is empty. `.invalid` is a reserved domain.
                auths = self._credentials.auths or {"registry.invalid": {}}
                api._auth_configs = auth.AuthConfig({"auths": auths})  # type: ignore[attr-defined]
                api.hooks["response"].append(lambda response, **_: responses.append(response))
                for event in start_operation(api):
                    recent_output.append(event.get("stream", "")[-500:])
                    if "error" in event:
                        raise TrialError("".join(recent_output) + event["error"])

        try:
            await asyncio.wait_for(self._engine.call_api(read_events), timeout)
        except TimeoutError:
            raise TrialError("".join(recent_output) + _describe_timeout(timeout)) from None
        finally:
            for response in responses:
                with contextlib.suppress(Exception):
                    CancellableStream(iter(()), response).close()


def _describe_timeout(timeout: float) -> str:
    return f"Timed out after {timeout:g} s (build_timeout_sec)."
