"""A task as plain values, and replay of an agent's tool calls on its mocks without a sandbox."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from proctor_mocks.engine import MockEngine
from proctor_mocks.python_functions import FunctionExecutor
from proctor_mocks.tools import Tool
from proctor_mocks.values import compute_diff, format_json_preview
from proctor_oracle.findings import Level
from proctor_verifier.evidence import Evidence, OracleRun
from proctor_verifier.expected import Expected, Scoring
from proctor_verifier.replay import ASK_USER_TOOL, CallPlan, replay_calls, replay_oracle
from proctor_verifier.reward import grade_evidence

Fix = tuple[str, Any]
"""A key of `expected`, and its value or the entries to add to it."""

_WRITE_VERB = re.compile(
    r"(?i:add|book|cancel|charge|close|create|delete|insert|modify|pay|place|remove|refund|reschedule|send"
    r"|set|submit|transfer|update|write)($|[_A-Z.-])"
)


@dataclass(frozen=True)
class PlannedCall:
    """A tool call that has not been executed yet."""

    tool: str
    args: Any
    headers: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.tool} {format_json_preview(self.args, 100)}"


@dataclass(frozen=True)
class Trajectory:
    """The tool calls, final answer and file changes of a scripted agent."""

    calls: Sequence[PlannedCall] = ()
    answer: str = ""
    files: Mapping[str, bytes | None] = field(default_factory=dict)
    """Contents that overwrite the oracle's outputs, by absolute path. None deletes the file."""
    earlier_answers: Sequence[str] = ()
    """The answers to the steps before the last one."""


@dataclass(frozen=True)
class Mutant:
    """A run that must not pass, and what to report if it does."""

    rule: str
    level: Level
    description: str
    trajectory: Trajectory
    evidence: Evidence
    remedy: str
    generate_fixes: Callable[[], Iterable[Fix]]
    """Returns checks that may reject this mutant, best first. It is lazy because few mutants survive."""
    cause: str
    """Surviving mutants with the same cause are reported as one finding."""
    subject: str = ""
    """The tool that was mutated, if `cause` is particular to one task. It groups findings across tasks."""

    def is_survivor(self, reward: float) -> bool:
        """Return True if `reward` is too high.

        A trivial agent must get 0. A mutation of the oracle does most of the work, and must get less than 1.
        """
        if self.rule.endswith("-passes"):
            return reward > 0
        return reward == 1


@dataclass(frozen=True)
class TaskSpec:
    """The parts of a task that linting and mutation need."""

    id: str
    prompt: str
    expected: Expected
    scoring: Scoring = field(default_factory=Scoring)
    extra_input: str = ""
    """The agent's input besides the prompt: the system prompt, the conversation and the context."""
    passages: Sequence[str] = ()
    """Retrieved passages, which are allowed to contain the answer."""
    query: str = ""
    """The question alone, if a loader has embedded it in a prompt with passages and instructions."""
    tools: Mapping[str, Tool] = field(default_factory=dict)
    user_tools: Mapping[str, Tool] = field(default_factory=dict)
    scripted_user_calls: Mapping[str, Sequence[CallPlan]] = field(default_factory=dict)
    """The calls that the user makes by itself, by the number of its reply."""
    executor: FunctionExecutor | None = None
    """Executes the Python tools. Linting needs none."""
    state: Any = None
    now: str | None = None
    has_user: bool = False
    has_verifier_script: bool = False
    has_partial_reward: bool = False
    oracle: Trajectory | None = None
    """None if the task has no oracle, or if its oracle is a script."""
    difficulty: str | None = None
    seed: str = ""
    has_random_faults: bool = True

    @cached_property
    def question(self) -> str:
        """The prompt without its passages."""
        question = self.query or self.prompt
        for passage in sorted(self.passages, key=len, reverse=True):
            question = question.replace(passage, "")
        return question

    @cached_property
    def deterministic_checks(self) -> Expected:
        """The checks that need no judge."""
        return self.expected.map_groups(
            lambda group: {
                "rubric": None,
                "judge": [],
                "answer": [] if group.answer_match == "llm_judge" else group.answer,
            }
        )

    @cached_property
    def oracle_run(self) -> OracleRun | None:
        """The replayed oracle, if a check reads it."""
        if not (self.oracle and self.expected.needs_oracle_run):
            return None
        user_plans = self.scripted_user_calls if self.has_user else None
        return replay_oracle(self.create_engine("oracle"), self.oracle.calls, user_plans)

    def create_engine(self, seed: str) -> MockEngine:
        engine = MockEngine(
            {**self.tools, **self.user_tools}, self.state, seed=seed, now=self.now, executor=self.executor
        )
        engine.has_random_faults = self.has_random_faults
        return engine

    @property
    def required_groups(self) -> list[Expected]:
        """The groups whose checks apply to the whole of every trial."""
        return [self.expected, *self.expected.metrics.values()]

    def has_tool(self, name: str) -> bool:
        return name in self.tools or name in self.user_tools or (self.has_user and name == ASK_USER_TOOL)

    def is_forbidden_call(self, call: PlannedCall) -> bool:
        """Return True if `must_not_call`, or a count with `max: 0`, matches `call`."""
        return any(
            pattern.tool == call.tool
            and (not pattern.args or pattern.args.matches(call.args))
            and pattern.succeeded is not False
            for group in self.required_groups
            for pattern in (*group.must_not_call, *(limit for limit in group.call_counts if limit.max == 0))
        )

    def replay_trajectory(self, trajectory: Trajectory, files: Mapping[str, str | None]) -> Evidence:
        """Return the evidence that the gateway would record, with `files` as the checked files' contents.

        Raise MockError if a mock fails.
        """
        engine = self.create_engine(self.seed)
        calls = replay_calls(engine, trajectory.calls, self.has_user, self.user_tools)
        changes = compute_diff(self.state, engine.state)
        return Evidence(
            calls, trajectory.answer, None, changes, dict(files), list(trajectory.earlier_answers)
        )

    def compute_max_reward(self, evidence: Evidence) -> float:
        """Return the reward for `evidence`, assuming that the verifier script and the judge pass it."""
        return grade_evidence(
            self.deterministic_checks,
            replace(evidence, oracle_run=self.oracle_run),
            state=self.state,
            scoring=self.scoring,
            partial=self.has_partial_reward,
        ).reward


def is_likely_write(name: str, tool: Tool) -> bool:
    """Return True if the tool's name or HTTP method suggests a side effect."""
    return bool(_WRITE_VERB.match(name) or (tool.http and tool.http.method in ("PUT", "PATCH", "DELETE")))
