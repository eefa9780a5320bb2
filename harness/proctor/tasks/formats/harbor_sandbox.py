"""Converts the sandbox and command tables of a Harbor or BenchFlow task."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proctor.tasks.formats.compose import MISSING_IMAGE_REASON
from proctor.tasks.formats.compose_services import COMPOSE_FILE_NAME
from proctor.tasks.formats.directory import TaskDirectory, find_environment_directory
from proctor.tasks.formats.harbor_schema import (
    CommandTable,
    SandboxTable,
)
from proctor.tasks.formats.skip_reasons import SkipReasons
from proctor.tasks.model import (
    MAIN_SERVICE,
    Compose,
    Environment,
    TaskCommand,
)

_DEFAULT_SETUP_TIMEOUT_SEC = 600
_MAX_PROCESSES = 16384
_HOST_COMMAND_KEYS = ("host_lock", "capture_dir", "capture_dir_b64_env", "capture_dir_b64_env_file_var")


@dataclass(frozen=True)
class SandboxDefaults:
    """The sandbox settings in which the formats differ."""

    fields: dict[str, Any]
    """Default values for the fields of `Environment`."""
    enables_skills: bool
    uploads_environment_files: bool
    """Whether environment/ is copied to the working directory when it has no Dockerfile or Compose file."""


@dataclass
class SandboxConverter:
    """Converts tables of the task in `directory`, and adds their unsupported settings to `skip_reasons`."""

    directory: TaskDirectory
    defaults: SandboxDefaults
    skip_reasons: SkipReasons

    def build_environment(self, table: SandboxTable, private_names: tuple[str, ...]) -> Environment:
        """Return the agent's environment. `private_names` are the directories that it must not contain."""
        environment_directory = find_environment_directory(self.directory, private_names)
        fields = self.build_sandbox_fields(table) | self._build_image_fields(table, environment_directory)
        if environment_directory and self.directory.find_path(f"environment/{COMPOSE_FILE_NAME}"):
            fields["compose"] = Compose(folder=environment_directory)
        elif not (fields.get("image") or fields.get("context")):
            self.skip_reasons.add_reason(MISSING_IMAGE_REASON)
        return Environment(**fields, **self._build_skills_fields(table, is_built=bool(fields.get("context"))))

    def build_sandbox_fields(self, table: SandboxTable) -> dict[str, Any]:
        """Return the `Environment` fields from `table` that do not depend on the image."""
        self.skip_reasons.add_unsupported_keys(table, ("gpus", "tpu"), "sandboxes have no accelerators")
        self.skip_reasons.add_unsupported_keys(
            table, ("blocked_hosts", "blocked_urls"), "only `allowed_hosts` is enforced"
        )
        if table.os.lower() != "linux":
            self.skip_reasons.add_unsupported(f"os = {table.os}", "sandboxes run Linux")
        fields = {
            "cpus": table.cpus,
            "memory_mb": table.memory_mb or table.memory,
            "storage_mb": table.storage_mb or table.storage,
            "processes": _MAX_PROCESSES,
            "build_timeout_sec": table.build_timeout_sec,
            "workdir": table.workdir,
            "env": table.env,
            "run_entrypoint": True,
            "healthcheck": table.healthcheck,
            "setup": [
                self.build_command(command, _DEFAULT_SETUP_TIMEOUT_SEC) for command in table.setup_commands
            ],
        }
        return self.defaults.fields | {name: value for name, value in fields.items() if value is not None}

    def build_command(self, table: CommandTable, default_timeout_sec: float) -> TaskCommand:
        """Convert `table` to a shell script that sets its `env` and `cwd`, and then runs its `command`."""
        if table.service != MAIN_SERVICE:
            self.skip_reasons.add_unsupported(
                f"service = {table.service}", "commands run in the agent's container only"
            )
        self.skip_reasons.add_unsupported_keys(
            table, _HOST_COMMAND_KEYS, "a task's command cannot access the host"
        )
        if any("${" in value for value in table.env.values()):
            self.skip_reasons.add_unsupported(
                "setup_commands.env", "reference host variables in the sandbox's `env`"
            )
        lines = [f"export {shlex.quote(f'{name}={value}')}" for name, value in table.env.items()]
        if table.cwd:
            lines.append(f"cd {shlex.quote(table.cwd)} || exit")
        lines.append(table.command)
        return TaskCommand(
            command="\n".join(lines), timeout_sec=table.timeout_sec or default_timeout_sec, user=table.user
        )

    def _build_image_fields(self, table: SandboxTable, environment_directory: Path | None) -> dict[str, Any]:
        """Return the `image`, `context` and `files` fields. `docker_image` overrides a Dockerfile."""
        if environment_directory is None:
            return {"image": table.docker_image}
        if (environment_directory / "Dockerfile").exists():
            return {"image": table.docker_image} if table.docker_image else {"context": environment_directory}
        if (
            self.defaults.uploads_environment_files
            and not (environment_directory / COMPOSE_FILE_NAME).exists()
        ):
            return {"image": table.docker_image, "files": environment_directory}
        return {"image": table.docker_image}

    def _build_skills_fields(self, table: SandboxTable, is_built: bool) -> dict[str, Any]:
        """Return the `Environment` fields for skills. `is_built` is True if Proctor builds the image."""
        requested = self.directory.context.skills
        bundled_skills = self.directory.find_path("environment/skills")
        if requested and bundled_skills:
            return {"skills": table.skills_dir or "/skills", "skills_source": bundled_skills}
        if requested or (requested is None and self.defaults.enables_skills):
            return {"skills": table.skills_dir}
        can_strip_skills = bool(bundled_skills) and is_built
        if requested is False and (bundled_skills or table.skills_dir) and not can_strip_skills:
            self.skip_reasons.add_unsupported(
                "--no-skills", "only skills built into the image from environment/skills can be excluded"
            )
        return {"strip_skills": can_strip_skills}
