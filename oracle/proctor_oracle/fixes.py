"""Suggests checks that reject a surviving mutant and still accept the oracle."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from proctor_mocks.values import iter_strings
from proctor_oracle.case import Fix, Mutant, TaskSpec
from proctor_oracle.instructions import asks_for_information
from proctor_oracle.sources import Sources
from proctor_oracle.values import build_literal_pattern, is_multiword_string, split_words
from proctor_verifier.evidence import Call, Evidence
from proctor_verifier.expected import Expected
from proctor_verifier.text import TextMatcher, parse_strict_json, strip_code_fence

FREE_FORM_ARGUMENT = re.compile(r"(?i)reason|note|comment|idempoten|request_?id|nonce")
"""Matches the names of arguments whose values differ between correct agents."""
MAX_SUGGESTED_FACTS = 20
MIN_KEYWORD_CHARS = 5

_ACKNOWLEDGEMENT = re.compile(r"(?i)\b(done|ok|okay|success\w*|completed?|finished)\b")
_PUNCTUATION = ".,;:!?\"'()"


def make_fix_generator(key: str, value: Any) -> Callable[[], list[Fix]]:
    """Return a `Mutant.generate_fixes` that gives the single fix (`key`, `value`)."""
    return lambda: [(key, value)]


def build_call_requirement(calls: Sequence[Call], prompt: str) -> Fix:
    """Return a `must_call_with` fix that requires each of `calls`."""
    entries = []
    for call in calls:
        entry: dict[str, Any] = {"tool": call.tool}
        arguments = call.args if isinstance(call.args, dict) else {}
        patterns = {
            name: _build_argument_pattern(value, prompt)
            for name, value in arguments.items()
            if not FREE_FORM_ARGUMENT.search(name)
        }
        if patterns:
            entry["args"] = patterns
        if call.failed:
            entry["succeeded"] = False
        entries.append(entry)
    return "must_call_with", entries


def _build_argument_pattern(value: Any, prompt: str) -> Any:
    """Return a pattern for `value`. Agents phrase prose differently, so it needs only a word of `prompt`."""
    if not is_multiword_string(value):
        return build_literal_pattern(value)
    return build_keyword_pattern(value, Sources([prompt]))


def build_keyword_pattern(text: str, sources: Sources) -> dict[str, str]:
    """Return a pattern for the most specific word of `text` that is in `sources`, or else for any text."""
    words = [word for word in split_words(text) if _has_digit(word) or len(word) >= MIN_KEYWORD_CHARS]
    keyword = max(
        filter(sources.has_value, words), key=lambda word: (_has_digit(word), len(word)), default=""
    )
    if _has_digit(keyword):
        return {"$contains": keyword}
    return {"$regex": f"(?i){re.escape(keyword)}" if keyword else r"\w"}


def _has_digit(string: str) -> bool:
    return any(map(str.isdigit, string))


def suggest_answer_checks(spec: TaskSpec, oracle_evidence: Evidence) -> Iterator[Fix]:
    """Yield checks for facts in the oracle's answer that the prompt lacks, never for whole sentences."""
    if spec.expected.answer_json:
        with suppress(ValueError):
            document = parse_strict_json(strip_code_fence(oracle_evidence.answer.strip()))
            yield "answer_json", build_literal_pattern(document)
    for fact in list_answer_facts(spec, oracle_evidence):
        yield "answer", [rf"\b{re.escape(fact)}\b" if spec.expected.answer_match == "regex" else fact]


def list_answer_facts(spec: TaskSpec, oracle_evidence: Evidence) -> list[str]:
    """List the parts of the oracle's answer that every correct answer probably has.

    An agent may confirm an action in any words, so a task that asks for no information has no such part.
    """
    answer = oracle_evidence.answer.strip()
    calls = oracle_evidence.calls
    is_action = bool(oracle_evidence.files) or any(call.writes for call in calls)
    if is_action and not asks_for_information(spec.question):
        return []
    facts = re.findall(r"(?<![\w-])\d+(?:[.,]\d+)*(?![\w-])", answer)[::-1]
    for call in calls:  # A write's result is a fact if it is an id, and not if it is a status.
        strings = (string for string in iter_strings(call.result) if len(string) > 2 and string in answer)
        facts += filter(_has_digit, strings) if call.writes else strings
    if not (is_action or is_multiword_string(answer) or spec.expected.answer):
        facts += [] if _ACKNOWLEDGEMENT.search(answer) else [answer.strip(_PUNCTUATION)]
    question = TextMatcher(spec.question)
    return [fact for fact in facts[:MAX_SUGGESTED_FACTS] if not question.matches(fact)]


def compute_length_limit(oracle_answer: str) -> int:
    """Return a `max_length` that allows for an agent that is more verbose than the oracle."""
    return 2 * len(oracle_answer) + 200


class FixSuggester:
    """Suggests new values for keys of `expected`, keeping the existing and earlier suggested entries."""

    def __init__(self, spec: TaskSpec, oracle_evidence: Evidence) -> None:
        self._spec = spec
        self._oracle_evidence = oracle_evidence
        self._existing_checks = json.loads(spec.deterministic_checks.model_dump_json(exclude_defaults=True))
        self._suggested_checks: dict[str, Any] = {}

    def suggest_fix(self, mutant: Mutant) -> str:
        """Return the YAML of the first check that rejects `mutant` and accepts the oracle, or else ""."""
        for key, addition in mutant.generate_fixes():
            # An answer that a judge grades is absent from the deterministic checks, and must not be replaced.
            if key == "answer" and self._spec.expected.answer_match == "llm_judge":
                continue
            current = self._suggested_checks.get(key, self._existing_checks.get(key, []))
            for value in _iter_merge_candidates(current, addition):
                if self._is_effective_fix(key, value, mutant):
                    self._suggested_checks[key] = value
                    return format_yaml_entry(key, value)
        return ""

    def _is_effective_fix(self, key: str, value: Any, mutant: Mutant) -> bool:
        try:
            spec = replace(self._spec, expected=Expected.model_validate(self._existing_checks | {key: value}))
            if mutant.is_survivor(spec.compute_max_reward(mutant.evidence)):
                return False
            return spec.compute_max_reward(self._oracle_evidence) == 1
        except ValueError:  # The result is invalid, such as a second answer with `answer_match: exact`.
            return False


def _iter_merge_candidates(current: Any, addition: Any) -> Iterator[Any]:
    """Yield the ways to merge `addition` into the check `current`, smallest change first.

    Each entry must match a separate call, so appending can reject the oracle. The later candidates therefore
    add the arguments to an existing entry instead.
    """
    if not (isinstance(current, list) and isinstance(addition, list)):
        yield addition
        return
    if current:
        yield current
    yield [*current, *addition]
    if len(addition) != 1 or not isinstance(addition[0], dict) or "args" not in addition[0]:
        return
    new_args = addition[0]["args"]
    args_by_index = {
        index: entry.get("args", {})
        for index, entry in enumerate(current)
        if entry["tool"] == addition[0]["tool"]
    }
    extended = [(index, new_args | args) for index, args in args_by_index.items()]
    overridden = [(index, args | new_args) for index, args in args_by_index.items()]
    for index, args in extended + overridden:
        yield [*current[:index], current[index] | {"args": args}, *current[index + 1 :]]


def format_yaml_entry(key: str, value: Any) -> str:
    """Format one key of `expected` as YAML: a list has one item per line, and the rest is in flow style."""
    if value and isinstance(value, list):
        return "\n".join([f"{key}:", *(f"  - {_format_flow_value(item)}" for item in value)])
    return f"{key}: {_format_flow_value(value)}"


def _format_flow_value(value: Any) -> str:
    if isinstance(value, dict):
        entries = (f"{_format_flow_value(key)}: {_format_flow_value(item)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_flow_value, value)) + "]"
    if isinstance(value, str) and re.fullmatch(r"(?i)(?!(true|false|null)$)[a-z$][\w.-]*", value, re.ASCII):
        return value
    return json.dumps(value, ensure_ascii=False)
