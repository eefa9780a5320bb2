"""Mutations of the oracle's calls and answer. A mutant's level is how certain it is to be incorrect."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from proctor_mocks.engine import MockError
from proctor_mocks.values import Change, format_json_preview, format_key_path, is_number
from proctor_oracle.answer_lists import generate_answer_list_mutants
from proctor_oracle.case import Fix, Mutant, PlannedCall, TaskSpec, Trajectory, is_likely_write
from proctor_oracle.findings import Level
from proctor_oracle.fixes import (
    FREE_FORM_ARGUMENT,
    build_call_requirement,
    make_fix_generator,
    suggest_answer_checks,
)
from proctor_oracle.state_index import get_state_index
from proctor_oracle.values import (
    ValuePath,
    build_minimal_value,
    get_at_path,
    is_literal_pattern,
    is_multiword_string,
    iter_leaves,
    mutate_digits,
    mutate_scalar,
    replace_at_path,
)
from proctor_verifier.evidence import Call, Evidence
from proctor_verifier.expected import CallPattern
from proctor_verifier.text import TextMatcher, normalize_label

MAX_MUTATED_CALLS = 40
"""How many of the oracle's calls are mutated. Writes have priority."""
MAX_MUTATED_ARGUMENTS = 20
MAX_TRIED_LABELS = 5
NONSENSE_ANSWER = "Lorem ipsum dolor sit amet, consectetur adipiscing elit."

_QUANTITY_QUESTION = re.compile(r"(?i)\bhow (many|much|long|old)\b")


class MutantGenerator:
    """Iterates over the mutants of the oracle's run, replaying each one lazily.

    Call mutants of level `note` are replayed only if `include_notes` is set.
    """

    def __init__(
        self,
        spec: TaskSpec,
        oracle_evidence: Evidence,
        *,
        has_file_changes: bool = False,
        include_notes: bool = False,
    ) -> None:
        self._spec = spec
        self._expected = spec.expected
        self._include_notes = include_notes
        self._has_file_changes = has_file_changes
        self._files = oracle_evidence.files
        self._is_stateful_by_tool: dict[str, bool] = {}
        calls = [
            PlannedCall(call.tool, call.args, call.headers)
            for call in oracle_evidence.calls
            if call.kind != "builtin"
        ]
        self.oracle_trajectory = Trajectory(
            calls, oracle_evidence.answer, earlier_answers=oracle_evidence.earlier_answers
        )
        self.control_evidence = spec.replay_trajectory(self.oracle_trajectory, self._files)
        """The unmutated run, replayed. A failing mutant is meaningful only if this passes."""

    def __iter__(self) -> Iterator[Mutant]:
        calls = self.control_evidence.calls
        indexes = [index for index, call in enumerate(calls) if call.kind == "tool" and not call.refusal]
        indexes.sort(key=lambda index: not calls[index].writes)
        for index in sorted(indexes[:MAX_MUTATED_CALLS]):
            yield from self._generate_dropped_call_mutants(index, calls[index])
            yield from self._generate_argument_mutants(index, calls[index])
        yield from self._generate_forbidden_call_mutants()
        yield from self._generate_extra_write_mutants()
        yield from self._generate_answer_mutants()

    def _replay_calls(self, level: Level, calls: Sequence[PlannedCall]) -> tuple[Trajectory, Evidence] | None:
        """Replay the oracle's run with `calls` instead of its own. Return None if the mutant is skipped."""
        if level == "note" and not self._include_notes:
            return None
        trajectory = replace(self.oracle_trajectory, calls=calls)
        try:
            return trajectory, self._spec.replay_trajectory(trajectory, self._files)
        except MockError:  # The mock does not support these arguments.
            return None

    def _generate_dropped_call_mutants(self, index: int, call: Call) -> Iterator[Mutant]:
        level = self._classify_dropped_call(index, call)
        calls = self.oracle_trajectory.calls
        replay = self._replay_calls(level, [*calls[:index], *calls[index + 1 :]])
        if not replay:
            return
        trajectory, evidence = replay
        if (
            level == "error"
            and call.changes
            and evidence.state_changes == self.control_evidence.state_changes
        ):
            return  # A later call makes the same state change.
        yield Mutant(
            "call-dropped",
            level,
            f"omitting call {index + 1}, {calls[index]},",
            trajectory,
            evidence,
            "require the call",
            self._make_call_fix_generator(call),
            f"call {index}",
            call.tool,
        )

    def _classify_dropped_call(self, index: int, call: Call) -> Level:
        if self._is_effective_write(call):
            return "error"
        if self._answer_source_indexes == [index]:
            return "advice"
        if not call.writes and call.succeeded and is_likely_write(call.tool, self._spec.tools[call.tool]):
            return "advice"
        # If no call is required at all, only the most significant one is reported.
        main_index = min(self._answer_source_indexes, default=len(self.control_evidence.calls) - 1)
        return "advice" if index == main_index and not self._has_required_action else "note"

    def _generate_argument_mutants(self, index: int, call: Call) -> Iterator[Mutant]:
        calls = self.oracle_trajectory.calls
        for path, mutated_value, args in self._iter_argument_mutations(call.tool, call.args):
            level = self._classify_changed_argument(index, call, path)
            mutated_calls = [*calls[:index], replace(calls[index], args=args), *calls[index + 1 :]]
            replay = self._replay_calls(level, mutated_calls)
            if not replay:
                continue
            trajectory, evidence = replay
            mutated_call = evidence.calls[index]
            if mutated_call.refusal or mutated_call.failed != call.failed:
                continue
            if not call.writes and mutated_call.result != call.result:
                level = "note"  # An agent that made this call would not have received the answer.
            elif call.changes and self._is_state_difference_checked(mutated_call.changes, call.changes):
                level = "note"  # The state is unchanged, or within the bounds that the author chose.
            yield Mutant(
                "argument-changed",
                level,
                f"call {index + 1}, {call.tool}, with {format_key_path(path)}"
                f" as {format_json_preview(mutated_value, 60)}"
                f" in place of {format_json_preview(get_at_path(call.args, path), 60)}",
                trajectory,
                evidence,
                "check its arguments",
                self._make_call_fix_generator(call),
                f"call {index}",
                call.tool,
            )

    def _classify_changed_argument(self, index: int, call: Call, path: ValuePath) -> Level:
        is_constrained = any(
            pattern.args and _is_matching_call(pattern, call) and _has_path(pattern.args.raw, path)
            for pattern in self._expected.list_call_patterns()
        )
        if is_constrained or FREE_FORM_ARGUMENT.search(format_key_path(path)):
            return "note"
        if not self._is_effective_write(call):
            return "advice" if self._answer_source_indexes == [index] else "note"
        value = get_at_path(call.args, path)
        return "advice" if is_multiword_string(value) and value not in self._spec.prompt else "error"

    def _is_state_difference_checked(self, changes: list[Change], other_changes: list[Change]) -> bool:
        """Return True if `expected.state` constrains every path at which the two lists of changes differ."""
        if self._expected.needs_oracle_run:
            return True
        patterns = [group.state.raw for group in self._expected.all_groups if group.state]
        return all(
            any(_has_path(pattern, path) for pattern in patterns)
            for path in _diff_changes(changes, other_changes)
        )

    def _generate_forbidden_call_mutants(self) -> Iterator[Mutant]:
        for pattern in (pattern for group in self._spec.required_groups for pattern in group.must_not_call):
            args = pattern.args.raw if pattern.args else {}
            if pattern.tool not in self._spec.tools or pattern.headers or not is_literal_pattern(args):
                continue
            call = PlannedCall(
                pattern.tool, args if pattern.exact else self._infer_arguments(pattern.tool) | args
            )
            replay = self._replay_calls("advice", [*self.oracle_trajectory.calls, call])
            if not replay:
                continue
            trajectory, evidence = replay
            entry = {"tool": pattern.tool, "args": args} if args else pattern.tool
            yield Mutant(
                "forbidden-call",
                "advice",
                f"adding the forbidden call {call}",
                trajectory,
                evidence,
                "forbid the call whether or not it succeeds",
                make_fix_generator("must_not_call", [entry]),
                str(pattern),
            )

    def _generate_extra_write_mutants(self) -> Iterator[Mutant]:
        for name, tool in self._spec.tools.items():
            if not (
                tool.has_side_effect
                or any(call.tool == name and call.changes for call in self.control_evidence.calls)
            ):
                continue
            call_count = sum(call.tool == name for call in self.control_evidence.calls)
            inferred_args = self._infer_arguments(name)
            mutations = islice(self._iter_argument_mutations(name, inferred_args), 2)
            for args in [inferred_args, *(mutated_args for _, _, mutated_args in mutations)]:
                call = PlannedCall(name, args)
                level = self._classify_extra_write(call, is_repeat=args == inferred_args)
                replay = self._replay_calls(level, [*self.oracle_trajectory.calls, call])
                if not replay:
                    continue
                trajectory, evidence = replay
                if self._is_effective_write(evidence.calls[-1]):
                    yield Mutant(
                        "extra-write",
                        level,
                        f"adding the write {call}",
                        trajectory,
                        evidence,
                        f"limit the number of calls to {name}",
                        make_fix_generator("call_counts", [{"tool": name, "max": call_count}]),
                        name,
                    )

    def _classify_extra_write(self, planned_call: PlannedCall, *, is_repeat: bool) -> Level:
        call = Call(planned_call.tool, planned_call.args, 0)
        limits = [
            limit
            for group in self._expected.all_groups
            for limit in group.call_counts
            if _is_matching_call(limit, call)
        ]
        if limits and (is_repeat or any(limit.args for limit in limits)):
            return "note"
        return "advice" if self._expected.allow_extra_writes or limits else "error"

    def _generate_answer_mutants(self) -> Iterator[Mutant]:
        answer = self.oracle_trajectory.answer.strip()
        if not answer:
            return
        for level, mutated_answer in self._iter_answer_mutations(answer):
            yield Mutant(
                "answer-changed",
                level,
                f"the answer {format_json_preview(mutated_answer, 80)}",
                replace(self.oracle_trajectory, answer=mutated_answer),
                replace(self.control_evidence, answer=mutated_answer),
                "expect words or a number that only a correct answer contains",
                partial(suggest_answer_checks, self._spec, self.control_evidence),
                "answer",
            )
        yield from generate_answer_list_mutants(self._spec, self.oracle_trajectory, self.control_evidence)

    def _iter_answer_mutations(self, answer: str) -> Iterator[tuple[Level, str]]:
        """Yield a nonsense answer, `answer` with other numbers, and the other labels."""
        expected = self._expected
        is_answer_checked = any(group.answer or group.answer_json for group in self._spec.required_groups)
        has_side_effects = self._has_file_changes or any(
            map(self._is_effective_write, self.control_evidence.calls)
        )
        if is_answer_checked:
            yield "error", NONSENSE_ANSWER
        elif has_side_effects or expected.min_length or expected.must_not_contain or expected.must_not_match:
            yield "note", NONSENSE_ANSWER
        else:
            yield "advice", NONSENSE_ANSWER

        question = self._spec.question
        question_numbers = set(re.findall(r"\d+", question))
        if set(re.findall(r"\d+", answer)) - question_numbers:
            mutated_answer = re.sub(
                r"\d+",
                lambda number: number[0] if number[0] in question_numbers else mutate_digits(number[0]),
                answer,
            )
            needs_exact_number = (
                expected.answer_json
                or expected.answer_match == "regex"
                or _QUANTITY_QUESTION.search(question)
            )
            yield "advice" if is_answer_checked and needs_exact_number else "note", mutated_answer

        if expected.answer_match == "label" and expected.answer:
            correct_label = normalize_label(expected.answer[0])
            for label in expected.labels[:MAX_TRIED_LABELS]:
                if normalize_label(label) != correct_label:
                    yield "error", label

    def _is_effective_write(self, call: Call) -> bool:
        """Return True if `call` is a successful write and, for a stateful tool, changed the state."""
        if not (call.writes and call.succeeded):
            return False
        return bool(call.changes) or (call.kind == "tool" and not self._is_stateful_tool(call))

    def _is_stateful_tool(self, call: Call) -> bool:
        """Return True if the tool of `call` edits the state. A Python tool is tried with other arguments."""
        tool = self._spec.tools[call.tool]
        if not tool.python:
            return tool.changes_any_state
        if call.tool not in self._is_stateful_by_tool:
            plans = [
                PlannedCall(call.tool, args)
                for _, _, args in self._iter_argument_mutations(call.tool, call.args)
            ]
            replay = self._replay_calls("error", plans)
            self._is_stateful_by_tool[call.tool] = bool(replay and replay[1].state_changes)
        return self._is_stateful_by_tool[call.tool]

    @cached_property
    def _has_required_action(self) -> bool:
        """Whether the task requires a call, a state change or a file."""
        return self._has_file_changes or any(
            any((group.must_call, group.must_call_with, group.call_order, group.state))
            or group.state_matches_oracle
            or any(limit.min for limit in group.call_counts)
            for group in self._expected.all_groups
        )

    @cached_property
    def _answer_source_indexes(self) -> list[int]:
        """The indexes of the calls whose results contain an expected answer."""
        answers = self._expected.answer
        if not answers:
            return []
        match_mode = "regex" if self._expected.answer_match == "regex" else "contains"
        indexes = []
        for index, call in enumerate(self.control_evidence.calls):
            result = TextMatcher(json.dumps(call.result, ensure_ascii=False))
            if any(result.matches(answer, match_mode) for answer in answers):
                indexes.append(index)
        return indexes

    def _infer_arguments(self, tool_name: str) -> dict[str, Any]:
        """Return the oracle's last arguments for the tool, or else its values for same-named parameters."""
        calls = [call for call in self.oracle_trajectory.calls if isinstance(call.args, dict)]
        for call in reversed(calls):
            if call.tool == tool_name:
                return dict(call.args)
        minimal_args = build_minimal_value(self._spec.tools[tool_name].parameters or {})
        if not isinstance(minimal_args, dict):
            return {}
        oracle_args = {name: value for call in calls for name, value in call.args.items()}
        return {name: oracle_args.get(name, value) for name, value in minimal_args.items()}

    def _iter_argument_mutations(self, tool_name: str, args: Any) -> Iterator[tuple[ValuePath, Any, Any]]:
        """Yield (path, mutated value, mutated `args`) for each mutation of one scalar in `args`."""
        for path, value in islice(iter_leaves(args), MAX_MUTATED_ARGUMENTS):
            schema = _get_subschema(self._spec.tools[tool_name].parameters or {}, path)
            other_choices = [choice for choice in schema.get("enum", ()) if choice != value]
            for mutated_value in other_choices[:1] or self._list_alternative_values(value):
                yield path, mutated_value, replace_at_path(args, path, mutated_value)

    def _list_alternative_values(self, value: Any) -> list[Any]:
        """Return replacements for `value`, including ids from the state, as a mock rejects an unknown id."""
        if is_number(value):
            return [neighbor for neighbor in (value + 1, value - 1) if neighbor != value]
        if not isinstance(value, str):
            return [mutate_scalar(value)]
        return [*get_state_index(self._spec.state).list_alternatives(value), mutate_scalar(value)]

    def _make_call_fix_generator(self, call: Call) -> Callable[[], list[Fix]]:
        return lambda: [build_call_requirement([call], self._spec.prompt)]


def _get_subschema(schema: Any, path: ValuePath) -> Any:
    """Return the part of `schema` that describes the value at `path`, or {} if there is none."""
    for key in path:
        child = schema.get("items") if isinstance(key, int) else schema.get("properties", {}).get(key)
        schema = child if isinstance(child, dict) else {}
    return schema


def _is_matching_call(pattern: CallPattern, call: Call) -> bool:
    if not pattern.matches_headers(call.headers):
        return False
    if pattern.tool != call.tool:
        return False
    return not pattern.args or pattern.args.matches(call.args, exact=pattern.exact)


def _has_path(raw_pattern: Any, path: Iterable[str | int]) -> bool:
    """Return True if `raw_pattern` has an entry at exactly `path`."""
    node = raw_pattern
    for key in path:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, dict) or str(key) not in node:
            return False
        node = node[str(key)]
    return True


def _diff_changes(changes: list[Change], other_changes: list[Change]) -> set[tuple[str, ...]]:
    """Return the state paths to which the two lists of changes assign different values."""
    values = _flatten_changes(changes)
    other_values = _flatten_changes(other_changes)
    all_paths = values.keys() | other_values.keys()
    missing = object()
    return {path for path in all_paths if values.get(path, missing) != other_values.get(path, missing)}


def _flatten_changes(changes: list[Change]) -> dict[tuple[str, ...], Any]:
    """Return each scalar that `changes` assign, by its path in the state."""
    return {
        (*change.path.split("/")[1:], *map(str, leaf_path[1:])): value
        for change in changes
        for leaf_path, value in iter_leaves([change.after])
    }
