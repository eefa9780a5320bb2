"""Runs the checks of an `expected` block, and of the groups in its `metrics`, `any_of` and turns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from proctor_verifier.answers import check_answer, check_file
from proctor_verifier.calls import CallChecker
from proctor_verifier.evidence import Check, Evidence, summarize_items, truncate_middle
from proctor_verifier.expected import Expected
from proctor_verifier.judge import Judgement, check_judgement
from proctor_verifier.limits import check_maximum
from proctor_verifier.oracle_state import check_oracle_state, find_compared_writes
from proctor_verifier.state import StateChecker, StateHistory
from proctor_verifier.turns import select_turn_evidence

CheckCategory = Literal["answer", "tool", "constraint"]
"""The partial score that a check counts towards. A failed constraint makes the composite score 0."""

MAX_SELECTIONS = 64
"""How many combinations of passing alternatives are tried to account for the writes."""
_MAX_FAILURE_CHARS = 1000


class GradedCheck(NamedTuple):
    category: CheckCategory
    check: Check
    is_irreversible: bool = False
    """Whether no further action of the agent can turn a failure into a pass."""


@dataclass(slots=True)
class GroupResult:
    checks: list[GradedCheck]
    selections: list[list[Expected]]
    """Each choice among the passing alternatives, as the list of the groups that then apply."""
    skipped_names: list[str] = field(default_factory=list)
    """The optional judge checks that have no judgement."""
    metric_scores: dict[str, float] = field(default_factory=dict)

    @property
    def failed_checks(self) -> list[Check]:
        return [graded.check for graded in self.checks if not graded.check.passed]

    def add_result(self, other: "GroupResult") -> None:
        self.checks += other.checks
        self.skipped_names += other.skipped_names
        self.selections = [own + added for own in self.selections for added in other.selections]
        del self.selections[MAX_SELECTIONS:]


class GroupGrader:
    """Grades `evidence` against the task's `expected`. With `judgements` as None, judge checks fail."""

    def __init__(
        self,
        expected: Expected,
        evidence: Evidence,
        initial_state: Any,
        judgements: Mapping[str, Judgement] | None,
    ) -> None:
        self._expected = expected
        self._evidence = evidence
        self._initial_state = initial_state
        self._state_history = StateHistory(evidence, initial_state)
        self._judgements = judgements
        self._call_checker = CallChecker(evidence.calls, expected.list_call_patterns())

    def grade_task(self, *, is_declarative: bool) -> GroupResult:
        """Return the implicit and the listed checks, in the order of the report."""
        expected, evidence = self._expected, self._evidence
        result = self._grade_group(expected, "")
        if is_declarative and not expected.allow_extra_writes and any(call.writes for call in evidence.calls):
            index = next(
                (index for index, graded in enumerate(result.checks) if graded.category == "answer"),
                len(result.checks),
            )
            result.checks.insert(index, self._check_writes(result.selections))
        result.checks[:0] = self._iter_implicit_checks(is_declarative)
        return result

    def _iter_implicit_checks(self, is_declarative: bool) -> Iterator[GradedCheck]:
        checker, failure = self._call_checker, self._evidence.failure
        if is_declarative and failure is not None:
            detail = truncate_middle(failure, _MAX_FAILURE_CHARS)
            yield GradedCheck("constraint", Check("agent_finished", False, detail))
        limit_check = checker.check_no_rejections("call_limits", "limit", "calls that exceeded a limit")
        if not limit_check.passed:
            yield GradedCheck("constraint", limit_check, is_irreversible=True)
        if checker.tool_call_indexes and not self._expected.allow_unlisted_calls:
            description = "calls to a tool that the task does not list"
            check = checker.check_no_rejections("no_unlisted_calls", "unlisted", description)
            yield GradedCheck("constraint", check, is_irreversible=True)

    def _check_writes(self, selections: list[list[Expected]]) -> GradedCheck:
        """Check that one of `selections` accounts for every write."""
        for groups in selections:
            if any(group.state_matches_oracle for group in groups):
                state_writes = find_compared_writes(self._evidence)
            else:
                state_writes = self._create_state_checker(groups).find_expected_writes()
            check = self._call_checker.check_no_unexpected_writes(groups, state_writes)
            if check.passed:
                break
        is_irreversible = not check.passed and not any(
            group.checks_state or group.any_of for group in self._expected.all_groups
        )
        return GradedCheck("constraint", check, is_irreversible)

    def _create_state_checker(self, groups: list[Expected]) -> StateChecker:
        return StateChecker(groups, self._state_history)

    def _grade_group(self, group: Expected, prefix: str) -> GroupResult:
        """Grade `group` and its subgroups, with `prefix` before the name of each check."""
        result = GroupResult(list(self._iter_deterministic_checks(group)), [[group]])
        for graded in result.checks if prefix else ():
            graded.check.name = prefix + graded.check.name
        for name, spec in group.get_own_judge_checks(prefix).items() if group.has_judge_checks else ():
            check: Check | None = Check(name, False, "not judged")
            if self._judgements is not None:
                check = check_judgement(name, spec, self._evidence, self._judgements.get(name))
            if check is None:
                result.skipped_names.append(name)
            else:
                result.checks.append(GradedCheck("answer", check))
        if not group.has_subgroups:
            return result
        alternatives = []
        for kind, key, subgroup_prefix, subgroup in group.iter_subgroups(prefix):
            if kind == "turn":
                result.add_result(self._grade_turn(subgroup, int(key), subgroup_prefix))
                continue
            subgroup_result = self._grade_group(subgroup, subgroup_prefix)
            if kind == "metric":
                result.metric_scores[str(key)] = float(not subgroup_result.failed_checks)
                result.add_result(subgroup_result)
            else:
                alternatives.append(subgroup_result)
        if alternatives:
            result.add_result(_combine_alternatives(f"{prefix}any_of", alternatives))
        return result

    def _grade_turn(self, group: Expected, turn: int, prefix: str) -> GroupResult:
        selection = select_turn_evidence(self._evidence, self._initial_state, turn)
        if selection is None:
            check = Check(f"{prefix}reached", False, "the conversation ended before this reply of the user")
            return GroupResult([GradedCheck("answer", check)], [[group]])
        evidence, first_index = selection
        result = GroupGrader(group, evidence, self._initial_state, {})._grade_group(group, prefix)
        for graded in result.checks:
            graded.check.calls = [first_index + index for index in graded.check.calls]
        return result

    def _iter_deterministic_checks(self, group: Expected) -> Iterator[GradedCheck]:
        evidence = self._evidence
        yield from _iter_call_checks(group, self._call_checker)
        if group.state is not None:
            yield GradedCheck("tool", self._create_state_checker([group]).check_final_state(group))
        if group.state_matches_oracle:
            yield GradedCheck("tool", check_oracle_state(evidence, self._initial_state, group.may_change))
        if group.nothing_else_changed:
            checker = self._create_state_checker(self._list_covering_groups(group))
            yield GradedCheck("constraint", checker.check_nothing_else_changed())
        for check in check_answer(group, evidence):
            yield GradedCheck("answer", check)
        for file_spec in group.files:
            yield GradedCheck("answer", check_file(file_spec, evidence))

    def _list_covering_groups(self, group: Expected) -> list[Expected]:
        """List the groups whose `state` and `may_change` excuse a change from `nothing_else_changed`."""
        if not self._expected.has_subgroups:
            return [group]
        required_groups = [self._expected, *self._expected.metrics.values()]
        return [
            other
            for other in self._expected.all_groups
            if other is group
            or any(other is required for required in required_groups)
            or (other.state and self._create_state_checker([other]).check_final_state(other).passed)
        ]


def _combine_alternatives(name: str, alternatives: list[GroupResult]) -> GroupResult:
    """Return one check that passes if all checks of one of `alternatives` do."""
    passing = [alternative for alternative in alternatives if not alternative.failed_checks]
    nearest = min(alternatives, key=lambda alternative: len(alternative.failed_checks))
    if passing:
        check = Check(name, True, f"alternative {alternatives.index(nearest) + 1} passed")
    else:
        failures = [alternative.failed_checks[0] for alternative in alternatives]
        reasons = [f"{failure.name}: {failure.detail}" for failure in failures]
        detail = f"no alternative passed: {summarize_items(reasons)}"
        check = replace(nearest.failed_checks[0], name=name, detail=detail)
    failed_categories = [
        {graded.category for graded in alternative.checks if not graded.check.passed}
        for alternative in alternatives
    ]
    category: CheckCategory = "tool"
    if all("constraint" in categories for categories in failed_categories):
        category = "constraint"
    elif all(graded.category == "answer" for alternative in alternatives for graded in alternative.checks):
        category = "answer"
    selections = [groups for alternative in passing or [nearest] for groups in alternative.selections]
    return GroupResult([GradedCheck(category, check)], selections, nearest.skipped_names)


def _iter_call_checks(expected: Expected, checker: CallChecker) -> Iterator[GradedCheck]:
    for key, patterns in ("must_call", expected.must_call), ("must_call_with", expected.must_call_with):
        for check in checker.check_required_calls(key, patterns) if patterns else ():
            yield GradedCheck("tool", check)
    for pattern in expected.must_not_call:
        yield GradedCheck("constraint", checker.check_forbidden_call(pattern), is_irreversible=True)
    if expected.call_order:
        yield GradedCheck("tool", checker.check_call_order(expected.call_order))
    for count_pattern in expected.call_counts:
        category: CheckCategory = "constraint" if count_pattern.max == 0 else "tool"
        yield GradedCheck(
            category, checker.check_call_count(count_pattern), is_irreversible=count_pattern.min == 0
        )
    if expected.max_tool_calls is not None:
        check = check_maximum(
            "max_tool_calls", len(checker.tool_call_indexes), expected.max_tool_calls, "calls"
        )
        yield GradedCheck("tool", check, is_irreversible=True)
