"""The keys of a Compose file that Proctor interprets. All other keys are kept in `model_extra`."""

import re
import shlex
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_SIZE_PATTERN = re.compile(r"(\d{1,15}(?:\.\d+)?) *([kmg])i?b?")
_BYTES_PER_UNIT = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def _parse_byte_size(size: object) -> object:
    """Convert a string such as `1.5g` to bytes. Return any other value unchanged, for pydantic."""
    if isinstance(size, str) and (match := _SIZE_PATTERN.fullmatch(size.lower())):
        return int(float(match[1]) * _BYTES_PER_UNIT[match[2]])
    return size


def _validate_path(path: str) -> str:
    if "\0" in path:
        raise ValueError(f"the path {path!r:.60} contains a NUL character; remove it")
    return path


def _split_command(command: object) -> object:
    return shlex.split(command) if isinstance(command, str) else command


def _get_container_port(mapping: object) -> object:
    """Return the `PORT[-PORT][/PROTOCOL]` in the container of an entry of `ports`, in either syntax."""
    if isinstance(mapping, dict):
        return f"{mapping.get('target')}/{mapping.get('protocol', 'tcp')}"
    return str(mapping).rpartition(":")[2]


ContainerPort = Annotated[
    str, Field(pattern=r"^\d{1,5}(-\d{1,5})?(/\w+)?$"), BeforeValidator(_get_container_port)
]
PathString = Annotated[str, AfterValidator(_validate_path)]
ByteSize = Annotated[int | None, BeforeValidator(_parse_byte_size)]
Argv = Annotated[list[str] | None, BeforeValidator(_split_command)]
Assignments = list[str] | dict[str, Any]
CpuCount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class ExtensibleModel(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class BuildConfig(ExtensibleModel):
    context: PathString = "."
    dockerfile: PathString = "Dockerfile"
    target: str | None = None
    args: Assignments = {}

    @model_validator(mode="before")
    @classmethod
    def _expand_short_syntax(cls, value: Any) -> Any:
        return {"context": value} if isinstance(value, str) else value


class TmpfsOptions(ExtensibleModel):
    size: ByteSize = None


class VolumeMount(ExtensibleModel):
    model_config = ConfigDict(extra="ignore")

    type: str = "volume"
    source: PathString = ""
    target: str
    read_only: bool = False
    tmpfs: TmpfsOptions = Field(default_factory=TmpfsOptions)

    @model_validator(mode="before")
    @classmethod
    def _expand_short_syntax(cls, value: Any) -> Any:
        """Convert a string of the form `TARGET` or `SOURCE:TARGET[:MODES]` to a mapping."""
        if not isinstance(value, str):
            return value
        if ":" not in value:
            return {"target": value}
        source, target, *modes = value.split(":")
        return {
            "type": "volume" if re.fullmatch(r"\w[\w.-]*", source) else "bind",
            "source": source,
            "target": target,
            "read_only": "ro" in ",".join(modes).split(","),
        }


class ComposeLimits(ExtensibleModel):
    cpus: CpuCount = 0
    memory: ByteSize = None
    pids: int = 0


class DeployResources(ExtensibleModel):
    limits: ComposeLimits = Field(default_factory=ComposeLimits)
    reservations: dict[str, Any] = {}


class DeployConfig(ExtensibleModel):
    resources: DeployResources = Field(default_factory=DeployResources)


class NetworkAttachment(ExtensibleModel):
    aliases: list[str] | None = None


class ComposeService(ExtensibleModel):
    image: str | None = None
    build: BuildConfig | None = None
    command: Argv = None
    entrypoint: Argv = None
    container_name: str | None = None
    environment: Assignments = {}
    env_file: list[PathString] | PathString = []
    volumes: list[VolumeMount] = []
    tmpfs: list[PathString] | PathString = []
    ports: list[ContainerPort] = []
    network_mode: str | None = None
    networks: list[str] | dict[str, NetworkAttachment | None] = []
    profiles: list[str] = []
    deploy: DeployConfig = Field(default_factory=DeployConfig)
    cpus: CpuCount = 0
    mem_limit: ByteSize = None
    pids_limit: int = 0
    shm_size: ByteSize = None


class ComposeFile(ExtensibleModel):
    services: dict[str, ComposeService | None] = {}
    networks: dict[str, dict[str, Any] | None] = {}
    volumes: dict[str, dict[str, Any] | None] = {}
