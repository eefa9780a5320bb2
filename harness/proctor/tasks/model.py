"""The `Task` model that every file format is loaded into.

Field names and non-default values are hashed into digests, so renaming a field invalidates every baseline.
"""

from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from proctor.tasks.host_rules import HostRule
from proctor_mocks.caching_model import CachingModel
from proctor_mocks.tools import Tool
from proctor_verifier.expected import Expected, MetricName, Scoring

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Rate = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
NetworkMode = Literal["no-network", "allowlist", "public"]

AGENT_USER = "agent"
"""The unprivileged user that Proctor adds to an image."""
MAIN_SERVICE = "main"
"""The Compose service in which the agent runs."""


def _validate_host_rule(entry: str) -> str:
    HostRule.parse(entry)
    return entry


AllowedHosts = list[Annotated[str, AfterValidator(_validate_host_rule)]]


class FrozenModel(CachingModel):
    """The base of the task models: immutable, and rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def share_default(model: Callable[[], BaseModel], description: str | None = None) -> Any:
    """Return a field whose default is one frozen instance of `model`, which is created on first use."""
    get_default = cache(model)
    return Field(default_factory=lambda: get_default(), description=description)


class Thresholds(Scoring):
    """The thresholds that a suite must meet for exit code 0, and the scoring settings of its trials."""

    pass_rate: Rate | None = Field(
        default=None, description="The minimum fraction of tasks that pass; 1 if there is no baseline."
    )
    max_error_rate: Rate = Field(default=0.0, description="The maximum fraction of ungraded tasks.")
    fail_on_regression: bool = Field(
        default=True, description="Fail if the results are worse than the baseline's, or a task is gone."
    )
    max_score_drop: Rate | None = Field(
        default=None, description="The maximum decrease in pass rate from the baseline."
    )
    max_cost_usd: float | None = Field(default=None, ge=0, description="The maximum total cost of the suite.")
    max_p95_latency_ms: float | None = Field(
        default=None, ge=0, description="The maximum 95th percentile of the agent's duration."
    )
    metrics: dict[MetricName, Annotated[float, Field(allow_inf_nan=False)]] = Field(
        default={}, description="The minimum mean of each named metric."
    )


class Message(FrozenModel):
    role: Literal["system", "user", "assistant"]
    content: str


class Resources(FrozenModel):
    """The resource limits of a task's sandboxes."""

    cpus: Annotated[float, Field(gt=0)] | None = None
    memory_mb: Annotated[int, Field(ge=32)] = 2048
    storage_mb: Count = 10240
    processes: Annotated[int, Field(ge=8)] = 512
    build_timeout_sec: Seconds = 600


class Healthcheck(FrozenModel):
    """A command that must succeed before the agent starts. The fields have Docker's semantics."""

    command: str
    interval_sec: float = 5
    timeout_sec: Seconds = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class TaskCommand(FrozenModel):
    """A shell command that the task runs in the agent's sandbox."""

    command: str
    timeout_sec: Seconds = 600
    user: str | None = None
    """None selects the image's user."""


class Compose(FrozenModel):
    """The validated, interpolated parts of a Compose file that `Environment` cannot express."""

    MAIN_IMAGE: ClassVar[str] = "proctor-main"
    """The placeholder for the task's image in `project`."""

    folder: Path
    """The directory that contains the Compose file."""
    project: dict[str, Any] = {}
    """The services, networks and volumes. Empty if the task does not need Compose."""
    seeds: dict[str, Path] = {}
    """The task directory that each volume is initialized from, by volume name."""
    mounts: list[dict[str, Any]] = []
    """The agent's volumes, in Compose's long syntax."""
    build: dict[str, Any] = {}
    """The `dockerfile`, `target` and `args` with which the agent's image is built."""
    shm_size: int | None = None
    servers: dict[str, list[int]] = {}
    """The ports of the task's MCP servers, by hostname. The agent may reach them only via the gateway."""


class TaskServer(FrozenModel):
    """An MCP server that the task provides: a `url` on the sandbox's network, or a `command` to run."""

    name: str
    transport: Literal["streamable-http", "sse", "stdio"]
    url: str = ""
    headers: dict[str, str] = {}
    command: list[str] = []
    workdir: str | None = None
    env: dict[str, str] = {}
    tools: list[str] | None = None
    """The tools to expose. None exposes all of them."""


class Environment(Resources):
    """A sandbox's image and initial state. Without `context` or `image`, it uses the default image."""

    context: Path | None = None
    """A build context: a directory with a Dockerfile."""
    image: str | None = None
    files: Path | None = None
    """A directory whose contents are copied to the working directory."""
    requirements: Path | None = None
    workdir: str | None = None
    """None selects the image's working directory, or `spare_workdir` if it has none."""
    spare_workdir: str = "/app"
    env: dict[str, str] = {}
    run_entrypoint: bool = False
    """Whether the image's ENTRYPOINT runs concurrently with the agent."""
    setup: list[TaskCommand] = []
    healthcheck: Healthcheck | None = None
    skills: str | None = None
    """The sandbox path of the agent's skills."""
    skills_source: Path | None = None
    """A host directory that is copied to `skills`."""
    strip_skills: bool = False
    """Whether `context` is built without its skills/ directory."""
    compose: Compose | None = None


class PhaseSettings(FrozenModel):
    """The timeout, user, network and environment variables of the agent or the verifier."""

    timeout_sec: Seconds = 600
    user: str | None = Field(
        default=AGENT_USER, description="A user name or UID; null selects the image's user."
    )
    network_mode: NetworkMode = Field(
        default="no-network", description="Network access, in addition to the gateway."
    )
    allowed_hosts: AllowedHosts = Field(default=[], description="The hosts for `network_mode: allowlist`.")
    env: dict[str, str] = {}


class Verifier(PhaseSettings):
    """A verifier script: `test.sh` in `folder`, or else its `test_*.py` files."""

    folder: Path
    user: str | None = "root"
    requirements: Path | None = None
    pytest_plugins: list[str] = []
    sees: Literal["work", "artifacts", "filesystem", "container"] = "work"
    """The agent output that the verifier receives: the working directory and artifacts (`work`), only the
    artifacts, all file changes with the services still running (`filesystem`), or shared directories too."""
    may_change: list[str] = []
    """Glob patterns of programs and hooks that grading uses, but that the agent is allowed to modify."""
    path: str = "/verifier"
    """The sandbox path of `folder`."""
    workdir: str | None = None
    """The script's working directory. None selects the agent's."""
    underlay: Path | None = None
    """A directory that is copied to `path` before `folder`."""
    environment: Environment | None = None
    """With `sees: artifacts`, the environment of the verifier's separate sandbox."""
    baked: bool = False
    """Whether the image of `environment` already contains the tests."""
    collect: list[TaskCommand] = []
    """Commands that run after the agent, before its files are collected."""
    reward_range: tuple[float, float] = (0, 1)
    autoload_plugins: bool = False


class OracleCall(FrozenModel):
    tool: str
    args: dict[str, Any] = {}
    headers: dict[Annotated[str, AfterValidator(str.lower)], str] = {}


class Oracle(FrozenModel):
    """The reference solution: calls and an answer, or `solve.sh` in `folder`."""

    calls: list[OracleCall] = []
    answer: str = ""
    folder: Path | None = None
    env: dict[str, str] = {}
    path: str = "/oracle"
    """The sandbox path of `folder`."""
    as_image_user: bool = False
    """Whether it runs as the image's user, instead of the agent's user."""
    timeout_sec: Seconds | None = None
    """None selects the agent's timeout."""
    refusal: str | None = None
    """The skip reason, if the oracle cannot run but other agents can."""


class Artifact(FrozenModel):
    source: str
    """A file or directory in the sandbox: absolute, or relative to the working directory."""
    expected: Path | None = None
    """A file on the host that the report compares it with."""


class UserSettings(FrozenModel):
    """The user that answers the agent's questions: scripted `replies`, or a `persona` for a model."""

    replies: list[str] = []
    persona: str | None = None
    calls: dict[str, list[OracleCall]] = {}
    """The calls that the user makes before a scripted reply, by that reply's number."""


class Step(FrozenModel):
    """One step of a multi-step task. Steps run in order in one sandbox, each with its own verifier."""

    name: str
    prompt: str
    agent: PhaseSettings
    verifier: Verifier
    oracle: Oracle | None = None
    files: Path | None = None
    """A directory that is copied to the working directory before the step. Its `setup.sh` is run."""
    healthcheck: Healthcheck | None = None
    artifacts: list[Artifact] | None = None
    min_reward: float | None = None
    """If the step's reward is below this value, the remaining steps are skipped."""


class Task(FrozenModel):
    """A loaded task: its prompt, tools, environment, checks and reference solution."""

    id: str
    suite: str
    format: str = "proctor"
    """The name of the file format, for display only."""
    source: Path
    """The task's directory, or the suite file that contains it."""
    line: int | None = None
    digest: str
    """A hash of every field that can affect a result."""
    setup_digest: str = ""
    """A hash of the fields that the agent can observe: `digest` without the grading fields."""
    refusal: str | None = None
    """The skip reason of the task's trials, if it cannot run as written."""
    has_soft_limits: bool = False
    """Whether, as in Harbor, an agent may recover from reaching `memory_mb` or `storage_mb`."""
    expected_memory_mb: int | None = None
    """The memory to reserve for a trial, if the format's default `memory_mb` is no estimate of its use."""

    description: str = ""
    tags: list[str] = []
    difficulty: str | None = None
    metadata: dict[str, Any] = {}
    """The author's metadata. The agent does not receive it."""
    baseline_vars: dict[str, Any] | None = None
    """The `vars` under which a supereval baseline.json lists this case."""
    attempts: Count = 1
    required_passes: Count | None = None
    """None requires every attempt to pass."""

    prompt: str
    """Empty if the user's persona opens the conversation."""
    system: str | None = None
    messages: list[Message] = []
    now: str | None = None
    context: dict[str, Any] = {}
    """Additional input for the agent, in /task.json."""

    tools: dict[str, Tool] = {}
    servers: list[TaskServer] = []
    state: Any = None
    user: UserSettings | None = None
    user_tools: dict[str, Tool] = {}
    """The tools that only the simulated user can call. They share the state."""

    environment: Environment = share_default(Environment)
    agent: PhaseSettings = share_default(PhaseSettings)
    artifacts: list[Artifact] | None = None
    """None selects the new and changed files of the working directory."""

    expected: Expected | None = None
    verifier: Verifier | None = None
    reward: Literal["binary", "partial"] = "binary"
    thresholds: Thresholds = share_default(Thresholds)
    oracle: Oracle | None = None
    steps: list[Step] = []
    """If not empty, `prompt`, `agent`, `verifier` and `oracle` are those of the first step."""
    step_reward: Literal["mean", "final"] = "mean"

    @property
    def all_tools(self) -> dict[str, Tool]:
        return self.tools | self.user_tools if self.user_tools else self.tools

    @cached_property
    def has_python_tools(self) -> bool:
        return any(tool.python for tool in self.all_tools.values())

    @cached_property
    def allowed_hosts(self) -> list[str]:
        """The `allowed_hosts` of the agent and the verifier, in every step."""
        steps: list[Task | Step] = [*self.steps] or [self]
        phases = [phase for step in steps for phase in (step.agent, step.verifier) if phase]
        return [entry for phase in phases for entry in phase.allowed_hosts]

    @property
    def key(self) -> str:
        return f"{self.suite}/{self.id}"

    @property
    def source_directory(self) -> Path:
        """The directory with the task's checks and oracle, which a sandbox must not expose."""
        return self.source if self.line is None else self.source.parent
