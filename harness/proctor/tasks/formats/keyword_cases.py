"""Loads test_cases.json: a list of prompts, each with an expected substring and answer length limits."""

from pydantic import Field, NonNegativeInt

from proctor.tasks.formats.context import LoadContext
from proctor.tasks.formats.expected_block import reject_omitted_checks
from proctor.tasks.formats.schema import OracleFile
from proctor.tasks.model import FrozenModel, Oracle
from proctor.tasks.naming import derive_suite_name, sanitize_name
from proctor.tasks.parsing.document import Document
from proctor_verifier.expected import Expected


class KeywordCase(FrozenModel):
    id: str | None = None
    description: str = ""
    tags: list[str] = Field([])
    prompt: str
    expected_substring: str | None = None
    min_length: NonNegativeInt | None = None
    max_length: NonNegativeInt | None = None
    oracle: OracleFile | None = None


def load_keyword_cases(document: Document, context: LoadContext) -> None:
    """Add each case of `document`, whose value is a list, to `context`."""
    if not document.value:
        raise document.build_error("the list of cases is empty; add a case")
    suite = derive_suite_name(document.path, "test_cases")
    for node in document:
        with context.errors:
            if isinstance(node.value, dict) and {"expected", "checks"} & set(node.value):
                raise document.build_error("a suite must be a mapping; move this list under `cases:`")
            case = node.validate(KeywordCase)
            reject_omitted_checks(node)
            checks = {
                "answer": case.expected_substring or None,
                "answer_match": "substring",
                "min_length": case.min_length,
                "max_length": case.max_length,
            }
            context.add_task(
                node,
                id=sanitize_name(case.id) if case.id else context.generate_case_id(suite, case.prompt),
                suite=suite,
                format="test_cases",
                expected=node.validate(Expected, checks),
                oracle=Oracle(**vars(case.oracle)) if case.oracle else None,
                description=case.description,
                tags=case.tags,
                prompt=case.prompt,
            )
