"""Reports correct work that would fail: arguments with no source, and equivalents of the oracle's run."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from proctor_oracle.answer_equivalents import AnswerEquivalentGenerator
from proctor_oracle.argument_equivalents import ArgumentEquivalentGenerator
from proctor_oracle.case import Mutant, TaskSpec, Trajectory
from proctor_oracle.equivalents import Equivalent, ReferenceRun
from proctor_oracle.findings import LEVELS, Finding, Level
from proctor_oracle.fixes import format_yaml_entry
from proctor_oracle.instructions import Instructions
from proctor_oracle.order_equivalents import generate_reorderings
from proctor_oracle.outcomes import MAX_LISTED_ITEMS
from proctor_oracle.reachability import ArgumentTracer
from proctor_oracle.read_equivalents import ReadEquivalentGenerator
from proctor_oracle.relaxations import Checks, apply_relaxation
from proctor_oracle.sources import Sources
from proctor_verifier.evidence import Evidence
from proctor_verifier.expected import Expected


@dataclass(frozen=True)
class AgentInput:
    """What the agent can see without a tool call, in addition to the fields of TaskSpec."""

    request: str
    """The first prompt, and the user's persona and replies."""
    documents: Sequence[str] = ()
    """The names and contents of files, and environment variables."""
    is_partial: bool = False
    """Whether the agent has other sources, such as an image or a server."""
    step_prompts: Mapping[int, str] = field(default_factory=dict)
    """The prompts of the later steps, by the number of the oracle's calls that precede them."""
    persona: str = ""


def check_fairness(
    spec: TaskSpec,
    agent_input: AgentInput,
    trajectory: Trajectory,
    oracle_evidence: Evidence,
    mutants: Sequence[Mutant],
) -> Iterator[Finding]:
    """Yield the findings for the oracle's `trajectory`, whose replay `oracle_evidence` passes.

    A looser check is suggested only if it rejects each of `mutants` that the current checks reject.
    """
    definitions = [[name, tool.description, tool.parameters] for name, tool in spec.tools.items()]
    sources = Sources([agent_input.request, spec.extra_input, definitions, *agent_input.documents])
    step_prompts = agent_input.step_prompts
    instructions = Instructions(
        spec, "\n\n".join([agent_input.request, *step_prompts.values()]), agent_input.persona
    )
    tracer = ArgumentTracer(
        spec,
        trajectory,
        oracle_evidence,
        sources,
        instructions,
        has_unread_sources=agent_input.is_partial,
        step_prompts=step_prompts,
    )
    yield from tracer.trace_arguments()
    yield from tracer.trace_answer()
    yield from _report_failed_writes(spec, oracle_evidence)
    for prompt in step_prompts.values():
        sources.add_value(prompt)
    run = ReferenceRun(spec, trajectory, oracle_evidence, sources, instructions, tracer, list(step_prompts))
    equivalents = chain(
        generate_reorderings(run),
        *(ArgumentEquivalentGenerator(run, index) for index, call in run.calls.items() if call.succeeded),
        ReadEquivalentGenerator(run),
        AnswerEquivalentGenerator(run),
    )
    yield from _report_failed_equivalents(spec, oracle_evidence, equivalents, mutants)


def _report_failed_writes(spec: TaskSpec, oracle_evidence: Evidence) -> Iterator[Finding]:
    """Report each write that fails, unless a check expects that or the oracle calls the tool again."""
    expected_failures = {
        pattern.tool for pattern in spec.expected.list_call_patterns() if pattern.succeeded is False
    }
    calls = oracle_evidence.calls
    for index, call in enumerate(calls):
        if not (call.writes and call.error) or call.changes or call.tool in expected_failures:
            continue
        if not any(
            later.kind == "user" or (later.tool, later.args) == (call.tool, call.args)
            for later in calls[index + 1 :]
        ):
            yield Finding(
                "oracle-write-fails",
                "advice",
                f"call {index + 1} of the oracle, {call.tool}, fails: {call.error.message:.200}",
                "fix or remove the call, or expect its failure with `succeeded: false`",
                cause=call.tool,
            )


def _report_failed_equivalents(
    spec: TaskSpec, oracle_evidence: Evidence, equivalents: Iterable[Equivalent], mutants: Sequence[Mutant]
) -> Iterator[Finding]:
    failures_by_cause: dict[str, list[tuple[Level, Equivalent, float]]] = defaultdict(list)
    for equivalent in equivalents:
        reward = spec.compute_max_reward(equivalent.evidence)
        if reward < 1 and (level := equivalent.classify()):
            failures_by_cause[equivalent.cause].append((level, equivalent, reward))
    for cause, failures in failures_by_cause.items():
        level = min((level for level, _, _ in failures), key=LEVELS.index)
        lines = [
            f"{equivalent.description} earns {reward:g}"
            for other_level, equivalent, reward in failures
            if other_level == level
        ]
        failures.sort(key=lambda failure: LEVELS.index(failure[0]))
        failed = [equivalent for other_level, equivalent, _ in failures if other_level in (level, "advice")]
        paste = "" if level == "note" else _suggest_relaxation(spec, oracle_evidence, failed, mutants)
        problem = "\n".join(list(dict.fromkeys(lines))[:MAX_LISTED_ITEMS])
        yield Finding("equivalent-fails", level, problem, failed[0].remedy, paste, cause=cause)


def _suggest_relaxation(
    spec: TaskSpec, oracle_evidence: Evidence, equivalents: Sequence[Equivalent], mutants: Sequence[Mutant]
) -> str:
    """Return the YAML of checks that accept `equivalents` and reject as many mutants, or else ""."""
    # A read that may be omitted or added is no longer a mutation.
    correct_calls = [_list_calls(equivalent.evidence) for equivalent in equivalents]
    correct_tools = [_list_tools(equivalent.evidence) for equivalent in equivalents]
    mutants = [
        mutant
        for mutant in mutants
        if mutant.level != "note"
        and not (mutant.rule == "call-dropped" and _list_calls(mutant.evidence) in correct_calls)
        and not (mutant.rule == "forbidden-call" and _list_tools(mutant.evidence) in correct_tools)
        and not _is_survivor(mutant, spec)
    ]

    def is_valid(checks: Checks, evidence: Evidence) -> bool:
        try:
            relaxed_spec = replace(spec, expected=Expected.model_validate(checks))
            rewards = map(relaxed_spec.compute_max_reward, (evidence, oracle_evidence))
            return min(rewards) == 1 and not any(_is_survivor(mutant, relaxed_spec) for mutant in mutants)
        except ValueError:  # The checks contradict each other, or need an oracle that lists its calls.
            return False

    original = checks = json.loads(spec.expected.model_dump_json(exclude_defaults=True))
    for equivalent in equivalents:
        candidates = [checks, *(apply_relaxation(checks, relax) for relax in equivalent.relaxations)]
        checks = next(
            (candidate for candidate in candidates if is_valid(candidate, equivalent.evidence)), None
        )
        if checks is None:
            return ""
    return "\n".join(
        format_yaml_entry(key, value) for key, value in checks.items() if value != original.get(key)
    )


def _is_survivor(mutant: Mutant, spec: TaskSpec) -> bool:
    return mutant.is_survivor(spec.compute_max_reward(mutant.evidence))


def _list_tools(evidence: Evidence) -> set[str]:
    return {call.tool for call in evidence.calls}


def _list_calls(evidence: Evidence) -> list[tuple[str, Any]]:
    return [(call.tool, call.args) for call in evidence.calls]
