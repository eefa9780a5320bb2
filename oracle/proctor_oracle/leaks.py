"""Detects expected answers and private files that the agent can read."""

import posixpath
import re
from collections.abc import Iterator

from proctor_mocks.values import format_json_preview
from proctor_oracle.case import TaskSpec
from proctor_oracle.findings import Finding, Level
from proctor_oracle.paths import is_filename_in_text
from proctor_verifier.text import TextMatcher

ANSWER_FILENAME = re.compile(
    r"(?i)(?<![a-z])(answers?|solutions?|expected|ground.?truth|golden|oracle)(?![a-z])"
)
"""Matches a path whose name suggests that it contains the answer."""
HISTORY_LOCATION_PREFIX = "the git history in "
"""Precedes the repository's path in the location of a match in a git object."""
MAX_SHORT_FILE_BYTES = 200
MIN_DISTINCTIVE_CHARS = 4
"""A shorter answer can occur in any file by chance."""
MIN_EMBEDDED_FILE_CHARS = 20

_GRADING_FILENAME = re.compile(r"test(\.sh|_.*\.py)|solve\.sh|(expected|calls)\.ya?ml")
_COPY_INSTRUCTION = re.compile(r"(?i)\b(cop(y|ies)|back ?up|restore|duplicate)\b")
_HISTORY_INSTRUCTION = re.compile(
    r"(?i)\b(git (history|log)|commit history|reflog|(earlier|previous|old|lost|deleted) commits?)\b"
)
_REMOVE_REMEDY = "remove it from the agent's environment"


def list_secret_strings(spec: TaskSpec) -> list[str]:
    """Return the strings to search the agent's image for. Labels are public, and are excluded."""
    expected = spec.expected
    if not expected.answer:
        return [string for file in expected.files if file.text_match != "regex" for string in file.text]
    if expected.answer_match in ("contains", "substring", "exact"):
        return list(expected.answer)
    return []


def check_answer_in_prompt(spec: TaskSpec) -> Iterator[Finding]:
    """Yield a finding if the prompt contains every expected answer."""
    answers = spec.expected.answer
    match_mode = spec.expected.answer_match
    if not answers or match_mode in ("label", "llm_judge"):
        return
    question = TextMatcher(spec.question)
    if not all(
        question.matches(answer, "contains" if match_mode == "exact" else match_mode) for answer in answers
    ):
        return
    yield Finding(
        "answer-in-prompt",
        _classify_answer_in_prompt(spec),
        f"the prompt contains the expected answer, {format_json_preview(', '.join(answers))}",
        "reword the prompt, or expect a fact that it does not contain; for a choice, use answer_match: label",
        cause="prompt",
    )


def _classify_answer_in_prompt(spec: TaskSpec) -> Level:
    if spec.expected.answer_match == "exact":
        # Repeating the prompt does not pass, and the prompt may be listing the choices.
        is_distinctive = len(spec.expected.answer[0]) >= MIN_DISTINCTIVE_CHARS
        return "advice" if is_distinctive and " or " not in spec.question else "note"
    called_tools = {call.tool for call in spec.oracle.calls} if spec.oracle else set()
    has_writes = any(tool.has_side_effect for name, tool in spec.tools.items() if name in called_tools)
    return "advice" if has_writes or spec.has_verifier_script or spec.expected.files else "error"


def _is_named_in_prompt(location: str, spec: TaskSpec) -> bool:
    if location.startswith(HISTORY_LOCATION_PREFIX):
        return bool(_HISTORY_INSTRUCTION.search(spec.prompt))
    return is_filename_in_text(location, spec.prompt)


def check_answer_in_file(spec: TaskSpec, path: str, size_bytes: int, excerpts: str) -> Iterator[Finding]:
    """Yield a finding if the readable file `path` contains every secret string.

    `excerpts` are the parts of the file around each occurrence of a secret string.
    """
    secrets = list_secret_strings(spec)
    content = TextMatcher(excerpts)
    if not secrets or not all(content.matches(secret) for secret in secrets):
        return
    is_distinctive = sum(map(len, secrets)) >= MIN_DISTINCTIVE_CHARS
    is_short_file = size_bytes <= MAX_SHORT_FILE_BYTES
    has_answer_filename = bool(ANSWER_FILENAME.search(path))
    level: Level
    if _is_named_in_prompt(path, spec):
        level = "note"  # The task is to find the answer in this file.
    elif not spec.expected.answer and not has_answer_filename:
        level = "note"  # Strings that an output file must contain normally come from the inputs.
    elif has_answer_filename or (is_short_file and (is_distinctive or excerpts.strip() in secrets)):
        level = "error"
    else:
        level = "advice" if is_distinctive else "note"
    problem = f"the agent can read the expected answer, {format_json_preview(', '.join(secrets))}, in {path}"
    yield Finding("leaked-answer", level, problem, _REMOVE_REMEDY, cause=path)


def report_private_file_copy(
    spec: TaskSpec, private_name: str, copy_path: str, *, is_output: bool
) -> Finding:
    """Return the finding for a copy of the private file `private_name`.

    The copy is at `copy_path` in the image, or in the prompt if `copy_path` is empty. `is_output` is True if
    the oracle writes a file with the same content.
    """
    basename = posixpath.basename(private_name)
    is_named_input = bool(copy_path) and _is_named_in_prompt(copy_path, spec)
    level: Level = "advice"
    if is_output or _GRADING_FILENAME.fullmatch(basename) or ANSWER_FILENAME.search(basename):
        level = "advice" if is_named_input else "error"
    elif not copy_path or is_named_input or posixpath.basename(copy_path) == basename:
        level = "note"  # It is good practice for a verifier to keep its own copy of the inputs.
    if copy_path:
        problem = f"the agent can read a copy of {private_name} at {copy_path}"
        remedy = "copy only the inputs into the image"
    else:
        problem = f"the prompt contains all of {private_name}"
        remedy = "describe the result in the prompt, and omit the file's content"
    return Finding("leaked-file", level, problem, remedy)


def report_output_copy(spec: TaskSpec, output_path: str, copy_path: str) -> Finding:
    """Return the finding for the image file `copy_path`, which is identical to the oracle's `output_path`."""
    has_other_name = posixpath.basename(copy_path) != posixpath.basename(output_path)
    is_named_input = has_other_name and _is_named_in_prompt(copy_path, spec)
    level: Level
    if is_named_input or _COPY_INSTRUCTION.search(spec.prompt):
        level = "note"  # The task may be to copy the file.
    else:
        level = "error" if ANSWER_FILENAME.search(copy_path) else "advice"
    problem = f"the agent can read a copy of the expected output {output_path} at {copy_path}"
    return Finding("leaked-file", level, problem, _REMOVE_REMEDY)


def is_content_in_prompt(spec: TaskSpec, content: str) -> bool:
    """Return True if the agent's input contains all of `content`, ignoring differences in whitespace."""
    normalized = " ".join(content.split())
    if len(normalized) < MIN_EMBEDDED_FILE_CHARS:
        return False
    return normalized in " ".join(f"{spec.prompt} {spec.extra_input}".split())
