"""Grading a trial's evidence: its checks, partial scores and reward."""

import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from proctor_verifier.evidence import Check, Evidence, OracleRun, ScriptResult, Verdict
from proctor_verifier.expected import Expected, Scoring
from proctor_verifier.groups import GradedCheck, GroupGrader, GroupResult
from proctor_verifier.judge import Judgement
from proctor_verifier.limits import check_maximum

MAX_PARTIAL_REWARD = 0.99
"""The highest partial reward of a trial with a failed check, regardless of the weights."""


class _TrivialChecks(NamedTuple):
    """The result of `_find_trivial_checks` for one `Expected`, with the other arguments that gave it."""

    initial_state: Any
    oracle_run: OracleRun | None
    names: frozenset[str]


_trivial_checks_by_expected_id: dict[int, _TrivialChecks] = {}


def grade_evidence(
    expected: Expected | None,
    evidence: Evidence,
    *,
    state: Any = None,
    scoring: Scoring = Scoring(),  # noqa: B008 - frozen
    partial: bool = False,
    script: ScriptResult | None = None,
    judgements: Mapping[str, Judgement] = {},
) -> Verdict:
    """Grade one trial's `evidence` against `expected`. `state` is the task's initial state.

    The reward is 1 if every check passes and 0 otherwise, or the composite score if `partial` is set. It is
    then multiplied by the reward of `script`. `judgements` is keyed by check name.

    Raise ValueError if a required judgement is missing, or if the reward of `script` is out of range.
    """
    if script and not 0 <= script.reward <= 1:
        raise ValueError(f"the verifier's reward must be from 0 to 1, got {script.reward}")
    expected = expected or Expected()
    is_declarative = not expected.is_empty() or expected.has_judge_checks
    result = _run_checks(expected, evidence, state, judgements, is_declarative=is_declarative)
    graded_checks = result.checks
    checks = [graded.check for graded in graded_checks]

    efficiency = None
    if expected.max_steps:
        step_check, efficiency = _check_efficiency(evidence, expected.max_steps, scoring)
        checks.append(step_check)
    all_passed = all(check.passed for check in checks)

    scores = {}
    if is_declarative:
        is_perfect = all_passed and efficiency in (None, 1)  # Every score is then 1, with any trivial checks.
        trivial_names = (
            frozenset() if is_perfect else _get_trivial_checks(expected, state, evidence.oracle_run)
        )
        scores = _compute_scores(graded_checks, trivial_names, efficiency, scoring)
        if not all_passed:
            is_idle = not evidence.calls and not evidence.answer.strip()
            scores["composite"] = 0.0 if is_idle else min(scores["composite"], MAX_PARTIAL_REWARD)

    reward = scores["composite"] if partial and scores else float(all_passed)
    scores |= result.metric_scores
    if script:
        scores = script.metrics | scores
        reward *= script.reward
        checks += [replace(check) for check in script.checks]  # Copies, because they may be renamed below.
    if len(checks) > len(graded_checks):
        _deduplicate_names(checks)
    has_irreversible_failure = not all_passed and any(
        is_irreversible and not check.passed and (category == "constraint" or not partial)
        for category, check, is_irreversible in graded_checks
    )
    return Verdict(reward, checks, scores, result.skipped_names, has_irreversible_failure)


def _run_checks(
    expected: Expected,
    evidence: Evidence,
    initial_state: Any,
    judgements: Mapping[str, Judgement] | None,
    *,
    is_declarative: bool,
) -> GroupResult:
    grader = GroupGrader(expected, evidence, initial_state, judgements)
    result = grader.grade_task(is_declarative=is_declarative)
    _deduplicate_names([graded.check for graded in result.checks])
    return result


def _check_efficiency(evidence: Evidence, max_steps: int, scoring: Scoring) -> tuple[Check, float]:
    """Return the `max_steps` check and the efficiency score. The final answer counts as one step."""
    step_count = sum(call.kind == "tool" for call in evidence.calls) + 1
    efficiency = min(1.0, max_steps / step_count)
    passed = efficiency >= (scoring.min_efficiency_score or 0)
    detail = f"took {step_count:,} of {max_steps:,} steps, for an efficiency of {efficiency:.2f}"
    if not passed:
        detail += f", below min_efficiency_score ({scoring.min_efficiency_score})"
    limit_check = check_maximum("max_steps", step_count, max_steps, "steps")
    return replace(limit_check, passed=passed, detail=detail), efficiency


def _get_trivial_checks(
    expected: Expected, initial_state: Any, oracle_run: OracleRun | None
) -> frozenset[str]:
    """Return `_find_trivial_checks`, cached while `expected` exists, for all trials of its task."""
    entry = _trivial_checks_by_expected_id.get(id(expected))
    if entry and entry.initial_state is initial_state and entry.oracle_run is oracle_run:
        return entry.names
    names = frozenset(_find_trivial_checks(expected, initial_state, oracle_run))
    if entry is None:
        weakref.finalize(expected, _trivial_checks_by_expected_id.pop, id(expected), None).atexit = False
    _trivial_checks_by_expected_id[id(expected)] = _TrivialChecks(initial_state, oracle_run, names)
    return names


def _find_trivial_checks(expected: Expected, initial_state: Any, oracle_run: OracleRun | None) -> set[str]:
    """Return the names of the checks that an idle agent passes, or that have `min_score: 0`.

    Passing such a check adds nothing to a partial score, but failing it lowers the score.
    """
    idle_checks = _run_checks(
        expected, Evidence([], "", oracle_run=oracle_run), initial_state, None, is_declarative=True
    ).checks
    names = {check.name for _, check, _ in idle_checks if check.passed}
    return names | {name for name, spec in expected.get_judge_checks().items() if spec.min_score == 0}


def _compute_scores(
    graded_checks: list[GradedCheck],
    trivial_names: frozenset[str],
    efficiency: float | None,
    scoring: Scoring,
) -> dict[str, float]:
    """Return the answer, tool and efficiency scores that apply, and their weighted mean as "composite"."""
    outcomes_by_category: dict[str, list[bool]] = {}
    violated_constraints = set()
    for check_category, check, _ in graded_checks:
        if check_category != "constraint":
            outcomes = outcomes_by_category.setdefault(check_category, [])
            if not (check.passed and check.name in trivial_names):
                outcomes.append(check.passed)
        elif not check.passed:
            violated_constraints.add(check.name)

    scores: dict[str, float] = {}
    weights: dict[str, float] = {}
    for category, weight in (("answer", scoring.answer_weight), ("tool", scoring.tool_weight)):
        if outcomes := outcomes_by_category.get(category, []):
            scores[category] = sum(outcomes) / len(outcomes)
            weights[category] = weight
        elif category in outcomes_by_category:
            scores[category] = 1.0
    if violated_constraints - {"agent_finished"}:
        scores["tool"] = 0.0
    # Efficiency alone must not produce a positive composite score.
    has_progress = not weights or any(scores[category] for category in weights)
    if efficiency is not None:
        scores["efficiency"] = efficiency
        weights["efficiency"] = scoring.efficiency_weight

    total_weight = sum(weights.values())
    if violated_constraints or not has_progress:
        composite = 0.0
    elif total_weight:
        composite = sum(scores[category] * weight for category, weight in weights.items()) / total_weight
    else:
        composite = float(all(graded.check.passed for graded in graded_checks))
    return scores | {"composite": round(composite, 6)}


def _deduplicate_names(checks: list[Check]) -> None:
    """Append " #2", " #3" and so on, in place, to the names of `checks` that repeat an earlier name."""
    if len({check.name for check in checks}) == len(checks):
        return
    name_counts: Counter[str] = Counter()
    for check in checks:
        base_name = check.name
        while name_counts[check.name]:
            name_counts[base_name] += 1
            check.name = f"{base_name} #{name_counts[base_name]}"
        name_counts[check.name] = 1
