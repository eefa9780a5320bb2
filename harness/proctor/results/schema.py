"""The schemas of `run.json`, `result.json` and `baseline.json`. Field names are part of the file formats."""

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal, get_args

from pydantic import Field

from proctor.results.rollout import Rollout
from proctor.tasks.model import Message, Thresholds
from proctor.utils.stored_models import SCHEMA_VERSION, StoredModel, load_stored_model
from proctor_verifier.evidence import Check

MAX_TRIALS = 1_000_000
BASELINE_DIGEST_LENGTH = 16
CONFIRMATIONS_DIRECTORY = "confirmations"
"""The subdirectory of a run that has the `trials/` of its extra attempts."""
GATE_VERSION = 2
"""Version 1, of releases before 0.3.0, checks only each task's status against the baseline."""
REWARD_DECIMALS = 3
"""The precision of a mean reward in a baseline."""

Status = Literal["passed", "failed", "error", "cancelled", "skipped"]
STATUSES: tuple[Status, ...] = get_args(Status)


class EarlierVerdict(StoredModel):
    """A verdict that regrading replaced at the time `until`."""

    until: datetime
    status: Status
    reward: float | None
    checks: list[Check]
    scores: dict[str, float]
    reason: str | None
    digest: str
    """The digest of the task that produced this verdict."""


class TrialResult(StoredModel):
    """`result.json`: the result of one attempt at one task by one agent."""

    schema_version: int = SCHEMA_VERSION
    agent: str
    suite: str
    task: str
    attempt: int
    status: Status
    reward: float | None = None
    """None unless the trial was graded."""
    sandbox: str
    checks: list[Check] = Field(default_factory=list)
    scores: dict[str, float] = Field(default_factory=dict)
    not_run: list[str] = Field(default_factory=list)
    """The optional checks that were skipped because no judge was configured."""
    reason: str | None = None
    """Why the trial was not graded, or how the agent failed."""
    error_origin: str | None = None
    """For the status `error`, the exception's class and the line that raised it. Reports group by it."""
    image: str | None = None
    started_at: datetime
    duration_ms: float = 0
    latency_ms: float | None = None
    """The duration of the agent phase only."""
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    retries: int = 0
    retry_reason: str | None = None
    """The fault that caused the last retry."""
    earlier: list[EarlierVerdict] = Field(default_factory=list)
    """The verdicts that regrading replaced, oldest first."""
    machine_failed: bool = Field(False, exclude=True)
    """Whether the failure is specific to this machine, so that another might succeed. Not stored."""
    verifier_failed: bool = Field(False, exclude=True)
    """Whether a VerifierError caused the `error` status. Not stored."""
    is_confirmation: bool = Field(False, exclude=True)
    """Whether this is an extra attempt, which only the gate reads. Its directory implies it."""

    @cached_property
    def source_path(self) -> str | None:
        """The `result.json` that this was loaded from. The loader sets it, and equality ignores it."""
        return None

    @cached_property
    def rollout(self) -> Rollout | None:
        """Set with --token-ids, and in a run that writes no files. A stored one is loaded on first use."""
        path = Path(self.source_path).with_name("rollout.json") if self.source_path else None
        return load_stored_model(Rollout, path) if path and path.is_file() else None

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.agent, self.suite, self.task, self.attempt

    @property
    def folder(self) -> PurePosixPath:
        """The trial directory, relative to the run directory."""
        directory = get_trial_directory(*self.key)
        return CONFIRMATIONS_DIRECTORY / directory if self.is_confirmation else directory

    @property
    def execution_key(self) -> tuple[object, ...]:
        """Distinguishes the executions of a trial that --resume ran again."""
        return self.key, self.started_at

    def add_usage(self, input_tokens: int, output_tokens: int, cost_usd: float | None) -> None:
        """Add the usage of another execution of this trial. The cost is None if either cost is unknown."""
        current_cost_usd = self.cost_usd if self.input_tokens else 0.0
        if current_cost_usd is None or cost_usd is None:
            self.cost_usd = None
        else:
            self.cost_usd = round(current_cost_usd + cost_usd, 10)
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens

    @property
    def why(self) -> list[str]:
        """Why the trial did not pass: `reason`, unless a check repeats it, and each failed check."""
        failed_checks = [check for check in self.checks if not check.passed]
        reasons = [f"{check.name}: {check.detail}" for check in failed_checks]
        if self.reason and all(check.detail != self.reason for check in failed_checks):
            reasons.insert(0, self.reason)
        return reasons


def get_trial_directory(agent: str, suite: str, task: str, attempt: int) -> PurePosixPath:
    """Return a trial's directory, relative to the run directory."""
    return PurePosixPath("trials", agent, suite, task, str(attempt))


class AgentRecord(StoredModel):
    name: str
    digest: str
    model: str | None = None
    imported_from: str | None = None
    """The `--trace` path, if `proctor grade` imported the agent's trials."""


class TaskRecord(StoredModel):
    """The fields of a task that reports, comparison and regrading need."""

    suite: str
    id: str
    digest: str
    source: str
    format: str
    prompt: str
    system: str | None = None
    messages: list[Message] = Field(default_factory=list)
    description: str = ""
    tags: list[str] = Field(default_factory=list)
    difficulty: str | None = None
    attempts: int
    required_passes: int
    setup_digest: str = ""
    script_digest: str | None = None
    checked_files: list[str] = Field(default_factory=list)
    """With `setup_digest` and `script_digest`, determines whether an edited task can be regraded."""
    metrics: list[str] = Field(default_factory=list)
    """The names of the task's `expected.metrics`."""
    label: str | None = None
    """The expected label of a classification task."""
    vars_digest: str | None = None
    """Identifies the task in a supereval baseline."""
    expected_files: dict[str, str] = Field(default_factory=dict)
    """Maps an artifact's `source` to its expected file, relative to the run directory."""
    seed: int | None = None
    """In a merged run, the seed of the task's shard."""

    @property
    def key(self) -> str:
        return f"{self.suite}/{self.id}"


@dataclass(frozen=True, slots=True)
class BaselineEntry:
    """One task's outcome in a baseline."""

    status: Status
    passes: int
    graded: int
    digest: str = ""
    """The first BASELINE_DIGEST_LENGTH characters of the task's digest, or empty if it is unknown."""
    reward: float | None = None
    """The mean reward of the graded trials, or None if it is unknown."""
    flaky: bool = False
    """Whether the task failed, and then passed an extra attempt. Its failure is not accepted."""
    source: str | None = None
    """The task's file or directory, relative to the working directory of the run."""

    @property
    def is_graded(self) -> bool:
        return self.status in ("passed", "failed")

    @property
    def has_partial_credit(self) -> bool:
        return bool(
            self.reward and self.graded and self.reward > round(self.passes / self.graded, REWARD_DECIMALS)
        )

    def __post_init__(self) -> None:
        if not 0 <= self.passes <= self.graded <= MAX_TRIALS:
            raise ValueError(
                f"expected 0 <= passes <= graded <= {MAX_TRIALS:,}, "
                f"got passes={self.passes} and graded={self.graded}"
            )
        if not 0 <= (self.reward or 0) <= 1:
            raise ValueError(f"expected a reward from 0 to 1, got {self.reward}")


class Baseline(StoredModel):
    schema_version: int = SCHEMA_VERSION
    run: str
    agents: dict[str, dict[str, BaselineEntry]]
    """Keyed by agent name, and then by "suite/task"."""


class RunRecord(StoredModel):
    """`run.json`: the configuration and state of a run."""

    schema_version: int = SCHEMA_VERSION
    id: str
    started_at: datetime
    finished_at: datetime | None = None
    seed: int
    sandbox: str
    options: dict[str, object] = Field(default_factory=dict)
    """The options that can affect results and that differ from the defaults."""
    agents: list[AgentRecord]
    thresholds: dict[str, Thresholds]
    """Keyed by suite id."""
    tasks: list[TaskRecord]
    paths: list[str] = Field(default_factory=list)
    """The paths that the tasks were loaded from, as passed to the command."""
    started_in: str = "."
    """The working directory of the command."""
    versions: dict[str, str] = Field(default_factory=dict)
    """Maps each suite that matched a saved version to the name of that version."""
    sharded_from: str | None = None
    """In a shard, a digest of the tasks of all shards."""
    regraded_at: list[datetime] = Field(default_factory=list)
    partial: bool = False
    """Whether a filter or a shard excluded any task."""
    baseline: Baseline | None = None
    stopped: Literal["interrupted", "timed out"] | None = None
    gate_version: int = 1
    """Selects the gate's rules, so that a stored run keeps its exit code."""
    resumed_errors: list[TrialResult] = Field(default_factory=list)
    """The `error` results that --resume found and ran again, oldest first."""

    @property
    def is_in_progress(self) -> bool:
        """Meaningful for the result of `RunStore.load_current_record`, which detects a killed run."""
        return not (self.finished_at or self.stopped)


def generate_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
