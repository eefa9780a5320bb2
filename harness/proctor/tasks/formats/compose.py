"""Converts a task's docker-compose.yaml to a project that uses only the host resources the user allows.

Compose reads the host's files and variables while it parses, so it receives only the converted project.
"""

import re
import shlex
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from proctor.tasks.formats.compose_schema import (
    ComposeFile,
    ComposeService,
)
from proctor.tasks.formats.compose_services import (
    COMPOSE_FILE_NAME,
    HOST_LOGS_PLACEHOLDER,
    IGNORED_MAIN_KEYS,
    NETWORKING_KEYS,
    ComposeSkipReasons,
    ServiceConverter,
)
from proctor.tasks.formats.compose_variables import ComposeInterpolator
from proctor.tasks.formats.context import LoadContext
from proctor.tasks.formats.variables import describe_missing_variables
from proctor.tasks.model import MAIN_SERVICE, Compose, Environment, Task, TaskCommand
from proctor.tasks.parsing.document import Document, read_document

MISSING_IMAGE_REASON = "the task has no image; add environment/Dockerfile or a `docker_image`"

_IDLE_COMMAND_PATTERN = re.compile(r"(\S*sh -c )?(exec )?(sleep (inf|infinity|\d{4,})|tail -f /dev/null)")
_LOG_DIRECTORIES = {
    "VERIFIER_LOGS": "/logs/verifier",
    "AGENT_LOGS": "/logs/agent",
    "ARTIFACTS": "/logs/artifacts",
}
_MIN_MEMORY_MB = 32
_MIN_PROCESSES = 8


def apply_compose_file(task: Task, context: LoadContext) -> Task:
    """Return `task` with its Compose file applied.

    The `main` service is merged into `task.environment`, and the rest becomes `environment.compose.project`.
    Unsupported keys and missing variables are appended to `task.refusal`.
    """
    assert task.environment.compose
    skip_reasons = ComposeSkipReasons()
    if task.refusal:
        skip_reasons.add_reason(task.refusal)
    converter = _ComposeConverter(task, task.environment.compose.folder, context, skip_reasons)
    environment = converter.build_environment()
    if missing_names := converter.interpolator.missing_names:
        skip_reasons.add_reason(
            f"{COMPOSE_FILE_NAME}: {describe_missing_variables(missing_names, context.allow_env)}"
        )
    return task.model_copy(update={"environment": environment, "refusal": skip_reasons.format_reasons()})


class _ComposeConverter:
    """Converts the Compose file in `directory`, and collects its unsupported keys in `skip_reasons`.

    A `definition` is the converted form of a service: the mapping that is passed to Compose.
    """

    def __init__(
        self, task: Task, directory: Path, context: LoadContext, skip_reasons: ComposeSkipReasons
    ) -> None:
        self._task = task
        self._directory = directory
        self._context = context
        self.skip_reasons = skip_reasons
        self.interpolator = ComposeInterpolator(context.allow_env)
        self._service_converter = ServiceConverter(directory, context, self.interpolator, skip_reasons)
        if (directory / ".env").is_file():
            self.interpolator.variables = self._service_converter.read_env_files(MAIN_SERVICE, ".env")
        # The variables that Harbor defines for a Compose file.
        self.interpolator.variables |= task.environment.env | {
            "CONTEXT_DIR": str(directory),
            "TEST_DIR": "/tests",
            "CPUS": f"{task.environment.cpus or 0:g}",
            "MEMORY": f"{task.environment.memory_mb}M",
            **dict.fromkeys(("MAIN_IMAGE_NAME", "PREBUILT_IMAGE_NAME"), Compose.MAIN_IMAGE),
            **{f"ENV_{name}_PATH": path for name, path in _LOG_DIRECTORIES.items()},
            **{f"HOST_{name}_PATH": HOST_LOGS_PLACEHOLDER for name in _LOG_DIRECTORIES},
        }

    def build_environment(self) -> Environment:
        """Return the task's environment, updated from the Compose file."""
        compose_file = self._read_compose_file()
        self._check_top_level_keys(compose_file)
        services = {MAIN_SERVICE: ComposeService()} | {
            name: service or ComposeService() for name, service in compose_file.services.items()
        }
        definitions = {
            name: self._service_converter.convert_service(name, service, services)
            for name, service in services.items()
            if not service.profiles
        }
        main_service = services[MAIN_SERVICE]
        build_options = dict(definitions.get(MAIN_SERVICE, {}).get("build", {}))
        build_options.pop("context", None)
        if self._task.environment.context or main_service.build:
            # `main.image` is the tag that Compose would build, so each use of it means the task's image.
            for definition in definitions.values():
                if definition.get("image", "") == main_service.image and "build" not in definition:
                    definition["image"] = Compose.MAIN_IMAGE
        updates = self._extract_environment_fields(definitions.setdefault(MAIN_SERVICE, {}), main_service)
        updates["compose"] = self._build_compose_settings(
            compose_file, definitions, main_service.shm_size, build_options
        )
        return self._task.environment.model_copy(update=updates)

    def _read_compose_file(self) -> ComposeFile:
        location = Document(self._directory / COMPOSE_FILE_NAME, None)
        path = self._context.resolve_path(location, COMPOSE_FILE_NAME, self._directory, self._directory)
        document = read_document(path)
        return document.validate(ComposeFile, self.interpolator.interpolate_value(document.value))

    def _check_top_level_keys(self, compose_file: ComposeFile) -> None:
        self.skip_reasons.check_keys(compose_file.model_extra or {}, {"version", "name"}, "")
        for section, resources, allowed_keys in (
            ("volumes", compose_file.volumes, {"name", "labels"}),
            ("networks", compose_file.networks, {"name", "labels", "internal", "attachable"}),
        ):
            for name, settings in resources.items():
                keys = [
                    key
                    for key, value in (settings or {}).items()
                    if not (key == "driver" and value in ("bridge", "local"))
                ]
                self.skip_reasons.check_keys(keys, allowed_keys, f"{section}.{name}.")

    def _build_compose_settings(
        self,
        compose_file: ComposeFile,
        definitions: dict[str, dict[str, Any]],
        shm_size: int | None,
        build_options: dict[str, Any],
    ) -> Compose | None:
        """Return what the task needs in addition to a plain container, or None if that is nothing."""
        main_definition = definitions[MAIN_SERVICE]
        compose = Compose(
            folder=self._directory,
            mounts=main_definition.pop("volumes", []),
            shm_size=shm_size,
            build=build_options,
        )
        named_volumes = [mount for mount in compose.mounts if mount["type"] == "volume"]
        requires_project = len(definitions) > 1 or named_volumes or set(main_definition) - {"networks"}
        if not requires_project:
            return compose if compose.mounts or compose.shm_size or compose.build else None
        if len(_collect_network_modes(self._task)) > 1 or self._task.agent.allowed_hosts:
            self.skip_reasons.add_unsupported(
                "network_mode", "with sidecars, every phase must be `public`, or every phase `no-network`"
            )
        main_definition["volumes"] = named_volumes
        project = {
            "services": definitions,
            "networks": {
                name: {"internal": bool((settings or {}).get("internal"))}
                for name, settings in compose_file.networks.items()
            },
            "volumes": {name: {} for name in compose_file.volumes},
        }
        return compose.model_copy(
            update={
                "project": project,
                "seeds": self._service_converter.seed_directories,
                "servers": _collect_server_ports(self._task),
            }
        )

    def _extract_environment_fields(
        self, definition: dict[str, Any], service: ComposeService
    ) -> dict[str, Any]:
        """Pop the container settings from `main`'s `definition`, and return them as `Environment` fields."""
        environment = self._task.environment
        fields: dict[str, Any] = {"env": definition.pop("environment", {}) | environment.env}
        fields |= self._extract_image_fields(definition)
        if workdir := definition.pop("working_dir", None):
            fields["workdir"] = environment.workdir or str(workdir)
        if service.entrypoint is not None:
            fields["run_entrypoint"] = False
        argv = (service.entrypoint or []) + (service.command or ["sh", "-c", "sleep infinity"])
        if not _IDLE_COMMAND_PATTERN.fullmatch(" ".join(argv)):
            fields["setup"] = [
                TaskCommand(command=f"{shlex.join(argv)} >/dev/null 2>&1 &"),
                *environment.setup,
            ]
        fields["cpus"] = definition.pop("cpus", environment.cpus)
        memory_bytes = definition.pop("mem_limit", environment.memory_mb << 20)
        fields["memory_mb"] = max(memory_bytes >> 20, _MIN_MEMORY_MB)
        fields["processes"] = max(definition.pop("pids_limit", environment.processes), _MIN_PROCESSES)
        for key in (*IGNORED_MAIN_KEYS, "mem_reservation", "shm_size", "command", "entrypoint"):
            definition.pop(key, None)
        allowed_keys = {*NETWORKING_KEYS, "volumes", "network_mode"}
        self.skip_reasons.check_keys(
            definition, allowed_keys, "main.", "set it in the Dockerfile or task.toml"
        )
        return fields

    def _extract_image_fields(self, definition: dict[str, Any]) -> dict[str, Any]:
        """Remove `build` and `image` from the `definition` of `main`, and return the `Environment` fields."""
        environment = self._task.environment
        build = definition.pop("build", {})
        image = definition.pop("image", Compose.MAIN_IMAGE)
        if build and not environment.image:
            return {"context": Path(build["context"])}
        if environment.image or environment.context:
            return {}
        if image == Compose.MAIN_IMAGE:
            self.skip_reasons.add_reason(MISSING_IMAGE_REASON)
            return {}
        return {"image": image}


def _collect_server_ports(task: Task) -> dict[str, list[int]]:
    """Return the ports of the plain HTTP MCP servers of `task`, by hostname."""
    ports_by_host: dict[str, list[int]] = {}
    for server in task.servers:
        if server.url.startswith("http:"):
            url = urlsplit(server.url)
            ports_by_host.setdefault(str(url.hostname), []).append(url.port or 80)
    return ports_by_host


def _collect_network_modes(task: Task) -> set[str]:
    """Return the network modes of the phases of `task` that run in the project's network."""
    network_modes: set[str] = {task.agent.network_mode, *(step.agent.network_mode for step in task.steps)}
    for verifier in (task.verifier, *(step.verifier for step in task.steps)):
        if verifier and verifier.sees != "artifacts":
            network_modes.add(verifier.network_mode)
    return network_modes
