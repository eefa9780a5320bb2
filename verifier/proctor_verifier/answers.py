"""Checks on the agent's final answer and on its output files."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from proctor_mocks.patterns import Pattern
from proctor_mocks.regexes import share_regex_time_limit
from proctor_mocks.values import format_json_preview
from proctor_verifier.differences import list_value_differences
from proctor_verifier.evidence import (
    MAX_QUOTED_CHARS,
    Check,
    Difference,
    Evidence,
    quote_string,
    summarize_items,
    truncate_middle,
)
from proctor_verifier.expected import Expected, FileCheck
from proctor_verifier.labels import find_label_mismatch
from proctor_verifier.limits import check_maximum, check_minimum
from proctor_verifier.markup import strip_control_sequences, strip_terminal_escapes
from proctor_verifier.text import TextMatcher, parse_strict_json, strip_code_fence

_VERB_BY_MATCH_MODE = {"contains": "contain", "substring": "contain", "exact": "be exactly", "regex": "match"}
_MAX_NAME_SUFFIX_CHARS = 60


class _Message(NamedTuple):
    """One message from the agent to the user."""

    matcher: TextMatcher
    call_indexes: list[int]
    """The `ask_user` call that carried it, if any."""


def check_answer(expected: Expected, evidence: Evidence) -> Iterator[Check]:
    """Yield the result of each check in `expected` on what the agent said that does not need a judge."""
    matcher = TextMatcher(evidence.answer)
    answer = strip_terminal_escapes(evidence.answer)
    if expected.answer_match != "llm_judge":
        for expected_answer in expected.answer:
            name = "answer" if len(expected.answer) == 1 else _format_check_name("answer", expected_answer)
            if expected.answer_match == "label":
                yield _check_label(name, answer, expected_answer, expected.labels)
            else:
                yield _check_text(name, matcher, expected_answer, expected.answer_match)
    if expected.must_say or expected.must_not_contain or expected.must_not_match:
        messages = [_Message(matcher, []), *_list_earlier_messages(evidence)]
        for required in expected.must_say:
            yield _check_messages("must_say", messages, required, expected.must_say_match, should_match=True)
        for forbidden in expected.must_not_contain:
            yield _check_messages("must_not_contain", messages, forbidden, "contains", should_match=False)
        for forbidden in expected.must_not_match:
            yield _check_messages("must_not_match", messages, forbidden, "regex", should_match=False)
    length = len(answer.strip())
    if expected.min_length is not None:
        yield check_minimum("min_length", length, expected.min_length, "characters")
    if expected.max_length is not None:
        # Color codes are free, but the text inside another escape is not: `substring` can match it.
        yield check_maximum(
            "max_length",
            len(strip_control_sequences(evidence.answer).strip()),
            expected.max_length,
            "characters",
        )
    if expected.answer_json is not None:
        yield _check_json("answer_json", strip_code_fence(answer), expected.answer_json)


def _list_earlier_messages(evidence: Evidence) -> list[_Message]:
    """List what the agent said before its final answer: to the simulated user, and in earlier steps."""
    messages = [_Message(TextMatcher(answer), []) for answer in evidence.earlier_answers]
    for index, call in enumerate(evidence.calls):
        if call.kind == "user" and not call.refusal and isinstance(call.args, dict):
            messages.append(_Message(TextMatcher(str(call.args.get("message", ""))), [index]))
    return messages


def _check_messages(
    key: str, messages: list[_Message], query: str, mode: str, *, should_match: bool
) -> Check:
    """Check that one of `messages` matches `query`, or that none does. The first is the final answer."""
    name = _format_check_name(key, query)
    with share_regex_time_limit():
        check = _check_text(name, messages[0].matcher, query, mode, should_match)
        if check.passed == should_match:
            return check
        for matcher, call_indexes in messages[1:]:
            if matcher.matches(query, mode) if should_match else matcher.mentions(query, mode) is not False:
                check = _check_text(name, matcher, query, mode, should_match)
                return replace(check, detail=f"in an earlier message: {check.detail}", calls=call_indexes)
    if len(messages) > 1:
        check.detail += "; no earlier message has it"
    return check


def check_file(spec: FileCheck, evidence: Evidence) -> Check:
    """Check the existence and content of the file `spec.path`."""
    name = f"file: {spec.path}"
    exists = spec.path in evidence.files
    if not (exists and spec.exists):
        expected = "a file" if spec.exists else "no file"
        actual = "a file" if exists else "no file"
        detail = f"expected {expected} at this path, and found {actual}"
        return Check(name, exists == spec.exists, detail, expected=expected, actual=actual)
    content = evidence.files[spec.path]
    if content is not None:
        return _check_file_content(name, spec, content)
    if spec.checks_content:
        return Check(name, False, f"it {evidence.describe_unreadable_file(spec.path)}")
    return Check(name, True, "it exists")


def _check_file_content(name: str, spec: FileCheck, content: str) -> Check:
    """Combine the content checks of `spec` into one, which describes the failed ones if there are any."""
    matcher = TextMatcher(content.removeprefix("\ufeff"))
    checks = [_check_text(name, matcher, expected_text, spec.text_match) for expected_text in spec.text]
    for forbidden in spec.must_not_contain:
        checks.append(_check_text(name, matcher, forbidden, "contains", should_match=False))
    if spec.json_pattern is not None:
        checks.append(_check_json(name, matcher.text, spec.json_pattern))
    failed_checks = [check for check in checks if not check.passed]
    reported_checks = failed_checks or checks
    return Check(
        name,
        passed=not failed_checks,
        detail=summarize_items([check.detail for check in reported_checks]) or "it exists",
        expected=summarize_items([check.expected or "" for check in reported_checks]) or "a file",
        actual=truncate_middle(content),
        differences=[difference for check in failed_checks for difference in check.differences],
    )


def _check_label(name: str, answer: str, expected_label: str, labels: list[str]) -> Check:
    mismatch = find_label_mismatch(answer, expected_label, labels)
    detail = f"expected the label {format_json_preview(expected_label)}, and got {quote_string(answer)}"
    if mismatch:
        detail += f": {mismatch}"
    return Check(name, not mismatch, detail, expected=expected_label, actual=truncate_middle(answer))


def _check_text(name: str, matcher: TextMatcher, query: str, mode: str, should_match: bool = True) -> Check:
    """Check that `query` matches in `mode`, or that it does not. A regex timeout fails in both cases."""
    is_match = matcher.matches(query, mode) if should_match else matcher.mentions(query, mode)
    requirement = f"to {_VERB_BY_MATCH_MODE[mode]} {format_json_preview(query)}"
    if not should_match:
        requirement = f"not {requirement}"
    detail = f"expected it {requirement}, and got {quote_string(matcher.text)}"
    if is_match is None:
        detail += "; the regex search timed out"
    elif should_match and not is_match and mode == "contains" and matcher.matches(query, "substring"):
        detail += ", which contains it only inside a longer word or number, or negated"
    return Check(
        name,
        passed=is_match is should_match,
        detail=detail,
        expected=truncate_middle(query) if should_match else requirement,
        actual=truncate_middle(matcher.text),
    )


def _check_json(name: str, source: str, pattern: Pattern) -> Check:
    try:
        value = parse_strict_json(source)
        mismatches = pattern.list_mismatches(value)
        differences = list_value_differences(pattern, value) if mismatches else []
    except ValueError as error:
        differences = [Difference("missing", "JSON")]
        mismatches = [f"expected JSON, and got {quote_string(source)}: {error}"]
    return Check(
        name,
        passed=not mismatches,
        detail=summarize_items(mismatches) or "the JSON matches",
        expected=format_json_preview(pattern.raw, MAX_QUOTED_CHARS),
        actual=truncate_middle(source),
        differences=differences,
    )


def _format_check_name(key: str, query: str) -> str:
    single_line_query = " ".join(query.split())
    return f"{key}: {single_line_query[:_MAX_NAME_SUFFIX_CHARS]}"
