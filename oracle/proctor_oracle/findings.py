"""The findings that `check` and `lint` report, and the comments that suppress them."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

Level = Literal["error", "advice", "note"]
"""An error makes a task unsound. Advice may be harmless. A note probably is, and is shown only on request."""
LEVELS: tuple[Level, ...] = ("error", "advice", "note")
"""Ordered by decreasing severity."""

RULES = frozenset({
    *("no-oracle", "oracle-fails", "oracle-flaky", "no-zero", "not-tested"),
    *("idle-passes", "echo-passes", "dump-passes", "leaked-answer", "leaked-file"),
    *("call-dropped", "argument-changed", "forbidden-call", "extra-write", "answer-changed", "file-changed"),
    *("answer-list", "unreachable-argument", "equivalent-fails", "oracle-write-fails", "step-skipped"),
    *("saved-trial-fails", "saved-trial-passes", "saved-trial-orphaned"),
    *("uncached-formulas", "agent-import", "vague-answer", "vague-rubric"),
    *("lost-status", "no-reward", "output-not-kept", "verify-download", "undeclared-plugin"),
    *("too-many-tests", "copied-tests", "bare-assert", "agent-fixture", "broken-test"),
    *("difficulty-spread", "label-balance", "unknown-label", "answer-or", "duplicate-case", "max-steps"),
    *("unmocked-tool", "bad-arguments", "cannot-hold", "unmarked-write", "answer-in-prompt", "unknown-rule"),
})  # fmt: skip

_IGNORE_COMMENT = re.compile(r"#\s*proctor:\s*ignore[ \t]+([\w-]+(?:,[ \t]*[\w-]+)*)")


@dataclass(frozen=True)
class Finding:
    """A rule violation. The field names are those of the JSON output."""

    rule: str
    level: Level
    problem: str
    remedy: str
    paste: str = ""
    """YAML that replaces one key of the task's `expected`."""
    file: str = ""
    """Empty means the file that defines the task."""
    line: int = 0
    cause: str = ""
    """What the rule was violated by, in terms that hold across tasks, such as a tool and its parameter.

    Findings with the same `rule`, `level` and `cause` are printed as one. Empty means `problem`.
    """

    @property
    def group_key(self) -> tuple[str, Level, str]:
        return self.rule, self.level, self.cause or self.problem


def parse_ignore_comments(
    source: str, case_start_lines: Sequence[int] = ()
) -> Iterator[tuple[str, int, int | None]]:
    """Yield (rule, line of the comment, scope) for each rule that a `# proctor: ignore` comment names.

    The scope is the entry of the sorted `case_start_lines` for the case that contains or directly follows the
    comment, or None for the whole file.
    """
    if "proctor:" not in source:
        return
    lines = source.split("\n")
    for index, line in enumerate(lines):
        if match := _IGNORE_COMMENT.search(line):
            scope = _find_comment_scope(lines, index, case_start_lines)
            for rule in re.split(r",\s*", match[1]):
                yield rule, index + 1, scope


def _find_comment_scope(lines: list[str], comment_index: int, case_start_lines: Sequence[int]) -> int | None:
    code_indexes = (
        index for index in range(comment_index, len(lines)) if lines[index].strip()[:1] not in ("", "#")
    )
    target_index = next(code_indexes, comment_index)
    if _measure_indent(lines[target_index]) < _measure_indent(lines[comment_index]):
        target_index = comment_index  # The comment ends the previous block.
    target_line = lines[target_index]
    if _measure_indent(target_line) == 0 and not target_line.startswith("-"):
        return None
    preceding_case_count = bisect_right(case_start_lines, target_index + 1)
    return case_start_lines[preceding_case_count - 1] if preceding_case_count else None


def _measure_indent(line: str) -> int:
    return len(line) - len(line.lstrip())
