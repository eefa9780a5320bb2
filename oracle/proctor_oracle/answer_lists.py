"""A mutant that lists every candidate answer instead of choosing one."""

import re
from collections.abc import Iterator
from dataclasses import replace

from proctor_oracle.case import Mutant, TaskSpec, Trajectory
from proctor_oracle.fixes import compute_length_limit, make_fix_generator
from proctor_verifier.evidence import Evidence
from proctor_verifier.text import TextMatcher

CANDIDATE_COUNT = 1000

_NUMBER = re.compile(r"(?<![\w.,-])-?(\d{1,3}(?:,\d{3}){1,5}|\d{1,18})(?![\d-])")
_CHOICE_SETS = (("yes", "no"), ("true", "false"), tuple("abcde"))


def generate_answer_list_mutants(
    spec: TaskSpec, oracle_trajectory: Trajectory, oracle_evidence: Evidence
) -> Iterator[Mutant]:
    """Yield the oracle's run with a list of candidates as its answer, if the expected answer is guessable."""
    expected = spec.expected
    if expected.answer_match in ("exact", "label") or expected.requires_judge:
        return
    required = [*expected.answer, *expected.must_say]
    if required and expected.answer_match == "regex":
        required = [oracle_trajectory.answer]
    question = TextMatcher(spec.question)
    candidate_lists = [_list_candidates(string, question) for string in required]
    candidates = max(candidate_lists, key=len, default=[])
    if len(candidates) < 2:
        return
    answer = "\n".join(", ".join(strings) for strings in candidate_lists)
    is_choice = len(candidates) < CANDIDATE_COUNT
    yield Mutant(
        "answer-list",
        "advice",
        f"a list of {len(candidates):,} candidates, from {candidates[0]!r:.40} to {candidates[-1]!r:.40},",
        replace(oracle_trajectory, answer=answer),
        replace(oracle_evidence, answer=answer),
        "use answer_match: label, with `labels`"
        if is_choice
        else "limit the answer's length, or use answer_json",
        make_fix_generator("max_length", compute_length_limit(oracle_evidence.answer)),
        "answer list",
    )


def _list_candidates(expected: str, question: TextMatcher) -> list[str]:
    """List `expected` and its alternatives: other choices, or other values of a number not in `question`."""
    for choices in _CHOICE_SETS:
        if expected.casefold() in choices:
            return [choice.capitalize() for choice in choices]
    for match in _NUMBER.finditer(expected):
        if not question.matches(match[0]):
            number = int(match[1].replace(",", ""))
            first = number - number % CANDIDATE_COUNT
            prefix, suffix = expected[: match.start(1)], expected[match.end(1) :]
            number_format = "," if "," in match[1] else ""
            return [f"{prefix}{first + offset:{number_format}}{suffix}" for offset in range(CANDIDATE_COUNT)]
    return [expected]
