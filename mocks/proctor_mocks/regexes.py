"""Regex search with a bounded run time, for strings that come from agents.

A pattern runs on RE2, in linear time, if it has the same meaning there as in Python. Any other pattern runs
on a backtracking engine under a time limit.
"""

import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from typing import Any

from proctor_mocks.cpu_deadline import check_cpu_deadline

BACKTRACKING_TIME_LIMIT_SEC = 0.1
"""The CPU time available to searches that require the backtracking engine."""
_UNCHARGED_TIME_SEC = 1e-4
"""The CPU time per search that is not charged, so that any number of fast searches fits in the limit."""
_MAX_LENGTH_WITHOUT_DEADLINE_CHECK = 1000

# The RE2 equivalents of Python's character classes, for use inside brackets.
_ASCII_CLASSES = {"s": "[:space:]", "S": "[:^space:]"}
_UNICODE_CLASSES = {"w": r"\pL\pM\p{Nd}\p{Nl}\p{Pc}", "d": r"\p{Nd}", "s": r"\t-\r\x85\pZ", "D": r"\P{Nd}"}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)


class _TimeBudget:
    remaining_sec = BACKTRACKING_TIME_LIMIT_SEC


_active_budget: ContextVar[_TimeBudget | None] = ContextVar("active_budget", default=None)


class _TimeBudgetScope:
    """A class, because a generator-based context manager costs more than most of the blocks that use it."""

    def __enter__(self) -> None:
        self._token = _active_budget.set(_active_budget.get() or _TimeBudget())

    def __exit__(self, *_: object) -> None:
        _active_budget.reset(self._token)


def share_regex_time_limit() -> AbstractContextManager[None]:
    """Apply one time limit to all searches in the block, so that many slow searches cost as much as one."""
    return _TimeBudgetScope()


def wrap_with_time_limit(matcher: Callable[[Any, bool], bool | None]) -> Callable[[Any, bool], bool | None]:
    """Wrap `matcher` so that all searches in one call to it share a time limit."""

    def match_with_time_limit(value: Any, exact: bool) -> bool | None:
        if _active_budget.get() is not None:  # Reusing the caller's limit avoids the context manager's cost.
            return matcher(value, exact)
        with share_regex_time_limit():
            return matcher(value, exact)

    return match_with_time_limit


def validate_regex(pattern: str) -> None:
    """Raise ValueError if `pattern` is not a valid regex."""
    _compile_backtracking(pattern)


def search_regex(pattern: str, string: str) -> bool | None:
    """Return whether the Python regex `pattern` matches anywhere in `string`, or None on a timeout."""
    if len(string) > _MAX_LENGTH_WITHOUT_DEADLINE_CHECK:
        check_cpu_deadline()
    compiled = _compile_re2(pattern, string.isascii())
    if compiled is None:
        return _search_with_backtracking(pattern, string)
    data = string.encode(errors="replace")
    if compiled.search(data):
        return True
    # Python's $ also matches before a trailing newline.
    return "$" in pattern and data.endswith(b"\n") and bool(compiled.search(data[:-1]))


def _search_with_backtracking(pattern: str, string: str) -> bool | None:
    compiled = _compile_backtracking(pattern)
    budget = _active_budget.get() or _TimeBudget()
    if budget.remaining_sec <= 0:
        return None
    start_time = time.thread_time()
    try:
        return bool(compiled.search(string, timeout=budget.remaining_sec))
    except (TimeoutError, MemoryError):
        budget.remaining_sec = 0
        return None
    finally:
        budget.remaining_sec -= max(0, time.thread_time() - start_time - _UNCHARGED_TIME_SEC)


def prefilter_values(patterns: Collection[str], values: Mapping[int, object]) -> dict[str, list[int]]:
    """Return, for each of `patterns`, the keys of the `values` that may match it.

    One pass with an RE2 set tests all patterns. The result has false positives, but no false negatives.
    """
    import re2  # type: ignore[import-untyped]

    re2_regexes = {pattern: compiled for pattern in patterns if (compiled := _compile_re2(pattern, True))}
    # A set that runs out of memory reports no match. The empty regex always matches, so adding it makes an
    # empty result mean that failure. Its keys, which are all keys, also serve the patterns that RE2 rejects.
    sources = [*(compiled.pattern for compiled in re2_regexes.values()), b""]
    try:
        regex_set = re2.Set.SearchSet(_build_re2_options())
        for source in sources:
            regex_set.Add(source)
        regex_set.Compile()
    except re2.error:
        return {pattern: list(values) for pattern in patterns}

    keys_by_source: list[list[int]] = [[] for _ in sources]
    all_source_indexes = range(len(sources))
    for key, value in values.items():
        matched_indexes = None
        if isinstance(value, str) and value.isascii() and not value.endswith("\n"):
            matched_indexes = regex_set.Match(value.encode())
        for index in matched_indexes or all_source_indexes:
            keys_by_source[index].append(key)
    keys_by_pattern = dict(zip(re2_regexes, keys_by_source, strict=False))
    all_keys = keys_by_source[-1]
    return {pattern: keys_by_pattern.get(pattern, all_keys) for pattern in patterns}


@cache
def _compile_backtracking(pattern: str) -> Any:
    import regex

    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"the regex {pattern!r} is invalid: {error}. Escape a literal metacharacter with a backslash"
        ) from None


@cache
def _compile_re2(pattern: str, is_ascii_input: bool) -> Any:
    """Compile `pattern` for RE2. Return None if RE2 rejects it or would interpret it unlike Python."""
    import re2

    # The engines differ on POSIX classes, on `{,n}`, and on a `$` that does not end an alternative.
    if "[:" in pattern or re.search(r"\{,|\$[^|)]", _ESCAPE_OR_CLASS.sub("x", pattern)):
        return None
    try:
        translated = _ESCAPE_OR_CLASS.sub(lambda match: _translate_token(match[0], is_ascii_input), pattern)
        return re2.compile(translated.encode(), _build_re2_options())
    except (re2.error, KeyError, UnicodeError):
        return None


def _build_re2_options() -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    return options


def _translate_token(token: str, is_ascii_input: bool) -> str:
    """Translate an escape sequence or a bracketed class to RE2, whose classes are narrower than Python's.

    Raise KeyError if `token` has no RE2 equivalent.
    """
    classes = _ASCII_CLASSES if is_ascii_input else _UNICODE_CLASSES
    differing_escapes = "sS" if is_ascii_input else "wdsbWDSB"
    if token in (r"[\s\S]", r"[\S\s]"):
        return "(?s:.)"
    if token[0] == "[":
        return re.sub(
            r"\\(.)", lambda match: classes[match[1]] if match[1] in differing_escapes else match[0], token
        )
    letter = token[1]
    if letter not in differing_escapes:
        return token
    negation = "^" if letter.isupper() else ""
    return f"[{negation}{classes[letter.lower()]}]"
