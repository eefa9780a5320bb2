"""The text of a trial that a search covers, for `proctor search` and for the index of the HTML report."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import to_json

from proctor.errors import UsageError
from proctor.report.trial_files import TrialFiles

EXCERPT_CONTEXT_CHARS = 50


class SearchField(NamedTuple):
    label: str
    text: str
    call_index: int | None = None


def iter_search_fields(files: TrialFiles) -> Iterator[SearchField]:
    """Yield the answers, calls, file names and failure messages of a trial. Unreadable files are skipped."""
    with suppress(OSError, UsageError):
        evidence = files.evidence
        for answer in evidence.answer, *evidence.earlier_answers:
            yield SearchField("answer", answer)
        for index, call in enumerate(evidence.calls):
            yield SearchField("call", f"{call.tool} {format_json_value(call.args)}", index)
            if call.error:
                yield SearchField("error of call", f"{call.error.type}: {call.error.message}", index)
            elif call.result is not None:
                yield SearchField("result of call", format_json_value(call.result), index)
    with suppress(OSError, ValueError, LookupError, TypeError):
        for entry in files.manifest["files"] + files.manifest["left_out"]:
            yield SearchField("file", str(entry["source"]))
    for reason in files.result.why:
        yield SearchField("failure", reason)


def format_json_value(value: Any) -> str:
    """Format a string as it is, and any other `value` as compact JSON."""
    return value if isinstance(value, str) else to_json(value).decode()


def find_matching_fields(fields: list[SearchField], terms: list[str]) -> list[SearchField]:
    """Return the `fields` that contain any of `terms`, or none unless each is found. Case is ignored."""
    terms = [term.lower() for term in terms]
    terms_by_field = {}
    for field in fields:
        text = field.text.lower()
        terms_by_field[field] = {term for term in terms if term in text}
    if set().union(*terms_by_field.values()) != set(terms):
        return []
    return [field for field, matched_terms in terms_by_field.items() if matched_terms]


def format_excerpt(text: str, terms: list[str]) -> str:
    """Return the part of `text` around the first occurrence of any of `terms`."""
    match = re.search("|".join(map(re.escape, terms)), text, re.IGNORECASE)
    match_start, match_end = match.span() if match else (0, 0)
    start = max(0, match_start - EXCERPT_CONTEXT_CHARS)
    end = match_end + EXCERPT_CONTEXT_CHARS
    return f"{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"
