"""What the generators of equivalents share: the oracle's run, and the type of a variation of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from proctor_mocks.engine import MockError
from proctor_oracle.case import PlannedCall, TaskSpec, Trajectory, is_likely_write
from proctor_oracle.findings import Level
from proctor_oracle.instructions import Instructions
from proctor_oracle.lookups import LookupSearch, has_read_verb
from proctor_oracle.reachability import ArgumentTracer
from proctor_oracle.relaxations import Relaxation
from proctor_oracle.sources import Sources
from proctor_verifier.evidence import Call, Evidence, OracleRun
from proctor_verifier.oracle_state import check_oracle_state

MAX_VARIED_CALLS = 40


@dataclass(frozen=True)
class Equivalent:
    """A run that should pass, and what to report if it fails."""

    description: str
    evidence: Evidence
    classify: Callable[[], Level | None]
    """Returns how certain it is that the run is correct, or None if it is not. Few runs need this."""
    cause: str
    remedy: str
    relaxations: Sequence[Relaxation]
    """The changes to the checks that may accept this run, best first."""


@dataclass(frozen=True)
class ReferenceRun:
    """The oracle's `trajectory`, whose replay `evidence` passes and whose arguments `tracer` has traced."""

    spec: TaskSpec
    trajectory: Trajectory
    evidence: Evidence
    sources: Sources
    """The agent's input."""
    instructions: Instructions
    tracer: ArgumentTracer
    step_starts: Sequence[int] = ()
    """The index of the first call of each step after the first."""

    @cached_property
    def plans(self) -> list[PlannedCall]:
        return list(self.trajectory.calls)

    @cached_property
    def calls(self) -> dict[int, Call]:
        """The calls that are varied, by index."""
        calls = self.evidence.calls[:MAX_VARIED_CALLS]
        return {index: call for index, call in enumerate(calls) if call.kind == "tool" and not call.refusal}

    @cached_property
    def writes(self) -> dict[int, Call]:
        """The successful writes, by index."""
        return {
            index: call for index, call in self.calls.items() if call.succeeded and not self.is_read(call)
        }

    @cached_property
    def read_sources(self) -> Sources:
        """The agent's input, and the results that do not just repeat a write's arguments."""
        return self.collect_sources([call for call in self.evidence.calls if not call.writes])

    def is_read(self, call: Call) -> bool:
        """Return True if `call` is a read. A tool that is named like one may still log its calls."""
        tool = self.spec.tools[call.tool]
        return has_read_verb(call.tool) or not (call.writes or is_likely_write(call.tool, tool))

    def collect_sources(self, calls: Sequence[Call]) -> Sources:
        sources = self.sources.copy()
        sources.add_value([call.result for call in calls])
        return sources

    def create_search(self, calls: Sequence[Call], excluded_tool: str = "") -> LookupSearch:
        """Return a search that starts from the agent's input and the results of `calls`."""
        search = LookupSearch(self.spec, self.sources, self.plans, excluded_tool)
        for call in calls:
            search.add_result(call.result)
        return search

    def replay_calls(self, plans: Sequence[PlannedCall]) -> Evidence | None:
        """Return the evidence of `plans`, or None if a mock does not support them."""
        with suppress(MockError):
            return self.spec.replay_trajectory(replace(self.trajectory, calls=plans), self.evidence.files)
        return None

    def iter_replay(self, plans: Sequence[PlannedCall]) -> Iterator[Evidence]:
        """Yield the evidence of `plans`, unless more of them fail than of the oracle's calls."""
        evidence = self.replay_calls(plans)
        if evidence and _count_failures(evidence) <= _count_failures(self.evidence):
            yield evidence

    def replace_call(self, index: int, *plans: PlannedCall) -> Iterator[Evidence]:
        return self.iter_replay([*self.plans[:index], *plans, *self.plans[index + 1 :]])

    def is_accepted(self, evidence: Evidence) -> bool:
        return self.spec.compute_max_reward(evidence) == 1

    def has_oracle_state(self, evidence: Evidence) -> bool:
        """Return True if `evidence` passes `state_matches_oracle`."""
        oracle_run = OracleRun(self.evidence.calls, self.evidence.state_changes, [])
        return check_oracle_state(replace(evidence, oracle_run=oracle_run), self.spec.state, []).passed


def _count_failures(evidence: Evidence) -> int:
    return sum(call.failed for call in evidence.calls)
