"""`unreachable-argument`: traces the oracle's checked arguments to something that the agent can see."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from proctor_mocks.engine import MockError
from proctor_mocks.values import format_json_preview, format_key_path
from proctor_oracle.case import PlannedCall, TaskSpec, Trajectory
from proctor_oracle.findings import Finding, Level
from proctor_oracle.instructions import Instructions
from proctor_oracle.lookups import MAX_LOOKUPS, LookupSearch
from proctor_oracle.sources import (
    Sources,
    has_identifier_name,
    is_computable,
    is_free_text,
    is_identifier,
    is_unguessable_name,
)
from proctor_oracle.state_index import get_state_index
from proctor_oracle.values import (
    ValuePath,
    get_last_key,
    iter_leaves,
    mutate_scalar,
    split_words,
)
from proctor_verifier.evidence import Call, Evidence
from proctor_verifier.state import apply_changes
from proctor_verifier.text import TextMatcher

MAX_TRACED_VALUES = 200
"""The limit, for each task, on values that neither the input nor an earlier result has."""
MAX_SUBSTITUTES = 3
MIN_IDENTIFIER_DIGITS = 7
"""A number with fewer digits may be the result of a calculation."""

_NO_SOURCE = "which is not in the agent's input, an earlier result, or the result of a permitted lookup"
_REMEDY = "show the value in the prompt, a schema or a tool's result, or let the check accept any value"


class ArgumentTracer:
    """Traces the arguments of `oracle_evidence`, the replay of `trajectory`.

    `sources` is the agent's input. `has_unread_sources` means that the agent can see more, such as an image.
    `step_prompts` has the prompts of later steps, by the index of the first call that follows them.
    """

    def __init__(
        self,
        spec: TaskSpec,
        trajectory: Trajectory,
        oracle_evidence: Evidence,
        sources: Sources,
        instructions: Instructions,
        *,
        has_unread_sources: bool,
        step_prompts: Mapping[int, str],
    ) -> None:
        self.omitted_lookups: dict[int, list[PlannedCall]] = {}
        """The reads that an agent needs and the oracle omits, by the index of the call that they precede."""
        self._spec = spec
        self._trajectory = trajectory
        self._evidence = oracle_evidence
        self._instructions = instructions
        self._input_sources = sources
        self._sources = sources.copy()
        self._has_unread_sources = has_unread_sources
        self._step_prompts = step_prompts
        self._reported_values: set[Any] = set()
        self._unsearched_results: list[Any] = []
        self._is_resolved_by_value: dict[Any, bool] = {}
        """Whether each traced value is accounted for: it was found, or reported."""

    @cached_property
    def _search(self) -> LookupSearch:
        return LookupSearch(self._spec, self._sources, list(self._trajectory.calls))

    @cached_property
    def _text_search(self) -> LookupSearch:
        """A search without the oracle's results, in which a write may have repeated the text."""
        return LookupSearch(self._spec, self._input_sources, list(self._trajectory.calls))

    def trace_arguments(self) -> Iterator[Finding]:
        """Yield a finding for each value that a check depends on and that has no source."""
        for index, call in enumerate(self._evidence.calls):
            self._add_source(self._step_prompts.get(index))
            is_reproducible = True
            for path, value in _iter_copied_values(call) if call.kind == "tool" else ():
                if self._sources.has_value(value):
                    yield from self._trace_policy_word(index, path, value)
                    continue
                if len(self._is_resolved_by_value) >= MAX_TRACED_VALUES:
                    continue
                if not self._is_resolved_by_value.get(value):
                    yield from self._trace_value(index, path, value)
                is_reproducible &= self._is_resolved_by_value[value]
            if is_reproducible:  # Otherwise an agent cannot make the call, and so never sees the reply.
                self._add_source([call.result, call.error and [call.error.message, call.error.body]])
        self._add_source(self._step_prompts.get(len(self._evidence.calls)))

    def _add_source(self, value: Any) -> None:
        if value:
            self._sources.add_value(value)
            self._unsearched_results.append(value)

    def has_finding(self, value: Any) -> bool:
        return value in self._reported_values

    def trace_answer(self) -> Iterator[Finding]:
        """Yield advice for each identifier with no source that the answer must contain.

        Call this after `trace_arguments`. Without tool calls, the answer may be common knowledge.
        """
        evidence, calls = self._evidence, self._evidence.calls
        if self._has_unread_sources or not calls:
            return
        for word in list(dict.fromkeys(split_words(evidence.answer)))[:MAX_TRACED_VALUES]:
            if (
                is_identifier(word)
                and not _is_short_number(word)
                and not self._sources.has_parts(word)
                and not Sources([call.args, call.result] for call in calls).has_value(word)
                and self._spec.compute_max_reward(
                    replace(evidence, answer=evidence.answer.replace(word, "it"))
                )
                < 1
                and not self._find_value(len(calls), word)
            ):
                problem = f"the answer needs {format_json_preview(word, 60)}, {_NO_SOURCE}"
                yield Finding("unreachable-argument", "advice", problem, _REMEDY, cause="answer")

    def _trace_policy_word(self, index: int, path: ValuePath, value: Any) -> Iterator[Finding]:
        """Report a word that serves as a code, if the policy has it only in unrelated sentences."""
        name, calls = get_last_key(path), self._evidence.calls
        if not (has_identifier_name(name) and str(value).isalpha()) or self._has_unread_sources:
            return
        tool_name = calls[index].tool
        related_texts = [self._instructions.request, *self._instructions.list_directives(name)]
        related_texts += [
            str(self._spec.tools[tool_name].parameters),
            *(str(leaf) for _, leaf in iter_leaves([call.result for call in calls[:index]])),
        ]
        if (
            Sources([self._spec.extra_input]).has_value(value)
            and not Sources(related_texts).has_value(value)
            and not self._passes_with(value, mutate_scalar(value))
        ):
            self._reported_values.add(value)
            problem = (
                f"call {index + 1}, {tool_name}, needs {format_json_preview(value, 60)} in {name},"
                " and no instruction connects that word with the parameter"
            )
            yield Finding("unreachable-argument", "advice", problem, _REMEDY, cause=f"{tool_name}.{name}")

    def _trace_value(self, index: int, path: ValuePath, value: Any) -> Iterator[Finding]:
        self._is_resolved_by_value[value] = True
        is_copied = is_identifier(value, get_last_key(path))
        if not is_copied and self._sources.has_word_forms(value):
            return
        is_checked = not self._passes_with(value, mutate_scalar(value))
        is_name = str(value).istitle()
        if not is_checked and (self._evidence.calls[index].writes or not (is_copied or is_name)):
            return  # The agent may choose any value.
        if self._find_value(index, value):
            if is_checked and is_copied:
                self._record_lookups(index, value)
        elif (is_checked and not self._has_visible_substitute(value)) or self._is_only_answer_source(index):
            self._reported_values.add(value)
            yield self._report_value(index, path, value)
        elif is_copied or not is_checked:
            self._is_resolved_by_value[value] = False

    def _find_value(self, index: int, value: Any) -> bool:
        """Return True if a lookup before the call at `index` can reveal `value`."""
        while self._unsearched_results:
            self._search.add_result(self._unsearched_results.pop())
        changes = [change for call in self._evidence.calls[:index] for change in call.changes]
        state = apply_changes(self._spec.state, changes) if changes else self._spec.state
        return self._search.find_value(value, state)

    def is_text_visible(self, text: str) -> bool:
        """Return True if a lookup reveals `text` in the initial state, so that an agent can copy it."""
        return self._text_search.find_value(text, self._spec.state)

    def _record_lookups(self, index: int, value: Any) -> None:
        for lookup in self._search.trace_value(value, self._sources):
            if not any(lookup in lookups for lookups in self.omitted_lookups.values()):
                self.omitted_lookups.setdefault(index, []).append(lookup)

    def _is_only_answer_source(self, index: int) -> bool:
        """Return True if the result of the call at `index` has an expected answer that no lookup reveals."""
        result = TextMatcher(json.dumps(self._evidence.calls[index].result, ensure_ascii=False))
        return any(
            result.matches(answer) and not self._find_value(index, answer)
            for group in self._spec.required_groups
            for answer in (*group.answer, *group.must_say)
        )

    def _passes_with(self, value: Any, substitute: Any) -> bool:
        """Return True if the oracle passes with `substitute` for `value` in all of its calls."""
        calls = [
            replace(call, args=_substitute_value(call.args, value, substitute))
            for call in self._trajectory.calls
        ]
        try:
            evidence = self._spec.replay_trajectory(
                replace(self._trajectory, calls=calls), self._evidence.files
            )
        except MockError:  # The mock does not support these arguments.
            return False
        return self._spec.compute_max_reward(evidence) == 1

    def _has_visible_substitute(self, value: Any) -> bool:
        """Return True if the checks accept another value, which the agent can see."""
        patterns = [pattern.args.raw for pattern in self._spec.expected.list_call_patterns() if pattern.args]
        candidates = get_state_index(self._spec.state).list_siblings(value)[:MAX_SUBSTITUTES]
        candidates += [leaf for path, leaf in iter_leaves(patterns) if "$any_of" in path]
        return any(
            self._passes_with(value, other) for other in filter(self._search.sources.has_value, candidates)
        )

    def _report_value(self, index: int, path: ValuePath, value: Any) -> Finding:
        tool_name = self._evidence.calls[index].tool
        uncertainty = self._describe_uncertainty(tool_name, path, value)
        level: Level = "advice" if uncertainty else "error"
        problem = (
            f"call {index + 1}, {tool_name}, needs {format_json_preview(value, 60)}"
            f" in {format_key_path(path)}, {_NO_SOURCE}"
        )
        return Finding(
            "unreachable-argument",
            level,
            f"{problem}; {uncertainty}" if uncertainty else problem,
            _REMEDY,
            cause=f"{tool_name}.{get_last_key(path)}",
        )

    def _describe_uncertainty(self, tool_name: str, path: ValuePath, value: Any) -> str:
        """Return why the agent might still obtain `value`, or "" if it cannot."""
        name = get_last_key(path)
        if _is_short_number(str(value)) and not has_identifier_name(name):
            return "it may be the result of a calculation"
        if not (is_identifier(value, name) or is_unguessable_name(value, name)):
            return "the agent must guess its spelling"
        schema_texts = [
            str(text)
            for schema_path, text in iter_leaves(self._spec.tools[tool_name].parameters)
            if schema_path[-2:] == (name, "description")
        ]
        if self._instructions.describes_derivation(str(value), name, " ".join(schema_texts)):
            return "the instructions may say how to derive it"
        if self._search.sources.has_parts(value):
            return "the agent must assemble it from parts"
        if self._has_unread_sources:
            return "it may come from the environment, which was not searched in full"
        if self._search.is_truncated:
            return f"the search stopped after {MAX_LOOKUPS:,} lookups"
        if any(group.any_of for group in self._spec.expected.all_groups):
            return "another alternative of `any_of` may not need it"
        return ""


def _is_short_number(string: str) -> bool:
    return bool(re.fullmatch(rf"\W*\d{{1,{MIN_IDENTIFIER_DIGITS - 1}}}([.,]\d+)*\W*", string))


def _iter_copied_values(call: Call) -> Iterator[tuple[ValuePath, Any]]:
    """Yield the arguments that cannot be computed. Of free text, yield only the identifiers."""
    for path, value in iter_leaves(call.args):
        name = get_last_key(path)
        # An integer that is not round may be a number such as a ticket's.
        is_serial_number = type(value) is int and value % 5 > 0 and not is_computable(str(value), name)
        if is_identifier(value, name) or is_serial_number:
            yield path, value
        elif is_computable(value, name):
            continue
        elif is_free_text(value):
            words = split_words(value)
            yield from (
                (path, word)
                for word in words
                if is_identifier(word) and (not word.isdecimal() or len(word) > 4)
            )
        else:
            yield path, value


def _substitute_value(container: Any, value: Any, substitute: Any) -> Any:
    """Return a copy of `container` with `substitute` for `value`, also inside free text."""
    if isinstance(container, dict):
        return {key: _substitute_value(item, value, substitute) for key, item in container.items()}
    if isinstance(container, list):
        return [_substitute_value(item, value, substitute) for item in container]
    if is_free_text(container) and is_identifier(value):
        return container.replace(value, str(substitute))
    return substitute if container == value and not isinstance(container, bool) else container
