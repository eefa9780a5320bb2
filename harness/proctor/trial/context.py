"""The immutable inputs of a trial: its run's shared resources, its agent and task, and its steps."""

import os
import posixpath
import shlex
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from proctor.agents.base import Agent
from proctor.agents.reference import OracleAgent
from proctor.models.client import ModelClient
from proctor.models.pool import ProviderPool
from proctor.options import Options
from proctor.results.schema import get_trial_directory
from proctor.sandbox.base import Backend, Image
from proctor.tasks.host_rules import list_unapproved_hosts
from proctor.tasks.model import Step, Task
from proctor.tracing import RunTracer, TrialTrace
from proctor.trial.verification.oracle_outcome import OracleCache, OracleOutcome
from proctor.utils.redaction import NULL_REDACTOR, Redactor

_STEP_FIELDS = ("prompt", "agent", "verifier", "oracle", "artifacts")
"""The fields of a `Step` that override those of its `Task`."""


@dataclass(frozen=True)
class RunContext:
    """The options and resources that all trials of a run share."""

    options: Options
    output_directory: Path | None
    """None if the run writes no files."""
    seed: int
    backend: Backend | None
    """None if the run uses no sandbox."""
    tracing: RunTracer
    models: ProviderPool = field(default_factory=lambda: ProviderPool(Options()))
    oracle_cache: OracleCache = field(default_factory=OracleCache)
    keeps_rollouts: bool = False
    """Whether each result has a `rollout`, even without --token-ids."""


@dataclass(frozen=True)
class Trial:
    """One attempt at one task by one agent."""

    run_context: RunContext
    agent: Agent
    task: Task
    attempt: int
    recorded_outcome: OracleOutcome | None = None
    """The outcome to fill in, if this trial runs the oracle for `get_oracle_outcome`."""

    @property
    def is_oracle(self) -> bool:
        """Whether the agent is the task's oracle. A subclass may depart from it, so it does not count."""
        return type(self.agent) is OracleAgent

    @property
    def name(self) -> str:
        return f"{self.agent.name}/{self.task.key}/{self.attempt}"

    @property
    def has_directory(self) -> bool:
        return self.run_context.output_directory is not None

    @cached_property
    def directory(self) -> Path:
        assert self.run_context.output_directory
        relative_path = get_trial_directory(self.agent.name, self.task.suite, self.task.id, self.attempt)
        return self.run_context.output_directory / relative_path

    @property
    def redactor(self) -> Redactor:
        """Redacts the values of the agent's `pass_env` variables, and of those that --allow-env names."""
        allowed_names = self.run_context.options.allow_env
        if not (allowed_names or self.agent.secrets):
            return NULL_REDACTOR
        secrets = {name: os.environ[name] for name in allowed_names if name in os.environ}
        return _create_redactor(frozenset({**secrets, **self.agent.secrets}.items()))

    @property
    def steps(self) -> list["TrialStep"]:
        """The task's steps. A task that declares none is one unnamed step."""
        if not self.task.steps:
            return [TrialStep(self, self.task)]
        return [TrialStep(self, _apply_step(self.task, step), step) for step in self.task.steps]

    @property
    def checked_paths(self) -> list[str]:
        """The files that the task's declarative checks read, as the task spells them."""
        return self.task.expected.list_file_paths() if self.task.expected else []

    @property
    def backend(self) -> Backend | None:
        """The backend of the trial's sandboxes, or None if it starts none."""
        backend = self.run_context.backend
        return backend if backend and uses_sandbox(self.agent, self.task, self.run_context.options) else None

    def get_skip_reason(self) -> str | None:
        """Return why the trial cannot run as its task specifies, or None if it can."""
        task, backend = self.task, self.backend
        reason = (
            self.run_context.models.budget.exhausted_reason
            or task.refusal
            or self._describe_unapproved_hosts()
            or self.agent.get_skip_reason(task)
        )
        if reason:
            return reason
        if backend:
            return backend.get_skip_reason(task)
        if self.agent.needs_sandbox(task) or task.verifier or self.checked_paths:
            return "the trial needs a sandbox; start Docker or install bubblewrap, and use --sandbox auto"
        return None

    def _describe_unapproved_hosts(self) -> str | None:
        """Return a skip reason if the task's `allowed_hosts` has a local address that --allow-host lacks."""
        entries = self.task.allowed_hosts
        hosts = entries and list_unapproved_hosts(entries, self.run_context.options.allow_host)
        if not hosts:
            return None
        flags = " ".join(f"--allow-host {shlex.quote(host)}" for host in hosts)
        return f"its `allowed_hosts` reach this machine or its private network; pass {flags}"

    def create_model_client(self, trace: TrialTrace) -> ModelClient:
        return self.run_context.models.create_client(trace, self.name)


@dataclass(frozen=True)
class TrialStep:
    """One prompt of a trial, with its verifier."""

    trial: Trial
    task: Task
    """The trial's task, with this step's prompt, agent settings, verifier, oracle and artifacts."""
    definition: Step | None = None
    """The entry of `Task.steps`. None for the only step of a task that declares none."""

    @property
    def name(self) -> str | None:
        return self.definition.name if self.definition else None

    @property
    def path_prefix(self) -> str:
        """The step's directory relative to the trial's, with a trailing slash. Empty for an unnamed step."""
        return f"steps/{self.definition.name}/" if self.definition else ""

    @property
    def directory(self) -> Path:
        return self.trial.directory / self.path_prefix

    @property
    def verifier_scope(self) -> str | None:
        """The verifier's `sees` setting, or None if the step has no verifier script."""
        return self.task.verifier.sees if self.task.verifier else None

    @property
    def verifier_sees_filesystem(self) -> bool:
        """Whether the verifier sees the agent's changes anywhere in the file system."""
        return self.verifier_scope in ("filesystem", "container")

    @property
    def has_agent_network(self) -> bool:
        """Whether the verifier and the agent's sandbox both have a public network, or neither has."""
        assert self.task.verifier
        return (self.trial.task.agent.network_mode == "public") == (
            self.task.verifier.network_mode == "public"
        )

    @property
    def is_last(self) -> bool:
        return self.definition is None or self.definition is self.trial.task.steps[-1]

    @property
    def can_verify_in_place(self) -> bool:
        """Whether the agent's sandbox is no longer needed, and has the verifier's image and network."""
        verifier = self.task.verifier
        has_agent_image = verifier and not (verifier.requirements or verifier.environment)
        return bool(
            self.verifier_sees_filesystem and self.is_last and has_agent_image and self.has_agent_network
        )

    def is_below_min_reward(self, reward: float) -> bool:
        """Return True if `reward` is too low for the later steps to run."""
        min_reward = self.definition.min_reward if self.definition else None
        return min_reward is not None and reward < min_reward

    def resolve_artifact_paths(self, image: Image) -> list[str]:
        """Return the absolute sandbox path of each declared artifact."""
        return [resolve_sandbox_path(artifact.source, image) for artifact in self.task.artifacts or ()]


def uses_sandbox(agent: Agent, task: Task, options: Options) -> bool:
    """Return False if --sandbox is `auto`, and a trial of `agent` on `task` would execute no code."""
    environment = task.environment
    has_services = task.servers or environment.compose or environment.setup or environment.healthcheck
    is_requested = options.sandbox != "auto" or options.image
    return bool(
        is_requested or has_services or task.steps or not agent.runs_on_host or agent.needs_sandbox(task)
    )


def resolve_sandbox_path(path: str, image: Image) -> str:
    """Return `path` as a normalized absolute path, resolved against the working directory of `image`."""
    return posixpath.normpath(posixpath.join(image.workdir, path))


@lru_cache(maxsize=1)
def _create_redactor(secrets: frozenset[tuple[str, str]]) -> Redactor:
    return Redactor(dict(secrets))


def _apply_step(task: Task, step: Step) -> Task:
    return task.model_copy(update={name: getattr(step, name) for name in _STEP_FIELDS})
