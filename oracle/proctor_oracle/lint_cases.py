"""Lint rules for a task's declarative checks, and for a suite as a whole."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any

from proctor_mocks.schemas import JsonSchema, SchemaLimitError
from proctor_mocks.tools import Tool
from proctor_mocks.values import format_json_preview, suggest_name
from proctor_oracle.case import TaskSpec, is_likely_write
from proctor_oracle.findings import Finding
from proctor_oracle.leaks import check_answer_in_prompt
from proctor_oracle.lint_wording import check_vague_checks
from proctor_oracle.values import is_literal_pattern
from proctor_verifier.expected import CallPattern, Expected
from proctor_verifier.text import TextMatcher, normalize_label

MIN_RATED_CASES = 10
"""The difficulty distribution of a suite with fewer rated cases is not checked."""
MAX_DIFFICULTY_SHARE = 0.75
LABEL_IMBALANCE_RATIO = 5
LONG_ANSWER_CHARS = 80

_ALTERNATIVES = re.compile(
    r"(?i)\S (or|and/or) (?!(more|less|fewer|later|earlier|higher|lower|above|below|not)\b)\S"
)
_PROPERTY_KEYWORDS = (
    "properties",
    "additionalProperties",
    "patternProperties",
    "$defs",
    "definitions",
    "$schema",
)


def lint_case(spec: TaskSpec) -> Iterator[Finding]:
    yield from _check_call_patterns(spec)
    yield from _check_oracle_tools(spec)
    yield from _check_unmarked_writes(spec)
    for conflict in dict.fromkeys([*_find_call_conflicts(spec), *_find_result_conflicts(spec)]):
        remedy = "fix or remove one of the conflicting settings"
        yield Finding("cannot-hold", "error", f"no agent can pass: {conflict}", remedy)
    yield from check_answer_in_prompt(spec)
    yield from _check_answer_alternatives(spec)
    yield from check_vague_checks(spec)
    if spec.oracle:
        yield from check_max_steps(spec, sum(call.tool in spec.tools for call in spec.oracle.calls))


def check_max_steps(spec: TaskSpec, oracle_call_count: int) -> Iterator[Finding]:
    """Yield a finding if `max_steps` is too low or too high for the oracle's calls plus its answer."""
    max_steps = spec.expected.max_steps
    oracle_steps = oracle_call_count + 1
    if max_steps and (max_steps > 4 * oracle_steps or (oracle_call_count and max_steps <= oracle_steps)):
        fails_oracle = max_steps / oracle_steps < (spec.scoring.min_efficiency_score or 0)
        yield Finding(
            "max-steps",
            "error" if fails_oracle else "advice",
            f"max_steps is {max_steps}, and the oracle takes {oracle_steps} including its answer",
            "set max_steps to about twice the oracle's step count",
            f"max_steps: {2 * oracle_steps}",
            cause="too high" if max_steps > oracle_steps else "too low",
        )


def _check_answer_alternatives(spec: TaskSpec) -> Iterator[Finding]:
    """Report each expected answer that lists alternatives with "or", which is matched literally."""
    if spec.expected.answer_match not in ("contains", "substring", "exact"):
        return
    for answer in spec.expected.answer:
        # In a long answer, or one quoted from a passage, "or" is part of the fact.
        if len(answer) >= LONG_ANSWER_CHARS or not _ALTERNATIVES.search(answer):
            continue
        if not any(answer in passage for passage in spec.passages):
            problem = f"the answer {format_json_preview(answer)} is matched literally, including `or`"
            remedy = "choose one wording, or use answer_match: regex with | between the alternatives"
            yield Finding("answer-or", "advice", problem, remedy, cause="answer")


def _list_required_calls(expected: Expected) -> list[CallPattern]:
    patterns: list[CallPattern] = []
    for group in expected.all_groups:
        patterns += [*group.must_call, *group.must_call_with, *group.call_order]
        patterns += [limit for limit in group.call_counts if limit.min]
    return patterns


def _check_call_patterns(spec: TaskSpec) -> Iterator[Finding]:
    """Report call patterns that name a tool that is not mocked, or whose arguments are invalid."""
    required_patterns = _list_required_calls(spec.expected)
    for pattern in spec.expected.list_call_patterns():
        is_required = any(pattern is required for required in required_patterns)
        tool = spec.tools.get(pattern.tool)
        if tool and pattern.args:
            yield from _check_pattern_arguments(pattern, tool, is_required)
        elif spec.has_tool(pattern.tool):
            continue
        elif is_required:
            remedy = "add it to `tools`"
            if spec.tools:
                remedy += f"; {suggest_name(pattern.tool, spec.tools)}"
            yield Finding("unmocked-tool", "error", f"{pattern.tool} is required, but not mocked", remedy)
        elif similar_names := get_close_matches(pattern.tool, list(spec.tools), n=1, cutoff=0.88):
            # A dissimilar name may be one of the agent's built-in tools, or one that is omitted on purpose.
            problem = f"a check restricts {pattern.tool}, which is not mocked"
            yield Finding("unmocked-tool", "advice", problem, f"did you mean {similar_names[0]}?")


def _check_oracle_tools(spec: TaskSpec) -> Iterator[Finding]:
    if not spec.oracle or spec.expected.allow_unlisted_calls:
        return
    for call in spec.oracle.calls:
        if not spec.has_tool(call.tool):
            problem = f"the oracle calls {call.tool}, which is not mocked"
            yield Finding("unmocked-tool", "error", problem, "add it to `tools`, or fix its name")


def _check_unmarked_writes(spec: TaskSpec) -> Iterator[Finding]:
    for name in dict.fromkeys(pattern.tool for pattern in _list_required_calls(spec.expected)):
        tool = spec.tools.get(name)
        if not tool or tool.has_side_effect or tool.python or not is_likely_write(name, tool):
            continue
        has_max_count = any(
            limit.tool == name and limit.max is not None for limit in spec.expected.call_counts
        )
        if not has_max_count and "writes" not in tool.model_fields_set and not tool.error:
            problem = f"{name} appears to be a write but does not set `writes`, so incorrect calls to it pass"
            remedy = "set `writes: true` or `writes: false` on the tool"
            yield Finding("unmarked-write", "advice", problem, remedy)


def _check_pattern_arguments(pattern: CallPattern, tool: Tool, is_required: bool) -> Iterator[Finding]:
    """Compare the arguments in `pattern` with the tool's schema.

    A call that violates the schema is rejected, so it satisfies no requirement. It can still be forbidden.
    """
    schema = tool.parameters or {}
    args = pattern.args.raw if pattern.args else {}
    if not schema or any(name.startswith("$") for name in args):
        return
    missing_names = [name for name in schema.get("required", ()) if name not in args]
    violation: str | None
    if pattern.exact and missing_names:
        violation = f"`exact` omits the required parameter {missing_names[0]}"
    else:
        exact_args = {name: value for name, value in args.items() if _is_single_value_pattern(value)}
        violation = _find_schema_violation(json.dumps([schema, exact_args]))
    if violation:
        problem = f"no valid call matches {pattern}: {violation}"
        remedy = "fix the pattern, or the tool's parameters"
        yield Finding(
            "bad-arguments", "error" if is_required else "advice", problem, remedy, cause=pattern.tool
        )
        return
    properties = schema.get("properties")
    if not properties or schema.get("additionalProperties"):
        return
    for name, value in args.items():
        if name not in properties and value != {"$absent": True}:
            problem = (
                f"{pattern.tool} has no parameter {format_json_preview(name)}, so no agent would send it"
            )
            yield Finding("bad-arguments", "advice", problem, suggest_name(name, properties))


def _is_single_value_pattern(pattern: Any) -> bool:
    """Return True if `pattern` matches exactly one value. An object pattern also matches its supersets."""
    if isinstance(pattern, list):
        return all(map(_is_single_value_pattern, pattern))
    return not isinstance(pattern, dict)


@lru_cache(4096)
def _find_schema_violation(schema_and_arguments_json: str) -> str | None:
    """Validate arguments against a schema's property keywords. The pair is JSON, so that it is hashable."""
    schema, arguments = json.loads(schema_and_arguments_json)
    with suppress(SchemaLimitError, ValueError):  # ValueError: a $ref points to a keyword that was removed.
        return JsonSchema({key: schema[key] for key in _PROPERTY_KEYWORDS if key in schema}).find_violation(
            arguments
        )
    return None


def _find_call_conflicts(spec: TaskSpec) -> Iterator[str]:
    """Describe each call requirement that another check or a mock makes unsatisfiable."""
    expected = spec.expected
    forbidden_patterns = [
        *expected.must_not_call,
        *(limit for limit in expected.call_counts if limit.max == 0),
    ]
    for required in _list_required_calls(expected):
        if any(_is_always_forbidden(required, forbidden) for forbidden in forbidden_patterns):
            yield f"a call to {required} is both required and forbidden"
        tool = spec.tools.get(required.tool)
        if tool and tool.error and not tool.rules:
            must_succeed = tool.has_side_effect if required.succeeded is None else required.succeeded
            if must_succeed:
                yield f"{required.tool} must succeed, but always fails (`succeeded: false` allows that)"
    min_call_count = max(
        len(expected.must_call),
        len(expected.must_call_with),
        len(expected.call_order),
        *(limit.min for limit in expected.call_counts),
    )
    if expected.max_tool_calls is not None and expected.max_tool_calls < min_call_count and not spec.has_user:
        yield f"{min_call_count} calls are required, but max_tool_calls is {expected.max_tool_calls}"


def _is_always_forbidden(required: CallPattern, forbidden: CallPattern) -> bool:
    """Return True if every call that matches `required` is certain to match `forbidden`."""
    if (
        forbidden.tool != required.tool
        or forbidden.exact
        or forbidden.headers not in (None, required.headers)
        or forbidden.succeeded not in (None, required.succeeded)
    ):
        return False
    if not forbidden.args:
        return True
    args = required.args.raw if required.args else {}
    return (
        is_literal_pattern(args) and is_literal_pattern(forbidden.args.raw) and forbidden.args.matches(args)
    )


def _find_result_conflicts(spec: TaskSpec) -> Iterator[str]:
    """Describe each unsatisfiable check of the answer or the final state."""
    expected = spec.expected
    if expected.answer_match in ("contains", "exact"):
        for answer in expected.answer:
            for conflict in _find_answer_conflicts(answer, expected):
                yield f"the answer must contain {format_json_preview(answer)}, but {conflict}"
    tools = (*spec.tools.values(), *spec.user_tools.values())
    if expected.state and not any(tool.changes_any_state or tool.python for tool in tools):
        for difference in expected.state.list_mismatches(spec.state)[:1]:
            yield f"no tool changes the state, but {difference}"


def _find_answer_conflicts(answer: str, expected: Expected) -> Iterator[str]:
    for forbidden in expected.must_not_contain:
        if TextMatcher(answer).mentions(forbidden):
            yield f"must not contain {format_json_preview(forbidden)}"
    if expected.max_length is not None and len(answer.strip().replace(",", "")) > expected.max_length:
        yield f"max_length is {expected.max_length}"


def lint_suite(
    specs: Sequence[TaskSpec], environment_keys: Sequence[Hashable]
) -> Iterator[tuple[int, Finding]]:
    """Yield each finding with the index of its case in `specs`.

    Cases with equal `environment_keys` have the same mocks and files.
    """
    yield from _check_duplicate_cases(specs, environment_keys)
    for finding in _check_difficulty_distribution(specs):
        yield 0, finding
    yield from _check_labels(specs)


def _check_duplicate_cases(
    specs: Sequence[TaskSpec], environment_keys: Sequence[Hashable]
) -> Iterator[tuple[int, Finding]]:
    first_by_input: dict[Hashable, TaskSpec] = {}
    for index, (spec, environment_key) in enumerate(zip(specs, environment_keys, strict=True)):
        normalized_prompt = " ".join(spec.prompt.casefold().split())
        first = first_by_input.setdefault((normalized_prompt, spec.extra_input, environment_key), spec)
        if first is spec:
            continue
        answers = {normalize_label(answer) for answer in (*first.expected.answer, *spec.expected.answer)}
        match_modes = {first.expected.answer_match, spec.expected.answer_match}
        is_conflict = match_modes <= {"label", "exact"} and len(answers) > 1
        problem = f"this case has the same input as {first.id}"
        if is_conflict:
            problem += ", but expects a different answer"
        remedy = "remove one, or merge their checks; to repeat a case, use `attempts`"
        yield (
            index,
            Finding("duplicate-case", "error" if is_conflict else "advice", problem, remedy, cause="input"),
        )


def _check_difficulty_distribution(specs: Sequence[TaskSpec]) -> Iterator[Finding]:
    all_counts = Counter((spec.difficulty or "").lower() for spec in specs)
    counts = {difficulty: all_counts[difficulty] for difficulty in ("easy", "medium", "hard")}
    rated_count = sum(counts.values())
    is_skewed = max(counts.values()) > MAX_DIFFICULTY_SHARE * rated_count or not counts["hard"]
    if is_skewed and rated_count >= max(MIN_RATED_CASES, len(specs) / 2):
        shares = ", ".join(f"{count / rated_count:.0%} {difficulty}" for difficulty, count in counts.items())
        remedy = "aim for about 30% easy, 50% medium and 20% hard"
        yield Finding("difficulty-spread", "advice", f"the suite is {shares}", remedy)


def _check_labels(specs: Sequence[TaskSpec]) -> Iterator[tuple[int, Finding]]:
    """Report labels that are absent from the agent's input, and imbalanced label sets."""
    indexes_by_label_set: dict[tuple[str, ...], list[int]] = {}
    for index, spec in enumerate(specs):
        if spec.expected.answer_match == "label" and spec.expected.answer:
            indexes_by_label_set.setdefault(tuple(spec.expected.labels), []).append(index)
    normalize_cached = cache(normalize_label)
    for labels, indexes in indexes_by_label_set.items():
        counts = Counter(dict.fromkeys(map(normalize_cached, labels), 0))
        reported_labels = set()
        for index in indexes:
            spec = specs[index]
            label = normalize_cached(spec.expected.answer[0])
            counts[label] += 1
            if label not in reported_labels and label not in f"{spec.prompt} {spec.extra_input}".casefold():
                reported_labels.add(label)
                quoted_label = format_json_preview(spec.expected.answer[0])
                problem = f"the agent's input does not mention the label {quoted_label}"
                remedy = "list the labels in `system` or in the prompt"
                yield index, Finding("unknown-label", "advice", problem, remedy, cause="labels")
        for finding in _check_label_balance(counts):
            yield indexes[0], finding


def _check_label_balance(case_counts: Counter[str]) -> Iterator[Finding]:
    ranking = case_counts.most_common()
    commonest_label, max_count = ranking[0]
    rarest_label, min_count = ranking[-1]
    total = case_counts.total()
    if total >= len(case_counts) and max_count >= LABEL_IMBALANCE_RATIO * min_count:
        problem = (
            f"{max_count} of {total} cases are {format_json_preview(commonest_label)},"
            f" and {min_count or 'none'} {format_json_preview(rarest_label)}"
        )
        yield Finding("label-balance", "advice", problem, "add cases for the rare labels")
