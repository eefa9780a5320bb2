"""Converts each service of a Compose file to one that uses only the host resources the user allows."""

import os
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from proctor.tasks.formats.compose_schema import (
    BuildConfig,
    ComposeService,
    NetworkAttachment,
    VolumeMount,
)
from proctor.tasks.formats.compose_variables import ComposeInterpolator
from proctor.tasks.formats.context import LoadContext
from proctor.tasks.formats.skip_reasons import SkipReasons
from proctor.tasks.model import MAIN_SERVICE

COMPOSE_FILE_NAME = "docker-compose.yaml"
_HOST_ACCESS_REASON = "a task's containers cannot access host resources"
HOST_LOGS_PLACEHOLDER = "/.proctor-logs"
_IGNORED_KEYS = {"labels", "logging", "pull_policy", "restart", "stop_grace_period", "stop_signal", "develop"}
IGNORED_MAIN_KEYS = {"healthcheck", "init", "stdin_open", "tty", "platform", "expose"}
NETWORKING_KEYS = {
    "depends_on",
    "dns",
    "dns_search",
    "domainname",
    "extra_hosts",
    "hostname",
    "links",
    "networks",
}
_PASSTHROUGH_KEYS = {
    *("cap_drop", "mem_reservation", "memswap_limit"),
    *("read_only", "ulimits", "user", "working_dir"),
    *IGNORED_MAIN_KEYS,
    *NETWORKING_KEYS,
}
"""The service keys that affect only the project. Any other key that is not converted here is unsupported."""


class ComposeSkipReasons(SkipReasons):
    """The reasons to skip a task that are due to its Compose file."""

    def add_unsupported(self, setting: str, reason: str = _HOST_ACCESS_REASON) -> None:
        self.add_reason(f"{COMPOSE_FILE_NAME}: `{setting}` is not supported: {reason}")

    def check_keys(
        self,
        keys: Collection[str],
        allowed_keys: Collection[str],
        prefix: str,
        reason: str = _HOST_ACCESS_REASON,
    ) -> None:
        """Record each of `keys` that is not in `allowed_keys` as unsupported, with `prefix` as its path."""
        for key in keys:
            if key not in allowed_keys:
                self.add_unsupported(prefix + key, reason)


class ServiceConverter:
    """Converts the services of the Compose file in `directory`.

    A `definition` is the converted form of a service: the mapping that is passed to Compose.
    """

    def __init__(
        self,
        directory: Path,
        context: LoadContext,
        interpolator: ComposeInterpolator,
        skip_reasons: ComposeSkipReasons,
    ) -> None:
        self._directory = directory
        self._allowed_mounts = context.allow_mount
        self.interpolator = interpolator
        self.skip_reasons = skip_reasons
        self.seed_directories: dict[str, Path] = {}
        """The directory that each trial fills a volume from, by the volume's name."""

    def convert_service(
        self, name: str, service: ComposeService, service_names: Collection[str]
    ) -> dict[str, Any]:
        """Return the definition of `service`, which is called `name`."""
        extra_settings = service.model_extra or {}
        enabled_keys = [key for key, value in extra_settings.items() if value not in (False, None, [])]
        self.skip_reasons.check_keys(enabled_keys, _PASSTHROUGH_KEYS | _IGNORED_KEYS, f"{name}.")
        definition = {key: value for key, value in extra_settings.items() if key in _PASSTHROUGH_KEYS}
        if "host-gateway" in str(definition.get("extra_hosts")):
            self.skip_reasons.add_unsupported(f"{name}.extra_hosts: host-gateway")
        definition |= service.model_dump(include={"image", "command", "entrypoint"}, exclude_none=True)
        definition |= self._convert_limits(name, service)
        definition["environment"] = self.read_env_files(name, service.env_file)
        definition["environment"] |= self.interpolator.resolve_assignments(service.environment)
        definition["volumes"] = [
            mount for volume in service.volumes if (mount := self._convert_volume(name, volume))
        ]
        if name == MAIN_SERVICE:
            definition["volumes"] += _convert_tmpfs_mounts(service)
        elif service.tmpfs:
            definition["tmpfs"] = service.tmpfs
        if service.ports:  # Services reach each other without publishing, so nothing is published.
            definition["expose"] = [*(definition.get("expose") or ()), *service.ports]
        if service.build:
            definition["build"] = self._convert_build(name, service.build)
        definition |= self._convert_networking(name, service, service_names)
        return definition

    def read_env_files(self, service_name: str, file_names: list[str] | str) -> dict[str, str]:
        """Return the variables in those of `file_names` that are inside environment/."""
        variables: dict[str, str] = {}
        for file_name in [file_names] if isinstance(file_names, str) else file_names:
            path = self._resolve_local_path(f"{service_name}.env_file", file_name)
            if path.is_relative_to(self._directory):
                variables |= self.interpolator.read_env_file(path)
        return variables

    def _convert_limits(self, service_name: str, service: ComposeService) -> dict[str, Any]:
        """Return the resource limits that `service` sets. Those under `deploy` take precedence."""
        resources = service.deploy.resources
        self.skip_reasons.check_keys(
            service.deploy.model_extra or {}, {"restart_policy"}, f"{service_name}.deploy."
        )
        self.skip_reasons.check_keys(
            resources.reservations, {"cpus", "memory"}, f"{service_name}.deploy.resources.reservations."
        )
        limits = {
            "cpus": resources.limits.cpus or service.cpus,
            "mem_limit": resources.limits.memory or service.mem_limit,
            "pids_limit": resources.limits.pids or service.pids_limit,
            "shm_size": service.shm_size,
        }
        return {key: value for key, value in limits.items() if value}

    def _convert_build(self, service_name: str, build: BuildConfig) -> dict[str, Any]:
        prefix = f"{service_name}.build."
        self.skip_reasons.check_keys(build.model_extra or {}, {"labels", "no_cache", "pull"}, prefix)
        build_context = self._resolve_local_path(f"{prefix}context", build.context)
        self._resolve_local_path(f"{prefix}dockerfile", str(build_context / build.dockerfile))
        converted: dict[str, Any] = {"context": str(build_context)}
        converted |= build.model_dump(include={"dockerfile", "target"}, exclude_defaults=True)
        if build_arguments := self.interpolator.resolve_assignments(build.args):
            converted["args"] = build_arguments
        return converted

    def _convert_networking(
        self, service_name: str, service: ComposeService, service_names: Collection[str]
    ) -> dict[str, Any]:
        """Return either the `network_mode` or the `networks` of `service`."""
        network_mode = service.network_mode
        is_main = service_name == MAIN_SERVICE
        if network_mode:
            joins_other_service = (
                ":" in network_mode and network_mode.removeprefix("service:") in service_names
            )
            if network_mode == "none" or (joins_other_service and not is_main):
                return {"network_mode": network_mode}
            if not (is_main and network_mode == "bridge"):
                self.skip_reasons.add_unsupported(f"{service_name}.network_mode: {network_mode}")
        attachments = service.networks or ["default"]
        networks = {}
        for network_name in attachments:
            attachment = attachments[network_name] if isinstance(attachments, dict) else None
            attachment = attachment or NetworkAttachment()
            prefix = f"{service_name}.networks.{network_name}."
            self.skip_reasons.check_keys(
                attachment.model_extra or {}, (), prefix, "the engine assigns addresses"
            )
            aliases = list(attachment.aliases or ())
            if service.container_name:
                aliases.append(service.container_name)
            networks[network_name] = {"aliases": aliases}
        return {"networks": networks}

    def _resolve_local_path(self, setting: str, name: str) -> Path:
        """Return the real path of `name`. Record `setting` as unsupported if that is outside environment/."""
        path = Path(os.path.realpath(self._directory / name))
        if not path.is_relative_to(self._directory) or "://" in name:
            self.skip_reasons.add_unsupported(f"{setting}: {name}", "the path is outside environment/")
        return path

    def _convert_volume(self, service_name: str, volume: VolumeMount) -> dict[str, Any] | None:
        """Return `volume` in Compose's long syntax, or None if it must not be mounted."""
        mount = volume.model_dump(exclude={"tmpfs"}, exclude_defaults=True) | {"type": volume.type}
        if volume.type == "bind":
            return self._convert_bind_mount(service_name, volume, mount)
        is_main = service_name == MAIN_SERVICE
        if volume.type not in ("volume", "tmpfs"):
            self.skip_reasons.add_unsupported(
                f"{service_name}.volumes: {volume.type}", "mount a directory or a named volume"
            )
        return None if is_main and not volume.source else mount

    def _convert_bind_mount(
        self, service_name: str, volume: VolumeMount, mount: dict[str, Any]
    ) -> dict[str, Any] | None:
        """Return `mount`, the long syntax of `volume`, with a safe source, or None if there is none."""
        if volume.source == HOST_LOGS_PLACEHOLDER or not volume.source:
            # An empty source may result from a missing variable, which has its own skip reason.
            is_ignorable = volume.target.startswith("/logs/") or self.interpolator.missing_names
            if service_name != MAIN_SERVICE or not is_ignorable:
                self.skip_reasons.add_unsupported(
                    f"{service_name}.volumes: {volume.target}",
                    "its source is empty, or the trial's log directory",
                )
            return None
        path = Path(os.path.realpath(self._directory / os.path.expanduser(volume.source)))
        if any(path.is_relative_to(os.path.realpath(allowed)) for allowed in self._allowed_mounts):
            return mount | {"source": str(path)}
        if not path.is_relative_to(self._directory):
            remedy = f"pass --allow-mount {shlex.quote(str(path))}"
            self.skip_reasons.add_reason(
                f"{COMPOSE_FILE_NAME}: `{service_name}` mounts a host path; {remedy}"
            )
            return None
        if path.is_file():
            return mount | {"source": str(path), "read_only": True}
        return mount | {"type": "volume", "source": self._register_seed_directory(path)}

    def _register_seed_directory(self, path: Path) -> str:
        """Return the name of a volume that each trial fills from `path`, so that none can modify the task."""
        for volume_name, seed_directory in self.seed_directories.items():
            if seed_directory == path:
                return volume_name
        volume_name = f"proctor-files-{len(self.seed_directories)}"
        self.seed_directories[volume_name] = path
        return volume_name


def _convert_tmpfs_mounts(service: ComposeService) -> list[dict[str, Any]]:
    """Return a mount, with the `options` of mount(8), for each tmpfs of `service` in either syntax."""
    options_by_target = {}
    for entry in [service.tmpfs] if isinstance(service.tmpfs, str) else service.tmpfs:
        target, _, options_by_target[target] = entry.partition(":")
    for volume in service.volumes:
        if volume.type == "tmpfs":
            options = [f"size={volume.tmpfs.size}"] if volume.tmpfs.size else []
            options_by_target[volume.target] = ",".join(options)
    return [
        {"type": "tmpfs", "target": target, "options": options}
        for target, options in options_by_target.items()
    ]
