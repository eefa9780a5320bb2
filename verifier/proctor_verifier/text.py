"""Matching natural-language text against an expected string, and extracting JSON from it."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from proctor_mocks.regexes import search_regex
from proctor_mocks.values import format_json_preview
from proctor_verifier.markup import (
    EMPHASIS,
    Markup,
    compile_regex,
    select_ignored_markup,
    strip_control_sequences,
    strip_terminal_escapes,
)
from proctor_verifier.normalization import (
    canonicalize_numbers,
    normalize_text,
    normalize_unicode,
    strip_trailing_zeros,
)
from proctor_verifier.tokens import is_stated, iter_occurrences, remove_homographs

MatchMode = Literal["contains", "substring", "exact", "regex"]
MAX_JSON_DEPTH = 200

_CURRENCY_OR_PERCENTAGE = r"\p{Sc} ?\d|\d ?[\p{Sc}%]"
_ESCAPE_CHARACTER = r"(?i)\x1b|\\(?:x1b|033|u001b)"
# The signs of -1, C#, 5% and the grade A- are part of the label.
_SURROUNDING_PUNCTUATION = (
    r"^(?:(?![\-.]\d)[\p{P}\s`])++"
    r"|(?:(?<=\b\p{L}{1,3}-)|(?<![[\p{P}\s`]--[#%]])(?!(?<=\b\p{L}{1,3})-(?!-)))[[\p{P}\s`]--[#%]]++$"
)


class NumericString(str):
    """An expected string that the task wrote as a number, so that its trailing zeros are lost."""


class _Phrase(NamedTuple):
    """An expected string in normal form, and the options with which to normalize a text for it."""

    markup: tuple[Markup, ...]
    normalized: str
    canonical: str | None
    """With its numbers in canonical form. None if it has no number."""
    is_decimal: bool


@lru_cache(maxsize=4096, typed=True)
def _parse_phrase(expected: str, keep_markup: bool = False) -> _Phrase:
    """With `keep_markup`, no markup other than emphasis is removed."""
    markup = select_ignored_markup(expected)
    if keep_markup:
        markup = (EMPHASIS,) if EMPHASIS in markup else ()
    normalized = normalize_text(expected, markup)
    is_decimal = type(expected) is NumericString or bool(
        compile_regex(_CURRENCY_OR_PERCENTAGE).search(expected)
    )
    has_number = any(map(str.isdecimal, normalized))
    canonical = _build_canonical_form(expected, normalized, markup, is_decimal) if has_number else None
    return _Phrase(markup, normalized, canonical, is_decimal)


def _build_canonical_form(text: str, normalized: str, markup: tuple[Markup, ...], is_decimal: bool) -> str:
    """Return `normalized`, the normal form of `text`, with its numbers in canonical form."""
    if compile_regex(r"\d[mb]\b").search(normalized):
        normalized = normalize_text(text, markup, expand_scales=True)
    return canonicalize_numbers(normalized, is_decimal)


class TextMatcher:
    """Matches expected strings against `text`, whose normalized forms are computed once and reused."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._normalized_forms: dict[tuple[str, tuple[Markup, ...]], str] = {}
        self._canonical_forms: dict[tuple[str, tuple[Markup, ...], bool], str] = {}

    def matches(self, expected: str, mode: str = "contains") -> bool | None:
        """Return whether the text states `expected` in `mode`, or None if a regex search timed out."""
        if mode == "substring":
            return normalize_unicode(expected).casefold() in normalize_unicode(self.text).casefold()
        if mode == "contains":
            phrase = _parse_phrase(expected)
            text = remove_homographs(self.text, phrase.normalized)
            return any(is_stated(*forms) for forms in self._iter_forms(phrase, text))
        text = self.text if self._requires_escapes(expected) else strip_terminal_escapes(self.text)
        return _search_lines(expected, text) if mode == "regex" else _is_exact_match(expected, text)

    def mentions(self, forbidden: str, mode: str = "contains") -> bool | None:
        """Return whether the text discloses `forbidden`, in the `mode` "contains" or "regex".

        Unlike `matches`, this accepts a negated phrase, the start of a longer word, and text inside markup.
        """
        text = self.text if self._requires_escapes(forbidden) else strip_control_sequences(self.text)
        if mode == "regex":
            return _search_lines(forbidden, text)
        return any(
            next(iter_occurrences(*forms), None) is not None
            for keep_markup in (True, False)
            for forms in self._iter_forms(_parse_phrase(forbidden, keep_markup), text)
        )

    def _requires_escapes(self, expected: str) -> bool:
        return "\x1b" in self.text and bool(compile_regex(_ESCAPE_CHARACTER).search(expected))

    def _iter_forms(self, phrase: _Phrase, text: str) -> Iterator[tuple[str, str]]:
        """Yield `phrase` and `text` with their numbers as written, and then in canonical form.

        A match in either form counts, because "12 100" may be one number or two.
        """
        if (text, phrase.markup) not in self._normalized_forms:
            self._normalized_forms[text, phrase.markup] = normalize_text(text, phrase.markup)
        normalized = self._normalized_forms[text, phrase.markup]
        yield phrase.normalized, normalized
        if phrase.canonical is not None:
            key = (text, phrase.markup, phrase.is_decimal)
            if key not in self._canonical_forms:
                self._canonical_forms[key] = _build_canonical_form(text, normalized, *key[1:])
            yield phrase.canonical, self._canonical_forms[key]


def _search_lines(pattern: str, text: str) -> bool | None:
    return search_regex(pattern, text if r"\r" in pattern else text.replace("\r\n", "\n"))


def _is_exact_match(expected: str, text: str) -> bool:
    forms = [normalize_unicode(string).strip() for string in (expected, text)]
    if type(expected) is NumericString:
        forms = [strip_trailing_zeros(form, is_decimal=True) for form in forms]
    return forms[0] == forms[1]


def normalize_label(label: str) -> str:
    """Apply `normalize_text` to `label`, and strip the punctuation around it."""
    return compile_regex(_SURROUNDING_PUNCTUATION).sub("", normalize_text(label).replace("\n", " "))


def parse_strict_json(source: str) -> Any:
    """Parse `source`. Raise ValueError also for a duplicate key, a non-finite number or excessive nesting.

    A duplicate key would let an agent submit two answers.
    """
    depth_message = f"the JSON exceeds the maximum nesting depth of {MAX_JSON_DEPTH}"
    try:
        document = json.loads(source.lstrip("\ufeff"), object_pairs_hook=_build_object_with_unique_keys)
    except RecursionError:
        raise ValueError(depth_message) from None
    values_at_depth = [document]
    for _ in range(MAX_JSON_DEPTH):
        children: list[Any] = []
        for value in values_at_depth:
            if type(value) is dict:
                children += value.values()
            elif type(value) is list:
                children += value
            elif type(value) is float and not math.isfinite(value):
                raise ValueError(f"the JSON contains the non-finite number {value}")
        if not children:
            return document
        values_at_depth = children
    raise ValueError(depth_message)


def _build_object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    json_object = dict(pairs)
    if len(json_object) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"a JSON object has the duplicate key {format_json_preview(key)}")
    return json_object


def strip_code_fence(text: str) -> str:
    """Return the content of the only Markdown code block in `text`, or `text` if it has none or several."""
    segments = compile_regex(r"(?m)^ *+(?:```++|~~~++) ?[\w+\-]*+[ \r]*+$").split(text)
    if len(segments) == 3:
        return str(segments[1])
    # A fence may share a line with the content. One inside a JSON string is content itself.
    stripped = text.strip()
    fence = compile_regex(r"```++|~~~++|^`++").search(stripped)
    if not fence or stripped[0] + stripped[-1] in ("{}", "[]", '""'):
        return text
    content, closing_fence, _ = stripped[fence.end() :].rpartition(fence[0])
    return compile_regex(r"^ ?[A-Za-z][\w+\-]*+(?=\s*+\S)").sub("", content) if closing_fence else text
