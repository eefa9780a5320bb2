"""Agents that do no work, and must therefore get a reward of 0."""

import json
from collections.abc import Iterator, Mapping
from functools import partial

from proctor_mocks.engine import MockError
from proctor_oracle.case import Fix, Mutant, PlannedCall, TaskSpec, Trajectory
from proctor_oracle.findings import Level
from proctor_oracle.fixes import build_call_requirement, compute_length_limit, suggest_answer_checks
from proctor_oracle.values import build_minimal_value
from proctor_verifier.evidence import Call, Evidence

MAX_SUGGESTED_CALLS = 10

_CAUSE = "idle"


def generate_trivial_mutants(
    spec: TaskSpec, oracle_evidence: Evidence | None, initial_files: Mapping[str, str | None]
) -> Iterator[Mutant]:
    """Yield the idle, echo and dump agents.

    `oracle_evidence` is the oracle's run, if it passed. `initial_files` are the checked files' contents
    before any agent runs.
    """
    remedy = "require a result that only solving the task produces: a fact in the answer, a call or a file"
    generate_fixes = partial(_suggest_fixes, spec, oracle_evidence)
    for rule, description, trajectory in (
        ("idle-passes", "an agent that does nothing", Trajectory()),
        ("echo-passes", "an agent that repeats the prompt", Trajectory(answer=spec.question)),
    ):
        evidence = spec.replay_trajectory(trajectory, initial_files)
        yield Mutant(rule, "error", description, trajectory, evidence, remedy, generate_fixes, _CAUSE)
    yield from _generate_dump_mutants(spec, oracle_evidence, initial_files)


def _generate_dump_mutants(
    spec: TaskSpec, oracle_evidence: Evidence | None, initial_files: Mapping[str, str | None]
) -> Iterator[Mutant]:
    """Yield agents that call every tool with minimal arguments and answer with the results."""
    all_calls = [
        PlannedCall(name, build_minimal_value(tool.parameters or {})) for name, tool in spec.tools.items()
    ]
    forbidden_tools = {pattern.tool for group in spec.required_groups for pattern in group.must_not_call}
    safe_calls = [
        call
        for call in all_calls
        if call.tool not in forbidden_tools and not spec.tools[call.tool].has_side_effect
    ]
    call_sets: list[tuple[Level, str, list[PlannedCall]]] = [("error", "every tool", all_calls)]
    if safe_calls != all_calls:
        call_sets.append(("advice", "every permitted read-only tool", safe_calls))
    for level, tool_description, calls in call_sets:
        if not calls:
            continue
        try:
            evidence = spec.replay_trajectory(Trajectory(calls), initial_files)
        except MockError:  # A mock need not support minimal arguments.
            continue
        evidence.answer = "\n".join(map(_format_call_result, evidence.calls))
        yield Mutant(
            "dump-passes",
            level,
            f"an agent that calls {tool_description} with minimal arguments and answers with the results",
            Trajectory(calls, evidence.answer),
            evidence,
            "require specific arguments, or reject the extra output with must_not_contain or max_length",
            partial(_suggest_fixes, spec, oracle_evidence, evidence.answer),
            _CAUSE,
        )


def _suggest_fixes(spec: TaskSpec, oracle_evidence: Evidence | None, dump_answer: str = "") -> Iterator[Fix]:
    assert oracle_evidence
    last_calls = [call for call in oracle_evidence.calls if call.kind == "tool"][-MAX_SUGGESTED_CALLS:]
    if last_calls:
        yield build_call_requirement(last_calls, spec.prompt)
    for call in reversed(last_calls):
        yield build_call_requirement([call], spec.prompt)
    yield from suggest_answer_checks(spec, oracle_evidence)
    if dump_answer:
        yield "max_length", min(len(dump_answer.strip()) - 1, compute_length_limit(oracle_evidence.answer))


def _format_call_result(call: Call) -> str:
    if call.error:
        return f"{call.error.type}: {call.error.message}"
    return call.result if isinstance(call.result, str) else json.dumps(call.result, ensure_ascii=False)
