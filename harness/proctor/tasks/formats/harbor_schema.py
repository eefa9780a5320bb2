"""The schema of Harbor's task.toml, and the keys that BenchFlow's task.md adds to it."""

# ruff: noqa: RUF012 (pydantic copies the defaults)

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from proctor.tasks.model import (
    AllowedHosts,
    Count,
    FrozenModel,
    Healthcheck,
    NetworkMode,
    Seconds,
    share_default,
)

_MEGABYTES_PER_UNIT = {"K": 1 / 1024, "M": 1, "G": 1024}


def _parse_megabytes(size: object) -> object:
    """Convert a string such as `1.5G` to megabytes. Return any other value unchanged, for pydantic."""
    if not isinstance(size, str) or size.isdecimal():
        return size
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([KMG])I?B?", size.strip().upper())):
        raise ValueError(f'{size!r:.60} is not a size; write one such as "2G" or "512M"')
    return int(float(match[1]) * _MEGABYTES_PER_UNIT[match[2]])


def _convert_uid_to_string(user: object) -> object:
    return str(user) if type(user) is int else user


MemoryMb = Annotated[int, Field(ge=32), BeforeValidator(_parse_megabytes)]
StorageMb = Annotated[Count, BeforeValidator(_parse_megabytes)]
UserName = Annotated[str | None, BeforeValidator(_convert_uid_to_string)]
StringMap = dict[str, str]


class NetworkTable(FrozenModel):
    network_mode: NetworkMode | Literal["denylist"] | None = None
    allowed_hosts: AllowedHosts | None = None


class CommandTable(FrozenModel):
    """An entry of `setup_commands` or `collect`."""

    command: str
    service: str = "main"
    timeout_sec: Seconds | None = None
    user: UserName = None
    cwd: str | None = None
    env: StringMap = {}
    host_lock: Any = None
    capture_dir: Any = None
    capture_dir_b64_env: Any = None
    capture_dir_b64_env_file_var: Any = None


class ServerTable(FrozenModel):
    name: str
    transport: Literal["sse", "stdio", "streamable-http", "http"] = "sse"
    url: str | None = None
    command: str | None = None
    args: list[str] = []
    headers: StringMap = {}
    cwd: str | None = None
    env: StringMap = {}
    tools: list[str] | None = None
    include_tags: Any = None
    exclude_tags: Any = None


class SandboxTable(NetworkTable):
    docker_image: str | None = None
    build_timeout_sec: Seconds = 600
    cpus: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    memory_mb: MemoryMb | None = None
    storage_mb: StorageMb | None = None
    memory: MemoryMb | None = None
    storage: StorageMb | None = None
    workdir: str | None = Field(None, pattern="^/")
    env: StringMap = {}
    allow_internet: bool | None = None
    skills_dir: str | None = None
    healthcheck: Healthcheck | None = None
    mcp_servers: list[ServerTable] = []
    setup_commands: list[CommandTable] = []
    bugswarm_image_tag: Any = None
    os: str = "linux"
    gpus: int | None = None
    gpu_types: Any = None
    tpu: Any = None
    blocked_hosts: Any = None
    blocked_urls: Any = None


class AgentTable(NetworkTable):
    timeout_sec: Seconds | None = None
    user: UserName = None
    prompt_prefix: str | None = None


class HardeningTable(FrozenModel):
    cleanup_conftests: bool = True


class VerifierTable(NetworkTable):
    timeout_sec: Seconds = 600
    user: UserName = None
    env: StringMap = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: SandboxTable | None = None
    collect: list[CommandTable] = []
    type: str = "test-script"
    service: str = "main"
    pytest_plugins: list[str] = []
    reward_range: tuple[float, float] | None = None
    hardening: HardeningTable = share_default(HardeningTable)
    judge: Any = None
    memory: Any = None


class SolutionTable(FrozenModel):
    env: StringMap = {}
    timeout_sec: Seconds | None = None


class ArtifactTable(FrozenModel):
    source: str = Field(min_length=1)
    destination: str | None = None
    exclude: list[str] = []
    service: str | None = None


class StepTable(FrozenModel):
    name: str = Field(pattern=r"^[^./\\\x00][^/\\\x00]*$")
    agent: AgentTable = share_default(AgentTable)
    verifier: VerifierTable = share_default(VerifierTable)
    min_reward: float | dict[str, float] | None = None
    healthcheck: Healthcheck | None = None
    artifacts: list[str | ArtifactTable] = []


class PackageTable(FrozenModel):
    """The `[task]` table."""

    name: Any = None
    version: Any = None
    authors: Any = None
    description: str = ""
    keywords: list[str] = []


class HarborConfig(FrozenModel):
    schema_version: Any = None
    version: Any = None
    source: Any = None
    task: PackageTable = share_default(PackageTable)
    metadata: dict[str, Any] = {}
    agent: AgentTable = share_default(AgentTable)
    verifier: VerifierTable = share_default(VerifierTable)
    environment: SandboxTable = share_default(SandboxTable)
    solution: SolutionTable = share_default(SolutionTable)
    artifacts: list[str | ArtifactTable] = []
    steps: list[StepTable] | None = None
    multi_step_reward_strategy: Literal["mean", "final"] | None = None


class ProctorMetadata(FrozenModel):
    """`metadata.proctor`, which Harbor and BenchFlow ignore."""

    sees: Literal["filesystem", "container"] = "filesystem"
    may_change: list[str] = []


class BenchFlowSandboxTable(SandboxTable):
    image: str | None = None


class BenchFlowVerifierTable(VerifierTable):
    sandbox_mode: Literal["shared", "separate"] | None = None
    sandbox: BenchFlowSandboxTable | None = None


class BenchFlowConfig(HarborConfig):
    name: Any = None
    image: str | None = None
    sandbox: BenchFlowSandboxTable | None = None
    environment: BenchFlowSandboxTable = share_default(BenchFlowSandboxTable)
    verifier: BenchFlowVerifierTable = share_default(BenchFlowVerifierTable)
    oracle: SolutionTable | None = None
    benchflow: dict[str, Any] = {}
    agents: Any = None
    scenes: Any = None
    user: Any = None
    reward: Any = None
    profile: Any = None
    profiles: Any = None


def get_overrides(table: NetworkTable) -> dict[str, Any]:
    """Return the explicitly set fields of a step's `table`. `network_mode` also resets `allowed_hosts`."""
    overrides = {name: getattr(table, name) for name in table.model_fields_set}
    if table.network_mode:
        overrides["allowed_hosts"] = table.allowed_hosts
    return overrides


def merge_verifier_tables(task_table: VerifierTable, step_table: VerifierTable) -> VerifierTable:
    """Return the effective verifier settings of a step."""
    overrides = get_overrides(step_table) | {
        "env": task_table.env | step_table.env,
        "collect": task_table.collect + step_table.collect,
        # In Harbor, a step's verifier has the default timeout, and does not inherit the task's.
        "timeout_sec": step_table.timeout_sec,
    }
    if step_table.environment and not step_table.environment_mode:
        overrides["environment_mode"] = "separate"
    return task_table.model_copy(update=overrides)


def is_separate_verifier(table: VerifierTable) -> bool:
    if table.environment_mode:
        return table.environment_mode == "separate"
    return table.environment is not None
