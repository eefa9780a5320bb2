"""An agent that is a program in the sandbox: `--agent-cmd`, an agent file, or `module:Class`."""

import copy
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints

from proctor.agents.base import Agent, AgentContext, AgentResult
from proctor.agents.files import AgentFileSnapshot
from proctor.errors import UsageError
from proctor.models.providers import split_model_name
from proctor.sandbox.bundle import read_host_files
from proctor.tasks.model import FrozenModel, Task
from proctor.tasks.naming import sanitize_name
from proctor.tasks.parsing.document import Document, read_document
from proctor.utils.digest import hash_value
from proctor.utils.phrases import format_name_list

ENTRY_POINT_PATTERN = re.compile(r"\w+(\.\w+)*:\w+")
SHIPPED_AGENTS_DIRECTORY = Path(__file__).with_name("shipped")
_GATEWAY_VARIABLE_PATTERN = re.compile(r"PROCTOR_URL|(OPENAI|ANTHROPIC)_(API_KEY|AUTH_TOKEN|BASE_URL)")


def _wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


StringList = Annotated[
    list[Annotated[str, StringConstraints(min_length=1)]], BeforeValidator(_wrap_string_in_list)
]


class AgentFile(FrozenModel):
    name: str | None = None
    command: str | None = None
    entry_point: str | None = None
    files: StringList = Field(default=[])
    install: StringList | None = None
    env: dict[str, str] = Field(default={})
    pass_env: StringList = Field(default=[])
    provider: Literal["openai", "anthropic"] | None = None
    """The only protocol that the agent supports. If set, --model is required."""


class CommandAgent(Agent):
    def __init__(self, name: str, spec: AgentFile, sources: Mapping[str, Path]) -> None:
        """`sources` maps each path under /agent to the host file or directory to copy there."""
        self.name = name
        self.spec = spec
        self._snapshot = AgentFileSnapshot(sanitize_name(name), sources)
        self.layers = self._snapshot.build_layers(spec.install)
        if private_paths := sorted(map(os.path.relpath, self._snapshot.private_paths)):
            self.warning = (
                f"Not copied to /agent, as credentials or recordings: {format_name_list(private_paths, 20)}. "
                "To copy one, list it in the `files` of an agent file."
            )
        self.secrets = {variable: os.environ[variable] for variable in spec.pass_env}
        self.env = {**spec.env, **self.secrets}
        self.digest = hash_value([spec.model_dump(exclude_defaults=True), self._snapshot.digest])

    @classmethod
    def from_command(cls, command: str, directory: Path | None) -> Self:
        return cls("command", AgentFile(command=command), {".": directory} if directory else {})

    @classmethod
    def from_class(cls, entry_point: str, directory: Path | None) -> Self:
        """Without `directory`, copy only the class's package: the rest of a project may contain the tasks."""
        class_name = entry_point.partition(":")[2]
        sources = {".": directory} if directory else _find_package_sources(entry_point)
        return cls(class_name, AgentFile(entry_point=entry_point), sources)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        document = read_document(path)
        spec = document.validate(AgentFile)
        if bool(spec.command) == bool(spec.entry_point):
            raise document.build_error(
                "an agent file must set exactly one of `command` or `entry_point`; "
                f"got {'both' if spec.command else 'neither'}"
            )
        if spec.entry_point and not ENTRY_POINT_PATTERN.fullmatch(spec.entry_point):
            raise document["entry_point"].build_error(
                f"`entry_point` must have the form package.module:Class, got {spec.entry_point!r}"
            )
        _validate_variables(document, spec)
        sources = _resolve_sources(document, spec, path.parent)
        default_name = path.resolve().parent.name if path.stem == "agent" else path.stem
        return cls(spec.name or default_name, spec, sources)

    def bind_models(self, model_names: Sequence[str]) -> list[Self]:
        """Return a copy of the agent for each of `model_names`, or the agent itself if there are none."""
        if model_names:
            return [self._bind_model(model_name) for model_name in model_names]
        if self.spec.provider:
            raise UsageError(f"--agent {self.name} requires a model; add --model NAME")
        return [self]

    def _bind_model(self, model_name: str) -> Self:
        provider, model = split_model_name(model_name)
        expected_provider = self.spec.provider
        if expected_provider and provider != expected_provider:
            raise UsageError(
                f"--agent {self.name} supports only the {expected_provider} protocol; if the server at "
                f"{expected_provider.upper()}_BASE_URL has this model, "
                f"use --model {expected_provider}/{model}"
            )
        agent = copy.copy(self)
        agent.name = f"{self.name}@{model_name}"
        agent.model = model_name
        agent.env = self.env | {"PROCTOR_MODEL": model}
        return agent

    def get_skip_reason(self, task: Task) -> str | None:
        if source := self._snapshot.find_source_containing(task.source):
            return (
                f"the agent's files ({source}) contain this task and its expected answers; move the agent "
                "to a separate directory, or list its `files` in an agent file"
            )
        return None

    async def run_task(self, context: AgentContext) -> AgentResult:
        assert context.sandbox
        env = dict(self.env)
        if context.task.environment.skills:
            env["PROCTOR_SKILLS"] = context.task.environment.skills
        if self.spec.command:
            return await context.run_command(["/bin/sh", "-c", self.spec.command], env)
        launcher = read_host_files(SHIPPED_AGENTS_DIRECTORY / "run_class.py", "/opt/proctor")
        await context.sandbox.upload_files(launcher)
        argv = ["python3", "/opt/proctor/run_class.py", str(self.spec.entry_point)]
        return await context.run_command(argv, env)


def _find_package_sources(entry_point: str) -> dict[str, Path]:
    """Return the top-level package of `entry_point`, from . or src/, and requirements.txt if it exists."""
    package = entry_point.partition(":")[0].partition(".")[0]
    candidates = [Path(root, name) for root in (".", "src") for name in (package, f"{package}.py")]
    package_path = next((path for path in candidates if path.exists()), None)
    if not package_path:
        raise UsageError(
            f"--agent {entry_point}: neither {package}.py nor {package}/ exists in the working directory "
            "or in src/; pass the directory that contains it as --agent-dir"
        )
    return {path.name: path for path in (package_path, Path("requirements.txt")) if path.exists()}


def _resolve_sources(document: Document, spec: AgentFile, directory: Path) -> dict[str, Path]:
    """Map the path under /agent of each entry of `spec.files` to its host path, relative to `directory`."""
    sources: dict[str, Path] = {}
    for index, entry in enumerate(spec.files):
        source = directory / entry
        if not os.path.exists(source):
            raise document.find_nearest("files", index).build_error(
                f"{source} does not exist; paths in `files` are relative to the agent file"
            )
        destination = posixpath.normpath(entry)
        if destination.startswith(("/", "..")):
            destination = source.resolve().name
        if sources.setdefault(destination, source).resolve() != source.resolve():
            raise document.find_nearest("files", index).build_error(
                f"two entries of `files` map to /agent/{destination}; rename one"
            )
    return sources


def _validate_variables(document: Document, spec: AgentFile) -> None:
    """Raise TaskFileError if a variable in `env` or `pass_env` is invalid, unset or exposes a key."""
    secrets = {
        value for name, value in os.environ.items() if _GATEWAY_VARIABLE_PATTERN.fullmatch(name) and value
    }
    nodes = {name: document.find_nearest("pass_env", index) for index, name in enumerate(spec.pass_env)}
    nodes |= {name: document["env"][name] for name in spec.env}
    for name, node in nodes.items():
        if not name.isidentifier():
            raise node.build_error(f"{name!r} is not a valid variable name; use letters, digits and _")
        if _GATEWAY_VARIABLE_PATTERN.fullmatch(name):
            raise node.build_error(f"the gateway sets {name}, so that real keys stay on the host; remove it")
        if name in spec.pass_env:
            if name not in os.environ:
                raise node.build_error(f"{name} is not set; export it, or remove it from `pass_env`")
            if os.environ[name] in secrets:
                raise node.build_error(
                    f"{name} contains the provider's key or URL, which must stay on the host; "
                    "remove it from `pass_env`"
                )
