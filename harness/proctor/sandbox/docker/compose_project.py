"""Runs one trial's sidecars with Docker Compose.

The `main` service only holds a network namespace, which the agent's and the verifier's containers join.
A sidecar with an MCP server is kept off that network, where a ServiceProxy takes its hostnames.
"""

import asyncio
import contextlib
import copy
import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from proctor.errors import SandboxError, TrialError
from proctor.guest.assemble import PYTHON_COMMAND
from proctor.sandbox.base import Image
from proctor.sandbox.bundle import read_host_files
from proctor.sandbox.docker.builder import BuildRequest
from proctor.sandbox.docker.engine import DockerEngine
from proctor.sandbox.docker.images import ImageStore
from proctor.sandbox.docker.networks import MTU_OPTION, get_default_mtu
from proctor.sandbox.docker.podman_health import get_health_status, run_health_checks
from proctor.sandbox.service_proxy import ServiceProxy
from proctor.tasks.model import MAIN_SERVICE, Compose, Environment
from proctor.utils.processes import open_process_group

PROJECT_LABEL = "com.docker.compose.project"
SERVICE_LABEL = "com.docker.compose.service"
AGENT_NETWORK = "proctor-front"
COMPOSE_ENV_PREFIXES = ("PATH", "HOME", "DOCKER_", "SSH_AUTH_SOCK", "XDG_RUNTIME_DIR")
"""The host variables that Compose needs to find the engine. It receives no others."""
HEALTH_POLL_INTERVAL_SEC = 0.1
PENDING_REQUEST_DELAY_SEC = 2
MAX_REMOVAL_ATTEMPTS = 20


class ComposeProject:
    """A copy of `environment.compose.project`, adapted for one trial and run under `name`."""

    def __init__(
        self,
        engine: DockerEngine,
        images: ImageStore,
        environment: Environment,
        name: str,
        compose_command: Sequence[str],
    ) -> None:
        assert environment.compose
        self._engine = engine
        self._api = engine.api
        self._images = images
        self._environment = environment
        self._compose = environment.compose
        self._name = name
        self._compose_command = compose_command
        self._config = copy.deepcopy(self._compose.project)
        self._services: dict[str, dict[str, Any]] = self._config["services"]
        self._project_filter = {"label": f"{PROJECT_LABEL}={name}"}
        self._was_compose_killed = False
        self.proxy_host_entries: list[str] = []
        """Lines for the agent's /etc/hosts. A network alias would send the other sidecars to a proxy too."""

    def isolate_mcp_services(self) -> list[str]:
        """Move `main` to AGENT_NETWORK, and add its neighbours except MCP servers. Return those servers."""
        main_networks = set(self._services[MAIN_SERVICE].get("networks", ()))
        reachable_services = [
            name
            for name, service in self._services.items()
            if main_networks & set(service.get("networks", ()))
        ]
        mcp_services = [
            name
            for name in reachable_services
            if name != MAIN_SERVICE and self._get_hostnames(name) & set(self._compose.servers)
        ]
        if not mcp_services:
            return []
        networks = self._config["networks"]
        is_internal = all(networks.get(name, {}).get("internal") for name in main_networks)
        networks[AGENT_NETWORK] = {"internal": is_internal}
        for name in set(reachable_services) - set(mcp_services):
            other_networks = {} if name == MAIN_SERVICE else self._services[name]["networks"]
            aliases = sorted(self._get_hostnames(name))
            self._services[name]["networks"] = other_networks | {AGENT_NETWORK: {"aliases": aliases}}
        return mcp_services

    def _get_hostnames(self, service_name: str) -> set[str]:
        service = self._services[service_name]
        aliases = [alias for network in service.get("networks", {}).values() for alias in network["aliases"]]
        return {str(name).lower() for name in (service_name, service.get("hostname", service_name), *aliases)}

    async def start_services(self, image: Image, is_online: bool) -> None:
        """Start every service, and wait for the health checks. `image` is the agent's image."""
        await self._resolve_sidecar_images()
        await self._configure_main_service(image)
        self._restrict_services(is_online)
        await self._configure_networks(is_online)
        for volume in self._config["volumes"].values():
            if not volume.get("external"):
                volume["labels"] = self._engine.labels
        for volume_key, source in self._compose.seeds.items():
            await self._create_seeded_volume(volume_key, source, image)
        health_check_tasks = []
        if await self._engine.is_podman():
            health_check_tasks.append(
                asyncio.create_task(run_health_checks(self._engine, self._project_filter))
            )
        try:
            await self._run_compose_up()
            await self._wait_until_healthy()
        except TrialError as error:
            raise type(error)(f"{error}{await self._describe_failed_services()}") from None
        finally:
            for task in health_check_tasks:
                task.cancel()

    async def _resolve_sidecar_images(self) -> None:
        """Build or pull each sidecar's image, and set its `image` to the id. Builds are cached by content."""
        directory = self._compose.folder
        sidecars = {name: service for name, service in self._services.items() if name != MAIN_SERVICE}
        built_ids: dict[str, str] = {}
        for name, service in sidecars.items():
            if "build" not in service:
                continue
            options = service.pop("build")
            platform = service.get("platform") or self._images.default_platform
            context = Path(options.pop("context"))
            request = BuildRequest(context, self._environment.build_timeout_sec, platform, **options)
            image = await self._images.get_built_image("proctor-service", request, directory)
            # Other services may refer to the built image by this name.
            built_ids[service.setdefault("image", f"{self._name}-{name}")] = image["Id"]
        for name, service in sidecars.items():
            image_name = service.get("image")
            if not image_name:
                raise TrialError(f"{directory}: service `{name}` has no `image` or `build`; add one of them")
            if image_name in built_ids:
                service["image"] = built_ids[image_name]
            elif image_name == Compose.MAIN_IMAGE:
                service["image"] = (await self._images.get_base_image(self._environment))["Id"]
            else:
                environment = Environment(image=image_name)
                service["image"] = (await self._images.get_base_image(environment, service.get("platform")))[
                    "Id"
                ]

    async def _configure_main_service(self, image: Image) -> None:
        """Make `main` an idle process. It uses `image` only because Docker fills new volumes from it."""
        volume_key = f"runtime-{secrets.token_hex(4)}"
        runtime_volume = await self._images.get_runtime_volume()
        self._config["volumes"][volume_key] = {"external": True, "name": runtime_volume}
        mount = {"type": "volume", "source": volume_key, "target": "/.proctor", "read_only": True}
        self._services[MAIN_SERVICE]["volumes"].append(mount | {"volume": {"nocopy": True}})
        self._services[MAIN_SERVICE] |= {
            "image": image.id,
            "entrypoint": [*PYTHON_COMMAND, "-ISB", "-c", "import _signal; _signal.pause()"],
            "command": [],
            "user": "0:0",
            "working_dir": "/",
            "healthcheck": {"test": ["NONE"]},
            "cap_drop": ["ALL"],
        }

    def _restrict_services(self, is_online: bool) -> None:
        """Give every service the run's labels, the task's resource limits and a bounded log."""
        for service in self._services.values():
            service.setdefault("mem_limit", self._environment.memory_mb * 1024 * 1024)
            service.setdefault("pids_limit", self._environment.processes)
            service["labels"] = self._engine.labels
            service["cap_drop"] = [*(service.get("cap_drop") or ()), "NET_RAW"]
            service["logging"] = {"driver": "json-file", "options": {"max-size": "1m"}}
            if not is_online and "networks" in service:  # Older engines forward DNS queries to the host.
                service["dns"] = ["127.0.0.1"]

    async def _configure_networks(self, is_online: bool) -> None:
        mtu = await self._images.cache.get_or_compute("mtu", partial(get_default_mtu, self._engine))
        for name in {"default", *self._config["networks"]}:
            network = self._config["networks"].setdefault(name, {})
            network |= {"labels": self._engine.labels, "driver_opts": {MTU_OPTION: mtu}}
            if not is_online:
                network["internal"] = True
                # A bridge with no IP address makes the host unreachable too.
                network["driver_opts"]["com.docker.network.bridge.inhibit_ipv4"] = "true"

    async def _create_seeded_volume(self, volume_key: str, source: Path, image: Image) -> None:
        """Create the volume `volume_key`, and copy the host path `source` into it if that exists."""
        volume_name = f"{self._name}_{volume_key}"
        self._config["volumes"][volume_key] = {"external": True, "name": volume_name}
        labels = self._engine.labels | {PROJECT_LABEL: self._name}
        await self._engine.call_api(self._api.create_volume, volume_name, labels=labels)
        if source.exists():
            host_config = await self._images.get_runtime_host_config() | {"Binds": [f"{volume_name}:/.seed"]}
            async with self._engine.start_sandbox(image, host_config) as sandbox:
                await sandbox.upload_files(read_host_files(source, "/.seed"))

    async def _run_compose_up(self) -> None:
        argv = [*self._compose_command, "--project-name", self._name, "--file", "-", "--env-file", os.devnull]
        argv += ["--ansi", "never", "up", "--detach", "--no-build", "--pull", "never"]
        env = {name: value for name, value in os.environ.items() if name.startswith(COMPOSE_ENV_PREFIXES)}
        error_prefix = f"{self._compose.folder / 'docker-compose.yaml'}: `docker compose up`"
        timeout = self._environment.build_timeout_sec
        self._was_compose_killed = True
        try:
            async with open_process_group(argv, env, cwd="/") as process, asyncio.timeout(timeout):
                output, _ = await process.communicate(
                    json.dumps(_escape_interpolation(self._config)).encode()
                )
        except TimeoutError:
            raise TrialError(f"{error_prefix} timed out after {timeout:g} s (build_timeout_sec).") from None
        self._was_compose_killed = False
        if process.returncode == 0:
            return
        last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
        if "address pool" in last_line:  # Compose's exit code does not distinguish this failure.
            raise SandboxError("the Docker engine's network address pools are exhausted; lower --jobs")
        raise TrialError(
            f"{error_prefix} failed with exit code {process.returncode}; fix the file.\n{last_line[-3000:]}"
        )

    async def _wait_until_healthy(self) -> None:
        """Poll until no health check is starting. Unlike `up --wait`, this lets a service exit with 0."""
        timeout = self._environment.build_timeout_sec
        deadline = time.monotonic() + timeout
        while True:
            containers = await self._list_containers(self._project_filter)
            inspections = [await self._inspect_container(container) for container in containers]
            failures, starting_services = [], []
            for container, inspection in zip(containers, inspections, strict=True):
                service_name, state = container["Labels"][SERVICE_LABEL], inspection["State"]
                status = get_health_status(inspection) if state["Running"] else None
                if state["ExitCode"]:
                    failures.append(f"`{service_name}` has exit code {state['ExitCode']}")
                elif status == "unhealthy":
                    failures.append(f"`{service_name}` is unhealthy")
                elif status == "starting":
                    starting_services.append(f"`{service_name}`")
            if failures:
                raise TrialError(
                    f"{self._compose.folder}: a service failed to start ({', '.join(sorted(failures))}); "
                    "fix its definition."
                )
            if time.monotonic() > deadline:
                raise TrialError(
                    f"{self._compose.folder}: a service failed to start within {timeout:g} s "
                    f"(build_timeout_sec). Still starting: {', '.join(sorted(starting_services)) or 'none'}."
                )
            if not starting_services:
                return
            await asyncio.sleep(HEALTH_POLL_INTERVAL_SEC)

    async def _inspect_container(self, container: dict[str, Any]) -> dict[str, Any]:
        return dict(await self._engine.call_api(self._api.inspect_container, container["Id"]))

    async def _list_containers(self, filters: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the containers that match `filters`, including stopped ones."""
        return list(await self._engine.call_api(self._api.containers, all=True, filters=filters))

    async def list_network_owners(self) -> list[str]:
        """Return the id of each running container that is attached to a network."""
        return [
            container["Id"]
            for container in await self._list_containers(self._project_filter)
            if container["State"] == "running" and container["NetworkSettings"]["Networks"]
        ]

    async def _describe_failed_services(self) -> str:
        """Return the status and the last log lines of each service that has exited or is not healthy."""
        description = ""
        for container in await self._list_containers(self._project_filter):
            status = container["Status"]
            inspection = await self._inspect_container(container)
            has_exited = inspection["State"]["Status"] in ("exited", "stopped")  # The second is Podman's.
            if has_exited or get_health_status(inspection) in ("starting", "unhealthy"):
                log = await self._engine.call_api(self._api.logs, container["Id"], tail=10)
                service_name = container["Labels"][SERVICE_LABEL]
                description += f"\n{service_name}: {status}\n{log[-1000:].decode(errors='replace')}"
        return description.rstrip()

    async def get_running_container(self, service_name: str) -> dict[str, Any]:
        """Return the engine's summary of the service's container. Raise TrialError if it has exited."""
        filters = {"label": [self._project_filter["label"], f"{SERVICE_LABEL}={service_name}"]}
        containers = await self._engine.call_api(self._api.containers, filters=filters)
        if not containers:
            details = await self._describe_failed_services()
            raise TrialError(f"{self._compose.folder}: service `{service_name}` exited.{details}")
        return dict(containers[0])

    @contextlib.asynccontextmanager
    async def start_service_proxy(self, service_name: str, image: Image) -> AsyncIterator[ServiceProxy]:
        """Start a proxy on both AGENT_NETWORK and the service's network, listening on the service's ports."""
        container = await self.get_running_container(service_name)
        host_config = await self._images.get_runtime_host_config() | {
            "NetworkMode": f"{self._name}_{AGENT_NETWORK}",
            "Sysctls": {"net.ipv4.ip_forward": "0"},
            "CapDrop": ["ALL"],
            "CapAdd": ["NET_BIND_SERVICE"],
        }
        async with self._engine.start_sandbox(image, host_config) as sandbox:
            inspection = await self._engine.call_api(self._api.inspect_container, sandbox.id)
            [agent_network] = inspection["NetworkSettings"]["Networks"].values()
            hostnames = sorted(self._get_hostnames(service_name))
            self.proxy_host_entries.append(f"{agent_network['IPAddress']} {' '.join(hostnames)}\n")
            service_network = min(container["NetworkSettings"]["Networks"])
            await self._engine.call_api(self._api.connect_container_to_network, sandbox.id, service_network)
            proxy = ServiceProxy(sandbox.connection, service_name, set(hostnames))
            ports = {port["PrivatePort"] for port in container["Ports"] if port["Type"] == "tcp"}
            for hostname in proxy.hostnames:
                ports.update(self._compose.servers.get(hostname, ()))
            await proxy.open_listeners(ports)
            yield proxy

    async def remove_resources(self) -> None:
        """Remove the project's containers, networks and volumes.

        This is faster than `compose down`, and does not wait for sandboxes that are already being removed.
        """
        await self._remove_with_retries()
        if self._was_compose_killed:  # The engine still completes the requests that Compose had sent.
            await asyncio.sleep(PENDING_REQUEST_DELAY_SEC)
            await self._remove_with_retries()

    async def _remove_with_retries(self) -> None:
        for attempt in range(MAX_REMOVAL_ATTEMPTS):
            with contextlib.suppress(TrialError):
                await self._remove_existing_resources()
                return
            await asyncio.sleep(0.05 * attempt)

    async def _remove_existing_resources(self) -> None:
        """Remove the project's networks and volumes, after every container that is in it or uses them."""
        call_api = self._engine.call_api
        networks = await call_api(self._api.networks, filters=self._project_filter)
        volumes = (await call_api(self._api.volumes, self._project_filter))["Volumes"] or ()
        container_filters = [self._project_filter]
        container_filters += [{"network": network["Id"]} for network in networks]
        container_filters += [{"volume": volume["Name"]} for volume in volumes]
        container_ids: set[str] = set()
        for filters in container_filters:
            container_ids.update(container["Id"] for container in await self._list_containers(filters))
        removals = [call_api(self._api.remove_container, id, force=True, v=True) for id in container_ids]
        await asyncio.gather(*removals, return_exceptions=True)
        for network in networks:
            await call_api(self._api.remove_network, network["Id"])
        for volume in volumes:
            await call_api(self._api.remove_volume, volume["Name"])


def _escape_interpolation(value: Any) -> Any:
    """Double every `$` in the strings of `value`, because the loader has already substituted variables."""
    if isinstance(value, dict):
        return {key: _escape_interpolation(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_interpolation(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
