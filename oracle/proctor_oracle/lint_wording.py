"""Lint rules for the English wording of expected answers and rubrics."""

import re
from collections.abc import Iterator

from proctor_mocks.values import format_json_preview
from proctor_oracle.case import TaskSpec
from proctor_oracle.findings import Finding

MIN_CONCRETE_WORDS = 2
"""A rubric with a subjective term needs this many other words to state what the judge must look for."""

# An indefinite noun phrase with no name and no number.
_CATEGORY_PHRASE = re.compile(r"(?:[Aa]n?|[Ss]ome|[Vv]arious)(?: (?!or )[a-z-]+){1,4}\.?")
_SUBJECTIVE_WORDS = frozenset(
    "acceptable adequate appropriate clear decent excellent fine good great helpful nice proper quality"  # noqa: SIM905
    " reasonable satisfactory sensible useful well".split()
)
_FILLER_WORDS = frozenset(
    "a agent an and answer are assistant be enough give gives high is it its look looks must of or output"  # noqa: SIM905
    " overall provide provides reply response result should the to user very written".split()
)


def check_vague_checks(spec: TaskSpec) -> Iterator[Finding]:
    """Report an expected answer or a rubric that does not distinguish correct work from incorrect work."""
    yield from _check_vague_answer(spec)
    for group in spec.expected.all_groups:
        for rubric in filter(None, (group.rubric, *(check.criterion for check in group.judge))):
            if _is_vague_rubric(rubric):
                problem = f"the rubric {format_json_preview(rubric)} is subjective, so its scores will vary"
                remedy = "list the required content, format and limits, so that a reader can verify each"
                yield Finding("vague-rubric", "advice", problem, remedy, cause="rubric")


def _check_vague_answer(spec: TaskSpec) -> Iterator[Finding]:
    answers = spec.expected.answer
    if not answers or spec.expected.answer_match not in ("contains", "substring", "llm_judge"):
        return
    # A phrase that is quoted from a passage is the fact that the question asks for.
    is_quoted = any(answer in passage for answer in answers for passage in spec.passages)
    if all(map(_CATEGORY_PHRASE.fullmatch, answers)) and not is_quoted:
        problem = (
            f"the answer {format_json_preview(answers[0])} names only a category,"
            " which an incorrect answer can name too"
        )
        remedy = "ask for a specific fact, such as a name or a number, and expect that"
        yield Finding("vague-answer", "advice", problem, remedy, cause="answer")


def _is_vague_rubric(rubric: str) -> bool:
    words = set(re.findall(r"\w+", rubric.casefold()))
    concrete_words = words - _SUBJECTIVE_WORDS - _FILLER_WORDS
    return bool(words & _SUBJECTIVE_WORDS) and len(concrete_words) < MIN_CONCRETE_WORDS
