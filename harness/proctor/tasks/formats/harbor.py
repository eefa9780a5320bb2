"""Loads a Harbor task: task.toml and instruction.md, with environment/, tests/, solution/ and steps/."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from proctor.tasks.formats.compose import apply_compose_file
from proctor.tasks.formats.compose_services import COMPOSE_FILE_NAME
from proctor.tasks.formats.context import LoadContext
from proctor.tasks.formats.directory import TaskDirectory, get_identity_fields
from proctor.tasks.formats.harbor_extensions import read_mocks_and_checks
from proctor.tasks.formats.harbor_keys import remove_unknown_keys
from proctor.tasks.formats.harbor_sandbox import SandboxConverter, SandboxDefaults
from proctor.tasks.formats.harbor_schema import (
    AgentTable,
    ArtifactTable,
    HarborConfig,
    NetworkTable,
    ProctorMetadata,
    SandboxTable,
    ServerTable,
    StepTable,
    VerifierTable,
    get_overrides,
    is_separate_verifier,
    merge_verifier_tables,
)
from proctor.tasks.formats.skip_reasons import SkipReasons
from proctor.tasks.formats.unused_checks import reject_unused_checks
from proctor.tasks.formats.variables import substitute_host_variables
from proctor.tasks.model import (
    MAIN_SERVICE,
    Artifact,
    Environment,
    Oracle,
    PhaseSettings,
    Step,
    Task,
    TaskServer,
    Verifier,
)
from proctor.tasks.parsing.diagnostics import build_file_error
from proctor.tasks.parsing.document import Document, read_text
from proctor.tasks.parsing.toml import read_toml

_DEFAULT_AGENT_TIMEOUT_SEC = 24 * 3600
_DEFAULT_COLLECT_TIMEOUT_SEC = 60
_EXPECTED_MEMORY_MB = 2048
_HARMLESS_IGNORE_GLOBS = {"__pycache__", "*.pyc", ".DS_Store"}
_CANARY_PATTERN = re.compile(r"\A([ \t]*(<!--.*canary.*-->[ \t]*|#.*canary.*)\n)+", re.IGNORECASE)
_SERVER_URL_PATTERN = re.compile(r"https?://[\w.-]+(:([1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d))?(/|$)")


def load_harbor(path: Path, context: LoadContext) -> None:
    """Add the Harbor task in the directory `path` to `context`."""
    directory = TaskDirectory(path, context)
    directory.find_path("task.toml")  # Raises if it is a symlink to a file outside the task.
    document = read_toml(path / "task.toml")
    config = document.validate(HarborConfig, remove_unknown_keys(document))
    HarborLoader(directory, document, config).load_task()


class HarborLoader:
    """Converts a `HarborConfig` to a `Task`. The class attributes are the format's defaults.

    An invalid setting raises `TaskFileError`. A valid setting that Proctor does not support is added to
    `skip_reasons`, so that the task loads and its trials are skipped.

    A `prefix` parameter is `steps/NAME/` for a step's files, and an empty string for the task's.
    """

    format_name = "harbor"
    tests_directory_name = "tests"
    solution_directory_name = "solution"
    default_agent_user: str | None = None
    sandbox_defaults = SandboxDefaults(
        fields={"memory_mb": 16384, "storage_mb": 102400, "spare_workdir": "/"},
        enables_skills=True,
        uploads_environment_files=True,
    )

    def __init__(self, directory: TaskDirectory, document: Document, config: HarborConfig) -> None:
        self.directory = directory
        self.document = document
        self.config = config
        self.skip_reasons = SkipReasons()
        self._sandbox_converter = SandboxConverter(directory, self.sandbox_defaults, self.skip_reasons)
        if "proctor" in config.metadata:
            self.proctor_metadata = document["metadata"]["proctor"].validate(ProctorMetadata)
        else:
            self.proctor_metadata = ProctorMetadata()

    def load_task(self) -> None:
        """Build the task and add it to the directory's `LoadContext`."""
        config = self.config
        metadata = config.metadata
        tags = list(config.task.keywords)
        if isinstance(metadata.get("tags"), list):
            tags += metadata["tags"]
        has_memory_limit = config.environment.memory_mb or config.environment.memory
        fields = get_identity_fields(self.directory.path) | {
            "format": self.format_name,
            "description": config.task.description,
            "tags": list(dict.fromkeys(map(str, tags))),
            "difficulty": str(metadata["difficulty"]) if metadata.get("difficulty") else None,
            "metadata": metadata,
            "environment": self._build_environment(),
            "has_soft_limits": True,
            "expected_memory_mb": None if has_memory_limit else _EXPECTED_MEMORY_MB,
            "servers": [self._build_server(table) for table in config.environment.mcp_servers],
            "artifacts": self._build_artifacts(config.artifacts, config.verifier),
        }
        if config.steps:
            fields |= self._build_multi_step_fields(config.steps)
        else:
            fields |= {
                "prompt": self.read_prompt(prefix=""),
                "agent": self._build_agent_settings(config.agent),
                "verifier": self.build_verifier(config.verifier, prefix=""),
                "oracle": self._build_oracle(prefix=""),
            }
        fields |= read_mocks_and_checks(self.directory)
        if not (fields["verifier"] or fields.get("expected") or self.skip_reasons):
            raise self.document.build_error(
                f"the task has no check; add {self.tests_directory_name}/test.sh or expected.yaml"
            )
        if not self.skip_reasons:
            directory = self.directory
            has_script = fields["verifier"] is not None
            reject_unused_checks(
                directory.path,
                directory.context,
                self.tests_directory_name,
                has_script=has_script,
                is_native=False,
            )
        fields["refusal"] = self.skip_reasons.format_reasons()
        self.directory.context.add_task(self.document, apply_host_inputs=self._apply_host_inputs, **fields)

    def _apply_host_inputs(self, task: Task) -> Task:
        """Substitute host variables in `task`, and read its Compose file if it has one."""
        context = self.directory.context
        task = substitute_host_variables(task, context.allow_env)
        return apply_compose_file(task, context) if task.environment.compose else task

    def read_prompt(self, prefix: str) -> str:
        """Return instruction.md without its leading canary comments."""
        name = f"{prefix}instruction.md"
        path = self.directory.path / name
        prompt = _CANARY_PATTERN.sub("", read_text(self.directory.find_path(name) or path)).strip()
        if not prompt:
            raise build_file_error(path, 1, "the prompt is empty; add the agent's instructions")
        return prompt

    def _build_multi_step_fields(self, step_tables: list[StepTable]) -> dict[str, Any]:
        steps = [self._build_step(table) for table in step_tables]
        [(name, count)] = Counter(step.name.casefold() for step in steps).most_common(1)
        if count > 1:
            raise self.document["steps"].build_error(
                f"{count} steps have the `name` {name!r}; make each unique"
            )
        if len({step.agent.network_mode for step in steps}) > 1:
            self.skip_reasons.add_unsupported(
                "steps.agent.network_mode", "the steps share one sandbox, so their network modes must match"
            )
        first_step = steps[0]
        return {
            "prompt": first_step.prompt,
            "agent": first_step.agent,
            "verifier": first_step.verifier,
            "oracle": first_step.oracle,
            "steps": steps,
            "step_reward": self.config.multi_step_reward_strategy or "mean",
        }

    def _build_step(self, table: StepTable) -> Step:
        prefix = f"steps/{table.name}/"
        prompt = self.read_prompt(prefix)
        verifier_table = merge_verifier_tables(self.config.verifier, table.verifier)
        verifier = self.build_verifier(verifier_table, prefix)
        if not verifier:
            raise self.document["steps"].build_error(
                f"the step {table.name!r} has no check; add {prefix}tests/test.sh"
            )
        min_reward = table.min_reward
        if isinstance(min_reward, dict):
            if set(min_reward) - {"reward"}:
                self.skip_reasons.add_unsupported("min_reward", "only the key `reward` can stop a task early")
            min_reward = min_reward.get("reward")
        return Step(
            name=table.name,
            prompt=prompt,
            agent=self._build_agent_settings(self.config.agent.model_copy(update=get_overrides(table.agent))),
            verifier=verifier,
            oracle=self._build_oracle(prefix) or self._build_oracle(prefix=""),
            files=self.directory.find_path(f"{prefix}workdir"),
            healthcheck=table.healthcheck,
            artifacts=self._build_artifacts(self.config.artifacts + table.artifacts, verifier_table),
            min_reward=min_reward,
        )

    def _build_agent_settings(self, table: AgentTable) -> PhaseSettings:
        return PhaseSettings(
            timeout_sec=table.timeout_sec or _DEFAULT_AGENT_TIMEOUT_SEC,
            user=table.user or self.default_agent_user,
            **self._build_network_fields(table, self.config.environment),
        )

    def _build_network_fields(self, phase_table: NetworkTable, sandbox_table: SandboxTable) -> dict[str, Any]:
        """Return `network_mode` and `allowed_hosts` from `phase_table`, or else from `sandbox_table`."""
        table = phase_table if phase_table.network_mode or phase_table.allowed_hosts else sandbox_table
        default_mode = "no-network" if sandbox_table.allow_internet is False else "public"
        network_mode = table.network_mode or default_mode
        if table.allowed_hosts and network_mode != "allowlist":
            raise self.document.build_error(
                f'`allowed_hosts` has no effect with network mode "{network_mode}"; '
                'set `network_mode = "allowlist"` in the same table'
            )
        if network_mode == "denylist":
            self.skip_reasons.add_unsupported(
                "denylist", "`network_mode` must be no-network, public or allowlist"
            )
            return {}
        return {"network_mode": network_mode, "allowed_hosts": table.allowed_hosts or []}

    def _build_environment(self) -> Environment:
        private_names = (self.tests_directory_name, self.solution_directory_name, "steps")
        return self._sandbox_converter.build_environment(self.config.environment, private_names)

    def _build_server(self, table: ServerTable) -> TaskServer:
        self.skip_reasons.add_unsupported_keys(
            table, ("include_tags", "exclude_tags"), "list the server's `tools` by name"
        )
        is_stdio = table.transport == "stdio"
        servers_node = self.document.find_nearest("environment", "mcp_servers")
        if is_stdio and not table.command:
            raise servers_node.build_error(f"the stdio server {table.name!r} has no `command`; add one")
        url = "" if is_stdio else table.url or ""
        if not is_stdio and not _SERVER_URL_PATTERN.match(url):
            raise servers_node.build_error(
                f"the server {table.name!r} has no valid `url`; write one such as http://server:8000/mcp"
            )
        return TaskServer(
            **table.model_dump(include={"name", "headers", "env", "tools"}),
            transport="streamable-http" if table.transport == "http" else table.transport,
            url=url,
            command=[table.command, *table.args] if table.command else [],
            workdir=table.cwd,
        )

    def _build_artifacts(
        self, entries: list[str | ArtifactTable], verifier_table: VerifierTable
    ) -> list[Artifact]:
        """Return the `entries` that are in the agent's container."""
        tables = [
            ArtifactTable(source=entry or ".") if isinstance(entry, str) else entry for entry in entries
        ]
        main_tables = [table for table in tables if table.service in (None, MAIN_SERVICE)]
        # Without a separate verifier, artifacts are only stored, and cannot affect the result.
        if is_separate_verifier(verifier_table):
            if len(main_tables) < len(tables):
                self.skip_reasons.add_unsupported(
                    "artifacts.service", "a separate verifier receives only the agent's files"
                )
            if any(table.exclude for table in main_tables):
                self.skip_reasons.add_unsupported(
                    "artifacts.exclude", "a separate verifier receives each artifact in full"
                )
        return [Artifact(source=table.source) for table in main_tables]

    def build_verifier(self, table: VerifierTable, prefix: str) -> Verifier | None:
        """Return the verifier that `table` configures, or None if there is no test.sh or verifier image."""
        if table.type != "test-script":
            self.skip_reasons.add_unsupported(
                f"verifier.type = {table.type}", "write the rubric as `judge` in expected.yaml"
            )
        if table.service != MAIN_SERVICE:
            self.skip_reasons.add_unsupported(
                f"verifier.service = {table.service}", "a verifier cannot run in a sidecar's container"
            )
        # A step's tests come first. They are copied over the task's tests.
        test_directories = [
            path
            for candidate_prefix in dict.fromkeys((prefix, ""))
            if (path := self._find_upload_directory(candidate_prefix + self.tests_directory_name))
        ]
        fields = self.read_verifier_defaults() | {"sees": self.proctor_metadata.sees}
        sandbox_table = self.config.environment
        if is_separate_verifier(table):
            sandbox_table = table.environment or sandbox_table
            fields |= self._build_separate_verifier_fields(table, test_directories)
        if not (fields.get("baked") or any((path / "test.sh").is_file() for path in test_directories)):
            return None
        if table.reward_range:
            fields["reward_range"] = table.reward_range
        may_change = list(self.proctor_metadata.may_change)
        if not table.hardening.cleanup_conftests:
            may_change.append("**/conftest.py")
        return Verifier(
            folder=test_directories[0]
            if test_directories
            else self.directory.path / self.tests_directory_name,
            underlay=test_directories[1] if len(test_directories) > 1 else None,
            path=f"/{self.tests_directory_name}",
            timeout_sec=table.timeout_sec,
            user=table.user,
            env=table.env,
            collect=[
                self._sandbox_converter.build_command(command, _DEFAULT_COLLECT_TIMEOUT_SEC)
                for command in table.collect
            ],
            pytest_plugins=table.pytest_plugins,
            may_change=may_change,
            **self._build_network_fields(table, sandbox_table),
            **fields,
        )

    def read_verifier_defaults(self) -> dict[str, Any]:
        """Return the `Verifier` fields that are specific to the format."""
        return {"autoload_plugins": True}

    def _build_separate_verifier_fields(
        self, table: VerifierTable, test_directories: list[Path]
    ) -> dict[str, Any]:
        """Return the `Verifier` fields for a separate sandbox.

        Its image is the verifier's `docker_image`, else built from `test_directories`, else the agent's.
        """
        if any((path / COMPOSE_FILE_NAME).exists() for path in test_directories):
            self.skip_reasons.add_unsupported(
                f"tests/{COMPOSE_FILE_NAME}", "a separate verifier cannot have sidecars"
            )
        build_context = next((path for path in test_directories if (path / "Dockerfile").exists()), None)
        image_fields: dict[str, Any] = {}
        if table.environment and table.environment.docker_image:
            image_fields = {"image": table.environment.docker_image}
        elif build_context:
            image_fields = {"context": build_context}
        has_dedicated_image = bool(image_fields)
        agent_environment = self._build_environment()
        if not has_dedicated_image:
            if agent_environment.compose and not (agent_environment.image or agent_environment.context):
                self.skip_reasons.add_unsupported(
                    "environment_mode", "a separate verifier cannot use the image from a Compose file"
                )
            image_fields = {
                name: getattr(agent_environment, name)
                for name in ("image", "context", "files", "strip_skills")
            }
        sandbox_fields = self._sandbox_converter.build_sandbox_fields(
            table.environment or self.config.environment
        )
        environment = Environment(**sandbox_fields, **image_fields)
        return {"sees": "artifacts", "environment": environment, "baked": has_dedicated_image}

    def _build_oracle(self, prefix: str) -> Oracle | None:
        name = prefix + self.solution_directory_name
        if not self.directory.find_path(f"{name}/solve.sh"):
            return None
        return Oracle(
            folder=self._find_upload_directory(name),
            path=f"/{self.solution_directory_name}",
            env={"DEBIAN_FRONTEND": "noninteractive"} | self.config.solution.env,
            timeout_sec=self.config.solution.timeout_sec,
            as_image_user=self.default_agent_user is not None,
        )

    def _find_upload_directory(self, name: str) -> Path | None:
        """Return the directory `name`, which is uploaded in full, or None if it does not exist.

        Record a skip reason if a .harborignore in it excludes an existing file.
        """
        path = self.directory.find_path(name)
        if path is None:
            return None
        for ignore_file in path.rglob(".harborignore"):
            if _excludes_existing_files(ignore_file):
                self.skip_reasons.add_unsupported(
                    f"{name}/.harborignore",
                    "the directory is copied in full; delete the files that it excludes",
                )
        return path


def _excludes_existing_files(ignore_file: Path) -> bool:
    """Return True if the last path component of a pattern in `ignore_file` matches a file below it."""
    patterns = [
        line.strip() for line in read_text(ignore_file).split("\n") if not line.startswith(("#", "!"))
    ]
    globs = {
        os.path.basename(pattern.rstrip("/*")).replace("**", "*") or "*" for pattern in patterns if pattern
    }
    return any(any(ignore_file.parent.rglob(glob)) for glob in globs - _HARMLESS_IGNORE_GLOBS)
