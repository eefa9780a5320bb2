"""What one run of a task's oracle shows about the task."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from proctor.errors import ProctorError
from proctor.trial.verification.protection import OracleChanges
from proctor_verifier.evidence import ScriptResult


@dataclass
class OracleOutcome:
    """Filled in by the oracle's trial, and read-only afterwards."""

    shares_directories: bool = False
    """Whether the verifier shared directories with the oracle's running processes."""
    script_results: list[ScriptResult] = field(default_factory=list)
    """The result of each step's verifier script, up to the first `error`."""
    error: ProctorError | None = None
    has_left_processes: bool = False
    is_run_by_tests: bool = False
    """Whether the tests name a program that the oracle changed. Another solution's may inspect processes."""
    changes_by_step: dict[str | None, OracleChanges] = field(default_factory=dict)
    """The changes of each step that was verified, by `TrialStep.name`."""

    @property
    def total_reward(self) -> float:
        return sum(result.reward for result in self.script_results)

    @property
    def has_passed(self) -> bool:
        return not self.error and all(result.reward == 1 for result in self.script_results)


@dataclass(frozen=True)
class OracleCache:
    """The outcomes of one run's oracles, by task digest."""

    outcomes: dict[str, OracleOutcome] = field(default_factory=dict)
    locks: defaultdict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
