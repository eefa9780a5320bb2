"""Reads a trace file, and detects its format from its content."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from proctor.errors import TaskFileError
from proctor.gateway.quotas import MAX_TOOL_CALLS, LimitExceededError
from proctor.gateway.strict_json import parse_strict_json
from proctor.runner.traces.atif import AtifTrajectory
from proctor.runner.traces.messages import Message, read_conversation
from proctor.runner.traces.model import RecordedRun
from proctor.runner.traces.otlp import read_spans_as_run
from proctor.runner.traces.spans import TracesData
from proctor.tasks.parsing.document import read_text
from proctor_mocks.values import format_key_path

TRACE_SUFFIXES = (".json", ".jsonl", ".ndjson")

_WHITESPACE = re.compile(r"\s*")
_SURROGATE_ESCAPE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_MESSAGES_ADAPTER = TypeAdapter(list[Message])
_FORMATS = "OTLP JSON (`resourceSpans`), an ATIF trajectory (`steps`), or messages (a list, or `messages`)"


def load_trace(path: Path) -> RecordedRun:
    """Return the run that the file at `path` records. Raise TaskFileError if the file is invalid."""
    documents = list(_iter_json_documents(path))
    if not documents:
        raise TaskFileError(f"{path}: the file is empty; expected {_FORMATS}")
    first_line, first_document = documents[0]
    if len(documents) == 1 and isinstance(first_document, list) and any(map(_is_otlp, first_document[:1])):
        documents = [(first_line, document) for document in first_document]
    if _is_otlp(documents[0][1]):
        spans = []
        for line, document in documents:
            with _locate_errors(f"{path}:{line}"):
                spans += TracesData.model_validate(document).list_spans()
        with _locate_errors(str(path)):
            run = read_spans_as_run(spans)
    else:
        messages = []
        for line, document in documents:
            with _locate_errors(f"{path}:{line}"):
                messages += _read_messages(document, is_whole_file=len(documents) == 1)
        with _locate_errors(str(path)):
            if not messages:
                raise ValueError("the log has no messages; export the whole conversation")
            run = read_conversation(messages)
    if len(run.calls) > MAX_TOOL_CALLS:
        raise TaskFileError(
            f"{path}: the trace has {len(run.calls):,} calls; the limit is {MAX_TOOL_CALLS:,}"
        )
    with _locate_errors(str(path)):
        for call in run.calls:
            parse_strict_json(to_json([call.args, call.result]))  # Applies the gateway's nesting limit.
    return run


def _is_otlp(document: Any) -> bool:
    return isinstance(document, dict) and bool(document.keys() & {"resourceSpans", "resource_spans"})


def _iter_json_documents(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in the file with its line. Exporters write JSON Lines to `.json` files too."""
    text = read_text(path)
    # Python's encoder writes NaN and Infinity, which stored evidence cannot hold as numbers.
    decoder = json.JSONDecoder(parse_constant=str)
    offset = 0
    line = 1
    while (whitespace := _WHITESPACE.match(text, offset)) and whitespace.end() < len(text):
        line += whitespace.group().count("\n")
        try:
            document, offset = decoder.raw_decode(text, whitespace.end())
        except json.JSONDecodeError as error:
            raise TaskFileError(
                f"{path}:{error.lineno}: not valid JSON: {error.msg}; expected {_FORMATS}"
            ) from None
        except RecursionError:
            raise TaskFileError(f"{path}:{line}: the JSON is nested too deeply; flatten it") from None
        if _SURROGATE_ESCAPE.search(text, whitespace.end(), offset):
            # A log that truncates a string may split a surrogate pair, which UTF-8 cannot encode.
            document = json.loads(json.dumps(document, ensure_ascii=False).encode(errors="replace"))
        yield line, document
        line += text.count("\n", whitespace.end(), offset)


def _read_messages(document: Any, *, is_whole_file: bool) -> list[Message]:
    """Return the messages of a JSON value that is a whole conversation, or one line of a message log."""
    if isinstance(document, dict) and "role" not in document:
        if "steps" in document and is_whole_file:
            return list(AtifTrajectory.model_validate(document).iter_messages())
        document = document.get("messages", document)
    if isinstance(document, list):
        if not is_whole_file:
            raise ValueError("the file has several conversations; put each in its own file")
        return _MESSAGES_ADAPTER.validate_python(document)
    if not (isinstance(document, dict) and document.keys() & {"role", "type"}):
        raise ValueError(f"the format is not recognized; expected {_FORMATS}")
    return [Message.model_validate(document)]


@contextmanager
def _locate_errors(location: str) -> Iterator[None]:
    """Convert an error about the content of a trace to a TaskFileError that starts with `location`."""
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        key_path = format_key_path(first_error["loc"])
        problem = first_error["msg"].removeprefix("Value error, ")
        raise TaskFileError(f"{location}: {key_path}: {problem}; fix the trace, or export it again") from None
    except (ValueError, LimitExceededError) as error:
        raise TaskFileError(f"{location}: {error}") from None
